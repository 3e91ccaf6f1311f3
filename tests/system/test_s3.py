"""Runs in S3, on a real MinIO server."""

import contextlib
import itertools
import json
import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
import urllib.parse
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

import boto3
import numpy as np
import pytest
from browser import serving
from made_runs import job, store
from support import (
    ROOT,
    alarms,
    assert_stored_once,
    cli,
    close_all,
    free_port,
    python,
    run_job,
    started,
    torchrun,
    wait_until,
)

import smdebug_stream as ss
from smdebug_stream.bus import stream
from smdebug_stream.protocol.link import split_address
from smdebug_stream.store.files import s3
from smdebug_stream.store.files.storage import LOG
from smdebug_stream.store.write import writer
from smdebug_stream.store.write.lease import Launch, Lease
from smdebug_stream.views.terminal import summary

SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
THROTTLED = b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (
    len(SLOW_DOWN),
    SLOW_DOWN,
)


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    find = [sys.executable, ROOT / "tools" / "conda_forge.py", "minio"]
    minio = subprocess.check_output(find, text=True).strip()
    address = f"127.0.0.1:{free_port()}"
    folder = tmp_path_factory.mktemp("minio")
    settings = {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "HOME": str(folder),
    }

    def answers():
        with contextlib.suppress(Exception):
            return boto3.client("s3", endpoint_url=f"http://{address}").list_buckets()

    with started([minio, "server", "--quiet", "--address", address, folder / "data"], env=settings):
        wait_until(answers, 120)
        yield f"http://{address}"


@pytest.fixture
def out(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    bucket = f"b{uuid.uuid4().hex}"
    boto3.client("s3").create_bucket(Bucket=bucket)
    return f"s3://{bucket}/runs/a b"


class Proxy(socketserver.ThreadingTCPServer):
    """Stands before the server. It can be `down`, or have a number of requests `to_throttle`."""

    daemon_threads = True
    down = False
    to_throttle = 0

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), Relay)
        self.target = split_address(endpoint.removeprefix("http://"))[:2]


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError), socket.create_connection(self.server.target) as server:
            self.relay(self.request, server, proxy=self.server)

    def relay(self, client, server, proxy):
        while ready := select.select([client, server], [], [], 20)[0]:
            source = ready[0]
            data = source.recv(1 << 16)
            if not data or proxy.down:
                return
            is_request = source is client and b" HTTP/1.1\r\n" in data
            if is_request and proxy.to_throttle > 0:
                proxy.to_throttle -= 1
                client.sendall(THROTTLED)
                return
            (server if source is client else client).sendall(data)


@pytest.fixture
def proxy(endpoint, out, monkeypatch):
    server = Proxy(endpoint)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_address[1]}")
    yield server
    server.shutdown()


def test_a_real_job_on_ray_with_credentials_from_the_users_files(out, tmp_path, monkeypatch):
    (tmp_path / ".aws").mkdir()
    variables = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    lines = [f"{name.lower()}={os.environ[name]}" for name in variables]
    (tmp_path / ".aws" / "credentials").write_text("\n".join(["[default]", *lines]))
    with monkeypatch.context() as without:
        for name in variables:
            without.delenv(name)
        command = torchrun("ddp.py", "--fault", "nan", 1, 20)
        (config := tmp_path / "monitor.toml").write_text("capture.keep_batches = true")
        run_job(out, command, "--config", config, ray=True, env={"HOME": str(tmp_path)})
    run = ss.open_run(out)
    assert_stored_once(run, 2, 30)
    [alert] = alarms(run)
    assert alert.ranks == (1,) and np.isnan(run.evidence(alert)[1]["inputs/0"]).any()
    assert cli("replay", out, "--json").stdout == cli("alerts", out, "--json").stdout != ""
    assert not s3.S3Storage(out).names(LOG)
    assert "--resume" in cli("run", "--out", out, "--", "true").stderr


def test_throttling_and_an_outage_are_survived_and_a_subscriber_catches_up(
    out, proxy, bus, monkeypatch
):
    monkeypatch.setattr(stream, "KEPT_RECORDS", 3)
    monkeypatch.setattr(writer, "MIN_FLUSH_SECONDS", 0)
    monkeypatch.setattr(s3, "READ_WHOLE_BYTES", 1000)
    monkeypatch.setattr(s3.S3Storage, "commit_seconds", 0.3)
    running = bus(out)
    ranks = [running.rank(rank, 2) for rank in range(2)]
    feed = ss.subscribe(out)

    def train(steps):
        for step in steps:
            for rank in ranks:
                rank.step(step)

    proxy.to_throttle = 2
    train(range(20))
    wait_until(lambda: not proxy.to_throttle and len(ss.open_run(out).table("steps")) == 40)
    proxy.down = True
    train(range(20, 40))
    assert "while writing" in next(item for item in feed if isinstance(item, ss.Alert)).message
    proxy.down = False
    close_all(ranks)
    late = (item.step for item in ss.subscribe(out, start=5) if isinstance(item, ss.Step))
    assert list(itertools.islice(late, 35)) == list(range(5, 40))
    assert_stored_once(running.finish(), 2, 40)


def test_refused_deletes_are_reported_and_cost_nothing(moto, bus, monkeypatch):
    """MinIO's only user is exempt from policies, so this one is on moto."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto)
    monkeypatch.setattr(writer, "MIN_FLUSH_SECONDS", 0)
    monkeypatch.setattr(s3.S3Storage, "commit_seconds", 0.1)
    client = boto3.client("s3")
    client.create_bucket(Bucket="keeps")
    deny = {"Effect": "Deny", "Principal": "*", "Action": "s3:DeleteObject"}
    statements = [deny | {"Resource": "arn:aws:s3:::keeps/*"}]
    client.put_bucket_policy(Bucket="keeps", Policy=json.dumps({"Statement": statements}))
    out = "s3://keeps/run"
    running = bus(out)
    rank = running.rank(0, 1)
    for step in range(20):
        rank.step(step)
        if step == 10:
            [live] = wait_until(lambda: alarms(out))
    rank.close()
    run = running.finish()
    assert "can't be deleted" in live.message and alarms(run) == [live]
    assert_stored_once(run, 1, 20)
    said = "\n".join(summary.describe(run))
    assert "monitor: 1 problem" in said and "AccessDenied" in said and "lost data" not in said
    assert s3.S3Storage(out).names(LOG)
    assert_stored_once(bus(out, resume=True).finish(), 1, 20)


def test_damage_is_named(out):
    storage = s3.S3Storage(out)
    store(storage, job())
    assert summary.describe(ss.open_run(out))[0].startswith("no fault found")
    names = [f"{table}/{storage.names(table)[-1]}" for table in ("stats", "events", "catalog")]
    flipped, emptied, removed = names
    data = storage.get(flipped)
    storage.put(flipped, data[:-99] + bytes([data[-99] ^ 1]) + data[-98:])
    storage.put(emptied, b"")
    storage.delete([removed])
    with pytest.warns(UserWarning, match="damaged"):
        headline = summary.describe(ss.open_run(out))[0]
    assert headline.startswith("damaged") and all(name in headline for name in names)


def test_another_host_cannot_continue_a_live_run(out, bus, tmp_path):
    running = bus(out)
    elsewhere = {"SMDEBUG_STREAM_HOME": str(tmp_path / "home")}
    result = cli("run", "--out", out, "--resume", "--", "true", env=elsewhere)
    assert result.returncode == 2 and "is still being written" in result.stderr
    assert running.finish().finished


def test_of_hosts_that_come_at_once_one_gets_the_run(out, tmp_path):
    leases = [Lease(s3.S3Storage(out), tmp_path / f"host{task}") for task in range(6)]

    def take(task):
        return leases[task].take(False, Launch(id="a job", is_unique=True, task=task))

    with ThreadPoolExecutor(6) as pool:
        serves = list(pool.map(take, range(6)))
    assert serves.count(True) == 1
    winner = leases[serves.index(True)]
    assert {lease.met.holder for lease in leases if lease is not winner} == {winner.holder}
    with pytest.raises(FileExistsError):
        winner.storage.create("_smdebug_stream/claims/000000.json", b"")
    winner.release()


def test_hosts_that_share_only_a_bucket_are_asked_for_a_token_and_train(out, tmp_path):
    first_pod = {"PET_NNODES": "2", "PET_NODE_RANK": "0", "PET_MASTER_ADDR": "localhost"}
    job = python("made_up_rank.py", 0, 1, tmp_path / "meeting")
    said = run_job(out, job, env=first_pod).stderr
    assert "To watch all, set SMDEBUG_STREAM_TOKEN" in said and "no fault found" not in said
    assert "1 of the job's 2 tasks never reached the bus" in said
    assert_stored_once(ss.open_run(out), 1, 20)


def test_listings_past_a_thousand_keys(out):
    storage = s3.S3Storage(out)
    names = [f"{number:04}" for number in range(1010)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: storage.put(f"log/{name}", b""), names))
    assert storage.names("log") == names
    assert len(storage.versions({"log"})) == 1010 and not storage.versions({"stats"})
    storage.delete([f"log/{name}" for name in names])
    assert storage.names() == []


def test_a_wrong_bucket_or_credential_is_reported_before_the_job_starts(out, tmp_path):
    cases = [
        ("s3://no-such-bucket/run", {}, "NoSuchBucket"),
        (out, {"AWS_SECRET_ACCESS_KEY": ""}, "credentials"),
        (out, {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch"),
    ]
    for location, variables, complaint in cases:
        result = cli("run", "--out", location, "--", "touch", tmp_path / "started", env=variables)
        assert result.returncode == 2 and complaint in result.stderr
        assert len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "started").exists()


def test_the_page_lists_and_draws_runs_under_a_prefix(out):
    store(s3.S3Storage(out), job(world=2, nan_in="losses/loss"))
    with serving(out.removesuffix("/a b")) as server:

        def ask(what, **fields):
            query = urllib.parse.urlencode(fields)
            address = f"{server.address.replace('/?', f'/{what}?')}&{query}"
            with urllib.request.urlopen(address, timeout=60) as answer:
                return json.load(answer)

        assert ask("runs")["runs"] == ["a b"]
        [incident] = ask("status", run="a b")["incidents"]
        assert incident["particulars"]["step"] == "5"
        first, second, *_ = ask("chart", run="a b", chart="loss")["figure"]["data"]
        assert (first["name"], second["name"], first["x"]["shape"]) == ("rank 0", "rank 1", "8")
        assert ask("layers", run="a b")["figure"] and ask("ranks", run="a b")["figure"]
