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
"""The most names or steps to list in an alert's evidence."""


@dataclass(kw_only=True)
class BuiltIn(Operator):
    """The base class of built-in rules, which checkpoints every field that has `init=False`.

    Those fields must hold JSON types and NumPy arrays. Their names are stored, so don't rename
    them.
    """

    def save_state(self) -> Mapping[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if not field.init}

    def require(self, **limits: tuple[float, float]) -> None:
        """Raise `ValueError` for a parameter that is outside its (lowest, highest) range."""
        for name, (lowest, highest) in limits.items():
            value = getattr(self, name)
            if lowest <= value <= highest:
                continue
            if highest == inf:
                raise ValueError(f"{name} must be {lowest:g} or more, not {value}")
            raise ValueError(f"{name} must be between {lowest:g} and {highest:g}, not {value}")


@dataclass(kw_only=True)
class RuleWithVariants(BuiltIn):
    """A rule with two implementations under one name: ours and SageMaker Debugger's.

    The parameters that the user has set decide which one runs.
    """

    def choose(self) -> BuiltIn:
        raise NotImplementedError

    @cached_property
    def _chosen(self) -> BuiltIn:
        rule = self.choose()
        # The variant's alerts and abstentions count as this rule's.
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
