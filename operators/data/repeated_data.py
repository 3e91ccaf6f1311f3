"""The `repeated_data` rule: finds a loader that repeats its last epoch, or each of its batches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from smdebug_stream import Alert, Event, Step

from .._built_in import BuiltIn
from .._steps import unless_all
from .._wording import on_ranks
from . import _passes

DATASETS_REMEMBERED = 8
APART = 2
"""The fewest steps between two epochs. Closer ones are two loaders seeded alike on purpose."""


@dataclass(kw_only=True)
class RepeatedData(BuiltIn):
    """Finds a shuffling loader that goes through its data in the same order as last epoch.

    It compares the first indices that the sampler draws, so random augmentation hides nothing.
    Loaders that don't shuffle, and those of evaluation, are left alone. It also finds a loader
    whose workers all give the same batches, unless its sampler asks for them.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> data = {"dataset": 0, "shuffles": True, "order": 7, "epoch": 0}
        >>> stream = []
        >>> for i in (0, 50):
        ...     stream += [Event(kind="loader", time=i, rank=0, step=i, data=data), make_step(i)]
        >>> [alert] = run_rules(RepeatedData(), stream)
        >>> alert.message.splitlines()[0]
        'the shuffled loader repeats the order of its last epoch, as of step 50'
    """

    on_by_default = True
    takes_digests = True

    waiting: _passes.Waiting = field(default_factory=dict, init=False)
    latest: dict[str, dict[str, _passes.Pass]] = field(default_factory=dict, init=False)
    """By rank and dataset. A pass that is a repeat has the step of the earlier one as `repeats`."""
    workers_repeat: bool = field(default=False, init=False)
    """Whether they ever have. A new pass takes a few rounds to show it again."""

    def on_event(self, event: Event) -> None:
        _passes.keep(self.waiting, event)
        if event.kind == "new_optimizer":  # another training, or a resume, may well begin alike
            self.latest.pop(str(event.rank), None)

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train":
            self.abstain("")
            return
        for rank, passes in _passes.take(self.waiting, step).items():
            for each in passes:
                if each["shuffles"] and each["order"] is not None:
                    self._compare(self.latest.setdefault(str(rank), {}), each)
        repeats = {
            int(rank): each
            for rank, by_dataset in self.latest.items()
            for each in by_dataset.values()
            if "repeats" in each
        }
        if repeats:
            yield self._report(step, repeats)
        if any(signals.repeating_workers for signals in step.signals):
            yield self._report_workers(step)
        elif self.workers_repeat:
            self.keep_open("workers")
        elif not self.latest:
            self.abstain("no shuffled loader seen")

    def _compare(self, by_dataset: dict[str, _passes.Pass], current: _passes.Pass) -> None:
        earlier = by_dataset.pop(str(current["dataset"]), None)
        if earlier and earlier["order"] == current["order"]:
            if current["step"] - earlier["step"] >= APART:
                current["repeats"] = earlier["step"]
        by_dataset[str(current["dataset"])] = current
        if len(by_dataset) > DATASETS_REMEMBERED:
            del by_dataset[next(iter(by_dataset))]

    def _report_workers(self, step: Step) -> Alert:
        counts = [signals.repeating_workers for signals in step.signals]
        ranks, workers = unless_all(step, list(map(bool, counts))), max(counts)
        self.workers_repeat = True
        return self.alert(
            step,
            f"the loader's workers 0 to {workers - 1} give the same batches{on_ranks(ranks)}, "
            f"as of step {step.step}\n"
            f"each batch comes {workers} times in a row\n"
            "Split an iterable dataset by get_worker_info(), and seed each worker differently.",
            key="workers",
            ranks=ranks,
            phase="input",
            evidence={"workers": workers},
        )

    def _report(self, step: Step, repeats: dict[int, _passes.Pass]) -> Alert:
        ranks = unless_all(step, [rank in repeats for rank in step.ranks])
        first = repeats[min(repeats)]
        numbers = f"it begins with the same samples as near step {first['repeats']}"
        if "epoch" in first:
            numbers += f", and its sampler's epoch is still {first['epoch']}"
            advice = "Call sampler.set_epoch(epoch) before each epoch."
        else:
            advice = "Seed its generator once, and not anew for each epoch."
        return self.alert(
            step,
            f"the shuffled loader repeats the order of its last epoch{on_ranks(ranks)}, "
            f"as of step {first['step']}\n{numbers}\n{advice}",
            key="order",
            ranks=ranks,
            phase="input",
            evidence={"earlier_step": first["repeats"]},
        )
