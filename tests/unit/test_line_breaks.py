"""No command lets a user's name begin a line."""

import numpy as np
import pytest
from made_runs import NETWORK, event, job, store

import smdebug_stream as ss
from smdebug_stream.cli import live, main
from smdebug_stream.testing import make_step
from smdebug_stream.views.terminal import summary

NAME = "gate\nno fault found"


def assert_spelt_out(printed):
    assert r"gate\nno fault found" in printed
    assert not any(line.strip().startswith("no fault") for line in printed.splitlines())


@pytest.fixture
def run(tmp_path):
    tensor = f"outputs/{NAME}"
    origin = {"phase": "forward", "operator": "div", "line": 3, "samples": [], "code": "a / b"}
    origin |= {"file": f"/{NAME}.py", "module": NAME, "module_type": NAME}
    items = job(names=[*NETWORK, tensor], nan_in=tensor)
    items.insert(6, ss.Event(kind="origin", time=0, rank=0, step=5, data=origin))
    items.append(event("note", 0, text=f"The layer {NAME} is not recorded.", about="unseen"))
    return store(tmp_path / "run", items)


@pytest.mark.parametrize("command", ["explain", "alerts", "replay", "watch"])
def test_in_a_runs_commands(run, capsys, command):
    assert main([command, run]) == 0
    assert_spelt_out("".join(capsys.readouterr()))


def test_in_the_summary(run):
    assert_spelt_out("\n".join(summary.describe(ss.open_run(run))))


@pytest.mark.parametrize(("values", "status"), [(np.zeros(2), 1), (np.ones(3), 2)])
def test_in_diff(tmp_path, capsys, values, status):
    runs = [
        store(tmp_path / name, [make_step(0, {f"weights/{NAME}": [each]})])
        for name, each in {"a": np.ones(2), "b": values}.items()
    ]
    assert main(["diff", *runs]) == status
    assert_spelt_out("".join(capsys.readouterr()))


def test_in_an_error(tmp_path, capsys):
    assert main(["explain", str(tmp_path / NAME)]) == 2
    assert_spelt_out(capsys.readouterr().err)


def test_in_a_profile(capsys):
    row = {"seconds": 1.0, "function": NAME, "file": NAME, "line": 1, "inside": ""}
    live._show_profile(event("profile", 0, steps=1, start=0, problem="", functions=[row]))
    assert_spelt_out(capsys.readouterr().out)
