"""The Triton kernel, with no GPU. It can't be loaded in a process that may have TensorFlow."""

import json
import os
import subprocess
import sys
from types import ModuleType

import pytest
from support import ROOT, alarms, run_job, with_packages_of

import smdebug_stream as ss
from smdebug_stream.rank.kernels import SWITCH, load_triton

INTERPRETED = {SWITCH: "triton", "TRITON_INTERPRET": "1"}
JOB = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 3, bias=False), torch.nn.Tanh())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(2):
    model(torch.randn(5, 4)).sum().backward()
    optimizer.step()
print(model[0].weight.tolist())
"""


def output_of(*arguments, cwd=ROOT, **variables):
    result = subprocess.run(
        [sys.executable, "-m", *arguments],
        env=os.environ | with_packages_of("triton") | variables,
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_under_the_interpreter_it_agrees_with_an_independent_calculation():
    assert " passed" in output_of("pytest", "tests/with_triton/interpreted.py", **INTERPRETED)


def test_it_builds_for_three_generations_of_gpu():
    assert " passed" in output_of("pytest", "tests/with_triton/built.py")


def test_a_step_of_llama_takes_few_launches_and_reads_each_byte_once():
    counts = json.loads(output_of("benchmarks.launches", "counts", **INTERPRETED))
    assert counts["tensors"] > 850 and counts["bytes_measured"] > 25e9
    assert counts["launches"] <= 500
    assert counts["bytes_moved"] <= 1.1 * counts["bytes_measured"]


def test_a_job_is_the_same_with_the_kernel_and_with_one_that_cannot_run(tmp_path):
    command = [sys.executable, "-c", JOB]
    working = run_job(tmp_path / "a", command, env=with_packages_of("triton") | INTERPRETED)
    broken = run_job(tmp_path / "b", command, env=with_packages_of("triton") | {SWITCH: "triton"})
    assert working.stdout == broken.stdout != ""
    assert "Triton" not in working.stderr
    assert "monitor: The Triton kernel can't be used" in broken.stderr

    runs = [ss.open_run(tmp_path / name) for name in "ab"]
    in_order = [("step", "ascending"), ("order", "ascending")]
    by_kernel, by_torch = (run.table("stats").sort_by(in_order).to_pylist() for run in runs)
    assert len(by_kernel) == 16 and alarms(runs[0]) == alarms(runs[1]) == []
    for one, other in zip(by_kernel, by_torch, strict=True):
        assert one["fingerprint"] == other["fingerprint"]
        assert (one["tensor"], one["std"]) == (other["tensor"], pytest.approx(other["std"]))


def test_triton_is_not_loaded_after_tensorflow(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", ModuleType("tensorflow"))
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    with pytest.raises(ImportError, match="after TensorFlow"):
        load_triton(for_host_memory=False)


@pytest.mark.slow
def test_the_gpus_check_can_be_rehearsed():
    table = output_of("gpu_check", "--rehearse", "kernel", "checks", "llama", cwd=ROOT / "tests")
    assert table.count("| passed") == 13 and table.count("rehearsed, and not measured") == 5
