"""The table of patches, walked against the libraries that are installed."""

import json
import os
import re
import subprocess
import sys

import torch
from support import JOBS, ROOT, other_python

from smdebug_stream.autoattach import FRAMEWORKS
from smdebug_stream.pytorch import Hook
from smdebug_stream.rank.patching.table import PATCHES

TARGETS = [target for patch in PATCHES.values() for target in patch.targets]


def problems_under(python, targets):
    assert targets
    result = subprocess.run(
        [python, "-c", (JOBS / "patched.py").read_text(), *targets],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        check=True,
        timeout=240,
    )
    return json.loads(result.stdout.splitlines()[-1])


def test_every_row_is_applied_and_says_why():
    files = [path for path in (ROOT / "smdebug_stream").rglob("*.py") if path.name != "table.py"]
    source = "".join(path.read_text() for path in files)
    signs = {f"autoattach.{framework}" for framework in FRAMEWORKS}
    assert [name for name in PATCHES if f'"{name}"' not in source and name not in signs] == []
    assert all(patch.why and patch.lost for patch in PATCHES.values())


def test_every_target_exists_and_keeps_its_looks_in_the_installed_libraries():
    targets = [target for target in TARGETS if not re.search("mxnet|deepspeed|nccl", target)]
    assert problems_under(sys.executable, targets) == []


def test_every_target_exists_and_keeps_its_looks_in_mxnet():
    """Those in Horovod's part for MXNet are found by the job in test_horovod.py."""
    targets = [target for target in TARGETS if target.startswith("mxnet")]
    assert problems_under(other_python("mxnet"), targets) == []


def test_every_target_exists_and_keeps_its_looks_in_deepspeed():
    targets = [target for target in TARGETS if target.startswith("deepspeed")]
    assert problems_under(other_python("deepspeed"), targets) == []


def backward_of(x: torch.Tensor) -> torch.Tensor:
    torch.autograd.backward([(x * x).sum()])
    return x.grad


def saving(x: torch.Tensor, path: str) -> None:
    torch.save(x, path)


class Differentiating(torch.nn.Module):
    def forward(self, x):
        copy = x.detach().requires_grad_()
        torch.autograd.backward([(copy * copy).sum()])
        return copy.grad


def test_callers_of_wrapped_functions_script_compile_and_export(bus, tmp_path):
    running = bus()
    with running.as_rank(), Hook():
        assert hasattr(torch.autograd.backward, "__wrapped__")
        for made in (torch.jit.script(backward_of), torch.compile(backward_of, backend="eager")):
            assert made(torch.ones(1, requires_grad=True)).item() == 2
        assert "aten::save" in str(torch.jit.script(saving).graph)
        exported = torch.export.export(Differentiating(), (torch.ones(1),), strict=False)
        for made in (torch.jit.script(Differentiating()), exported.module()):
            assert made(torch.ones(1)).item() == 2
    assert running.finish().events("fault") == []
