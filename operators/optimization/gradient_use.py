"""Rules about gradients that never reach the weights: `lost_gradients` and `gradient_clipping`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from smdebug_stream import Alert, Signals, Step

from .._built_in import BuiltIn, parameter
from .._steps import NOT_SHOWN, shows_its_loop, unless_all
from .._wording import on_ranks

MIN_SCALE = 10
"""Under a smaller loss scale, it matters little whether clipping comes before unscaling."""


@dataclass(kw_only=True)
class LostGradients(BuiltIn):
    """Finds backward passes whose gradients are cleared before any optimizer has used them.

    GANs, gradient penalties, adversarial inputs and gradient surgery clear gradients on purpose,
    and stay quiet. So does a batch that is dropped now and then.

    Example:
        >>> from smdebug_stream import Signals
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> signals = [Signals(backward_passes=4, lost_passes=3, optimizer_had_gradients=True)]
        >>> [alert] = run_rules(LostGradients(), [make_step(i, signals=signals) for i in range(10)])
        >>> alert.message.splitlines()[0]
        'the gradients of 3 of 4 micro-batches are cleared unused, as of step 9'
    """

    on_by_default = True
    takes_digests = True
    explains = ("unchanged_tensor", "lost_updates")

    fire_after: int = 10
    clear_after: int = 20

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train" or step.skipped:
            self.abstain("")
        elif not shows_its_loop(step):
            self.abstain(NOT_SHOWN)
        elif (worst := max(step.signals, key=lambda signals: signals.lost_passes)).lost_passes:
            yield self._report(step, worst)

    def _report(self, step: Step, worst: Signals) -> Alert:
        ranks = unless_all(step, [signals.lost_passes > 0 for signals in step.signals])
        which = f"the gradients of {worst.lost_passes} of {worst.backward_passes} micro-batches"
        when = "the next backward pass began"
        advice = "Call zero_grad() once for each optimizer.step(), not for each micro-batch."
        if worst.lost_passes == worst.backward_passes:
            which, when = "all gradients", "the optimizer stepped"
            advice = "Call zero_grad() after optimizer.step(), not between it and backward()."
        return self.alert(
            step,
            f"{which} are cleared unused{on_ranks(ranks)}, as of step {step.step}\n"
            f"for {self.fire_after} steps, they were gone when {when}\n{advice}",
            key="gradients",
            ranks=ranks,
            phase="backward",
            evidence={"lost": worst.lost_passes, "backward_passes": worst.backward_passes},
        )


@dataclass(kw_only=True)
class GradientClipping(BuiltIn):
    """Finds gradients that are clipped before a loss scaler has unscaled them.

    The scaler then divides what is left, and the updates vanish. A limit that the script has
    multiplied by the scale stays quiet, and so does any clipping of unscaled gradients.

    Example:
        >>> from smdebug_stream import Signals
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> signals = [Signals(loss_scale=65536.0, scaled_clip_norm=1.0)]
        >>> steps = [make_step(i, signals=signals) for i in range(5)]
        >>> [alert] = run_rules(GradientClipping(), steps)
        >>> alert.message.splitlines()[0]
        'gradients are clipped while they are still scaled, as of step 4'
    """

    on_by_default = True
    takes_digests = True
    explains = ("unchanged_tensor", "lost_updates", "vanishing_gradient")

    min_norm: float = parameter(0.005, at_least=0)
    """The smallest limit on unscaled gradients that is taken to be meant."""
    fire_after: int = 5
    clear_after: int = 20

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train":
            self.abstain("")
        elif all(signals.loss_scale is None for signals in step.signals):
            self.abstain("no loss scaler" if shows_its_loop(step) else NOT_SHOWN)
        elif min(limits := list(map(_unscaled_limit, step.signals))) < self.min_norm:
            yield self._report(step, limits)
        elif not shows_its_loop(step):
            self.abstain(NOT_SHOWN)

    def _report(self, step: Step, limits: list[float]) -> Alert:
        signals = step.signals[limits.index(min(limits))]
        ranks = unless_all(step, [limit < self.min_norm for limit in limits])
        return self.alert(
            step,
            f"gradients are clipped while they are still scaled{on_ranks(ranks)}, "
            f"as of step {step.step}\n"
            f"at a loss scale of {signals.loss_scale:,.0f}, the limit of "
            f"{signals.scaled_clip_norm:g} becomes {min(limits):.2g}\n"
            "Call scaler.unscale_(optimizer) before clipping.",
            key="gradients",
            ranks=ranks,
            phase="optimizer",
            evidence={"max_norm": signals.scaled_clip_norm, "loss_scale": signals.loss_scale},
        )


def _unscaled_limit(signals: Signals) -> float:
    if signals.scaled_clip_norm is None or (signals.loss_scale or 0) < MIN_SCALE:
        return float("inf")
    return signals.scaled_clip_norm / (signals.loss_scale or 1)
