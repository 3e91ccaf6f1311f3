"""Ranks whose collectives return at once, as NCCL's do, and that wait in some later line."""

import pytest

from smdebug_stream import Event, operators
from smdebug_stream.testing import make_step, run_rules

IN_ITEM = {"phase": "input", "cpu": 1.0, "stack": ["train.py:30 in main"]}
LOADING = {"phase": "input", "cpu": 0.0, "stack": ["train.py:5 in load"]}
SAVING = LOADING | {"stack": ["train.py:40 in save_checkpoint"]}


def pending(beat=IN_ITEM, **fields):
    call = {"group": "0", "number": 7, "kind": "all_reduce", "size": 1, "line": "train.py:20 in f"}
    return beat | {"collective": call | {"timeout": 600, "deadline": 600} | fields}


def said(rule, beats, idle, step_seconds=0.1):
    steps = [make_step(i, phases={"forward": [step_seconds] * len(beats)}) for i in range(3)]
    events = [
        Event(kind="heartbeat", time=1000, rank=rank, step=3, data=beat | {"idle": idle - 2})
        for rank, beat in enumerate(beats)
    ]
    tick = Event(kind="tick", time=1002, data={"idle": idle})
    return [alert.message.splitlines() for alert in run_rules(rule, [*steps, *events, tick])]


def test_the_rank_that_has_not_begun_the_collective_is_blamed():
    assert said(operators.Hang(), [pending(), LOADING, pending()], 31) == [
        [
            "the job hangs at step 3: rank 1 is stuck in input",
            "no progress for 31 s; waiting in all_reduce at train.py:20 in f: ranks 0, 2;"
            " it times out in 569 s",
            "It is at train.py:5 in load.",
        ]
    ]


def test_ranks_that_all_spin_in_one_collective_are_not_at_work():
    [[verdict, _, advice]] = said(operators.Hang(), [pending(), pending()], 31)
    assert verdict == "the job hangs at step 3: every rank waits in all_reduce of 1 value"
    assert advice.endswith("a broken network. It is at train.py:20 in f.")


def test_a_device_that_has_not_come_to_its_collective_is_blamed():
    beats = [pending(IN_ITEM | {"phase": phase}, line="") for phase in ("sync", "forward")]
    [[verdict, *_]] = said(operators.Hang(), beats, 31)
    assert verdict == "the job hangs at step 3: rank 1 is stuck in forward"


@pytest.mark.parametrize("rule", [operators.StepMismatch(), operators.Hang()])
def test_a_mismatch_names_the_line_of_the_call(rule):
    in_sync = IN_ITEM | {"phase": "sync"}
    [lines] = said(rule, [pending(in_sync, size=99, line=""), pending(in_sync)], 31)
    assert "rank 1 " in lines[0] and lines[2].endswith("at train.py:20 in f.")
    assert (
        lines[1].count("rank 1 in all_reduce of 1 value; rank 0 in the gradients' all_reduce") == 1
    )


@pytest.mark.parametrize(
    ("timeout", "deadline", "step_seconds", "quiet_at", "hangs_at"),
    [
        (600, 600, 0.1, 530, 541),
        (120, 120, 0.1, 105, 109),
        (10, 10, 0.1, 6, 7),
        (600, 600, 200, 530, 541),
        (600, 900, 200, 830, 841),
        (0, 0, 0.1, 530, 541),
    ],
    ids=["NCCL's", "shorter", "short", "long steps", "begun late", "not known"],
)
def test_a_hang_is_told_before_the_process_group_times_out(
    timeout, deadline, step_seconds, quiet_at, hangs_at
):
    beats = [SAVING, pending(timeout=timeout, deadline=deadline)]
    assert said(operators.Hang(), beats, quiet_at, step_seconds) == []
    [[verdict, *_]] = said(operators.Hang(), beats, hangs_at, step_seconds)
    assert verdict == "the job hangs at step 3: rank 0 is stuck in input"
