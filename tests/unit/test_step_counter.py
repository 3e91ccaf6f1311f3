"""Which optimizer ends a step, and how blocks are numbered."""

import pytest

from smdebug_stream.rank.step.step_counter import StepCounter


class Optimizer:
    pass


def ends_of(turns, **options):
    """Each letter is a step of that optimizer. Those that end a training step come back upper."""
    takeovers = []
    counter = StepCounter(lambda: takeovers.append(counter.step))
    ends = ""
    for optimizer in turns:
        if counter.optimizer_stepped(optimizer, **options):
            counter.advance()
            ends += optimizer.upper()
        else:
            ends += optimizer
    return ends, takeovers


@pytest.mark.parametrize(
    ("turns", "options", "ends", "takeovers"),
    [
        ("ababbbbb", {}, "AbAbbbbb", []),
        ("abbabbbb", {"max_idle_steps": 3}, "AbbAbbBB", [2]),
        ("ababbb", {"replaces": lambda new, old: True}, "AbAbBB", [2]),
        ("abbb", {"replaces": lambda new, old: False}, "Abbb", []),
    ],
)
def test_one_optimizer_counts_until_another_takes_over(turns, options, ends, takeovers):
    assert ends_of(turns, **options) == (ends, takeovers)


def test_an_optimizer_that_is_garbage_gives_way_at_once():
    counter, first, second = StepCounter(), Optimizer(), Optimizer()
    counter.choose(first)
    assert not counter.may_count(second)
    del first
    assert counter.optimizer_stepped(second)
    assert counter.optimizer is second


@pytest.mark.parametrize(("turns", "ends"), [("bab", [1, 0, 1]), ("aba", [1, 0, 1])])
def test_when_another_is_expected_the_first_to_step_counts(turns, ends):
    takeovers = []
    counter = StepCounter(lambda: takeovers.append(counter.optimizer))
    counter.choose("a")
    counter.advance()
    counter.expect_another()
    assert counter.may_count("a") and counter.may_count("b")
    assert [counter.optimizer_stepped(optimizer) for optimizer in turns] == ends
    assert takeovers == (["b"] if turns[0] == "b" else [])


def test_batches_start_again_at_each_step_and_serials_include_a_jump():
    counter = StepCounter()
    assert [counter.next_batch(mode) for mode in ("eval", "eval", "predict")] == [0, 1, 0]
    assert counter.next_serial() == 0
    counter.advance()
    counter.jump_to(100)
    assert (counter.step, counter.next_batch("eval"), counter.next_serial()) == (100, 0, 100)
