"""The `learning_rate` rule: finds a learning rate that is stuck at zero or is not finite."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from smdebug_stream import Alert, Scope, Step

from .._built_in import BuiltIn, parameter
from .._steps import NOT_SHOWN, unless_all, unoptimized_weights
from .._wording import on_ranks


@dataclass(kw_only=True)
class LearningRate(BuiltIn):
    """Finds a learning rate that stays at zero, or is not finite, while the job keeps training.

    All groups of all optimizers must be at zero, so a group that is frozen on purpose stays quiet.
    So do a warm-up from zero, and a schedule that reaches zero as the job ends.

    Example:
        >>> from smdebug_stream import Signals
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> rates = [max(1 - i / 10, 0) for i in range(30)]
        >>> signals = [Signals(learning_rates=(rate,)) for rate in rates]
        >>> steps = [make_step(i, signals=[each]) for i, each in enumerate(signals)]
        >>> [alert] = run_rules(LearningRate(), steps)
        >>> alert.message.splitlines()[0]
        'the learning rate has been 0 since step 10, and the job goes on'
    """

    on_by_default = True
    takes_digests = True
    explains = ("unchanged_tensor",)

    num_steps: int = parameter(20, at_least=1)
    """Steps in a row at zero, once the rate has been above it."""
    first_steps: int = parameter(150, at_least=1)
    """The same for a rate that has been zero from the start."""
    clear_after: int = 5

    zero_steps: int = field(default=0, init=False)
    zero_since: int = field(default=0, init=False)
    highest: float = field(default=0.0, init=False)

    def on_step(self, step: Step) -> Iterator[Alert]:
        rates = [signals.learning_rates for signals in step.signals]
        if not any(rates):
            self.abstain(NOT_SHOWN)
            return
        distinct = set(rates) - {()}
        if not all(math.isfinite(rate) for own in distinct for rate in own):
            yield self._report_broken(step, [not all(map(math.isfinite, own)) for own in rates])
            return
        self.highest = max(self.highest, *map(max, distinct))
        zeros = {own for own in distinct if not any(own)}
        at_zero = [own in zeros for own in rates] if zeros else []
        self.zero_steps = self.zero_steps + 1 if any(at_zero) else 0
        if self.zero_steps == 1:
            self.zero_since = step.step
        if self.zero_steps >= (self.num_steps if self.highest else self.first_steps):
            yield self._report_zero(step, unless_all(step, at_zero))

    def _report_broken(self, step: Step, broken: list[bool]) -> Alert:
        rates = step.signals[broken.index(True)].learning_rates
        group = next(index for index, rate in enumerate(rates) if not math.isfinite(rate))
        return self.alert(
            step,
            f"the learning rate is {rates[group]} at step {step.step}\n"
            f"that is in group {group}; the highest rate before was {self.highest:.3g}\n"
            "Look in the schedule for a division by zero, or the root of a negative number.",
            key="not finite",
            severity="critical",
            ranks=unless_all(step, broken),
            phase="optimizer",
            evidence={"group": group, "rate": rates[group]},
        )

    def _report_zero(self, step: Step, ranks: list[int]) -> Alert:
        where = on_ranks(ranks)
        past = f"its highest was {self.highest:.3g}" if self.highest else "it was never above 0"
        return self.alert(
            step,
            f"the learning rate has been 0{where} since step {self.zero_since}, "
            "and the job goes on\n"
            f"{self.zero_steps} steps have learned nothing; {past}\n"
            "Check the schedule's length, and that it is stepped as often as it expects.",
            key="zero",
            ranks=ranks,
            phase="optimizer",
            evidence={"since_step": self.zero_since, "highest": self.highest},
            scope=Scope(began=self.zero_since, spared_tensors=unoptimized_weights(step)),
        )
