"""Layers' outputs inside torch.compile, with the real Inductor."""

import os
import runpy
import subprocess
import types

import pytest
from support import JOBS, THREADS, alarms, assert_statistics, python

import smdebug_stream as ss
from smdebug_stream.pytorch.compile import inductor

job = runpy.run_path(str(JOBS / "compiled.py"))
IN_A_BLOCK = ("norm", "up", "act", "down")


def outputs_in_eager(net, x):
    found = {}
    for name, module in net.named_modules():
        module.register_forward_hook(lambda _, __, y, name=name: found.update({name: y.detach()}))
    net(x)
    return found


def test_cached_code_that_looks_for_its_probe_in_another_module_is_not_reused():
    key = types.SimpleNamespace()
    inductor._with_names(lambda *_: None)(key, None)
    assert inductor.__name__ in inductor._FIND_PROBE and inductor.__name__ in key.smdebug_stream


@pytest.mark.timeout(900)
def test_outputs_have_their_layers_names_and_the_bits_stay_the_same(tmp_path):
    def digests(*arguments):
        command = python("compiled.py", *arguments)
        return subprocess.check_output(command, env=os.environ | THREADS, text=True)

    assert digests(tmp_path) == digests()  # in this order, the plain job meets our cached code

    def first_step(name):
        run = ss.open_run(tmp_path / name)
        steps = list(run.steps())
        assert alarms(run) == run.events("fault") == [] and len(steps) == 4
        assert len({tuple(step.select("outputs/*").names) for step in steps}) == 1
        notes = [event.data["text"] for event in run.events("note")]
        assert not [note for note in notes if "output" in note or "ReLU" in note]
        return steps[0]

    eager = outputs_in_eager(job["Net"](), job["batch"](0))
    inner = [f"blocks.{block}.{name}" for block in "01" for name in IN_A_BLOCK]
    for setup, tolerance in ("whole", 1e-5), ("blocks_in_bfloat16", 0.02):
        step = first_step(setup)
        seen = [name.removeprefix("outputs/") for name in step.select("outputs/blocks.*").names]
        casts = ("blocks.0.norm", "blocks.1.norm") if "bfloat16" in setup else ()
        assert [name for name in seen if name in inner] == [n for n in inner if n not in casts]
        for name in seen:
            assert step[f"outputs/{name}"].count == eager[name].numel()
            norm = eager[name].norm().item()
            assert step[f"outputs/{name}"].l2 == pytest.approx(norm, rel=tolerance), name

    for setup in "convolutions", "renamed":
        net, _ = job[setup]()
        step = first_step(setup)
        eager = outputs_in_eager(net, job["batch"](0, 2, 2, 8, 8))
        names = [name for name, _ in net.named_children()]
        assert list(step.select("outputs/*").names) == [f"outputs/{name}" for name in names]
        for name in names:
            assert_statistics(step[f"outputs/{name}"], eager[name].numpy(), name, rel=1e-3)
