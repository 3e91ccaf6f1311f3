"""The `unchanged_tensor` rule: finds weights that get gradients and are never updated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from smdebug_stream import Alert, Event, Need, Scope, Step

from .._built_in import MAX_LISTED, BuiltIn, RuleWithVariants, parameter
from .._choosing_tensors import SAMPLE, TensorSelectingRule
from .._rotation import period_of
from .._steps import merged_view, of_first_rank
from .._unchanged_weights import UNDECIDED, UnchangedWeightsRule
from .._wording import and_more

OUR_STEPS = 20
AWS_STEPS = 3

ALL_WEIGHTS = ("weights/*",)
FACTOR_IF_OPTIMIZED = 10
"""A weight that an optimizer holds gets this many times the steps: its rate may be warming up."""
FACTOR_IF_UNSTEPPED = 6
"""Likewise, if that optimizer has never stepped: one network of a GAN may get a head start."""
STEPS_IF_IDLE = 8
"""Steps before an alert, if none of the optimizer's weights has a gradient."""
HOLDS_OTHERS = (
    "The optimizer holds none of the weights that get gradients. "
    "Make it after the model's last replacement, move or wrapping."
)
LEFT_OUT = (
    "No optimizer holds it. "
    "Pass it to one, or freeze it with requires_grad_(False) to save the work."
)
UNSTEPPED = "Its optimizer has never stepped. Call that optimizer's step() after the backward pass."
STUCK = "Check its learning rate. In 16 bits, small updates round away: keep float32 weights."


@dataclass(kw_only=True)
class UnchangedTensor(RuleWithVariants, TensorSelectingRule):
    """Finds weights that get gradients and never change.

    A weight that no optimizer holds is a warning, and so is a model in which nothing moves. One
    that an optimizer does hold is `info`: its learning rate may be 0 on purpose, or its updates may
    round away. Frozen weights, and steps that a loss scaler skips, don't count. An optimizer that
    holds none of the weights with gradients is reported after 8 steps. One of several optimizers
    that never steps is a warning after 120, or as the job ends.

    With `collection_names` or `tensor_regex` it is SageMaker Debugger's rule instead: any chosen
    tensor of which a fixed sample stays within the tolerances for `num_steps` steps.

    Example:
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> tensors = {"weights/head": [0.5], "gradients/head": [0.1]}
        >>> forgotten = {"weights/head": {"optimized": False}}
        >>> steps = [make_step(i, tensors, info=forgotten) for i in range(21)]
        >>> [alert] = run_rules(UnchangedTensor(), steps)
        >>> alert.message.splitlines()[0]
        'no update reaches weights/head, as of step 20'
    """

    on_by_default = True
    takes_digests = True

    tensors: tuple[str, ...] = ALL_WEIGHTS
    """Patterns of the weights to check."""
    num_steps: int | None = parameter(None, at_least=1)
    """Steps without change: 20 if no optimizer holds it, else ten times that; 3 in AWS's rule."""
    rtol: float = 1e-5
    """The relative tolerance in AWS's rule."""
    atol: float = 1e-8
    """The absolute tolerance in AWS's rule."""
    equal_nan: bool = False
    """Whether NaN equals NaN in AWS's rule."""
    clear_after: int = 5

    @property
    def patterns(self) -> Sequence[str]:
        return () if self.tensors == ALL_WEIGHTS else self.tensors

    def on_event(self, event: Event) -> None:
        self._chosen.on_event(event)

    def choose(self) -> BuiltIn:
        if not self._selectors:
            return _StillWeights(tensors=self.tensors, num_steps=self.num_steps or OUR_STEPS)
        return _UnchangedValues(
            collection_names=self.collection_names,
            tensor_regex=self.tensor_regex,
            num_steps=self.num_steps or AWS_STEPS,
            rtol=self.rtol,
            atol=self.atol,
            equal_nan=self.equal_nan,
        )


@dataclass(kw_only=True)
class _StillWeights(UnchangedWeightsRule):
    """The default variant, which compares the fingerprints of weights that get gradients."""

    tensors: tuple[str, ...]
    num_steps: int

    unstepped: list[str] = field(default_factory=list, init=False)
    """The weights whose optimizer has never stepped."""
    last_step: int = field(default=0, init=False)

    def on_event(self, event: Event) -> None:
        if event.kind == "other_optimizers":
            self.unstepped = [f"weights/{path}" for path in event.data.get("unstepped", ())]

    def on_end(self, event: Event) -> Iterator[Alert]:
        unstepped = self._unstepped(self.num_steps)
        if unstepped.any():
            yield self._report(event, unstepped, "unstepped", "warning", UNSTEPPED)
        elif self.have_never_moved().any():
            self.abstain(UNDECIDED)

    def _unstepped(self, steps: int) -> np.ndarray:
        """A mask of the unchanged weights whose optimizer has never stepped.

        It is all false if any such weight has changed, since then we only fail to see the steps.
        """
        is_still = self.still >= steps
        if not is_still.any():
            return is_still
        is_unstepped = np.isin(self.names, self.unstepped)
        return np.asarray(is_still & is_unstepped & (not self.has_moved[is_unstepped].any()))

    def on_step(self, step: Step) -> Iterator[Alert]:
        weights = merged_view(step).select(*self.tensors)
        if step.mode != "train" or step.skipped or step.missing or not weights.fingerprint.any():
            self.abstain("no weights seen")
            return
        self.last_step = step.step
        period = period_of(step, "weights")
        all_are_still = self.count_still(step, weights, period, self.unstepped)
        if not self.still.any():
            return
        if (
            period > 1
            and self.have_never_moved()[self.is_left_out & (self.still < self.num_steps)].any()
        ):
            self.read_everything()
        were_cleared = any(signals.lost_passes for signals in step.signals)
        had_none = all(signals.optimizer_had_gradients is False for signals in step.signals)
        if had_none and not were_cleared:
            unreached = self.still >= min(self.num_steps, STEPS_IF_IDLE)
            if all_are_still and unreached.any():
                yield self._report(step, unreached, "left out", "warning", HOLDS_OTHERS)
                return

        left_out = self.is_left_out & (self.still >= self.num_steps)
        unstepped = self._unstepped(FACTOR_IF_UNSTEPPED * self.num_steps)
        stuck = ~left_out & ~unstepped & (self.still >= FACTOR_IF_OPTIMIZED * self.num_steps)
        nothing_moves = self.tensors == ALL_WEIGHTS and all_are_still
        if left_out.any():
            yield self._report(step, left_out, "left out", "warning", LEFT_OUT)
        if unstepped.any():
            yield self._report(step, unstepped, "unstepped", "warning", UNSTEPPED)
        if stuck.any() and nothing_moves:
            yield self._report(step, stuck, "all", "warning", STUCK)
        elif stuck.any():
            yield self._report(step, stuck, "stuck", "info", STUCK)

    def _report(
        self, at: Step | Event, which: np.ndarray, key: str, severity: str, advice: str
    ) -> Alert:
        names = [name for name, chosen in zip(self.names, which, strict=True) if chosen]
        steps = self.still[which]
        return self.alert(
            at,
            f"no update reaches {and_more(names)}, as of step {self.last_step}\n"
            f"it has had gradients on {steps[0]} steps, and not one bit of it has changed\n"
            f"{advice}",
            key=key,
            step=self.last_step,
            severity=severity,
            tensor=names[0],
            phase="optimizer",
            evidence={"tensors": names[:MAX_LISTED]},
            scope=Scope(began=self.last_step - steps.max(), tensors=names),
        )


@dataclass(kw_only=True)
class _UnchangedValues(TensorSelectingRule):
    """SageMaker Debugger's variant, which compares a fixed sample of each chosen tensor."""

    num_steps: int
    rtol: float
    atol: float
    equal_nan: bool

    values: dict[str, np.ndarray] = field(default_factory=dict, init=False)
    """By name, the sample as it was when it last changed."""
    steps: dict[str, int] = field(default_factory=dict, init=False)
    """By name, the steps for which it has had those values."""

    @property
    def needs(self) -> Sequence[Need]:
        return [replace(need, mode="train", sample=SAMPLE) for need in self._selectors]

    def on_step(self, step: Step) -> Iterator[Alert]:
        sent = step.tensors("samples/*")
        names = [name for name in self.selected(step).names if f"samples/{name}" in sent]
        if not names:
            self.abstain("no such tensors")
            return
        for name in names:
            self._compare(name, of_first_rank(sent[f"samples/{name}"]))
        if still := [name for name in names if self.steps[name] >= self.num_steps]:
            longest = max(self.steps[name] for name in still)
            yield self.alert(
                step,
                f"{and_more(still)} has not changed in {self.num_steps} steps, "
                f"as of step {step.step}",
                key="chosen",
                tensor=still[0],
                evidence={"tensors": still[:MAX_LISTED]},
                scope=Scope(began=step.step + 1 - longest, tensors=still),
            )

    def _compare(self, name: str, now: np.ndarray) -> None:
        before = self.values.get(name)
        if (
            before is not None
            and before.shape == now.shape
            and np.allclose(now, before, self.rtol, self.atol, self.equal_nan)
        ):
            self.steps[name] += 1
        else:
            self.values[name] = now
            self.steps[name] = 1
