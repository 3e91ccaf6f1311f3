"""What the bus does with peers that are wrong, on loopback."""

import contextlib
import dataclasses
import json
import random
import socket
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FakeRank, alarms, assert_stored_once, close_all, started, torchrun, wait_until

import smdebug_stream as ss
from smdebug_stream.bus.ingest import listener
from smdebug_stream.events import rows as R
from smdebug_stream.launcher.discovery.listening import ListenSettings
from smdebug_stream.protocol import frames, wire
from smdebug_stream.protocol.channel import Channel, Refused
from smdebug_stream.protocol.link import live_link, split_address
from smdebug_stream.protocol.messages import ChunkHead, Identity, Outgoing, PublisherHello
from smdebug_stream.protocol.wire import Kind

STEP = {
    "mode": "train",
    "step": 1,
    "batch": 0,
    "follows": False,
    "data_group": "0-1",
    "samples": 1,
    "cost": 0.0,
}
STEP |= {"start": 1.0, "duration": 0.0, "phases": [0.0] * 5, "clock": "host", "skipped": False}
CHUNK = {
    "mode": "train",
    "step": 1,
    "batch": 0,
    "tensor": "t",
    "dtype": "float32",
    "stored_as": "float32",
}
CHUNK |= {"shape": [1], "offset": 0, "alert": ""}
SPAN = {"name": "a", "category": "user", "start": 1.0, "duration": 1.0}
VALID = [
    (Kind.STEP, STEP, wire.pack_rows(np.zeros((3, R.WIDTH)))),
    (Kind.TENSOR, CHUNK, bytes(4)),
    (Kind.EVENT, {"kind": "spans", "time": 1.0, "step": None, "data": {"spans": [SPAN]}}, b""),
]
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: (
        st.lists(inner, max_size=6) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=6,
)


def parse(data):
    """Anything but a frame or a `WireError` is a fault."""
    with contextlib.suppress(wire.WireError):
        for message in wire.Splitter(wire.MAX_FRAME_BYTES).feed(data):
            return frames.parse_frame(wire.decode(message), 0, np.arange(2), 0.0)
    return None


def test_the_parser_survives_damaged_bytes():
    rng, parsed = random.Random(0), 0
    for _ in range(20_000):
        data = bytearray(wire.encode(*rng.choice(VALID), seq=1))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data) - 4)
            data[at : at + 4] = rng.choice(
                [rng.randbytes(1) + data[at + 1 : at + 4], b"\xff\xff\xff\x7f", bytes(4)]
            )
        parsed += parse(bytes(data)) is not None
    assert 0 < parsed < 20_000


@settings(max_examples=400)
@given(st.sampled_from(VALID), st.data())
def test_whatever_the_parser_accepts_can_be_stored(valid, data):
    from merging import Merging

    from smdebug_stream.events.catalog import Catalog, TensorInfo
    from smdebug_stream.store.arrow import from_tables, to_tables

    kind, meta, body = valid
    changed = meta | {data.draw(st.sampled_from(sorted(meta))): data.draw(anything)}
    if (frame := parse(wire.encode(kind, changed, body, seq=1))) is not None:
        (merge := Merging()).join(Identity(incarnation="a", rank=0, world=1))
        records = merge.offer("a", frame)
        stored = to_tables.to_tables(
            enumerate(records), Catalog([TensorInfo(name="a"), TensorInfo(name="b")])
        )
        assert len(list(from_tables.to_records(stored))) == len(records)


def answer_to(link, data):
    with socket.create_connection(split_address(link.address)[:2], 30) as connection:
        connection.sendall(data)
        reply = connection.recv(65536)
    return wire.decode(reply).meta["reason"] if reply else ""


def publish(link, *messages, **identity):
    who = Identity(
        **{"incarnation": str(random.random()), "rank": 0, "world": 1, "role": "side", **identity}
    )
    with Channel(link, PublisherHello(identity=who), 30) as channel:
        for message in messages:
            channel.send(message)
        for _ in range(30):
            channel.receive(1)


def test_wrong_peers_are_refused_while_a_real_job_streams_on(tmp_path):
    out, over = tmp_path / "run", tmp_path / "over"
    job = torchrun("ddp.py", "--steps", 10**6, "--pause", 0.01, "--until", over)
    with started(
        ["smdebug-stream", "run", "--out", out, "--", *job],
        env={"_SMDEBUG_STREAM_ENGINE": "threads"},
    ) as run:
        next(feed := ss.subscribe(out, timeout=200))
        link = live_link(out)
        with pytest.raises(Refused, match="the token is wrong"):
            publish(dataclasses.replace(link, token=link.token[:-1]))
        assert "not a smdebug_stream message" in answer_to(link, random.Random(0).randbytes(4096))
        assert "over the limit" in answer_to(
            link, wire.HEADER.pack(wire.MAGIC, 1, Kind.HELLO, 1 << 20, 0, 0)
        )
        assert "protocol version 9" in answer_to(
            link, wire.HEADER.pack(wire.MAGIC, 9, Kind.HELLO, 0, 0, 0)
        )
        with pytest.raises(Refused, match="over the limit"):
            publish(link, wire.HEADER.pack(wire.MAGIC, 1, Kind.STEP, 0, 1 << 30, 1))
        next(feed)
        over.touch()
        assert run.wait(200) == 0
    stored = ss.open_run(out)
    assert_stored_once(stored, 2, len(list(stored.steps())))
    assert {alert.rule for alert in alarms(stored)} <= {"monitor", "straggler"}


@pytest.mark.parametrize(
    ("message", "identity", "complaint"),
    [
        (b"", {"world": 100_000}, "<= 65536 - at `.*identity.world`"),
        (b"", {"rank": 1}, "the rank must be"),
        (
            wire.encode(Kind.CATALOG, {"start": 0, "entries": [{"name": "x" * 2000}]}),
            {},
            "length <= 1024 - at `.*name`",
        ),
        (
            wire.encode(Kind.CATALOG, {"start": 0, "entries": [{"name": "a"}] * 200_001}),
            {},
            "at most 200000 tensors",
        ),
    ],
    ids=range(4),
)
def test_limits(bus, message, identity, complaint):
    with pytest.raises(Refused, match=complaint):
        publish(bus().link, message, **identity)


def test_wrong_frames_are_dropped_and_counted(bus):
    wrong = {
        "a message of kind 20": (Kind.ALERT, {}),
        "an event of the kind 'end'": (Kind.EVENT, {"kind": "end"}),
        "must hold numbers or text": (Kind.TENSOR, CHUNK | {"stored_as": "O"}),
        "not in the rank's catalog": VALID[0],
    }
    running = bus()
    who = Identity(incarnation="a", rank=0, world=1, kind="side")
    with Channel(running.link, PublisherHello(identity=who), 30) as channel:
        for seq, message in enumerate(wrong.values(), 1):
            channel.send(wire.encode(*message, seq=seq))
        wait_until(lambda: channel.receive(30).seq == len(wrong))
    run = running.finish()
    assert [event.data["frames"] for event in run.events("dropped")] == [1] * len(wrong)
    for complaint, fault in zip(wrong, run.events("fault"), strict=True):
        assert complaint in fault.data["error"]
    assert len(run.table("tensors")) == len(run.table("steps")) == 0


def test_idle_strangers_are_closed(bus, monkeypatch):
    monkeypatch.setattr(listener, "HELLO_SECONDS", 1.0)
    assert answer_to(bus().link, b"") == ""


def test_names_never_become_paths(bus, tmp_path):
    running = bus(out=tmp_path / "deep" / "run")
    rank = FakeRank(running.link, 0, 1, host="../../host")
    rank.step(0, {"../../escape": 1.0})
    rank.sender.put(Outgoing(ChunkHead(**CHUNK | {"tensor": "../../escape"}), bytes(4)))
    rank.close()
    assert running.finish().tensor("../../escape", 1).tolist() == [0]
    assert [
        path.name for path in tmp_path.rglob("*") if "escape" in path.name or "host" in path.name
    ] == []


def test_two_hosts_that_claim_one_rank_get_a_clear_error(bus, caplog):
    running = bus()
    first = running.rank(0, 1, host="a")
    first.step(0, {"losses/loss": 1.0})
    wait_until(lambda: len(ss.open_run(running.out).table("steps")))
    second = running.rank(0, 1, host="b")
    second.step(0, {"losses/loss": 2.0})
    wait_until(lambda: "two processes claim rank 0" in caplog.text)
    close_all([first, second])
    run = running.finish()
    assert [step.loss.tolist() for step in run.steps()] == [[1]] and "claim rank 0" in alarms(run)[
        0
    ].message


def test_tls(bus, tmp_path, monkeypatch):
    key, certificate = tmp_path / "bus.key", tmp_path / "bus.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    request += ["-addext", "subjectAltName=DNS:localhost", "-keyout", key, "-out", certificate]
    subprocess.run(request, check=True, capture_output=True)
    running = bus(
        listen=ListenSettings(tls_cert=str(certificate), tls_key=str(key), token="secret")
    )
    address = running.link.address.replace("127.0.0.1", "localhost")
    with pytest.raises(ss.Error, match="is not trusted"):
        ss.subscribe(address, token="secret")
    monkeypatch.setenv("SMDEBUG_STREAM_TLS_CA", str(certificate))
    with pytest.raises(ss.Error, match="is not trusted"):
        ss.subscribe(running.link.address, token="secret")
    feed, rank = ss.subscribe(address, token="secret"), running.rank(0, 1)
    rank.step(0, {f"outputs/{i}": 1.0 for i in range(5000)})
    assert len(next(feed).names) == 5000
    rank.close()
    assert "secret" not in json.dumps([event.data for event in running.finish().events()])
