"""The summary lists a rule as passed only for what it could check."""

import numpy as np
import pytest
from made_runs import event, job, store

import smdebug_stream as ss
from smdebug_stream import Signals
from smdebug_stream.testing import make_step
from smdebug_stream.views.terminal import summary

TWO_CLAIMS = "two processes claim rank 0. Start them with torchrun"
RELU = {"outputs/a": {"module_type": "ReLU"}}


def listed(path, items):
    """The line of the rules that passed, and that of those that were checked in part."""
    lines = summary.describe(ss.open_run(store(path, items)))
    return [
        next((line for line in lines if line.startswith(start)), "")
        for start in ("passed:", "checked only in part:")
    ]


def training(steps=12, output=1.0, still=(), nan_from=np.inf):
    items = [event("join", 0, world=1, host="here")]
    for i in range(steps):
        tensors = {f"weights/{name}": [1.0 if name in still else 1.0 + i] for name in "vw"}
        tensors |= {"gradients/v": [1.0], "gradients/w": [1.0], "inputs/0": [i]}
        tensors |= {"outputs/a": [output], "losses/loss": [np.nan if i >= nan_from else 1.0]}
        signals = [Signals(kept_gradients=False, learning_rates=(0.1,))]
        items.append(make_step(i, tensors, info=RELU, signals=signals))
    return [*items, event("exit", 0, how="finished")]


def note(text):
    return event("note", 0, text=text, about="unseen")


def test_a_job_that_was_seen_whole_passes(tmp_path):
    passed, in_part = listed(tmp_path, training())
    assert not in_part
    assert all(rule in passed for rule in ("dead_relu", "stale_gradients", "unchanged_tensor"))


@pytest.mark.parametrize(
    "items",
    [
        [*training(), event("fault", where="joining", error=TWO_CLAIMS)],
        [*training(), event("dropped", 0, frames=3)],
        [*training(), event("fault", 0, where="sending", error="?")],
        [*training(), note("Steps inside a CUDA graph are not recorded.")],
        [*training(), note("Models made after the first 50 optimizers are not recorded.")],
        job(2)[:-1],
    ],
    ids=["a process", "frames", "an error", "a CUDA graph", "models", "a rank's end"],
)
def test_no_rule_passes_where_steps_were_lost(tmp_path, items):
    passed, in_part = listed(tmp_path, items)
    assert not passed and "non_finite" in in_part and "unchanged_tensor" in in_part


@pytest.mark.parametrize(
    ("items", "rule"),
    [
        ([*training(), event("other_optimizers", 0, unstepped=[])], "stale_gradients"),
        ([*training(), note("Layer outputs inside TorchScript are not recorded.")], "dead_relu"),
        (training(output=0.0), "dead_relu"),
        (training(still="v"), "unchanged_tensor"),
        (training(60, still="v"), "unchanged_tensor"),
    ],
    ids=["a second optimizer", "hidden layers", "dead too briefly", "still briefly", "still"],
)
def test_a_rule_that_could_not_check_it_all_is_listed_apart(tmp_path, items, rule):
    passed, in_part = listed(tmp_path, items)
    assert rule in in_part and rule not in passed and "learning_rate" in passed


def test_a_rule_whose_finding_was_an_effect_has_not_passed(tmp_path):
    items = training(40, output=0.0, nan_from=0)
    lines = summary.describe(ss.open_run(store(tmp_path, items)))
    assert [line for line in lines[:-1] if "dead_relu" in line] == [
        "found only effects of an incident: dead_relu"
    ]
