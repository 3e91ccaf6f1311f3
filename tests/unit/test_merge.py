"""The merge as a list in and a list out."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from merging import Merging

from smdebug_stream.bus.ingest import step_buffer
from smdebug_stream.bus.merge.members import JoinRefused
from smdebug_stream.events import rows as R
from smdebug_stream.events.records import Event, Report, StepRecord
from smdebug_stream.protocol.frames import EventFrame, StepFrame
from smdebug_stream.protocol.messages import Identity


def who(rank, world=2, **more):
    return Identity(
        **{"incarnation": f"p{rank}", "rank": rank, "world": world, "host": "a", **more}
    )


def frame(rank, seq, step, mode="train", batch=0, follows=False):
    rows = np.full((1, R.WIDTH), float(1000 * rank + seq))
    return StepFrame(
        seq=seq, mode=mode, step=step, batch=batch, follows=follows, report=Report(rank), rows=rows
    )


def goodbye(seq, time=1.0):
    return EventFrame(seq=seq, kind="exit", time=time, data={})


def joined(world=2):
    merge = Merging()
    for rank in range(world):
        merge.join(who(rank, world))
    return merge


def brief(records):
    steps = (record for record in records if isinstance(record, StepRecord))
    return [
        (r.key.mode, r.key.step, r.key.batch, r.part, tuple(report.rank for report in r.reports))
        for r in steps
    ]


def contents(records):
    steps = [record for record in records if isinstance(record, StepRecord)]
    return sorted(zip(brief(steps), (record.rows[:, 0].tolist() for record in steps), strict=True))


def wait(merge, seconds, since=0):
    return [record for now in range(since, since + seconds + 1) for record in merge.advance(now)]


@st.composite
def jobs(draw):
    """Each rank's frames: unequal evaluation, values saved after steps, and unequal ends."""
    streams = []
    for rank in range(draw(st.integers(1, 4))):
        keys = []
        for step in range(draw(st.integers(0, 6))):
            keys += [
                (step, mode, batch, False)
                for mode in ("eval", "predict")
                for batch in range(draw(st.integers(0, 2)))
            ]
            keys += [(step, "train", 0, False), *[(step, "train", 0, True)] * draw(st.booleans())]
        streams.append(
            [*(frame(rank, seq, *key) for seq, key in enumerate(keys, 1)), goodbye(len(keys) + 1)]
        )
    return streams


def in_rank_order(streams):
    merge = joined(len(streams))
    return [
        record
        for rank, frames in enumerate(streams)
        for f in frames
        for record in merge.offer(f"p{rank}", f)
    ]


@given(jobs(), st.integers(0, 2**32), st.booleans())
def test_any_interleaving_duplication_and_crash_gives_the_same_steps(streams, seed, crashes):
    rng, merge, cursors, records = random.Random(seed), joined(len(streams)), [0] * len(streams), []
    while unsent := [rank for rank, frames in enumerate(streams) if cursors[rank] < len(frames)]:
        rank = rng.choice(unsent)
        records += merge.offer(f"p{rank}", streams[rank][cursors[rank]])
        cursors[rank] += 1
        if (
            rng.random() < 0.1
        ):  # a reconnect: all that was not acknowledged, and maybe more, comes again
            cursors[rank] = rng.randint(0, merge.members[f"p{rank}"].through)
        if crashes and rng.random() < 0.05:
            merge = merge.restarted()
            cursors = [merge.members[f"p{r}"].through for r in range(len(streams))]
            cursors = [
                min(cursor, len(frames) - 1)
                for cursor, frames in zip(cursors, streams, strict=True)
            ]
    assert contents(records) == contents(in_rank_order(streams))
    assert sum(isinstance(record, Event) for record in records) == len(streams)
    for mode in ("train", "eval", "predict"):
        order = [key[1:3] for key in brief(records) if key[0] == mode and key[3] == "main"]
        assert order == sorted(set(order))
    assert [merge.members[f"p{rank}"].through for rank in range(len(streams))] == list(
        map(len, streams)
    )


def test_a_step_closes_with_its_last_rank():
    merge = joined()
    assert merge.offer("p0", frame(0, 1, 0)) == []
    assert brief(merge.offer("p1", frame(1, 1, 0))) == [("train", 0, 0, "main", (0, 1))]


def test_evaluation_on_one_rank_holds_nothing_up():
    merge = joined()
    for seq, made in enumerate([(0, "eval", 0), (0, "eval", 1), (0, "train")], 1):
        merge.offer("p0", frame(0, seq, *made))
    assert [key[0] for key in brief(merge.offer("p1", frame(1, 1, 0)))] == ["eval", "eval", "train"]


def test_a_deadline_closes_a_step_and_late_data_never_reopens_it():
    merge = joined()
    merge.offer("p0", frame(0, 1, 0))
    assert wait(merge, 29) == []
    assert brief(wait(merge, 1, since=29)) == [("train", 0, 0, "main", (0,))]
    assert brief(merge.offer("p0", frame(0, 2, 1))) == [("train", 1, 0, "main", (0,))]
    assert brief(merge.offer("p1", frame(1, 1, 0))) == [("train", 0, 0, "late", (1,))]
    assert merge.offer("p1", frame(1, 2, 2)) == []
    assert brief(merge.offer("p0", frame(0, 3, 2))) == [("train", 2, 0, "main", (0, 1))]


def test_deadlines_wait_while_the_bus_is_frozen():
    merge = joined()
    merge.offer("p0", frame(0, 1, 0))
    assert merge.advance(0) + merge.advance(900) == []


def test_the_byte_cap_closes_the_oldest_steps(monkeypatch):
    monkeypatch.setattr(step_buffer, "BYTE_CAP", 3 * 8 * R.WIDTH)
    merge = joined()
    closed = [record for step in range(5) for record in merge.offer("p0", frame(0, step + 1, step))]
    assert [key[1] for key in brief(closed)] == [0, 1]


def test_restarts_become_attempts():
    merge = joined()
    later = [
        who(1, incarnation="b1", generation="1"),
        who(0, incarnation="b0", generation="0", host="other"),
        who(2, 3, incarnation="c2", generation="1"),
        who(0, 3, incarnation="c0", generation="1"),
    ]
    assert [merge.join(identity)[0].attempt for identity in later] == [1, 1, 2, 2]


def test_a_restart_does_not_fill_a_gap_in_an_attempt_that_is_over():
    merge = Merging()
    merge.join(who(0))
    merge.offer("p0", goodbye(1, time=10.0))
    assert merge.join(who(1, host="other", started=15.0))[0].attempt == 1


def test_two_live_processes_with_one_rank_are_refused():
    with pytest.raises(JoinRefused, match="two processes claim rank 0"):
        joined().join(who(0, incarnation="twin", host="other"), connected={"p0"})
