"""Implements `--skip-non-finite`: all ranks skip the update of a step with non-finite gradients.

torch's optimizers leave alone a parameter that has no gradient, with its state. So the gradients
are hidden while the optimizer steps, and put back. Batch norm's buffers are copied as each step
begins, and put back too.

Ranks that all hold the same exchanged gradients decide alike without communicating. Otherwise
they all-reduce one number at each optimizer's step.

Where the gradients can't be hidden in time, `Recorder.cannot_skip` stops the job.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer

from ..events.ranks import to_label
from ..rank.patching.dynamo import not_compiled
from ..rank.recorder import Recorder
from .model.layers import Layer, tensors_of
from .model.models import Models
from .parallel import horovod
from .tensors.reader import local

protected: Recorder | None = None
"""The recorder for which `--skip-non-finite` is on, if any. The optimizer hooks read it."""


class UpdateSkipper:
    """Hides non-finite gradients from the optimizer, and restores batch norm's buffers."""

    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder = recorder
        self._models = models
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each buffer of a norm layer, with a copy from the start of the step."""
        self._hiding_from: Optimizer | None = None
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._is_withheld = False
        """Whether the latest update is skipped. Other optimizers may follow the counting one."""
        self._has_seen_an_optimizer = False
        self._in_a_row = 0
        self._update_protected()

    @property
    def is_on(self) -> bool:
        return self._recorder.capture.skip_non_finite

    def _update_protected(self) -> None:
        global protected
        protected = self._recorder if self.is_on else None

    def close(self) -> None:
        global protected
        if protected is self._recorder:
            protected = None

    def step_begins(self) -> None:
        self._update_protected()
        if not self.is_on:
            return
        if not self._is_withheld:
            self._in_a_row = 0
        self._is_withheld = False
        self._hiding_from, self._hidden = None, []  # in case an optimizer has raised
        layers = self._models.cached(_norm_layers)
        norms = (module for each in layers if (module := each.module()) is not None)
        buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
        self._buffers = [(buffer, buffer.detach().clone()) for buffer in buffers]

    def optimizer_begins(
        self, optimizer: Optimizer, args: list[Any], keywords: dict[str, Any]
    ) -> None:
        """Check the gradients now, or after the closure if the optimizer was given one.

        `args` begin with the optimizer. A change to them or to `keywords` reaches its `step`.
        """
        if not self.is_on or self._hiding_from is not None:
            return
        self._has_seen_an_optimizer = True
        if horovod.is_adasum(optimizer):
            self._recorder.cannot_skip("Horovod's Adasum")
        elif closure := keywords.get("closure"):
            keywords["closure"] = self._then_check(closure, optimizer)
        elif len(args) > 1 and callable(args[1]):
            args[1] = self._then_check(args[1], optimizer)
        elif not horovod.is_still_exchanging(optimizer):
            self._check(optimizer)

    def optimizer_ends(self, optimizer: Optimizer) -> None:
        if optimizer is self._hiding_from:
            for tensor, gradient in self._hidden:
                tensor.grad = gradient
            self._hiding_from, self._hidden = None, []

    def weights_changed_outside_step(self, have_no_optimizer: bool) -> None:
        """Stop the job if its weights are updated outside `step()`, where no update can be skipped.

        A script may change them once before its optimizer's first step, as SAM does.
        """
        if not self._has_seen_an_optimizer and (have_no_optimizer or self._recorder.step):
            self._recorder.cannot_skip("weights that are updated outside an optimizer's step()")

    def step_ends(self, scaler_has_skipped: bool) -> None:
        if self._is_withheld or scaler_has_skipped:
            for buffer, copy in self._buffers:
                buffer.data.copy_(copy)
        self._buffers = []

    def _then_check(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        @not_compiled
        def checked(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            check()
            return loss

        @torch.compiler.disable
        def check() -> None:
            with self._recorder.timed("checking the gradients"):
                if self._hiding_from is None:
                    self._check(optimizer)

        return checked

    def _check(self, optimizer: Optimizer) -> None:
        if getattr(optimizer, "found_inf", None) is not None:  # a loss scaler sees to it
            return
        tensors = tensors_of(optimizer)
        held = [(each, each.grad) for each in tensors if each.grad is not None]
        is_broken = _has_non_finite([gradient for _, gradient in held])
        if self._must_agree():
            is_broken = _on_any_rank(is_broken, tensors)
        if is_broken and not self._is_withheld:
            self._withhold()
        if self._is_withheld:
            self._hiding_from, self._hidden = optimizer, held
            for tensor, _ in held:
                tensor.grad = None

    def _withhold(self) -> None:
        recorder = self._recorder
        self._is_withheld = True
        if recorder.train:
            recorder.train.signals["update_withheld"] = True
        self._in_a_row += 1
        if self._in_a_row == recorder.capture.max_skips:
            recorder.emit("skip_limit", {"skips": self._in_a_row})
            recorder.gate.decide(recorder.step, f"{self._in_a_row} skipped steps in a row")

    def _must_agree(self) -> bool:
        world = self._recorder.world
        if world == 1 or not (dist.is_available() and dist.is_initialized()):
            return False
        everyone = to_label(range(world))
        return any(each.replicas != everyone for each in self._models.parameters if each.optimized)


def _norm_layers(models: Models) -> list[Layer]:
    return [each for each in models.layers.values() if isinstance(each.module(), _NormBase)]


def _has_non_finite(gradients: list[torch.Tensor]) -> bool:
    """Whether any gradient has a NaN or an infinity. It synchronizes with their device."""
    own = [local(each).detach() for each in gradients]
    dense = [each.coalesce().values() if each.is_sparse else each for each in own]
    if not (filled := [each for each in dense if each.numel()]):
        return False
    largest = torch._foreach_norm(filled, torch.inf)
    device = largest[0].device
    return not bool(torch.stack([each.to(device).double() for each in largest]).isfinite().all())


def _on_any_rank(is_true: bool, tensors: list[torch.Tensor]) -> bool:
    """All-reduce a flag, on the device of `tensors`. The current GPU may be another rank's."""
    device = torch.device("cpu")
    backends = dist.get_backend_config()
    if "gloo" not in backends:
        devices = (local(each).device for each in tensors if not local(each).is_cpu)
        offloaded = torch.device("cpu" if "cpu:" in backends else "cuda")
        device = next(devices, offloaded)
    flag = torch.tensor([int(is_true)], device=device)
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag.item())
