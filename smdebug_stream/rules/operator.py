"""`Operator`, the base class of every rule, and the `Scope` that a rule can give an alert."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ..events.one_line import with_names_on_one_line
from ..events.ranks import hosts_in_words, in_words
from ..events.records import PHASES, SEVERITIES, Alert, Event, Metric, json_safe
from ..events.roles import with_role
from ..events.step import Step
from ..events.tensors import Need
from ..masking import masked
from ..protocol.roll_back import MAX_FINDING_LENGTH, HarmReport

IMPLICIT = "@"
"""The prefix of a key that was generated because the rule gave its alert none."""
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


@dataclass(frozen=True, kw_only=True)
class Scope:
    """How far a finding reaches, which tells its effects from faults that only coincide with it.

    A finding with a scope explains nothing that began before it, nothing that blames only spared
    ranks, and nothing that is about a spared tensor.
    """

    began: int | None = None
    """The step at which the fault began. By default, the first of those at which it was found."""
    tensors: Sequence[str] = ()
    """All the tensors that it is about, where the alert's `tensor` is only the first."""
    spared_ranks: Sequence[int] = ()
    """Ranks that it can't have affected."""
    spared_tensors: Sequence[str] = ()
    """Tensors that it can't have affected."""

    def __post_init__(self) -> None:
        # Rules give NumPy's arrays and numbers, which can't be compared or sent as they are.
        plain_fields = {
            "began": None if self.began is None else int(self.began),
            "tensors": _names(self.tensors),
            "spared_ranks": tuple(map(int, self.spared_ranks)),
            "spared_tensors": _names(self.spared_tensors),
        }
        for name, value in plain_fields.items():
            object.__setattr__(self, name, value)


def _names(given: Iterable[str]) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given
    return tuple(str(name).encode(errors="replace").decode() for name in names)


@dataclass(frozen=True, kw_only=True)
class ScopedAlert(Alert):
    """An alert with its `Scope`, as a rule hands it to the runner. The scope is not stored."""

    scope: Scope


@dataclass(kw_only=True)
class Operator:
    """A streaming rule. Its dataclass fields are its configuration.

    Yield an alert at every step at which a condition holds. It is reported when it starts and when
    it ends, and grouped into an incident. An error in a rule disables only that rule. A rule must
    read only what it is given, never a clock, so that a replay gives the same alerts. Each attempt
    gets a fresh instance, and so does each role.
    """

    name: ClassVar[str] = "operator"
    """The class's name in snake case, unless the class sets it."""
    explains: ClassVar[tuple[str, ...]] = ()
    """Rules whose findings are effects, and not further alerts, while this one is firing."""
    on_by_default: ClassVar[bool] = False
    """Whether an installed rule runs without being asked for."""
    takes_digests: ClassVar[bool] = False
    """Whether, above 1,024 ranks, the rule accepts steps with a `digest`, which arrive sooner."""

    fire_after: int = 1
    """Steps in a row on which a condition must hold before it is reported."""
    clear_after: int = 1
    """Steps in a row without it before it is resolved."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = _WORD_BOUNDARY.sub("_", cls.__name__).lower()
        if "on_step" in vars(cls) and "takes_digests" not in vars(cls):  # it can't be inherited
            cls.takes_digests = False

    def on_step(self, step: Step) -> Iterable[Alert | Metric] | None:
        """Called once for each closed step of every mode."""
        return None

    def on_unfinished_step(self, step: Step) -> Iterable[Alert | Metric] | None:
        """Called in place of `on_step` for a step whose ranks all raised an exception in it."""
        return None

    def on_restart(self, earlier: Mapping[str, Any]) -> None:
        """Called before a later attempt's first step, with the last one's `save_state`."""

    def on_event(self, event: Event) -> Iterable[Alert | Metric] | None:
        """Called for ticks, heartbeats, exits, spans, system samples and the rest."""
        return None

    def on_end(self, event: Event) -> Iterable[Alert | Metric] | None:
        """Called once, after the last step and event of this attempt."""
        return None

    @property
    def needs(self) -> Sequence[Need]:
        """Full tensors that the ranks should send. They arrive in `step.tensors()`."""
        return ()

    @property
    def patterns(self) -> Sequence[str]:
        """Patterns from the configuration. The user is told of one that matches no tensor."""
        return ()

    def save_state(self) -> Mapping[str, Any] | None:
        """What `load_state` needs, as JSON types and NumPy arrays.

        With None, a rule whose actor is restarted is instead fed the whole run again.
        """
        return None

    def load_state(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)

    def abstain(self, reason: str) -> None:
        """Say that this step or event gave nothing to check, so that it doesn't count as a pass."""
        self._abstained = reason

    def keep_open(self, key: str) -> None:
        """Say that a condition is not over, though this step doesn't show it.

        Its alert is then not resolved. If it has none, nothing happens.
        """
        vars(self).setdefault("_kept_open", set()).add(json_safe(str(key)))

    def read_everything(self) -> None:
        """Ask all ranks to read every tensor for a while, whatever their budget, as alerts do.

        It takes a few steps to reach them. A rule that keeps asking is heard less and less often.
        """
        self._wants_everything = True

    def report_harm(self, at: Step, finding: str, *, began: int, certain: bool = True) -> None:
        """Say that the weights have been harmed, from the update of step `began` on.

        Under `--roll-back` the job then goes back to a snapshot from before that, and the alert
        gives `finding` as the reason. Say so at every step at which it holds. Without `certain`,
        it only keeps the snapshots of these steps from counting as sound.
        """
        text = with_names_on_one_line(str(finding), at.names).partition("\n")[0]
        self._reported_harm = HarmReport(
            rule=self.name,
            attempt=at.attempt,
            step=int(at.step),
            began=int(began),
            finding=masked(json_safe(text))[:MAX_FINDING_LENGTH],
            is_certain=bool(certain),
        )

    def alert(
        self,
        at: Step | Event,
        message: str,
        *,
        ranks: Iterable[int] = (),
        tensor: str | None = None,
        phase: str | None = None,
        severity: str = "warning",
        evidence: Mapping[str, Any] | None = None,
        key: str | None = None,
        step: int | None = None,
        save_batch_of: Iterable[int] = (),
        save_tensor_of: Iterable[int] = (),
        profile_of: Iterable[int] = (),
        scope: Scope | None = None,
        role: str | None = None,
    ) -> Alert:
        """Make an alert to yield.

        Alerts with the same `key` are one condition. The default key is the ranks and the tensor.
        An alert at an event is reported at once. With a `key` it stays open until `resolve`.
        `scope` limits which findings of the rules in `explains` are effects of this one.
        `role` is whose ranks these are, if not those of the step or event.
        """
        if severity not in SEVERITIES:
            raise ValueError(f"severity must be one of {', '.join(SEVERITIES)}, not {severity!r}")
        if phase is not None and phase not in PHASES:
            raise ValueError(f"phase must be None or one of {', '.join(PHASES)}, not {phase!r}")
        if not isinstance(scope, Scope | None):
            raise TypeError(f"scope must be None or a Scope, not {scope!r:.60}")
        blamed = tuple(sorted(set(map(int, ranks))))
        asked = {"batch": save_batch_of, "tensor": save_tensor_of, "profile": profile_of}
        saves = {what: list(map(int, who)) for what, who in asked.items()}
        if key is None:
            key = f"{IMPLICIT}{','.join(map(str, blamed))}:{tensor or ''}"
        names = [str(tensor), *(at.names if isinstance(at, Step) else ())]
        place = _place(at, step) | ({} if role is None else {"role": json_safe(str(role))})
        message = with_role(place["role"], with_names_on_one_line(str(message), names))
        alert = Alert(
            rule=self.name,
            severity=severity,
            **place,
            batch=at.batch if isinstance(at, Step) else 0,
            ranks=blamed,
            tensor=None if tensor is None else json_safe(str(tensor)),
            phase=phase,
            message=json_safe(message),
            evidence=json_safe(dict(evidence or {})),
            key=json_safe(str(key)),
            saves={what: who for what, who in saves.items() if who},
        )
        return alert if scope is None else ScopedAlert(**vars(alert), scope=scope)

    def resolve(self, at: Step | Event, key: str, message: str = "") -> Alert:
        """End a condition that was raised at an event. Nothing happens if it isn't open."""
        message = message and with_role(at.role, message)
        return Alert(rule=self.name, state="resolved", **_place(at, None), message=message, key=key)

    def metric(
        self, at: Step | Event, name: str, value: float, *, rank: int | None = None
    ) -> Metric:
        rank = None if rank is None else int(rank)
        return Metric(name=json_safe(str(name)), value=float(value), rank=rank, **_place(at, None))

    @staticmethod
    def name_ranks(ranks: Iterable[int]) -> str:
        """For messages: "rank 1", "ranks 0, 1" or "ranks 0-63"."""
        return in_words(ranks)

    @staticmethod
    def name_hosts(hosts: Iterable[str]) -> str:
        """For messages: "host a", or "hosts a, b, c and 61 more"."""
        return hosts_in_words(hosts)


def overrides(rule: Operator | type[Operator], method: str) -> bool:
    rule_class = rule if isinstance(rule, type) else type(rule)
    return getattr(rule_class, method) is not getattr(Operator, method)


def _place(at: Step | Event, step: int | None) -> dict[str, Any]:
    mode = at.mode if isinstance(at, Step) else "train"
    return {
        "time": at.time,
        "attempt": at.attempt,
        "role": at.role,
        "mode": mode,
        "step": int((at.step or 0) if step is None else step),
    }
