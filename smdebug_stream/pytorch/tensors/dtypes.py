"""Tells which tensors hold numbers that we can read.

On a GPU, a cast from a dtype such as float4 or `bits8` is a device-side assert, which ends the job.
So a dtype that is not listed here is never read.
"""

from __future__ import annotations

from operator import attrgetter

import torch
from torch.nn import Module

_NAMES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
float8_e8m0fnu""".split()
KNOWN = frozenset(getattr(torch, name) for name in _NAMES if hasattr(torch, name))
PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
"""The tensor classes whose memory holds their values. A subclass's may not."""
CODES_UNREAD = (
    "Weights that are 4-bit codes stored as floats are not recorded,"
    " nor is a flat parameter of FSDP 1 that holds any."
)
dtype_of = attrgetter("dtype")


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_finite(tensor: torch.Tensor) -> bool:
    """Whether it has no NaN or infinity that we can read. It waits for the tensor's device."""
    if tensor.dtype not in KNOWN or not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    cells = tensor.detach()
    return bool((cells.bfloat16() if cells.itemsize == 1 else cells).isfinite().all())


def holds_codes(module: Module, name: str, parameter: torch.Tensor | None) -> bool:
    """Whether this parameter of the module only looks like floats, as in QLoRA under FSDP.

    FSDP shards only floats, so bitsandbytes and HQQ pack their codes into those, and some read as
    NaN. FSDP then replaces the parameter, so it is the module that tells.
    """
    if parameter is None or parameter.requires_grad or not parameter.is_floating_point():
        return False
    flattened = getattr(parameter, "_param_infos", ())
    places = [(each.module, each.param_name) for each in flattened] or [(module, name)]
    return hasattr(parameter, "quant_storage") or any(_is_quantized(*each) for each in places)


def _is_quantized(module: Module, name: str) -> bool:
    own = vars(module)
    if name == "W_q":  # HQQ's
        return "meta" in own
    return name == "weight" and ("quant_state" in own or "quant_storage" in own)
