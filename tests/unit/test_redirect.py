"""The listener redirects a waiting publisher as it accepts it, and serves all others as usual."""

import asyncio
import socket
import types

import pytest

from smdebug_stream import __version__
from smdebug_stream.bus.ingest.listener import MAX_REDIRECT_BYTES, Listener
from smdebug_stream.protocol import wire
from smdebug_stream.protocol.wire import Kind, WireError


def hello(kind=Kind.HELLO, **fields):
    usual = {"token": "secret", "role": "publisher", "release": __version__}
    return wire.encode(kind, usual | fields)


def redirect(packet):
    if packet.meta.get("fails"):
        raise WireError("no")
    size = packet.meta.get("size", 0)
    return None if size is None else wire.encode(Kind.WELCOME, {"by": "redirect"}, bytes(size))


async def serve(connection, role, packet):
    connection.send(wire.encode(Kind.WELCOME, {"by": "serve"}))


async def answer_to(first, rest=b""):
    """`first` has come before the listener accepts, since its loop doesn't run meanwhile."""
    settings = types.SimpleNamespace(token="secret", tls_cert="")
    listener = Listener(settings, serve, lambda: None, redirect=redirect)
    port = await listener.open("127.0.0.1", 0)
    await asyncio.sleep(0)
    with socket.create_connection(("127.0.0.1", port), 30) as client:
        client.sendall(first)
        if rest:
            await asyncio.sleep(0.05)
            client.sendall(rest)
        with client.makefile("rb") as reader:
            answer = await asyncio.to_thread(reader.read)
    listener.close()
    return wire.decode(answer).meta


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([hello()], "redirect"),
        ([b"", hello()], "serve"),
        ([hello()[:10], hello()[10:]], "serve"),
        ([hello()[:-1], hello()[-1:]], "serve"),
        ([hello(role="subscriber")], "serve"),
        ([hello(size=None)], "serve"),
        ([hello(size=MAX_REDIRECT_BYTES)], "serve"),
        ([hello(fails=True)], "serve"),
        ([hello(token="wrong")], "the token is wrong"),
        ([hello(release="0.0.1")], "Install the same release"),
        ([hello(Kind.CLOCK)], "must be a hello"),
    ],
    ids=range(11),
)
def test_only_a_publishers_whole_and_valid_hello_is_redirected_at_once(parts, expected):
    answer = asyncio.run(answer_to(*parts))
    assert expected in (answer.get("by") or answer["reason"])
