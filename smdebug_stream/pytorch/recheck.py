"""`--recheck`: runs a share of the calls of torch's own layers again, and compares the bits.

It runs only the `forward` of layers that have no state and draw no random numbers, with no hook.
Gradient mode and autocast stay as they are, since they choose the kernel. On a mismatch a third run
says which was wrong. On a GPU the third is always made, so that the host needs no result.
"""

from __future__ import annotations

import functools
import math
import random
import socket
from collections import Counter
from collections.abc import Hashable
from threading import get_ident
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ..events import rows as R
from ..rank.patching.dynamo import not_compiled
from ..rank.recorder import Recorder
from ..rank.step.block import DISCARD, StepBlock
from .model.models import Models
from .tensors.dtypes import PLAIN
from .tensors.reader import TensorReader

STOCK_LAYERS = frozenset(
    getattr(nn, name)
    for name in """Linear Bilinear Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d
    ConvTranspose3d Embedding LayerNorm RMSNorm GroupNorm ReLU LeakyReLU ELU GELU SiLU Mish Tanh
    Sigmoid Softmax LogSoftmax AvgPool1d AvgPool2d AvgPool3d MaxPool1d MaxPool2d MaxPool3d
    AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d""".split()
)
MAX_OUTPUT_BYTES = 256 << 20
"""A larger output is left out, since its copies would take memory that the job may need."""
PROOF = 16
"""After so many equal results in a row, a kernel counts as deterministic."""
WIDESPREAD = 0.1
"""Another order of summation changes at least this share of the values."""
GROSS = 0.02
"""No rounding changes a value by this share of the output's largest."""
MAX_REPORTS = 10
MAX_KERNELS = 10_000
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Mismatch(NamedTuple):
    """How three runs of one call differ. The first run is the job's own."""

    first_second: float
    """How many values differ between these two runs. The next two fields are alike."""
    first_third: float
    second_third: float
    largest_error: float
    largest_value: float
    size: int
    epsilon: float

    @property
    def wrong_run(self) -> str:
        if not self.second_third:
            return "first"
        if not self.first_third:
            return "second"
        return "several" if self.first_second else "third"

    def cause(self, is_proven: bool) -> Literal["corruption", "rounding", "nondeterminism"]:
        """`is_proven`: whether this kernel has shown that it is deterministic."""
        changed = max(self.first_second, self.first_third)
        is_wide = self.epsilon < 1e-6
        if changed >= WIDESPREAD * self.size:
            is_gross = self.largest_error > GROSS * self.largest_value
            is_alone = is_proven or self.wrong_run != "several"
            return "corruption" if is_gross and is_alone else "nondeterminism"
        rounding = (64 if is_wide else 4) * self.epsilon * self.largest_value
        # In 16 bits, rounding can hide all but one of the changes that another order makes.
        is_a_flip = is_proven and is_wide and changed <= 2
        return "corruption" if self.largest_error > rounding or is_a_flip else "rounding"


class Rechecker:
    """Picks the calls to run again, and sends a `corruption` event for one that was miscomputed."""

    def __init__(self, recorder: Recorder, models: Models, reader: TensorReader) -> None:
        self._recorder = recorder
        self._models = models
        self._reader = reader
        self._random = random.Random(0)
        """All ranks pick the same calls, so that none waits for another's."""
        self._calls_to_skip = -1
        self._agreed: Counter[Hashable] = Counter()
        """By kernel, how many results in a row were equal."""
        self._left_out: set[Hashable] = set()
        self._reports = 0

    @not_compiled
    def is_due(self) -> bool:
        """Count a call of a stock layer. It runs for each one, outside the error guard."""
        if self._calls_to_skip < 0:
            share = self._recorder.capture.recheck
            gap = self._random.expovariate(-math.log1p(-share)) if 0 < share < 1 else 0
            self._calls_to_skip = int(min(gap, 2**62))
        self._calls_to_skip -= 1
        # These modes are the script's code, and they may have changed the first result.
        return self._calls_to_skip < 0 and not torch._C._len_torch_dispatch_stack()

    def recheck(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        recorder = self._recorder
        block = recorder.inference or recorder.train
        is_in_backward = torch._C._current_graph_task_id() != -1
        if block is None or is_in_backward or get_ident() != recorder.heartbeat.thread:
            return
        if not recorder.capture.recheck or not _can_run_again(module, args, output):
            return
        shapes = args[0].shape, output.shape
        kernel = type(module).__name__, output.device, output.dtype, shapes
        if kernel in self._left_out:
            return
        try:
            second = _run_again(module, args)
            is_on_host = output.device.type in self._reader.on_host
            if is_on_host and torch.equal(_bits(output), _bits(second)):
                self._count_agreement(kernel)
            else:
                runs = output.detach(), second, _run_again(module, args)
                self._compare(block, module, kernel, runs)
            block.count("rechecked")
        except torch.OutOfMemoryError:
            self._leave_out(kernel, type(module).__name__, "there is no memory to run it again")

    def _compare(
        self, block: StepBlock, module: nn.Module, kernel: Hashable, runs: tuple[Tensor, ...]
    ) -> None:
        """Have the differences read like any tensor, and judged when the block is finished."""
        output = runs[0]
        counts, errors = [], []
        for one, other in (runs[0], runs[1]), (runs[0], runs[2]), (runs[1], runs[2]):
            differs = _bits(one) != _bits(other)
            counts.append(differs.sum())
            error = (one - other).abs_().nan_to_num_(math.inf, math.inf)
            errors.append(error.masked_fill_(~differs, 0).max())
        largest = torch.minimum(runs[0].abs(), runs[1].abs()).nan_to_num_(0, 0).max()
        numbers = [each.float() for each in (*counts, torch.stack(errors).max(), largest)]
        slots = self._reader.measure_many(block, [DISCARD] * len(numbers), numbers)
        layer = self._models.layer(module)
        about = {
            "layer": layer.path if layer else "",
            "type": type(module).__name__,
            "device": str(output.device),
            "host": socket.gethostname(),
            "step": block.step,
            "mode": block.mode,
        }
        size = output.numel(), torch.finfo(output.dtype).eps
        if len(slots) == len(numbers):
            block.derived.append(functools.partial(self._judge, kernel, slots, size, about))

    def _judge(
        self,
        kernel: Hashable,
        slots: list[int],
        size: tuple[int, float],
        about: dict[str, Any],
        rows: R.Array,
        signals: dict[str, Any],
    ) -> None:
        numbers = [math.inf if rows[slot, R.INFS] else float(rows[slot, R.MAX]) for slot in slots]
        found = Mismatch._make([*numbers, *size])
        if not (found.first_second or found.first_third):
            self._count_agreement(kernel)
            return
        cause = found.cause(is_proven=self._agreed[kernel] >= PROOF)
        if cause == "nondeterminism":
            self._leave_out(kernel, about["type"], f"it is not deterministic on {about['device']}")
        elif cause == "rounding":
            self._agreed[kernel] = 0
        elif self._reports < MAX_REPORTS:
            self._reports += 1
            changed = int(max(found.first_second, found.first_third))
            details = {"wrong_run": found.wrong_run, "changed": changed, "values": found.size}
            details["largest_error"] = found.largest_error
            self._recorder.emit("corruption", about | details)

    def _count_agreement(self, kernel: Hashable) -> None:
        if kernel in self._agreed or len(self._agreed) < MAX_KERNELS:
            self._agreed[kernel] += 1

    def _leave_out(self, kernel: Hashable, layer_type: str, why: str) -> None:
        if len(self._left_out) < MAX_KERNELS:
            self._left_out.add(kernel)
        self._recorder.note(f"--recheck leaves out some calls of {layer_type}: {why}.", "recheck")


@not_compiled
def is_stock(kind: type) -> bool:
    """Whether the class is one of `STOCK_LAYERS`, or the one that `fully_shard` makes of it."""
    bases = kind.__bases__
    is_fully_sharded = len(bases) == 2 and bases[0].__name__ == "FSDPModule"
    return (bases[1] if is_fully_sharded else kind) in STOCK_LAYERS


def _can_run_again(module: Any, args: tuple[Any, ...], output: Any) -> bool:
    """Whether that would run nothing of the script's, and change nothing."""
    if not args or type(output) is not Tensor or not output.is_floating_point():
        return False
    if output.itemsize not in _BITS or not 0 < output.nbytes <= MAX_OUTPUT_BYTES:
        return False
    changes_a_tensor = getattr(module, "inplace", False) or getattr(module, "max_norm", None)
    code = getattr(module.forward, "__code__", None)
    is_torchs = code is not None and code.co_filename.startswith(nn.__path__[0])
    weights = [getattr(module, name, None) for name in ("weight", "bias")]
    tensors = [output, *args, *(each for each in weights if each is not None)]
    return (
        is_torchs
        and not changes_a_tensor
        and all(map(_is_ordinary, tensors))
        and all(type(mode) is DeviceContext for mode in _get_current_function_mode_stack())
        and torch._C._functorch.peek_interpreter_stack() is None
    )


def _is_ordinary(value: Any) -> bool:
    is_dense = type(value) in PLAIN and value.layout == torch.strided and not value.is_nested
    return is_dense and (value.is_cpu or value.is_cuda)


def _run_again(module: nn.Module, args: tuple[Any, ...]) -> Tensor:
    # A checkpoint counts the tensors that are saved for the backward pass, so it must not see ours.
    with torch.autograd.graph.saved_tensors_hooks(_drop, _drop):
        result: Tensor = module.forward(*args)
    return result.detach()


def _drop(tensor: Any) -> Any:
    return None


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_BITS[tensor.itemsize])
