"""The `model_copy` rule: finds a generator, reference or average that is not what it should be."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from smdebug_stream import Alert, CopyState, Event, Metric, Scope, Step

from .._built_in import BuiltIn, parameter
from .._steps import NOT_SHOWN, shows_its_loop
from .._wording import on_ranks
from ._other_roles import REFRESHES, Fault, RemoteCopy, stopped_refreshing

MAX_RANKS = 64
"""Copies are followed on the first so many ranks."""
MOST = 0.5
FUTILE_UPDATES = 5
MAX_REMOTE, MAX_MARKS = 256, 2000
"""How many other processes are followed, and how many of the trainer's steps they are sought in."""
RUNAWAY = 10
"""The ratio of a copy's norm to the largest that the model's has been."""
SAME_LOSS = 5e-7
"""A few roundings of a float32, as a share of the loss."""
MIN_LOSS = 1e-3
"""A policy's loss stays below this by design."""


@dataclass
class CopyHistory:
    """When one rank's copy has changed, and when it should have."""

    moved_at: list[int] = field(default_factory=list)
    """The latest steps at which it changed."""
    has_faded: bool = False
    """Whether few values changed then, as when an average's rate is scheduled to reach 0."""
    ran_at: int = 0
    futile: int = 0
    """Updates in a row that did not bring it closer to the model."""
    futile_since: int = 0
    largest_norm: float = 0.0

    def add(self, step: int, copy: CopyState) -> None:
        if copy.moved:
            self.moved_at = [*self.moved_at[1 - REFRESHES :], step]
            self.has_faded = copy.moved < MOST
        if copy.ran:
            self.ran_at = step
        if copy.moved or copy.was_written:
            rounds_away = copy.in_16_bits and copy.stuck > MOST
            does_nothing = not copy.moved and not self.has_faded and copy.behind > MOST
            self.futile_since = self.futile_since if self.futile else step
            self.futile = self.futile + 1 if rounds_away or does_nothing else 0
        self.largest_norm = max(self.largest_norm, copy.model_norm)


@dataclass(kw_only=True)
class ModelCopy(BuiltIn):
    """Finds a second copy of the model that is not what it should be.

    That is a generator which no longer gets the trained weights, an average that stands still or
    runs away, or a reference that moves with the policy. A frozen reference or teacher stays quiet,
    and so do a slow average and a copy that lags by design.

    For a copy in another role, it also gives the metric `weights_age/<role>`, in steps.

    Example:
        >>> from smdebug_stream import CopyState, Signals
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> def step(i):
        ...     copy = CopyState(name="Net at a.py:9", moved=float(i % 2 == 0 and i <= 20))
        ...     return make_step(i, signals=[Signals(copies=(copy,))])
        >>> [alert] = run_rules(ModelCopy(), map(step, range(60)))
        >>> alert.message.splitlines()[0]
        'the copy Net at a.py:9 has had no new weights since step 20'
    """

    on_by_default = True
    takes_digests = True
    explains = ("loss_spike", "instability", "reward_collapse")

    num_steps: int = parameter(30, at_least=1)
    """The fewest steps for which a copy must have stood still."""
    same_loss_steps: int = parameter(25, at_least=2)
    """Steps with the very same loss that show a reference to follow the policy."""
    clear_after: int = 20

    histories: dict[str, CopyHistory] = field(default_factory=dict, init=False)
    """By rank and name."""
    loss: float = field(default=0.0, init=False)
    same_losses: int = field(default=0, init=False)
    gradient_norm: float = field(default=0.0, init=False)
    remote: dict[str, RemoteCopy] = field(default_factory=dict, init=False)
    """By host and pid."""
    step_of_mark: dict[str, int] = field(default_factory=dict, init=False)
    """For each mark of the trainer's weights, the last step that began with it."""
    trained_until: int = field(default=0, init=False)

    def on_event(self, event: Event) -> None:
        if event.kind == "new_optimizer":
            self.histories, self.same_losses, self.remote = {}, 0, {}
        elif event.kind == "weights":
            data, step = event.data, event.step or 0
            process = f"{data['host']} {data['pid']}"
            if process in self.remote or len(self.remote) < MAX_REMOTE:
                first = RemoteCopy(data["role"], data["rank"], step)
                self.remote.setdefault(process, first).add(step, data)

    def on_step(self, step: Step) -> Iterator[Alert | Metric]:
        if step.mode != "train" or step.skipped or not len(step.ranks):
            self.abstain("")
            return
        is_stuck = self._loss_is_stuck(step)
        if is_stuck and self.same_losses >= self.same_loss_steps:
            yield self._report_reference(step)
        elif not self.remote and not any(signals.copies for signals in step.signals[:MAX_RANKS]):
            self.abstain("no copy of the model seen" if shows_its_loop(step) else NOT_SHOWN)
        yield from self._check_copies(step)
        yield from self._check_other_roles(step)

    def _check_other_roles(self, step: Step) -> Iterator[Alert | Metric]:
        self._note_mark(step)
        by_role: dict[str, list[RemoteCopy]] = {}
        for copy in self.remote.values():
            copy.match(self.step_of_mark)
            by_role.setdefault(copy.role, []).append(copy)
        for role, copies in by_role.items():
            latest = max(copy.ran_at for copy in copies)
            in_use = (each.is_of_step for each in copies if each.ran_at == latest)
            if known := [each for each in in_use if each is not None]:
                yield self.metric(step, f"weights_age/{role}", step.step - min(known))
            faults = [(each, each.fault(self.trained_until, self.num_steps)) for each in copies]
            if faulty := [(copy, fault) for copy, fault in faults if fault]:
                yield self._report_role(step, faulty, has_ranks=len({c.rank for c in copies}) > 1)

    def _note_mark(self, step: Step) -> None:
        mark = step.signals[0].weights_mark
        if mark is None or str(mark) not in self.step_of_mark:
            self.trained_until = step.step
        if mark is not None:
            self.step_of_mark.pop(str(mark), None)
            self.step_of_mark[str(mark)] = step.step
        if len(self.step_of_mark) > MAX_MARKS:
            del self.step_of_mark[next(iter(self.step_of_mark))]

    def _report_role(
        self, step: Step, faulty: list[tuple[RemoteCopy, Fault]], has_ranks: bool
    ) -> Alert:
        copy, fault = faulty[0]
        ranks = sorted({each.rank for each, _ in faulty}) if has_ranks else []
        return self.alert(
            step,
            f"the model{on_ranks(ranks)} {fault.verdict}\n{fault.numbers}\n{fault.advice}",
            key=f"role {copy.role}",
            role=copy.role,
            ranks=ranks,
            evidence={"since_step": fault.began, "weights_of_step": copy.is_of_step},
            scope=Scope(began=fault.began),
        )

    def _check_copies(self, step: Step) -> Iterator[Alert]:
        earlier, self.histories = self.histories, {}
        faults: dict[str, dict[int, Fault]] = {}
        followed = list(zip(step.ranks[:MAX_RANKS].tolist(), step.signals, strict=False))
        for rank, signals in followed:
            for copy in signals.copies:
                key = f"{rank} {copy.name}"
                history = self.histories[key] = earlier.get(key) or CopyHistory()
                history.add(step.step, copy)
                if fault := self._fault_of(step.step, copy, history):
                    faults.setdefault(copy.name, {})[rank] = fault
        for name, by_rank in faults.items():
            # Ranks reach a limit at slightly different steps, so only a healthy one is spared.
            holders = [rank for rank, _ in followed if f"{rank} {name}" in self.histories]
            is_alike = all(
                rank in by_rank or self.histories[f"{rank} {name}"].futile for rank in holders
            )
            ranks = [] if is_alike else sorted(by_rank)
            fault = next(iter(by_rank.values()))
            yield self.alert(
                step,
                f"the copy {name}{on_ranks(ranks)} {fault.verdict}\n"
                f"{fault.numbers}\n{fault.advice}",
                key=name,
                ranks=ranks,
                evidence={"copy": name, "since_step": fault.began},
                scope=Scope(began=fault.began),
            )

    def _fault_of(self, step: int, copy: CopyState, history: CopyHistory) -> Fault | None:
        is_refreshed = len(history.moved_at) == REFRESHES
        if is_refreshed and copy.moved and copy.norm > RUNAWAY * history.largest_norm > 0:
            return Fault(
                f"has run away from the model, as of step {step}",
                f"its weights are {copy.norm / history.largest_norm:,.0f} times the model's",
                "The two factors of an average must add up to 1.",
                step,
            )
        since = history.futile_since
        if history.futile >= FUTILE_UPDATES and step - since >= self.num_steps:
            is_an_average = copy.in_16_bits and history.futile > (step - since) / 2
            return Fault(
                f"has not followed its updates since step {since}",
                f"it was updated {history.futile} times, and most of its weights stayed the same",
                "Keep an average in float32: in 16 bits, small updates round away."
                if is_an_average or (history.moved_at and history.moved_at[-1] >= since)
                else "Look for code that loads old weights into it, or over the new ones.",
                since,
            )
        if history.has_faded or copy.behind <= MOST:
            return None
        return stopped_refreshing(history.moved_at, history.ran_at, self.num_steps)

    def _loss_is_stuck(self, step: Step) -> bool:
        """Whether the loss is what it would be if policy and reference were one, step after step.

        That is ln 2 for DPO. Any other constant counts only beside a copy that equals the model.
        """
        loss, signals = float(step.loss[0]), step.signals[0]
        is_same = abs(loss) > MIN_LOSS and math.isclose(loss, self.loss, rel_tol=SAME_LOSS)
        self.loss = loss if math.isfinite(loss) else 0.0
        multiples = {1, signals.backward_passes or 1}
        is_ln_2 = any(math.isclose(loss, n * math.log(2), rel_tol=SAME_LOSS) for n in multiples)
        if not is_same or not (is_ln_2 or _followers(step)):
            self.same_losses = 0
            return False
        norm = step.gradient_norm
        learns = norm > MIN_LOSS and norm != self.gradient_norm and any(signals.learning_rates)
        self.gradient_norm = norm if math.isfinite(norm) else 0.0
        self.same_losses = self.same_losses + 1 if learns else 0
        return learns

    def _report_reference(self, step: Step) -> Alert:
        names = _followers(step)
        which = f"the copy {names[0]}" if names else "the reference"
        began = step.step - self.same_losses
        return self.alert(
            step,
            f"{which} moves with the policy, as of step {step.step}\n"
            f"the loss has been exactly {self.loss:.4f} since step {began}, though there are "
            "gradients\n"
            "Give the reference weights of its own, with copy.deepcopy, and leave them alone.",
            key="reference",
            tensor="losses/loss",
            evidence={"loss": self.loss, "since_step": began},
            scope=Scope(began=began),
        )


def _followers(step: Step) -> list[str]:
    """The copies that ran with the model's present weights."""
    return [copy.name for copy in step.signals[0].copies if copy.ran and not copy.behind]
