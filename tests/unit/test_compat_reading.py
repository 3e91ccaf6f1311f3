"""The parts of smdebug's API that need no job: the index, reductions and `action_str`."""

import numpy as np
import pytest

from smdebug_stream import Event, ReductionConfig, modes
from smdebug_stream.compat.config import reductions
from smdebug_stream.compat.rules.rule import parse_actions
from smdebug_stream.compat.saving.index import SAVED, Index
from smdebug_stream.exceptions import SMDebugValueError


def index_of(workers):
    index = Index()
    index.add(Event(kind=SAVED, time=0, data={"collections": {}, "workers": workers}))
    return index


def part(step, name, rank=0, attempt=0, **main):
    """Given `parts`, it is a step's main part. Without, it is a large tensor."""
    data = {
        "step": step,
        "mode": "TRAIN",
        "mode_step": step,
        "key": ["train", step, 0],
        "scheduled": True,
        "tensors": {name: {"shape": [1]}},
    }
    return Event(kind=SAVED, time=0, rank=rank, attempt=attempt, data=data | main)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 0, 1)])
def test_a_step_is_settled_once_every_part_of_every_worker_has_come(order):
    parts = [part(3, "small", parts=2), part(3, "large"), part(3, "small", rank=1, parts=1)]
    index = index_of(workers=2)
    settled = []
    for position in order:
        index.add(parts[position])
        settled.append(index.settled(3))
    assert settled == [False, False, True]
    assert index.settled(2) and not index.settled(4)


def test_a_repeated_step_is_that_of_the_last_attempt():
    index = index_of(workers=1)
    for attempt, name in (0, "first"), (1, "second"), (0, "late"):
        index.add(part(5, name, attempt=attempt, parts=1))
    assert index.names_in(modes.TRAIN) == index.names_in(modes.GLOBAL) == ["second"]


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("name", reductions.REDUCTIONS + reductions.NORMS)
def test_a_reduction_in_slices_equals_numpys(monkeypatch, name, absolute):
    monkeypatch.setattr(reductions, "SLICE", 5)
    value = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
    flat = value.astype(float).ravel()
    other_names = {"variance": np.var, "l1": lambda x: np.abs(x).sum(), "l2": np.linalg.norm}
    function = other_names.get(name) or getattr(np, name)
    expected = function(np.abs(flat) if absolute else flat)
    operation = f"abs_{name}" if absolute else name
    assert reductions.reduce(value, operation) == pytest.approx(expected, rel=1e-12)


def test_reductions_are_read_as_smdebug_spells_them():
    config = ReductionConfig.from_dict({"reductions": "Mean, abs_max,l2_norm, abs_l1_norm,"})
    assert config == ReductionConfig(["mean"], ["max"], ["l2"], ["l1"])
    assert ReductionConfig.from_json(config.to_json()) == config


def test_an_action_str_gives_its_actions_or_says_what_is_known():
    [action] = parse_actions('{"Name": "SMS", "Endpoint": "+15555550100"}')
    assert action.phone == "+15555550100"
    assert parse_actions(" ") == []
    with pytest.raises(SMDebugValueError, match="stoptraining, email, sms"):
        parse_actions('[{"name": "page"}]')
