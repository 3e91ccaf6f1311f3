"""A call through an actor proxy returns, raises and dies alike on threads, Ray and a socket."""

import asyncio
import contextlib
import errno
import logging
import os
import subprocess
import sys
import tempfile
import threading
import traceback
import types

import pytest
from support import stock_ray_settings

from smdebug_stream.bus.actors import ActorUnavailable, LocalProxy
from smdebug_stream.bus.runtime import writer_actor
from smdebug_stream.bus.runtime.merge_actor import CoordinatorProxy, MergeService
from smdebug_stream.bus.runtime.socket_proxy import KEY_BYTES, SocketProxy, SocketServer
from smdebug_stream.bus.shard_handles import EpochEnded


class Example:
    async def join(self, items, *, by):
        return by.join(items)

    async def write_to_a_full_disk(self):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def hang(self):
        await asyncio.Event().wait()


def check_calls(proxy):
    assert proxy.call_blocking(Example.join, ["a", "b"], by="-") == "a-b"
    assert asyncio.run(proxy.call(Example.join, ["a", "b"], by="+")) == "a+b"

    def call_async(method):
        asyncio.run(proxy.call(method))

    for call in (proxy.call_blocking, call_async):
        with pytest.raises(OSError, match=r"^\[Errno 28\] No space left on device$") as raised:
            call(Example.write_to_a_full_disk)
        assert raised.type is OSError
        assert "in write_to_a_full_disk" in "".join(traceback.format_exception(raised.value))


def check_contract(proxy):
    check_calls(proxy)
    with proxy.direct() as direct:
        check_calls(direct)
        large = "x" * (5 << 20)
        assert direct.call_blocking(Example.join, [large, large], by="") == 2 * large

        pending = proxy.submit(Example.hang)
        assert not pending.wait(0.05)
        proxy.kill()
        with pytest.raises(ActorUnavailable):
            pending.result()
        for each in (proxy, direct):
            with pytest.raises(ActorUnavailable):
                each.call_blocking(Example.hang)


@pytest.fixture
def loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield loop
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def test_on_threads(loop):
    check_contract(LocalProxy(Example(), loop))


ON_RAY = """
import sys, ray, test_actor_proxy
from smdebug_stream.bus.runtime.ray_launcher import ProxyTarget, RayProxy
from smdebug_stream.bus.runtime.socket_proxy import SocketProxy

@ray.remote
class Actor(test_actor_proxy.Example, ProxyTarget):
    pass

@ray.remote
class OnAnotherNode(test_actor_proxy.Example, ProxyTarget):
    async def socket_address(self):
        address = await ProxyTarget.socket_address(self)
        return address._replace(name=f"{address.name}-elsewhere")

small = {"num_cpus": 1, "include_dashboard": False, "object_store_memory": 100 << 20}
ray.init(address="local", _temp_dir=sys.argv[1], **small)
near, far = RayProxy(Actor.remote()), RayProxy(OnAnotherNode.remote())
with near.direct() as to_near, far.direct() as to_far:
    assert isinstance(to_near, SocketProxy) and to_far is far
test_actor_proxy.check_contract(near)
"""


@pytest.mark.timeout(300)
def test_on_ray(tmp_path):
    variables = os.environ | stock_ray_settings(tmp_path / "home")
    variables["PYTHONPATH"] = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # it listens on loopback alone
    variables["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        command = [sys.executable, "-c", ON_RAY, folder]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_each_end_of_a_socket_must_show_its_key(loop):
    async def start():
        server = SocketServer(Example())
        return server, await server.address()

    server, address = asyncio.run_coroutine_threadsafe(start(), loop).result()
    for key in ("callers_key", "actors_key"):
        with pytest.raises(ConnectionError):
            SocketProxy(address._replace(**{key: bytes(KEY_BYTES)}))
    with contextlib.closing(SocketProxy(address)) as proxy:
        check_calls(proxy)
    loop.call_soon_threadsafe(server._opening.result().close)


def test_a_call_to_an_epoch_that_has_ended_is_refused(loop):
    merge = LocalProxy(MergeService(None, None), loop)
    with pytest.raises(EpochEnded):
        CoordinatorProxy(merge, "earlier").call_blocking(Example.hang)


@pytest.mark.parametrize(
    ("logs_to_terminal", "expected"),
    [(False, [OSError, KeyError]), (True, [None, KeyError])],
)
def test_the_writer_logs_each_error_once(monkeypatch, caplog, logs_to_terminal, expected):
    errors, stop = [OSError(), OSError(), KeyError(), KeyError()], threading.Event()

    def fail(out):
        if len(errors) == 1:
            stop.set()
        raise errors.pop(0)

    monkeypatch.setattr(writer_actor, "storage_at", fail)
    monkeypatch.setattr(writer_actor, "RETRY_SECONDS", 0)
    settings = types.SimpleNamespace(out="run", holder="", disk=None)
    with caplog.at_level(logging.WARNING):
        writer_actor.WriterLoop(settings, None, stop, logs_to_terminal).run()
    assert [each.exc_info and each.exc_info[0] for each in caplog.records] == expected
