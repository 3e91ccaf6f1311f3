"""A rank is not blamed for the time that the monitor takes on it."""

from dataclasses import replace

import pytest
from smdebug_stream.operators import Straggler

from smdebug_stream import Step
from smdebug_stream.testing import make_step, run_rules


def steps(loading, ours):
    for number in range(20):
        phases = {"input": [0.01, 0.01 + loading], "sync": [0.001 + loading + ours, 0.001]}
        step = make_step(number, phases=phases)
        first, second = step._record.reports
        second = second._replace(cost=ours, duration=first.duration)
        yield Step(replace(step._record, reports=[first, second]), step._catalog)


@pytest.mark.parametrize(("loading", "blamed"), [(0, []), (0.04, [((1,), "input")])])
def test_straggler(loading, blamed):
    alerts = run_rules(Straggler(), steps(loading, ours=0.05))
    assert [(alert.ranks, alert.phase) for alert in alerts] == blamed
