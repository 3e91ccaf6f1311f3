"""Tensors whose cells are no numbers: 4-bit codes kept in floats, and dtypes such as float4."""

import pytest
import torch
from probing import rows_of
from support import alarms, run_job, torchrun
from torch import nn
from torch.overrides import TorchFunctionMode

import smdebug_stream as ss
from smdebug_stream.pytorch import Hook
from smdebug_stream.pytorch.adapter import TorchAdapter
from smdebug_stream.pytorch.tensors.reader import TensorReader

UNKNOWN = [torch.float4_e2m1fn_x2, torch.bits8, torch.bits16, torch.bits4x2, torch.uint4]
CASTS = ("to", "float", "double", "_foreach_copy_", "copy_", "isfinite", "clone")


class Casts(TorchFunctionMode):
    """Lists the attempts to cast such a tensor. On a GPU, one of them would end the job."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        tensors = filter(torch.is_tensor, torch.utils._pytree.tree_leaves(args))
        if func.__name__ in CASTS and any(each.dtype in UNKNOWN for each in tensors):
            self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


def packed(dtype, size=8):
    return torch.zeros(size, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize("path", ["kernel", "device"])
@pytest.mark.parametrize("dtype", UNKNOWN, ids=str)
def test_an_unknown_dtype_is_not_cast_and_its_neighbours_are_read(path, dtype):
    tensors, notes = [packed(dtype), torch.ones(3), packed(dtype, 1 << 20)], []
    with Casts() as casts:
        rows = rows_of(path, tensors, notes=notes)
    assert casts.seen == [] and len(rows) == 1
    assert f"Tensors of dtype {str(dtype)[6:]} are not recorded." in notes


class Packing(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.codes = nn.Parameter(packed(torch.float4_e2m1fn_x2), requires_grad=False)
        self.scales = nn.Parameter(torch.ones(2).to(torch.float8_e4m3fn), requires_grad=False)

    def forward(self, x, bits):
        return super().forward(x.log()), self.codes


@pytest.mark.parametrize("on_host", [("cpu",), ()], ids=["kernel", "device path"])
def test_full_tensors_and_a_replay_pass_over_them(bus, monkeypatch, on_host):
    monkeypatch.setattr(TensorReader, "on_host", on_host)
    config = "[capture]\nkeep_batches = true\ntrace_origin = true\ntensors = [{pattern = '*'}]"
    running = bus(config=config)
    with running.as_rank(), Hook() as hook:
        model = Packing()
        optimizer = torch.optim.SGD([model.weight, model.bias], 0.1)
        for sign in (1, -1):
            if sign < 0:
                assert hook._recorder.adapter(TorchAdapter).weights_finite()
            model(sign * torch.ones(2, 2), packed(torch.bits8))[0].sum().backward()
            optimizer.step()
    run = running.finish()
    [alert] = alarms(run)
    assert run.events("fault") == [] and alert.evidence["origin"]["operator"] == "log"
    saved = run.evidence(alert, origin=True)[0]
    assert "origin/weights/scales" in saved and "origin/weights/codes" not in saved
    assert run.tensor("weights/scales", 0).tolist() == [1, 1]
    notes = [event.data["text"] for event in run.events("note")]
    assert "Tensors of dtype float4_e2m1fn_x2 are not recorded." in notes


def test_qlora_under_fsdp_raises_no_alarm_until_a_true_nan(tmp_path):
    """The job trains with each kind of sharding in turn, and its last step has a NaN."""
    result = run_job(tmp_path / "run", torchrun("qlora.py"))
    run = ss.open_run(tmp_path / "run")
    [alert] = [each for each in run.alerts() if each.severity == "critical"]
    assert (alert.step, alert.ranks, alert.tensor) == (9, (1,), "inputs/0"), alert.message
    assert "4-bit codes" in result.stderr and run.events("fault") == []
    assert len(run.tensor_names("weights/*adapter*")) >= 2
