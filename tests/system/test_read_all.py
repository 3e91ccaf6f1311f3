"""After an alert, or when a rule asks, the bus has all ranks read every tensor for a while."""

import pytest
from support import close_all, wait_until

from smdebug_stream.bus.control.evidence import ReadAllSchedule
from smdebug_stream.protocol.messages import ReadAll

RULES = """
import smdebug_stream as ss

class Asks(ss.Operator):
    def on_step(self, step):
        if step.step == 1:
            yield self.alert(step, "only a note", severity="info")
        if step.step in (3, 4):
            self.read_everything()

class Warns(ss.Operator):
    def on_step(self, step):
        if step.step in (6, 8):
            yield self.alert(step, "a problem")
"""


@pytest.mark.parametrize("shards", [1, 2])
def test_all_ranks_are_told_the_same_steps(bus, tmp_path, shards):
    (tmp_path / "rules.py").write_text(RULES)
    running, heard = bus(rules=[tmp_path / "rules.py"], shards=shards), [[], []]
    ranks = [running.rank(rank, 2, on_command=heard[rank].append) for rank in range(2)]

    def windows():
        return [[each for each in own if isinstance(each, ReadAll)] for own in heard]

    for steps, expected in ((range(5), 1), (range(5, 10), 2)):
        for step in steps:
            for rank in ranks:
                rank.step(step)
        wait_until(lambda expected=expected: min(map(len, windows())) >= expected)
    close_all(ranks)
    running.finish()
    (asked, warned), of_the_other = windows()
    assert [asked, warned] == of_the_other
    assert asked.step > 3 and warned.step > 6 and asked.steps == warned.steps == 64


def test_a_rule_that_keeps_asking_backs_off_until_it_has_been_quiet():
    schedule = ReadAllSchedule(attempt=0)
    granted = [step for step in range(9000) if schedule.grant("flaps", step)]
    assert granted == [0, 128, 384, 896, 1920, 3968, 6016, 8064]
    assert schedule.grant("another", 9000)
    again = [step for step in range(20_000, 20_400) if schedule.grant("flaps", step)]
    assert again == [20_000, 20_128, 20_384]
