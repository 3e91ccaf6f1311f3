"""The bus's end of a connection, over a pair of sockets."""

import asyncio
import random
import socket

import pytest

from smdebug_stream.bus.ingest import connection as connection_module
from smdebug_stream.bus.ingest.connection import (
    LIMITED_READ_BYTES,
    READ_BYTES,
    Connection,
    ReadState,
)
from smdebug_stream.protocol import wire
from smdebug_stream.protocol.wire import Kind, WireError


def talk_to(connection, talk):
    async def connected(ours, theirs):
        await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, ours)
        try:
            await talk(ours, theirs)
        finally:
            connection.close()

    ours, theirs = socket.socketpair()
    with ours, theirs:
        asyncio.run(asyncio.wait_for(connected(ours, theirs), 30))


def new_connection():
    return Connection(wire.MAX_FRAME_BYTES, ReadState(), lambda _: None)


def test_a_connection_that_reads_little_leaves_the_rest_with_the_system():
    small, large = wire.encode(Kind.CLOCK, {}), wire.encode(Kind.CATALOG, {}, bytes(50_000))
    connection = new_connection()
    connection.limit_reads()

    async def talk(ours, theirs):
        theirs.sendall(small + large)
        assert await connection.receive_bytes() == small
        await asyncio.sleep(0.05)
        assert len(ours.recv(READ_BYTES, socket.MSG_PEEK)) >= len(large) - 3 * LIMITED_READ_BYTES
        connection.unlimit_reads()
        assert await connection.receive_bytes() == large

    talk_to(connection, talk)


@pytest.mark.parametrize("seed", range(3))
def test_messages_are_passed_on_in_order_and_none_while_one_is_unfinished(seed):
    rng, connection, taken = random.Random(seed), new_connection(), []
    sizes = rng.choices([0, 30_000, 2 * READ_BYTES], [20, 10, 1], k=300)
    sent = [wire.encode(Kind.STEP, {}, bytes(size), seq) for seq, size in enumerate(sizes)]

    async def take_slowly(message):
        await asyncio.sleep(0.002)
        taken.append(message)

    def take(message):
        return take_slowly(message) if rng.random() < 0.1 else taken.append(message)

    def send_all(theirs):
        for message in sent:
            theirs.sendall(message)
        theirs.shutdown(socket.SHUT_WR)

    async def talk(ours, theirs):
        sending = asyncio.create_task(asyncio.to_thread(send_all, theirs))
        with pytest.raises(EOFError):
            await connection.pass_to(take)
        await sending

    talk_to(connection, talk)
    assert taken == sent


def test_an_error_in_taking_a_message_reaches_the_reader_and_ends_the_reading():
    connection, taken = new_connection(), []

    def refuse(message):
        taken.append(message)
        raise WireError("not this one")

    async def talk(ours, theirs):
        message = wire.encode(Kind.STEP, {})
        asyncio.get_running_loop().call_later(0.02, theirs.sendall, 2 * message)
        with pytest.raises(WireError, match="not this one"):
            await connection.pass_to(refuse)
        theirs.sendall(message)
        await asyncio.sleep(0.02)

    talk_to(connection, talk)
    assert len(taken) == 1


@pytest.mark.parametrize(("rounds", "pauses"), [(connection_module.BUSY_ARRIVALS - 1, 0), (500, 1)])
def test_a_loop_pauses_only_after_many_messages_and_when_none_waits(monkeypatch, rounds, pauses):
    paused = []
    monkeypatch.setattr(connection_module, "BUSY_SECONDS", 60)
    monkeypatch.setattr(connection_module.time, "sleep", paused.append)

    async def one_in_each_round():
        own = connection_module.ReadBatcher()
        for _ in range(rounds):
            own.note_arrival()
            await asyncio.sleep(0)
        assert not paused
        await asyncio.sleep(0.01)

    asyncio.run(one_in_each_round())
    assert paused.count(connection_module.PAUSE_SECONDS) == pauses
