"""The `replica_divergence` rule: finds weights that differ between data-parallel replicas."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from smdebug_stream import Alert, Event, Stats, Step

from .._built_in import BuiltIn, parameter
from .._rotation import TOO_FEW_READINGS, is_uneven, period_of
from .._steps import sampled_view

ADVICE = {
    "start": "They differed from the start. Broadcast the weights after making or loading them.",
    "exchange": "Their reduced gradients differed first, so the exchange is being bypassed. "
    "Call the wrapped model; under Keras 3, Horovod's DistributedOptimizer exchanges nothing.",
    "local": "Their steps ended inside no_sync, and they have not been averaged since. "
    "Leave the last micro-batch outside it. For local SGD, raise this rule's local_steps.",
    "update": "Their gradients agreed. "
    "Look for a learning rate or clipping that differs by rank, or faulty memory.",
    "frozen": "It is frozen, so no optimizer wrote to it. Look for code that changes it on some "
    "ranks only, such as merging an adapter or loading a checkpoint, or for faulty memory.",
}
PHASE = {"start": None, "frozen": None, "exchange": "sync", "local": "sync", "update": "optimizer"}
MAX_TENSORS_LISTED = 20
LOCAL = {"none", "local_sgd"}
"""The kinds of exchange that leave each replica with gradients of its own."""
LOCAL_SGD_FACTOR = 8
"""The allowance is this many times as long under torch's local SGD, or as replicas were apart."""


class _Split(NamedTuple):
    """How replicas divide into versions of the weights, and the minority to blame, if any."""

    blamed: list[int]
    who: str
    counts: np.ndarray

    @classmethod
    def of(cls, ranks: np.ndarray, marks: np.ndarray, has_all_ranks: bool = True) -> _Split:
        versions, counts = np.unique(marks, return_counts=True)
        if has_all_ranks and 2 * counts.max() > len(ranks):
            blamed = ranks[marks != versions[counts.argmax()]].tolist()
            return cls(blamed, f"{BuiltIn.name_ranks(blamed)} left the other replicas", counts)
        return cls([], f"{BuiltIn.name_ranks(ranks)} differ", counts)


@dataclass(kw_only=True)
class ReplicaDivergence(BuiltIn):
    """Finds weights that should be identical on several ranks and differ, if only by one bit.

    It compares fingerprints of known replicas only: no shards and no buffers. With three or more
    ranks the minority is blamed, and with two no one. Under local SGD they may part, but must meet.

    Example:
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> step = make_step(0, {"weights/w": [0.5, 0.5, 0.5000001]})
        >>> [alert] = run_rules(ReplicaDivergence(), [step])
        >>> alert.message.splitlines()[0]
        'rank 2 left the other replicas at step 0, in weights/w'
    """

    on_by_default = True
    takes_digests = True
    explains = ("roll_back",)

    local_steps: int = parameter(128, at_least=0)
    """For how many steps replicas may stay apart under `no_sync`, before they first meet again."""
    clear_after: int = 10

    apart_since: int | None = field(default=None, init=False)
    """The first step that exchanged no gradients, since the replicas were last equal."""
    longest_apart: int = field(default=0, init=False)
    """The most steps after which they have met again."""
    agreed: bool = field(default=False, init=False)
    """Whether the replicas' weights have ever been equal."""
    gradients_differed: bool = field(default=False, init=False)
    """Whether the gradients differed at the last step at which the weights were equal."""
    shards: list[str] = field(default_factory=list, init=False)
    """Weights that turned out to be shards, not replicas."""
    differing: list[str] = field(default_factory=list, init=False)
    """The weights that differed when they were last compared."""

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train" or not len(step.ranks):
            self.abstain("")
            return
        seen = sampled_view(step)
        weights = seen.select("weights/*")
        groups = [
            (own, self._comparable(weights, copies)) for own, copies in weights.replica_groups()
        ]
        groups = [(own, copies) for own, copies in groups if (copies.sum(axis=0) > 1).any()]
        of_all = step.digest.replicas if step.digest else []
        at_odds = next((each for each in of_all if (each[1] != each[1][0]).any()), None)
        is_local = self.apart_since is not None or step.signals[0].exchange in LOCAL
        if is_local and self._may_differ(step, bool(at_odds) or _any_differ(weights, groups)):
            self.abstain("")
            return
        self._forget_compared(seen, weights, groups, period_of(step, "weights"))
        for own, copies in groups:
            columns = np.flatnonzero(_differ(weights.fingerprint, copies))
            if not len(columns):
                continue
            self._report_harm(step)
            self.differing = sorted({*self.differing, *weights.names[columns]})
            holders = copies[:, columns].sum(axis=0)
            if is_uneven(step, "weights"):
                columns = columns[np.argsort(-holders, kind="stable")]
            rows = np.flatnonzero(copies[:, columns[0]])
            ranks, marks = at_odds or (seen.ranks[rows], weights.fingerprint[rows, columns[0]])
            split = _Split.of(ranks, marks, has_all_ranks=bool(at_odds) or not step.digest)
            lacks_votes = len(ranks) < np.isin(own, step.ranks).sum()
            if not split.blamed and lacks_votes and is_uneven(step, "weights"):
                self.read_everything()  # the ranks that have not read it can tell who is right
                self.abstain("")
            else:
                yield self._report(seen, weights, copies, columns, split)
            return
        if at_odds:
            self._report_harm(step)
            yield self._report_without_tensor(step, _Split.of(*at_odds))
            return
        if self.differing:
            self.keep_open("weights")
        self.gradients_differed = _norms_differ(seen.select("gradients/*"))
        if groups or of_all:
            self.agreed = True
        else:
            self.abstain("no known replicas")

    def on_end(self, event: Event) -> None:
        if self.differing:
            self.abstain(TOO_FEW_READINGS)

    def _may_differ(self, step: Step, differs: bool) -> bool:
        """Whether the script lets each replica go its own way, and has not for too long."""
        kinds = {signals.exchange for signals in step.signals}
        since = self.apart_since
        if since is not None and not differs and step.step > since + 1:
            self.longest_apart, self.apart_since = max(self.longest_apart, step.step - since), None
        if self.apart_since is None and kinds <= LOCAL:
            self.apart_since = step.step
        if since is None or not differs:
            return False
        patience = self.local_steps * (LOCAL_SGD_FACTOR if "local_sgd" in kinds else 1)
        return step.step - since <= max(patience, LOCAL_SGD_FACTOR * self.longest_apart)

    def _report_harm(self, step: Step) -> None:
        """A snapshot that counts as sound was compared whole, so the harm is later than that."""
        self.report_harm(step, "the replicas' weights differ", began=step.step - 1)

    def _forget_compared(
        self,
        step: Step,
        weights: Stats,
        groups: list[tuple[tuple[int, ...], np.ndarray]],
        period: int,
    ) -> None:
        """Keep in `differing` only the weights that some replica has not read at this step."""
        if period == 1 or not self.differing:
            self.differing = []
            return
        is_read = np.zeros(len(weights.names), bool)
        is_unread = is_read.copy()
        for own, copies in groups:
            holders = copies.sum(axis=0)
            is_read |= holders > 1
            is_unread |= (holders > 0) & (holders < np.isin(own, step.ranks).sum())
        compared = set(weights.names[is_read & ~is_unread])
        self.differing = [name for name in self.differing if name not in compared]

    def _comparable(self, weights: Stats, copies: np.ndarray) -> np.ndarray:
        """Narrow `copies` to true replicas with fingerprints.

        A weight that may be either a replica or a shard is a shard if it differs from the start.
        """
        copies = copies & (weights.fingerprint != 0)
        if not self.agreed:
            for name in weights.names[_differ(weights.fingerprint, copies)]:
                info = weights.info(name)
                if info.shards == info.replicas and name not in self.shards:
                    self.shards.append(name)
        return np.asarray(copies & ~np.isin(weights.names, self.shards)) if self.shards else copies

    def _cause(self, is_frozen: bool) -> str:
        if self.agreed and is_frozen:
            return "frozen"
        if self.apart_since is not None:
            return "local"
        if self.gradients_differed:
            return "exchange"
        return "update" if self.agreed else "start"

    def _report_without_tensor(self, step: Step, split: _Split) -> Alert:
        """The alert for a digest whose sampled ranks don't show which weight differs."""
        cause = self._cause(is_frozen=False)
        return self.alert(
            step,
            f"{split.who} at step {step.step}\n"
            f"the fingerprints in the run's stats table tell in which weights\n{ADVICE[cause]}",
            key="weights",
            severity="critical",
            ranks=split.blamed,
            phase=PHASE[cause],
            evidence={"cause": cause, "ranks_alike": split.counts},
        )

    def _report(
        self, step: Step, weights: Stats, copies: np.ndarray, columns: np.ndarray, split: _Split
    ) -> Alert:
        column = columns[0]
        tensor = weights.names[column]
        rows = np.flatnonzero(copies[:, column])
        fingerprints = weights.fingerprint[rows, column]
        _, first_holder, counts = np.unique(fingerprints, return_index=True, return_counts=True)

        # One rank stands for each of the two commonest versions.
        commonest = np.argsort(-counts, kind="stable")[:2]
        examples = rows[np.sort(first_holder[commonest])]
        norms = {int(step.ranks[row]): float(weights.l2[row, column]) for row in examples}
        both = " and ".join(f"{norm:.9g} on rank {rank}" for rank, norm in norms.items())
        cause = self._cause(is_frozen=not weights.info(tensor).requires_grad)
        when, which = f"at step {step.step}", "weights"
        since = {}
        if (period := period_of(step, "weights")) > 1:
            when = f"between steps {max(step.step - period, 0)} and {step.step}"
            which = "weights that were read"
            since = {"since_step": max(step.step - period + 1, 0)}
        return self.alert(
            step,
            f"{split.who} {when}, in {tensor}\n"
            f"{len(columns)} of {copies.any(axis=0).sum()} {which} differ; "
            f"this one's norm is {both}\n{ADVICE[cause]}",
            key="weights",
            severity="critical",
            ranks=split.blamed,
            tensor=tensor,
            phase=PHASE[cause],
            evidence={
                "cause": cause,
                "tensors": weights.names[columns[:MAX_TENSORS_LISTED]],
                "l2": norms,
                "ranks_alike": split.counts,
                **since,
            },
            save_tensor_of=list(norms),
        )


def _any_differ(weights: Stats, groups: list[tuple[tuple[int, ...], np.ndarray]]) -> bool:
    return any(_differ(weights.fingerprint, copies).any() for _, copies in groups)


def _norms_differ(stats: Stats) -> bool:
    """Whether any replicas' norms differ. Gradients have no fingerprints to compare."""
    bits = np.ascontiguousarray(stats.l2).view(np.uint64)
    return any(_differ(bits, copies).any() for _, copies in stats.replica_groups())


def _differ(values: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """For each tensor, whether its copies are not all equal."""
    first = values[copies.argmax(axis=0), np.arange(values.shape[1])]
    return np.asarray(((values != first) & copies).any(axis=0))
