"""All parts of a job are of one release. One of another is refused, and the job goes on."""

import contextlib
import json
import socket
import sys
import threading

import pytest
from support import alarms, cli

import smdebug_stream as ss
from smdebug_stream.bus.ingest import listener as listener
from smdebug_stream.protocol import wire
from smdebug_stream.protocol.channel import ask
from smdebug_stream.protocol.link import TOKEN, Link, split_address
from smdebug_stream.protocol.messages import FollowerHeartbeat
from smdebug_stream.protocol.wire import Kind
from smdebug_stream.views.terminal import summary

OTHER = "9.9.9"


@pytest.fixture
def other_bus(bus, monkeypatch):
    """A bus that, for a while, takes itself for another release than its clients."""
    running = bus()

    @contextlib.contextmanager
    def while_it_lasts():
        with monkeypatch.context() as patch:
            patch.setattr(listener, "__version__", OTHER)
            yield running

    return while_it_lasts


def gives_both(text, other=OTHER):
    return f"release {other}" in text and f"release {ss.__version__}" in text


def test_ranks_are_refused_and_the_run_says_so_once(other_bus, caplog):
    with other_bus() as running:
        for rank in [running.rank(rank, 2) for rank in range(2)]:
            rank.step(0)
            rank.close()
    warnings = [line for line in caplog.messages if "is not monitored" in line]
    assert len(warnings) == 2 and all(map(gives_both, warnings))
    run = running.finish()
    [alert] = alarms(run)
    assert gives_both(alert.message) and len(run.events("fault")) == 1
    assert len(run.table("steps")) == 0 and "no problems" not in str(summary.describe(run))


def test_a_guest_is_refused_and_the_run_says_so(other_bus):
    with other_bus() as running, pytest.raises(ss.Error) as refusal:
        ask(running.link, FollowerHeartbeat(follower="a"))
    assert gives_both(str(refusal.value)) and gives_both(alarms(running.finish())[0].message)


def test_a_subscriber_or_a_request_is_refused_which_is_no_fault_of_the_run(other_bus):
    with other_bus() as running:
        with pytest.raises(ss.Error) as refusal:
            ss.subscribe(running.out)
        job = [sys.executable, "-c", "print('trained')"]
        result = cli(
            "run", "--bus", running.link.address, "--", *job, env={TOKEN: running.link.token}
        )
    assert gives_both(str(refusal.value)) and gives_both(result.stderr)
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert alarms(running.finish()) == []


def test_a_rank_that_names_no_release_is_of_the_first(other_bus):
    with other_bus() as running:
        who = {"incarnation": "a", "rank": 0, "world": 1}
        hello = {"identity": who, "role": "publisher", "token": running.link.token}
        with socket.create_connection(split_address(running.link.address)[:2], 30) as connection:
            connection.sendall(wire.encode(Kind.HELLO, hello))
            reason = wire.decode(connection.recv(65536)).meta["reason"]
    assert "release 0.1.0" in reason and f"release {OTHER}" in reason


def test_a_bus_that_would_let_another_release_in_is_left():
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def welcome():
            with listener.accept()[0] as connection:
                connection.recv(65536)
                connection.sendall(
                    wire.frame(Kind.WELCOME, json.dumps({"release": OTHER}).encode())
                )

        threading.Thread(target=welcome, daemon=True).start()
        link = Link(address=f"127.0.0.1:{listener.getsockname()[1]}", token="a")
        with pytest.raises(ss.Error) as refusal:
            ask(link, FollowerHeartbeat(follower="a"), 30)
    assert gives_both(str(refusal.value))
