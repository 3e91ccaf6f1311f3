"""One host gets a run on S3, whether or not the server has conditional writes."""

import io
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import ClientError

from smdebug_stream.store.files import s3


class Server:
    """The few calls of a client. It `honours`, `ignores` or `refuses` a condition."""

    def __init__(self, habit):
        self.habit, self.files, self._lock = habit, {}, threading.Lock()

    def put_object(self, Bucket, Key, Body, IfNoneMatch=None):
        with self._lock:
            if IfNoneMatch and self.habit == "refuses":
                raise ClientError({"Error": {"Code": "NotImplemented"}}, "PutObject")
            if IfNoneMatch and self.habit == "honours" and Key in self.files:
                raise ClientError({"Error": {"Code": "PreconditionFailed"}}, "PutObject")
            self.files[Key] = Body
        threading.Event().wait(0.001)  # so that the hosts take turns

    def get_object(self, Bucket, Key):
        return {"Body": io.BytesIO(self.files[Key])}

    def delete_objects(self, Bucket, Delete):
        with self._lock:
            for each in Delete["Objects"]:
                self.files.pop(each["Key"], None)
        return {}

    def get_paginator(self, _):
        return types.SimpleNamespace(paginate=self._listing)

    def _listing(self, Bucket, Prefix, Delimiter):
        with self._lock:
            yield {"Contents": [{"Key": key} for key in self.files if key.startswith(Prefix)]}


def storage_on(server, monkeypatch):
    monkeypatch.setattr(s3.aws, "client", lambda *_, **__: server)
    monkeypatch.setattr(s3, "LOCK_PAUSE", 0.005, raising=False)
    return s3.S3Storage("s3://bucket/run")


@pytest.mark.parametrize("habit", ["honours", "ignores", "refuses"])
def test_of_hosts_that_make_one_file_at_once_one_succeeds(monkeypatch, habit):
    server, barrier = Server(habit), threading.Barrier(8)
    hosts = [storage_on(server, monkeypatch) for _ in range(8)]

    def create(host, name):
        barrier.wait()
        try:
            hosts[host].create(name, b"%d" % host)
        except FileExistsError:
            return None
        return b"%d" % host

    with ThreadPoolExecutor(8) as pool:
        for name in (f"claims/{number}" for number in range(20)):
            [winner] = filter(None, pool.map(create, range(8), [name] * 8))
            assert hosts[0].get(name) == winner
    assert not [key for key in server.files if "/locks/" in key]


def test_the_lock_of_a_host_that_died_is_named(monkeypatch):
    storage = storage_on(Server("ignores"), monkeypatch)
    monkeypatch.setattr(s3, "LOCK_SECONDS", 0)
    storage.put("_smdebug_stream/locks/a/dead", b"")
    with pytest.raises(OSError, match="no conditional writes.*locks/a/dead; delete it"):
        storage.create("a", b"")
