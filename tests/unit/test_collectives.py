"""Reading the Flight Recorder. The entries have the fields that torch's FlightRecorder writes."""

import time

import pytest
import torch

from smdebug_stream.pytorch.record import collectives
from smdebug_stream.rank.lifecycle import heartbeat

TORCH = torch.__path__[0]
C10D = {"name": "all_reduce", "filename": f"{TORCH}/distributed/distributed_c10d.py", "line": 9}
ENGINE = {"name": "_engine_run_backward", "filename": f"{TORCH}/autograd/graph.py", "line": 9}
LIBRARY = {"name": "reduce", "filename": "/env/site-packages/accelerate/utils.py", "line": 9}
SCRIPT = {"name": "main", "filename": "train.py", "line": 20}


def entry(number, name="nccl:all_reduce", **fields):
    return {
        "process_group": ("0", "default_pg"),
        "collective_seq_id": number,
        "profiling_name": name,
        "time_created_ns": time.time_ns() - (100 - number) * 10**9,
        "input_sizes": [[2, 3]],
        "state": "scheduled",
        "retired": False,
        "timeout_ms": 600_000,
        "is_p2p": False,
        "frames": [C10D, LIBRARY, SCRIPT],
    } | fields


def test_a_collective_has_its_line_and_its_deadline():
    found = collectives.oldest_pending([entry(0)], idle=70)
    assert (found.kind, found.size, found.line) == ("all_reduce", 6, "train.py:20 in main")
    assert (found.timeout, found.deadline) == (600, pytest.approx(570, abs=10))


@pytest.mark.parametrize("frames", [[], [C10D], [C10D, ENGINE, SCRIPT]])
def test_one_that_a_backward_pass_began_has_no_line(frames):
    assert collectives.oldest_pending([entry(0, frames=frames)], idle=0).line == ""


@pytest.mark.parametrize(
    ("entries", "number"),
    [
        ([entry(1, retired=True), entry(2), entry(3)], 2),
        ([entry(1, state="completed"), entry(2, state="started")], 2),
        ([entry(1), entry(1, "nccl:coalesced", retired=True)], None),
        ([entry(1), entry(2, process_group=("1", ""), retired=True)], 1),
        ([entry(1, "gloo:barrier"), entry(2, "gloo:all_reduce", retired=True)], 1),
        ([entry(1, "nccl:recv 0<-1", is_p2p=True)], None),
    ],
    ids=["retired", "completed", "coalesced", "another group", "Gloo's overtake", "point to point"],
)
def test_which_one_is_pending(entries, number):
    found = collectives.oldest_pending(entries, idle=0)
    assert (found and found.number) == number


@pytest.mark.parametrize(("step", "seconds"), [(0, 2), (5, 20)])
def test_a_long_pause_does_not_put_off_the_search_for_long(monkeypatch, step, seconds):
    clock = iter(range(1000))
    monkeypatch.setattr(heartbeat, "monotonic", lambda: next(clock))
    source = heartbeat.HeartbeatSource()
    source.pending_collective = lambda idle: idle
    for _ in range(500):
        source.read(step)
    source.progress()
    looked_at = [source.read(step + 1).collective for _ in range(25)]
    assert next(filter(None, looked_at)) == seconds
