"""`--skip-non-finite`: a step whose gradients are not finite changes nothing, on any rank.

torch's optimizers leave alone a parameter that has no gradient, with its state. So the gradients
are hidden while the optimizer steps, and put back. Batch norm's buffers are copied as each step
begins, and put back too.

Ranks that all hold the same exchanged gradients decide alike with no word between them. Otherwise
they all-reduce one number at each optimizer's step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer

from ..events.ranks import to_label
from ..rank.block import Block
from ..rank.recorder import Recorder
from .layers import Layer
from .models import Models
from .naming import tensors_of
from .parallel import RESOLVERS
from .probe import local

MAX_SKIPS = 10
NOT_SKIPPED = "--skip-non-finite does nothing for an optimizer that {}."


class Skipping:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder = recorder
        self._models = models
        self._layers: dict[int, Layer] | None = None
        """The table that `_norms` was made from."""
        self._norms: list[Layer] = []
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each with its copy."""
        self._hiding_from: Optimizer | None = None
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._in_a_row = 0

    @property
    def is_on(self) -> bool:
        return self._recorder.capture.skip_non_finite is True

    def step_begins(self) -> None:
        if not self.is_on:
            return
        self._hiding_from, self._hidden = None, []  # in case an optimizer has raised
        if self._layers is not self._models.layers:
            self._layers = self._models.layers
            layers = self._layers.values()
            self._norms = [each for each in layers if isinstance(each.module(), _NormBase)]
        norms = (module for each in self._norms if (module := each.module()) is not None)
        buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
        self._buffers = [(buffer, buffer.detach().clone()) for buffer in buffers]

    def optimizer_begins(
        self, block: Block, optimizer: Optimizer, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        """`args` begin with the optimizer itself. A change to `keywords` reaches its `step`."""
        if not self.is_on or self._hiding_from is not None:
            return
        if closure := keywords.get("closure"):
            keywords["closure"] = self._then_check(closure, block, optimizer)
        elif any(map(callable, args[1:])):
            self.cannot("is given its closure by position, and not as closure=")
        elif not any(resolver.is_still_exchanging(optimizer) for resolver in RESOLVERS):
            self._check(block, optimizer)

    def optimizer_ends(self, optimizer: Optimizer) -> None:
        if optimizer is self._hiding_from:
            for tensor, gradient in self._hidden:
                tensor.grad = gradient
            self._hiding_from, self._hidden = None, []

    def step_ends(self, block: Block, scaler_has_skipped: bool) -> None:
        was_withheld = block.signals.get("update_withheld", False)
        if was_withheld or scaler_has_skipped:
            for buffer, copy in self._buffers:
                buffer.data.copy_(copy)
        self._buffers = []
        self._in_a_row = self._in_a_row + 1 if was_withheld else 0
        setting = self._recorder.capture.max_skips
        if self._in_a_row == (setting if isinstance(setting, int) else MAX_SKIPS):
            self._recorder.emit("skip_limit", {"skips": self._in_a_row})
            self._recorder.gate.commit(block.step, f"{self._in_a_row} skipped steps in a row")

    def cannot(self, why: str) -> None:
        if self.is_on:
            self._recorder.note(NOT_SKIPPED.format(why))

    def _then_check(
        self, closure: Callable[[], Any], block: Block, optimizer: Optimizer
    ) -> Callable[[], Any]:
        def checked() -> Any:
            loss = closure()
            with self._recorder.shield("checking the gradients"):
                if self._hiding_from is None:
                    self._check(block, optimizer)
            return loss

        return checked

    def _check(self, block: Block, optimizer: Optimizer) -> None:
        if getattr(optimizer, "found_inf", None) is not None:  # a loss scaler sees to it
            return
        held = [(each, each.grad) for each in tensors_of(optimizer) if each.grad is not None]
        is_broken = _has_non_finite([gradient for _, gradient in held])
        if self._must_agree():
            is_broken = _on_any_rank(is_broken)
        if is_broken or block.signals.get("update_withheld"):
            block.signals["update_withheld"] = True
            self._hiding_from, self._hidden = optimizer, held
            for tensor, _ in held:
                tensor.grad = None

    def _must_agree(self) -> bool:
        world = self._recorder.world
        if world == 1 or not (dist.is_available() and dist.is_initialized()):
            return False
        everyone = to_label(range(world))
        return any(each.replicas != everyone for each in self._models.parameters if each.optimized)


def _has_non_finite(gradients: list[torch.Tensor]) -> bool:
    """It waits for their device."""
    own = [local(each).detach() for each in gradients]
    dense = [each.coalesce().values() if each.is_sparse else each for each in own]
    if not (filled := [each for each in dense if each.numel()]):
        return False
    largest = torch._foreach_norm(filled, torch.inf)
    device = largest[0].device
    return not bool(torch.stack([each.to(device).double() for each in largest]).isfinite().all())


def _on_any_rank(is_true: bool) -> bool:
    device = "cpu" if "gloo" in dist.get_backend_config() else "cuda"
    flag = torch.tensor([int(is_true)], device=device)
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag.item())
