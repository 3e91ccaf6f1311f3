"""The promise-and-commit protocol, with threads for ranks and a barrier for their all-reduce."""

import random
import threading
import time

import pytest

from smdebug_stream.bus.control.stop_round import StopRound
from smdebug_stream.protocol.messages import PrepareStop, StopAt, StopJob
from smdebug_stream.rank.lifecycle.stopping import StepGate


def begin_round(ranks):
    """The round, the commands that it sends, and the data of its events."""
    mail, events = [], []
    stop = StopRound(lambda *letter: mail.append(letter[:2]), lambda _, data: events.append(data))
    stop.begin(StopJob(reason="test", grace=60, force=False), {"": ranks})
    return stop, mail, events


@pytest.mark.parametrize("seed", range(20))
def test_ranks_stop_at_the_same_step_however_the_messages_are_delayed(seed):
    rng = random.Random(seed)
    gates = [StepGate() for _ in range(4)]
    barrier = threading.Barrier(4)
    stopped = []

    def train(gate, pauses):
        for step in range(10**6):
            barrier.wait(20)
            time.sleep(pauses.random() / 2000)
            if gate.is_due(step):
                return stopped.append(step)

    threads = [
        threading.Thread(target=train, args=(gate, random.Random(rng.random()))) for gate in gates
    ]
    for thread in threads:
        thread.start()
    stop, mail, events = begin_round({0, 1, 2, 3})
    while mail:
        time.sleep(rng.random() / 200)
        rank, command = mail.pop(rng.randrange(len(mail)))
        if isinstance(command, PrepareStop):
            stop.promise(rank, gates[rank].promise())
        else:
            gates[rank].commit(command.step)
    for thread in threads:
        thread.join(30)
    assert stopped == [events[0]["step"]] * 4


def test_a_rank_that_does_not_answer_calls_the_stop_off():
    stop, mail, events = begin_round({0, 1})
    stop.promise(0, 5)
    for _ in range(10):
        stop.tick()
    assert [(event["step"], event["force"]) for event in events] == [(None, True)]
    assert (0, StopAt(step=None, reason="test")) in mail


def test_a_job_whose_ranks_have_left_gets_its_grace():
    _, _, [event] = begin_round(set())
    assert (event["force"], event["grace"]) == (False, 60)


@pytest.mark.parametrize("from_the_bus", [5, None])
def test_a_stop_that_the_rank_decided_on_is_not_moved_or_called_off(from_the_bus):
    gate = StepGate()
    gate.decide(4, "too many skips")
    gate.promise()
    gate.commit(from_the_bus, "skip_limit at step 4")
    assert gate.is_due(4) and not gate.has_timed_out and gate.reason == "too many skips"
