"""The `label_leak` rule: finds a language model whose targets are its inputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from smdebug_stream import Alert, Event, Step

from .._built_in import BuiltIn, parameter
from .._steps import mean_loss, unless_all
from .._wording import on_ranks

READINGS = 3
"""In a row. A masked language model may have a batch with no mask among the positions read."""


@dataclass(kw_only=True)
class LabelLeak(BuiltIn):
    """Finds a language model that has learnt to repeat its input, since labels are not shifted.

    Its loss must fall to almost nothing in its first 512 steps, while it predicts each position's
    own token. A model of easy data predicts the next one, and stays quiet.

    Example:
        >>> from smdebug_stream import Signals
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> def step(i):
        ...     signals = [Signals(copied_inputs=min(i / 10, 1.0))]
        ...     return make_step(i, {"losses/loss": [4 * 0.5**i]}, signals=signals)
        >>> [alert] = run_rules(LabelLeak(), map(step, range(20)))
        >>> alert.message.splitlines()[0]
        'the model has learnt to copy its input, as of step 12'
    """

    on_by_default = True
    takes_digests = True
    explains = ("vanishing_gradient", "no_signal", "loss_spike")

    min_share: float = parameter(0.99, at_least=0, at_most=1)
    """Of the positions at which the next token is another."""
    max_loss: float = parameter(0.01, at_least=0)
    """As a share of the first step's loss."""

    first_loss: float | None = field(default=None, init=False)
    readings: int = field(default=0, init=False)

    def on_event(self, event: Event) -> None:
        if event.kind == "new_optimizer":
            self.first_loss, self.readings = None, 0

    def on_step(self, step: Step) -> Iterator[Alert]:
        shares = [signals.copied_inputs for signals in step.signals]
        is_read = shares.count(None) < len(shares)
        loss = mean_loss(step) if is_read else None
        if loss is None:
            self.abstain("no language model seen" if step.mode == "train" and not is_read else "")
            return
        if self.first_loss is None:
            self.first_loss = loss
        copies = [share is not None and share >= self.min_share for share in shares]
        self.readings = self.readings + 1 if any(copies) else 0
        if self.readings < READINGS or loss >= self.max_loss * self.first_loss:
            if self.readings:
                self.keep_open("labels")
            return
        ranks = unless_all(
            step, [own or share is None for own, share in zip(copies, shares, strict=True)]
        )
        yield self.alert(
            step,
            f"the model has learnt to copy its input{on_ranks(ranks)}, as of step {step.step}\n"
            f"it predicts each position's own token, and the loss fell from {self.first_loss:.3g} "
            f"to {loss:.2g}\n"
            "Shift the labels by one, so that each position's target is the next token.",
            key="labels",
            ranks=ranks,
            tensor="losses/loss",
            phase="input",
            evidence={"first_loss": self.first_loss, "loss": loss},
        )
