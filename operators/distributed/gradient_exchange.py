"""The `gradient_exchange` rule: finds exchanged gradients that don't follow from the ranks' own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from smdebug_stream import Alert, Event, Step

from .._built_in import MAX_LISTED, BuiltIn
from .._rotation import TOO_FEW_READINGS, TensorTable, period_of
from .._wording import and_more
from ._exchange_sums import EPSILON, EPSILONS, Pairing, Sums

EXACT, IN_16_BITS, COMPRESSED = "all_reduce", "16_bits", "compressed"
"""Values of `Signals.exchange`. Under the first two, nothing else has touched the gradients."""
LOSSY = "the exchange is lossy by design"
NOTHING = "no gradients before and after an exchange"
CHECK_THE_DIVISOR = (
    "Check what they are divided by: the communication hook, or the size of the group in which "
    "they are reduced, as with experts."
)

LEARNING = 8
"""A parameter's first readings only show how closely its exchange usually comes out."""
MARGIN = 30
"""A mismatch is this many times the largest error that its parameter has had."""
BLIND_FROM = 0.01
"""With a usual error of this share of its L1 norm, nothing can be told of a parameter."""
STEADY_READINGS = 5
MIN_FACTOR = 1.05
TELLING, TELLING_IN_16_BITS = 0.002, 0.25
"""A sum below this share of the norm is mostly rounding, and gives no factor."""
FLOAT16_STEP = 2.0**-24
READINGS, USUAL_ERROR, COUNT, FACTOR, STEADY, STEADY_SINCE, TOO_LARGE = range(7)
"""The rows of the table. `STEADY` counts the readings in a row that have had `FACTOR`.

`TOO_LARGE` counts those of the first ones whose sum told nothing, and whose L1 norm was too large.
"""


class Mismatch(NamedTuple):
    """The first reading at which a parameter's exchanged gradient was wrong."""

    step: int
    found: float
    expected: float
    error: float
    """As a share of the L1 norm."""


@dataclass(kw_only=True)
class GradientExchange(BuiltIn):
    """Finds a parameter whose exchanged gradient is not the mean of the ranks' own.

    It compares sums, within rounding, and names the factor if that is steady. A factor that the
    whole model shares, such as a sum in place of a mean, is no fault. Under compression it says
    that it can't tell.

    Example:
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> own = {"local_gradients/a": [1.0, 3.0], "local_gradients/b": [2.0, 4.0]}
        >>> tensors = own | {"gradients/a": [2.0, 2.0], "gradients/b": [6.0, 6.0]}
        >>> [alert] = run_rules(GradientExchange(), [make_step(i, tensors) for i in range(5)])
        >>> alert.message.splitlines()[0]
        'the exchange makes gradients/b 2 times what it should be, from step 0'
    """

    on_by_default = True
    takes_digests = True

    clear_after: int = 20

    table: TensorTable = field(default_factory=lambda: TensorTable.empty(7), init=False)
    suspects: dict[str, Mismatch] = field(default_factory=dict, init=False)
    """The parameters with a mismatch that is not reported yet: it may be a lossy phase's start."""
    still_wrong: list[str] = field(default_factory=list, init=False)
    """The parameters whose latest reading was a mismatch."""
    shared: float | None = field(default=None, init=False)
    """The factor that the whole model has."""
    passes: int | None = field(default=None, init=False)
    """The last step's backward passes. One with more may have thrown some away."""

    @cached_property
    def _pairing(self) -> Pairing:
        return Pairing()

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train" or not len(step.ranks):
            self.abstain("")
            return
        kinds = {signals.exchange for signals in step.signals}
        usual_passes, self.passes = self.passes, step.signals[0].backward_passes
        is_regular = usual_passes in (None, self.passes) and not step.skipped
        is_an_average = kinds <= {EXACT, IN_16_BITS, ""}
        sums = self._pairing.sums(step) if is_regular and is_an_average else None
        if sums is None:
            self.abstain(LOSSY if COMPRESSED in kinds else NOTHING)
            if COMPRESSED in kinds:
                yield self._cannot_tell(step)
            return
        if IN_16_BITS in kinds:
            sums = sums._replace(epsilon=np.maximum(sums.epsilon, EPSILONS["bfloat16"]))
        columns = self.table.columns(sums.names, is_whole=False)
        with np.errstate(all="ignore"):
            self._compare(step, sums, columns, is_direct="" not in kinds)
        yield from self._report(step, is_direct="" not in kinds)

    def on_end(self, event: Event) -> None:
        if self.suspects:
            self.abstain(TOO_FEW_READINGS)

    def _compare(self, step: Step, sums: Sums, columns: np.ndarray, is_direct: bool) -> None:
        """Without `is_direct`, the script may have clipped or scaled any gradient since."""
        own = self.table.values[:, columns]
        underflow = sums.size * FLOAT16_STEP / (step.signals[0].loss_scale or 1)
        rounding = sums.epsilon * (4 + np.sqrt(step.world_size)) * sums.own_l1
        rounding += underflow * (sums.epsilon > EPSILON)
        telling = np.where(sums.epsilon > EPSILON, TELLING_IN_16_BITS, TELLING)
        is_telling = (np.abs(sums.own) > telling * sums.own_l2) & (sums.own_l1 > 100 * underflow)
        ratios = sums.exchanged / sums.own
        spread = np.where(sums.epsilon > EPSILON, 0.03, 0.002)
        ranks = len(step.data_groups[0])
        shared = _shared_factor(ratios[is_telling], spread[is_telling], ranks)
        if is_direct and self.shared in (1, ranks) and shared != 1:
            shared = self.shared  # this step's telling parameters may all be wrong ones
        if shared is None:
            return
        self.shared = shared

        factors = ratios / shared
        is_off = np.abs(np.log(np.maximum(factors, 1e-30))) > np.log(MIN_FACTOR)
        is_same = np.abs(factors - own[FACTOR]) <= spread * np.abs(factors)
        begins = is_telling & ~(is_same & (own[STEADY] > 0))
        own[FACTOR, begins], own[STEADY, begins] = factors[begins], 0
        own[STEADY_SINCE, begins] = step.step
        own[STEADY] += is_telling & is_off

        excess = sums.exchanged_l1 / shared - sums.own_l1
        difference = np.abs(sums.exchanged / shared - sums.own) * is_direct
        if shared not in (1, ranks):  # it is known only as well as one ratio
            rounding += spread * sums.own_l1
        error = np.maximum(difference, excess)
        share = np.nan_to_num(error / sums.own_l1, posinf=1)
        is_wrong = (error > rounding) & (share > MARGIN * own[USUAL_ERROR])
        is_wrong &= (own[READINGS] >= LEARNING) & (is_direct | (shared == 1))
        own[USUAL_ERROR] = np.where(is_wrong, own[USUAL_ERROR], np.fmax(own[USUAL_ERROR], share))
        is_too_large = excess > np.maximum(rounding, (MIN_FACTOR - 1) * sums.own_l1)
        own[TOO_LARGE] += is_too_large & ~is_telling & (own[READINGS] < LEARNING) & is_direct
        own[READINGS] += 1
        own[COUNT] = sums.size
        self.table.values[:, columns] = own

        for at in np.flatnonzero(is_wrong):
            if sums.names[at] not in self.still_wrong:
                found, expected = float(sums.exchanged[at]), float(shared * sums.own[at])
                mismatch = Mismatch(step.step, found, expected, float(share[at]))
                self.suspects.setdefault(sums.names[at], mismatch)
        if self.still_wrong or is_wrong.any():
            unread = set(self.still_wrong) - set(sums.names)
            self.still_wrong = sorted({*unread, *sums.names[is_wrong]})

    def _report(self, step: Step, is_direct: bool) -> Iterator[Alert]:
        table = self.table.values
        is_steady = table[STEADY] >= STEADY_READINGS
        if not is_direct:  # a script may scale a layer's gradient, but hardly by just this much
            ranks = len(step.data_groups[0])
            is_steady &= np.isclose(
                np.maximum(table[FACTOR], 1 / table[FACTOR].clip(1e-9)), ranks, 0.03
            )
        if is_steady.any() and not (table[STEADY] > 0).all():
            yield self._report_factor(step, np.flatnonzero(is_steady))
        if self.suspects:
            yield from self._decide_on_suspects(step)
        elif self.still_wrong:
            self.keep_open("mismatch")
        is_blind = (table[USUAL_ERROR] > BLIND_FROM + 10 * self._epsilon()) & (table[STEADY] < 2)
        is_too_large = table[TOO_LARGE] >= STEADY_READINGS
        others_are_exact = not (is_blind & (table[TOO_LARGE] == 0)).any()
        if is_too_large.any() and others_are_exact and not (table[STEADY] > 0).any():
            yield self._report_too_large(step, np.flatnonzero(is_too_large))
        elif self._is_most_of_the_model(is_blind) and not is_steady.any():
            self.abstain(LOSSY)
            if table[READINGS].max() >= LEARNING:
                yield self._cannot_tell(step)

    def _decide_on_suspects(self, step: Step) -> Iterator[Alert]:
        """Wait until all parameters have been read again. If most stay wrong, it is by design."""
        began = min(each.step for each in self.suspects.values())
        if step.step < began + period_of(step, "gradients"):
            return
        suspects, self.suspects = self.suspects, {}
        is_wrong = np.isin(list(self.table.index), self.still_wrong)
        if self._is_most_of_the_model(is_wrong):
            self.table.values[USUAL_ERROR, is_wrong] = 1
            self.still_wrong = []
            return
        names = sorted(suspects, key=lambda name: (suspects[name].step, -suspects[name].error))
        first = suspects[names[0]]
        others = f", as are {len(names) - 1:,} more" if len(names) > 1 else ""
        advice = "It was right again at its next reading, so suspect a link or a device's memory."
        if names[0] in self.still_wrong:
            advice = "It has stayed wrong. Check the communication hook, and then the links."
        yield self.alert(
            step,
            f"the exchange gave a wrong {names[0]} at step {first.step}\n"
            f"its sum is {first.found:.7g}, and that of the mean of the ranks' own is "
            f"{first.expected:.7g}; it is off by {first.error:.2g} of its L1 norm{others}\n"
            f"{advice} All replicas get the same result, so no rank can be blamed.",
            key="mismatch",
            tensor=names[0],
            phase="sync",
            step=first.step,
            evidence={
                "sum": first.found,
                "expected": first.expected,
                "tensors": names[:MAX_LISTED],
            },
        )

    def _report_factor(self, step: Step, columns: np.ndarray) -> Alert:
        table, all_names = self.table.values, list(self.table.index)
        first = columns[table[STEADY_SINCE, columns].argmin()]
        factor, since = table[FACTOR, first], int(table[STEADY_SINCE, first])
        is_alike = np.isclose(table[FACTOR], factor, 0.03) & (table[STEADY] > 0)
        names = [all_names[column] for column in np.flatnonzero(is_alike)]
        digits = 2 if self._epsilon() > EPSILON else 3
        return self.alert(
            step,
            f"the exchange makes {all_names[first]} {factor:.{digits}g} times what it should be, "
            f"from step {since}\n"
            f"{len(names):,} of {len(all_names):,} parameters have this factor, against the mean "
            f"of the ranks' own gradients\n{CHECK_THE_DIVISOR}",
            key="factor",
            tensor=all_names[first],
            phase="sync",
            step=since,
            evidence={"factor": factor, "tensors": names[:MAX_LISTED]},
        )

    def _report_too_large(self, step: Step, columns: np.ndarray) -> Alert:
        """A gradient before a softmax or a layer norm sums to 0, so only its norm can tell."""
        all_names = list(self.table.index)
        names = [all_names[column] for column in columns]
        return self.alert(
            step,
            f"the exchange makes {and_more(names)} too large, as of step {step.step}\n"
            "its L1 norm is more than any mean of the ranks' own gradients could have\n"
            f"{CHECK_THE_DIVISOR}",
            key="factor",
            tensor=names[0],
            phase="sync",
            evidence={"tensors": names[:MAX_LISTED]},
        )

    def _cannot_tell(self, step: Step) -> Alert:
        return self.alert(
            step,
            "the gradient exchange is lossy, so it can't be told whether it is right\n"
            "the exchanged gradients are not the mean of the ranks' own, as under compression\n"
            "If none is set up, check the communication hook.",
            key="lossy",
            severity="info",
        )

    def _epsilon(self) -> float:
        return max((epsilon for epsilon, _ in self._pairing.known.values()), default=EPSILON)

    def _is_most_of_the_model(self, chosen: np.ndarray) -> bool:
        counts = self.table.values[COUNT]
        return bool(chosen.sum() > 1 and 2 * counts[chosen].sum() >= counts.sum())


def _shared_factor(ratios: np.ndarray, spread: np.ndarray, ranks: int) -> float | None:
    """The factor of the whole model: 1 if any parameter has it, or the ranks, or the median."""
    for usual in 1, ranks:
        if (np.abs(ratios - usual) <= spread * usual).any():
            return usual
    middle = float(np.sort(ratios)[len(ratios) // 2]) if len(ratios) > 1 else 0
    return middle if middle > 0 else None
