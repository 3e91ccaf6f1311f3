"""Runs a subclass of smdebug's `Rule` as an operator, on a trial that is built from the stream.

A saved step reaches an operator in two pieces, in either order: its entry in the index, as events,
and its tensors, with the run's `Step`. The step waits until both have come, and is then evaluated
once. Steps are evaluated in order.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, ClassVar

from ..events.records import Alert, Event, StepKey
from ..events.rows import Array
from ..events.step import Step
from ..rules.operator import Operator
from .exceptions import NOT_SAVED, NoMoreData, StepNotYetAvailable
from .modes import ModeKeys
from .saving.index import SAVED, SavedTensor
from .trial import Trial

MAX_TENSOR_BYTES = 512 << 20
"""Above this many bytes in memory, the tensors of the oldest steps are dropped."""
MAX_INDEX_STEPS = 10_000
ALERT_KEY = "met"

Tensors = dict[str, dict[int, Array]]
"""One step's tensors, by stored name and rank."""


class LiveTrial(Trial):
    """A trial that holds the stream's latest steps in memory, and never waits for one."""

    def __init__(self) -> None:
        super().__init__("live")
        self._values: OrderedDict[StepKey, Tensors] = OrderedDict()
        self._bytes = 0

    def take(self, key: StepKey, tensors: Tensors) -> None:
        self._values[key] = tensors
        self._bytes += _size(tensors)
        while self._bytes > MAX_TENSOR_BYTES and len(self._values) > 1:
            _, oldest = self._values.popitem(last=False)
            self._bytes -= _size(oldest)

    def _load(self, item: SavedTensor) -> Array | None:
        tensors = self._values.get(item.key, {})
        return tensors.get(item.saved["stored"], {}).get(item.rank)

    def _wait(self, step: int, mode: ModeKeys) -> None:
        raise StepNotYetAvailable(step, mode)


def _size(tensors: Tensors) -> int:
    return sum(value.nbytes for by_rank in tensors.values() for value in by_rank.values())


@dataclasses.dataclass(kw_only=True)
class LiveRule(Operator):
    """The operator that feeds a `LiveTrial`, and alerts while a `Rule`'s condition is met."""

    kind: ClassVar[type]
    """The user's subclass of `Rule`."""
    arguments: ClassVar[tuple[str, ...]]
    """The fields that are passed on to its constructor."""

    def __post_init__(self) -> None:
        self._trial = LiveTrial()
        self._index = self._trial._index
        self._rule: Any = None
        """Made at the first saved step, since its constructor may read the trial."""
        self._waiting: set[int] = set()
        """The global steps that were saved and are not yet evaluated."""
        self._latest: dict[str, tuple[int, ...]] = {}
        """For each of the run's modes, the place in the run of the last `Step` that has come."""
        self._finding: Alert | None = None
        """Set while the condition is met."""

    def on_step(self, step: Step) -> Iterator[Alert]:
        key = StepKey(step.attempt, step.mode, step.step, step.batch)
        self._latest[step.mode] = key.order
        if tensors := step.tensors():
            self._trial.take(key, tensors)
        yield from self._evaluate_ready_steps(step)

    def on_event(self, event: Event) -> Iterator[Alert]:
        if event.kind == SAVED:
            self._index.add(event)
            if event.data.get("scheduled"):
                self._waiting.add(event.data["step"])
            self._trim_index()
        yield from self._evaluate_ready_steps(event)

    def on_end(self, event: Event) -> Iterator[Alert]:
        self._index.ended = True
        yield from self._evaluate_ready_steps(event)

    def _trim_index(self) -> None:
        if len(self._index.steps) > MAX_INDEX_STEPS:
            oldest = next(iter(self._index.steps))
            if oldest not in self._waiting:
                self._index.forget(oldest)

    def _is_ready(self, number: int) -> bool:
        key = self._index.steps[number].key
        tensors_have_come = key.mode in self._latest and key.order <= self._latest[key.mode]
        return self._index.ended or (self._index.settled(number) and tensors_have_come)

    def _evaluate_ready_steps(self, at: Step | Event) -> Iterator[Alert]:
        evaluated = False
        for number in sorted(self._waiting):
            if not self._is_ready(number):
                break
            self._waiting.remove(number)
            if self._rule is None:
                arguments = {name: getattr(self, name) for name in self.arguments}
                self._rule = self.kind(self._trial, **arguments)
            try:
                met = self._rule.evaluate(number)
            except (*NOT_SAVED, StepNotYetAvailable, NoMoreData):
                continue
            evaluated = True
            if met:
                self._finding = self._finding or self._alert_for(number, at)
                yield self._finding
            elif self._finding:
                self._finding = None
                yield self.resolve(at, ALERT_KEY)
        if not evaluated:
            has_hook = bool(self._index.collections)
            self.abstain("" if has_hook else "it needs a hook that saves its tensors")

    def _alert_for(self, number: int, at: Step | Event) -> Alert:
        return self.alert(
            at,
            f"the condition of {self.kind.__name__} is met at global step {number}",
            key=ALERT_KEY,
            step=self._index.steps[number].key.step,
            evidence={"global_step": number},
        )


@functools.cache
def operator_for(kind: type) -> type[Operator]:
    """An operator whose fields are the arguments of the rule's constructor, after the trial."""
    after_trial = list(inspect.signature(kind).parameters.values())[1:]
    named = [
        parameter
        for parameter in after_trial
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    namespace = {
        "kind": kind,
        "arguments": tuple(parameter.name for parameter in named),
        "__doc__": kind.__doc__,
    }
    fields = [_field_for(parameter) for parameter in named]
    return dataclasses.make_dataclass(
        kind.__name__, fields, bases=(LiveRule,), namespace=namespace, kw_only=True
    )


def _field_for(parameter: inspect.Parameter) -> Any:
    default = "" if parameter.name == "action_str" else parameter.default
    if default is parameter.empty:
        return parameter.name, Any
    # By a factory, since a dataclass refuses a list or a dict as a plain default.
    return parameter.name, Any, dataclasses.field(default_factory=lambda: default)
