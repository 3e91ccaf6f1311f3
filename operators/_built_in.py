"""The base classes of the built-in rules."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from math import inf
from typing import Any, Literal

from smdebug_stream import Alert, Metric, Need, Operator, Step

Severity = Literal["info", "warning", "critical"]
MAX_LISTED = 50
"""Names or steps in an alert's evidence."""


@dataclass(kw_only=True)
class BuiltIn(Operator):
    """A rule whose state is its fields with `init=False`, which hold JSON types and arrays."""

    def save_state(self) -> Mapping[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if not field.init}

    def require(self, **limits: tuple[float, float]) -> None:
        """Refuse parameters outside their lowest and highest values."""
        for name, (lowest, highest) in limits.items():
            value = getattr(self, name)
            if lowest <= value <= highest:
                continue
            if highest == inf:
                raise ValueError(f"{name} must be {lowest:g} or more, not {value}")
            raise ValueError(f"{name} must be between {lowest:g} and {highest:g}, not {value}")


@dataclass(kw_only=True)
class SharedName(BuiltIn):
    """One name for two rules, ours and AWS's. The parameters that are set decide which one runs."""

    def choose(self) -> BuiltIn:
        raise NotImplementedError

    @cached_property
    def _chosen(self) -> BuiltIn:
        rule = self.choose()
        # It speaks in this one's name.
        vars(rule).update(name=self.name, abstain=self.abstain, keep_open=self.keep_open)
        return rule

    @property
    def needs(self) -> Sequence[Need]:
        return self._chosen.needs

    def on_step(self, step: Step) -> Iterable[Alert | Metric] | None:
        return self._chosen.on_step(step)

    def save_state(self) -> Mapping[str, Any]:
        return {"own": super().save_state(), "chosen": self._chosen.save_state()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state["own"])
        self._chosen.load_state(state["chosen"])
