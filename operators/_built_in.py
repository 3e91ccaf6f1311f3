"""The base classes of the built-in rules, which check parameters and checkpoint state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from math import inf
from typing import Any, Literal, get_args, get_type_hints

import msgspec

from smdebug_stream import Alert, Event, Metric, Need, Operator, Step

Severity = Literal["info", "warning", "critical"]
MAX_LISTED = 50
"""The most names or steps to list in an alert's evidence."""


def parameter(default: float | None, *, at_least: float, at_most: float | str = inf) -> Any:
    """Declare a rule's parameter with its allowed range. `at_most` may name another parameter."""
    return field(default=default, metadata={"range": (at_least, at_most)})


@dataclass(kw_only=True)
class BuiltIn(Operator):
    """The base class of built-in rules. It checks each `parameter`, and checkpoints the state.

    The state is every field that has `init=False`. It may hold JSON types, NumPy arrays, and
    dataclasses and named tuples of those. Runs store the fields' names, so don't rename them.
    """

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if "range" not in each.metadata or value is None:
                continue
            lowest, highest = each.metadata["range"]
            if isinstance(highest, str):
                highest = getattr(self, highest)
            if not lowest <= value <= highest:
                between = f"between {lowest:g} and {highest:g}"
                allowed = f"{lowest:g} or more" if highest == inf else between
                raise ValueError(f"{each.name} must be {allowed}, not {value}")

    def save_state(self) -> Mapping[str, Any]:
        return {
            own.name: _as_dicts(getattr(self, own.name)) for own in fields(self) if not own.init
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        for name, kind in _nested_fields(type(self)).items():
            if name in state:
                setattr(self, name, msgspec.convert(state[name], kind, strict=False))


def _as_dicts(value: Any) -> Any:
    """Turn a dataclass, or those in a dict, into dicts. Named tuples are stored as JSON lists."""
    if isinstance(value, dict):
        return {key: _as_dicts(item) for key, item in value.items()}
    return vars(value) if is_dataclass(value) else value


def _nested_fields(rule: type) -> dict[str, Any]:
    """The types of the fields that hold dataclasses or named tuples, which loading must rebuild."""

    def is_nested(kind: Any) -> bool:
        return is_dataclass(kind) or hasattr(kind, "_fields") or any(map(is_nested, get_args(kind)))

    # A user's subclass is passed over, since its annotations may not resolve.
    ours = next(base for base in rule.__mro__ if base.__module__.startswith("smdebug_stream."))
    return {name: kind for name, kind in get_type_hints(ours).items() if is_nested(kind)}


@dataclass(kw_only=True)
class RuleWithVariants(BuiltIn):
    """A rule with two implementations under one name: ours and SageMaker Debugger's.

    The parameters that the user has set decide which one runs.
    """

    def choose(self) -> BuiltIn:
        """Make the implementation to run."""
        raise NotImplementedError

    @cached_property
    def _chosen(self) -> BuiltIn:
        rule = self.choose()
        # The variant's alerts and abstentions count as this rule's.
        vars(rule).update(name=self.name, abstain=self.abstain, keep_open=self.keep_open)
        vars(rule).update(read_everything=self.read_everything)
        return rule

    @property
    def needs(self) -> Sequence[Need]:
        return self._chosen.needs

    def on_step(self, step: Step) -> Iterable[Alert | Metric] | None:
        return self._chosen.on_step(step)

    def on_end(self, event: Event) -> Iterable[Alert | Metric] | None:
        return self._chosen.on_end(event)

    def save_state(self) -> Mapping[str, Any]:
        return {"own": super().save_state(), "chosen": self._chosen.save_state()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state["own"])
        self._chosen.load_state(state["chosen"])
