"""The `expert_collapse` rule: finds a router that has stopped using some of its experts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smdebug_stream import Alert, Event, Step

from .._built_in import MAX_LISTED, BuiltIn, parameter
from .._steps import merged_view
from .._wording import and_more

MIN_TOKENS = 50
"""A window lasts until a fair share is this many tokens, so that chance starves no expert."""
WINDOWS_COLLAPSED = 3
WINDOWS_DEAD = 50
"""Under a balancing loss, an expert may get no token for hundreds of steps, and then come back."""
MAX_NAMED = 8


@dataclass
class Load:
    """One router's tokens by expert, over windows of steps."""

    began: int
    """The first step of the open window."""
    tokens: list[float] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    """In the last whole window."""
    starved: list[int] = field(default_factory=list)
    """How many experts were, in each of the latest windows."""
    idle: list[int] = field(default_factory=list)
    """For each expert, the windows in a row with no token. -1 until it has had a fair share."""
    balanced_until: int = 0
    """The step after the last window in which fewer than half were starved."""

    def is_lopsided(self, windows: int = 1) -> bool:
        """Whether half of the experts or more were starved in each of so many latest windows."""
        latest = self.starved[-windows:]
        return len(latest) == windows and 2 * min(latest) >= len(self.idle)


@dataclass(kw_only=True)
class ExpertCollapse(BuiltIn):
    """Finds a router that starves half of its experts, or gives one that was in use no tokens.

    Tokens are added up over ranks, and over windows of steps. So an expert that is idle for a few
    steps stays quiet, and so does a router that is regaining its balance.

    Example:
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> tokens = {f"routing/moe.{i}": [count] for i, count in enumerate([60, 4, 0, 0])}
        >>> [alert] = run_rules(ExpertCollapse(), [make_step(i, tokens) for i in range(60)])
        >>> alert.message.splitlines()[0]
        'the router of moe has collapsed, as of step 59'
    """

    on_by_default = True
    takes_digests = True
    explains = ("no_signal", "unchanged_tensor", "vanishing_gradient", "dead_relu")

    window: int = parameter(20, at_least=1)
    """The fewest steps in a window. A collapse must last three, and an idle expert fifty."""
    starved_share: float = parameter(0.1, at_least=0, at_most=1)
    """An expert is starved if it gets less than this much of its fair share."""
    clear_after: int = 20

    loads: dict[str, Load] = field(default_factory=dict, init=False)
    """By the mixture's path."""

    def on_event(self, event: Event) -> None:
        if event.kind == "new_optimizer":
            self.loads = {}

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train":
            self.abstain("")
            return
        routing = merged_view(step).select("routing/*")
        by_mixture: dict[str, dict[int, float]] = {}
        for name, count in zip(routing.names, np.nansum(routing.l1, axis=0), strict=True):
            path, _, number = name.removeprefix("routing/").rpartition(".")
            by_mixture.setdefault(path, {})[int(number)] = count
        for path, counts in by_mixture.items():
            self._add(step.step, path, np.array([counts[number] for number in sorted(counts)]))
        judged = [load for load in self.loads.values() if load.shares]
        if not judged:
            self.abstain("too few steps" if self.loads else "no routed experts seen")
        elif faulty := [path for path, load in self.loads.items() if self._is_faulty(load)]:
            yield self._report(step, faulty)
        elif any(load.is_lopsided() for load in judged):
            self.keep_open("experts")

    def _add(self, step: int, path: str, counts: np.ndarray) -> None:
        experts, load = len(counts), self.loads.get(path)
        if load is None or len(load.idle) != experts:
            load = self.loads[path] = Load(
                step, [0.0] * experts, idle=[-1] * experts, balanced_until=step
            )
        tokens = counts + load.tokens
        if step + 1 - load.began >= self.window and tokens.mean() >= MIN_TOKENS:
            of_fair, idle = tokens / tokens.mean(), np.array(load.idle)
            was_in_use = (idle >= 0) | (of_fair >= 0.5)
            load.idle = np.where(was_in_use, (idle + 1) * (tokens == 0), -1).tolist()
            load.starved = [*load.starved, int((of_fair < self.starved_share).sum())]
            del load.starved[:-WINDOWS_COLLAPSED]
            if not load.is_lopsided():
                load.balanced_until = step + 1
            load.shares, load.began = (tokens / tokens.sum()).tolist(), step + 1
            tokens = np.zeros(experts)
        load.tokens = tokens.tolist()

    def _is_faulty(self, load: Load) -> bool:
        return _has_collapsed(load) or max(load.idle) >= WINDOWS_DEAD

    def _report(self, step: Step, paths: list[str]) -> Alert:
        path = max(paths, key=lambda path: self.loads[path].starved[-1])
        load = self.loads[path]
        shares = np.array(load.shares)
        starved = np.flatnonzero(shares * len(shares) < self.starved_share).tolist()
        verdict, since = "has stopped using some experts", ""
        evidence: dict[str, Any] = {"layers": paths[:MAX_LISTED], "starved": starved[:MAX_LISTED]}
        if _has_collapsed(load):
            verdict, since = "has collapsed", f"; it began around step {load.balanced_until}"
            evidence["since_step"] = load.balanced_until
        named = ", ".join(map(str, starved[:MAX_NAMED])) + "…" * (len(starved) > MAX_NAMED)
        where = and_more([path, *(other for other in paths if other != path)])
        return self.alert(
            step,
            f"the router of {where} {verdict}, as of step {step.step}\n"
            f"expert {shares.argmax()} gets {shares.max():.0%} of the tokens, and {len(starved)} "
            f"of the {len(shares)} get {shares[starved].sum():.1%} in all: {named}{since}\n"
            "Add a balancing loss, or check that it reaches backward() and has a weight.",
            key="experts",
            tensor=f"routing/{path}.{shares.argmax()}",
            phase="forward",
            evidence=evidence,
        )


def _has_collapsed(load: Load) -> bool:
    """Whether half of its experts have been starved for some windows, and no fewer are now."""
    return load.is_lopsided(WINDOWS_COLLAPSED) and load.starved[-1] >= load.starved[0]
