"""The `wrong_mode` rule: finds a model that trains while it is in `eval()` mode."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from smdebug_stream import Alert, Event, Step

from .._built_in import BuiltIn
from .._steps import NOT_SHOWN, shows_its_loop, unless_all
from .._wording import on_ranks


@dataclass(kw_only=True)
class WrongMode(BuiltIn):
    """Finds a model with dropout or batch norm that keeps training after it was left in `eval()`.

    The whole model must be in that mode, and it must have trained in the other before. So layers
    that are frozen on purpose stay quiet, and so does a model that was in `eval()` from the start.

    Example:
        >>> from smdebug_stream import Signals
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> modes = [Signals(in_train_mode=("Net",))] * 5 + [Signals(in_eval_mode=("Net",))] * 20
        >>> steps = [make_step(i, signals=[each]) for i, each in enumerate(modes)]
        >>> [alert] = run_rules(WrongMode(), steps)
        >>> alert.message.splitlines()[0]
        'Net has been training in eval() mode since step 5'
    """

    on_by_default = True
    takes_digests = True

    fire_after: int = 20
    clear_after: int = 20

    last_in_train_mode: dict[str, int] = field(default_factory=dict, init=False)
    """For each model, the last step at which it was in train mode on all ranks that have it."""

    def on_event(self, event: Event) -> None:
        if event.kind == "new_optimizer":  # the next training may only use the model
            self.last_in_train_mode = {}

    def on_step(self, step: Step) -> Iterator[Alert]:
        training = {name for signals in step.signals for name in signals.in_train_mode}
        evaluating = {name for signals in step.signals for name in signals.in_eval_mode}
        if not training and not evaluating:
            if step.mode != "train":
                self.abstain("")
            else:
                self.abstain("no dropout or batch norm" if shows_its_loop(step) else NOT_SHOWN)
            return
        self.last_in_train_mode |= dict.fromkeys(training - evaluating, step.step)
        for name in sorted(evaluating & self.last_in_train_mode.keys()):
            yield self._report(step, name)

    def _report(self, step: Step, name: str) -> Alert:
        since = self.last_in_train_mode[name] + 1
        ranks = unless_all(step, [name in signals.in_eval_mode for signals in step.signals])
        where = on_ranks(ranks)
        return self.alert(
            step,
            f"{name} has been training in eval() mode{where} since step {since}\n"
            f"for {step.step + 1 - since} steps, dropout has been off or batch norm frozen\n"
            "Call model.train() after evaluating.",
            key=name,
            ranks=ranks,
            phase="forward",
            evidence={"model": name},
        )
