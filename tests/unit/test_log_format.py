"""The bytes of the log. Stored runs hold them, so once released they must keep their meaning."""

import dataclasses
import math
import struct

import msgspec
import numpy as np
import pyarrow as pa
import pytest

import smdebug_stream as ss
from smdebug_stream.events.catalog import TensorInfo
from smdebug_stream.events.records import (
    CatalogRecord,
    DigestRecord,
    Report,
    StepKey,
    StepRecord,
    TensorChunk,
)
from smdebug_stream.events.signals import Signals
from smdebug_stream.store import log_format, old_formats
from smdebug_stream.store.commit_metadata import (
    Checkpoint,
    CommitMarker,
    CommitMetadata,
    MergeDelta,
    Piece,
)
from smdebug_stream.store.files import layout
from smdebug_stream.store.files.storage import LocalStorage
from smdebug_stream.store.write import writer

KEY = StepKey(attempt=1, mode="eval", step=7, batch=2, role="critic")
ROW = [0, 6, 1, 0, 2, -1.5, math.inf, math.nan, 0.5, 4, 3, 0]
ROW_BYTES = struct.pack("<12d", *ROW)
REPORT = Report(
    rank=3,
    start=10.5,
    duration=0.25,
    phases=(0.01, 0.02, 0.03, 0.04, 0.05),
    skipped=True,
    clock="cuda",
    data_group="0-3",
    samples=32,
    cost=0.001,
    marks="1 0 20 ",
    descheduled=0.002,
    outputs_every=4,
    device_cost=0.003,
    signals=Signals(learning_rates=(0.1,), loss_scale=math.nan),
)
STORED_REPORT = [
    *(3, 10.5, 0.25, [0.01, 0.02, 0.03, 0.04, 0.05], True, "cuda", "0-3", 32, 0.001, "1 0 20 "),
    *(0.002, 4, 0.003, {"learning_rates": [0.1], "loss_scale": math.nan}),
]
STEP = StepRecord(
    key=KEY,
    time=11.0,
    world=4,
    part="late",
    reports=[REPORT],
    counts=np.array([1]),
    rows=np.array([ROW]),
)
STORED_STEP = {
    "key": [1, "eval", 7, 2, "critic"],
    "time": 11.0,
    "world": 4,
    "part": "late",
    "reports": [STORED_REPORT],
    "counts": [1],
}
DELTA = MergeDelta(
    attempts=[], known=1, joined=[], through=[5], beyond={0: [7]}, ended={0: 9.5}, offered=[7]
)

GOLDEN = [
    (
        CatalogRecord([TensorInfo(name="weights/w", shape=(2, 3), dtype="float32", shards="0-3")]),
        1,
        b'{"entries":[{"name":"weights/w","shape":[2,3],"dtype":"float32","module_type":"",'
        b'"replicas":"","shards":"0-3","requires_grad":false,"optimized":true,"role":""}]}',
        b"",
    ),
    (STEP, 2, msgspec.msgpack.encode(STORED_STEP), pa.compress(ROW_BYTES, "lz4", asbytes=True)),
    (
        DigestRecord(key=KEY, time=11.0, world=2048, merged=np.array([ROW]), excerpts=[b"ab"]),
        3,
        b'{"key":[1,"eval",7,2,"critic"],"time":11.0,"world":2048}',
        b"\x92\xc4\x60" + ROW_BYTES + b"\x91\xc4\x02ab",
    ),
    (
        TensorChunk(
            mode="train", step=7, tensor="t", dtype="u8", stored_as="uint8", shape=(2,), data=b"ab"
        ),
        4,
        b'{"attempt":0,"mode":"train","step":7,"batch":0,"role":"","rank":0,"tensor":"t",'
        b'"dtype":"u8","stored_as":"uint8","shape":[2],"offset":0,"alert":""}',
        b"ab",
    ),
    (
        ss.Event(kind="note", time=1.5, rank=3, data={"text": "\udcff", "n": 2**70, "x": math.inf}),
        5,
        b'{"kind":"note","time":1.5,"attempt":0,"role":"","rank":3,"step":null,'
        b'"data":{"text":"\\udcff","n":1180591620717411303424,"x":Infinity}}',
        b"",
    ),
    (
        ss.Alert(id="a", rule="nan", time=1.5, ranks=(3,), message="\ud800", evidence={"k": [1]}),
        6,
        b'{"id":"a","incident":"","state":"firing","rule":"nan","severity":"warning","time":1.5,'
        b'"attempt":0,"mode":"train","step":0,"batch":0,"role":"","ranks":[3],"tensor":null,'
        b'"phase":null,"message":"\\ud800","evidence":{"k":[1]},"key":"","saves":{}}',
        b"",
    ),
    (
        ss.Metric(name="m", value=math.nan, time=1.5, step=7),
        7,
        b'{"name":"m","value":NaN,"time":1.5,"attempt":0,"mode":"train","step":7,'
        b'"role":"","rank":null}',
        b"",
    ),
    (
        Checkpoint(rule_worker="rules", position=5, state="{}"),
        8,
        b'{"lane":"rules","position":5,"state":"{}","earlier":null}',
        b"",
    ),
    (
        CommitMarker(
            metadata=CommitMetadata(cursors={"rules": 5}, ended_at=6),
            delta=DELTA,
            pieces=[Piece("p", shard=1, size=96, min_step=2, max_step=3, least_world=2048)],
        ),
        9,
        b'{"ledger":{"merge":null,"incidents":null,"cursors":{"rules":5},"origin":0,"ended_at":6,'
        b'"holder":"","closed":false},"news":{"attempts":[],"known":1,"joined":[],"through":[5],'
        b'"beyond":{"0":[7]},"ended":{"0":9.5},"offered":[7]},"pieces":[{"name":"p","shard":1,'
        b'"size":96,"min_step":2,"max_step":3,"least_world":2048}]}',
        b"",
    ),
]


def stored(code, head, body, position=42):
    return struct.pack("<IIQQ", code, len(head), len(body), position) + head + body


def read(data):
    return log_format.read_entries(memoryview(data))


@pytest.mark.parametrize("golden", GOLDEN, ids=lambda golden: type(golden[0]).__name__)
def test_stored_bytes_keep_their_meaning(golden):
    item, *parts = golden
    [entry] = read(stored(*parts))
    assert (entry.position, entry.kind) == (42, type(item))
    assert repr(entry.read()) == repr(item)  # NaN is equal to nothing
    assert getattr(entry.read(), "data", None) == getattr(item, "data", None)

    written = log_format.encode(item, 42).data
    code, head, body = parts
    if item is STEP:  # MessagePack has several ways to write one map, and LZ4 to compress
        body_start = 24 + struct.unpack_from("<I", written, 4)[0]
        head, body = written[24:body_start], written[body_start:]
        assert pa.decompress(body, len(ROW_BYTES), "lz4", asbytes=True) == ROW_BYTES
        assert repr(msgspec.msgpack.decode(head)) == repr(STORED_STEP)
    assert written == stored(code, head, body)


def test_formats_1_and_2_have_one_code_for_checkpoints_and_commit_markers():
    """The released runs have entries of every other kind."""
    texts = b'{"lane":"rules","position":5,"state":"ledger"}', b'{"ledger":{"closed":true}}'
    data = b"".join(b"SMDS\1\x16\0\0" + struct.pack("<IIQ", len(t), 0, 6) + t for t in texts)
    assert [entry.read() for entry in old_formats.read_entries("a.log", memoryview(data))] == [
        Checkpoint(rule_worker="rules", position=5, state="ledger"),
        CommitMarker(metadata=CommitMetadata(closed=True)),
    ]


def test_the_layout_of_rows_in_memory_and_numpys_numbers_do_not_show():
    rows = np.arange(36.0).reshape(3, 12)
    usual = dataclasses.replace(STEP, counts=np.array([3]), rows=rows)
    reports = [REPORT._replace(rank=np.int64(3), start=np.float64(10.5))]
    odd = dataclasses.replace(usual, reports=reports, rows=np.asfortranarray(rows))
    assert log_format.encode(odd, 0).data == log_format.encode(usual, 0).data


def test_rows_are_stored_by_column_and_a_shards_part_of_a_step_names_the_missing_ranks():
    rows = np.arange(24.0).reshape(2, 12)
    head = msgspec.msgpack.encode(STORED_STEP | {"counts": [2], "missing": "0-1"})
    [entry] = read(stored(2, head, pa.compress(rows.T.tobytes(), "lz4", asbytes=True)))
    assert entry.read().rows.tolist() == rows.tolist() and entry.read().missing == "0-1"


def test_a_step_may_have_no_rows():
    empty = dataclasses.replace(STEP, counts=np.array([0]), rows=np.empty((0, 12)))
    [entry] = read(log_format.encode(empty, 0).data)
    assert entry.read().rows.shape == (0, 12)


@pytest.mark.parametrize("rest", [stored(99, b"{}", b""), stored(7, b"{}", b"")[:-1], b"\x07"])
def test_a_segment_that_is_not_all_known_entries_is_named_as_damaged(tmp_path, rest):
    storage = LocalStorage(str(tmp_path))
    writer.prepare(storage, [], resume=False)
    entry = log_format.encode(ss.Event(kind="note", time=1.5), 0)
    writer.Writer(storage).commit([entry], 1, CommitMetadata())
    assert len(ss.open_run(tmp_path).events()) == 1

    [segment] = layout.segments(storage)
    storage.put(segment.name, layout.with_checksum(entry.data, rest))
    with pytest.warns(UserWarning, match="damaged.*can't read"):
        assert ss.open_run(tmp_path).events() == []
