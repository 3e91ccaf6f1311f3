"""The `vanishing_gradient` rule: finds gradients that are too small to train the first layers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from smdebug_stream import Alert, Event, Scope, Stats, Step

from .._built_in import MAX_LISTED, BuiltIn, parameter
from .._rotation import MIN_READINGS, TOO_FEW_READINGS, Symptom, period_of
from .._steps import merged_view, unoptimized_weights
from .._wording import and_more

EARLIEST_LAYERS = 2
"""This many of the first weight matrices must all be affected."""
RECOVERY = 4
"""A gradient that has grown this many times over since it was found is on its way back."""
HEALTHY_SHARE = 0.01
"""A gradient of this share of the largest has not faded, and can't be why its weight is still."""


@dataclass(kw_only=True)
class VanishingGradient(BuiltIn):
    """Finds gradients that fade on their way back, until too small to move the first layers.

    Only weight matrices count, and only their non-zero entries: a bias before a normalisation
    rightly gets no gradient. The two earliest matrices must be affected and not recovering, so
    residual branches and adapters that start near zero stay quiet.

    Example:
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> sizes = {"gradients/a": 1e-12, "gradients/b": 1e-9, "gradients/c": 1e-2}
        >>> tensors = {name: [[[size, size]]] for name, size in sizes.items()}
        >>> [alert] = run_rules(VanishingGradient(), [make_step(i, tensors) for i in range(30)])
        >>> alert.message.splitlines()[0]
        'gradients vanish in gradients/a and 1 more, as of step 29'
    """

    on_by_default = True
    takes_digests = True
    explains = ("unchanged_tensor",)

    threshold: float = parameter(1e-7, at_least=0)
    """Mean absolute gradient below which a tensor counts as vanished."""
    ratio: float = parameter(1e-4, at_least=0, at_most=1)
    """It must also be below this share of the largest layer's. With 1, only `threshold` counts."""
    fire_after: int = 30
    clear_after: int = 30

    level: float = field(default=0.0, init=False)
    """The earliest layer's gradient when it was first found to have vanished."""
    vanished: dict[str, float] = field(default_factory=dict, init=False)
    """The name of the last gradient that was found to have vanished, with its `level`."""
    sizes: dict[str, float] = field(default_factory=dict, init=False)
    """Each gradient's mean size when last read, over its non-zero entries."""
    matrices: list[str] = field(default_factory=list, init=False)
    """The matrices' gradients, from input to output."""
    small: dict[str, Symptom] = field(default_factory=dict, init=False)
    """The earliest matrices, if they were too small when last read."""

    def on_step(self, step: Step) -> Iterator[Alert]:
        period, step = period_of(step, "gradients"), merged_view(step)
        stats = step.select("gradients/*")
        if period > 1 and (local := step.select("local_gradients/*")).names.size:
            stats, period = local, 1  # each rank's own are read at every step, and fade alike
        has_gradients = stats.names.size or (period > 1 and self.sizes)
        if step.mode != "train" or step.skipped or not has_gradients or stats.non_finite.any():
            self.abstain("no gradients seen")
            return
        read = self._read(step, stats, period)
        sizes = self.sizes
        for name, level in self.vanished.items():
            if not sizes.get(name, 0) > RECOVERY * level:
                self.keep_open("gradients")
        limit = self.threshold
        if self.ratio < 1:
            limit = min(limit, self.ratio * max(sizes.values()))
        earliest = list(islice(filter(sizes.get, self.matrices), EARLIEST_LAYERS))
        self.small = {
            name: self.small.get(name) or Symptom(step.step + 1 - period)
            for name in earliest
            if sizes[name] < limit
        }
        for name, symptom in self.small.items():
            if name in read:
                symptom.add_reading(step.step)
        if not earliest or len(self.small) < len(earliest):
            self.level = 0.0
            return
        if self.level and sizes[earliest[0]] > RECOVERY * self.level:
            self.level = 0.0
            return
        if period > 1 and self.small[earliest[0]].readings < MIN_READINGS:
            self.read_everything()
        if all(each.is_due(step.step, period, self.fire_after) for each in self.small.values()):
            self.level = self.level or sizes[earliest[0]]
            self.vanished = {earliest[0]: self.level}
            yield self._report(step, [name for name in self.matrices if 0 < sizes[name] < limit])

    def on_end(self, event: Event) -> None:
        if len(self.small) == EARLIEST_LAYERS:
            self.abstain(TOO_FEW_READINGS)

    def _read(self, step: Step, stats: Stats, period: int) -> dict[str, float]:
        nonzero = (stats.count - stats.zero_count).sum(axis=0)
        sizes = np.nansum(stats.l1, axis=0) / np.maximum(nonzero, 1)
        read = dict(zip(_exchanged(stats.names), sizes.tolist(), strict=True))
        if period > 1:
            if new := read.keys() - self.sizes.keys():
                self.matrices += [name for name in _matrices_in_order(step, stats) if name in new]
            self.sizes |= read
            return read
        # Most steps have the same gradients as the last, none small, and are spared the sorting.
        if read.keys() != self.sizes.keys() or self.small:
            self.matrices = _matrices_in_order(step, stats)
        self.sizes = read
        return read

    def _report(self, step: Step, vanished: list[str]) -> Alert:
        sizes = self.sizes
        strongest = max(sizes, key=sizes.__getitem__)
        earliest, largest = sizes[vanished[0]], sizes[strongest]
        healthy = {name for name in sizes if sizes[name] >= HEALTHY_SHARE * largest}
        spared = [
            name.replace("gradients/", "weights/", 1) for name in sorted(healthy - {*vanished})
        ]
        return self.alert(
            step,
            f"gradients vanish in {and_more(vanished)}, as of step {step.step}\n"
            f"its mean size is {earliest:.2g}, against {largest:.2g} in {strongest}\n"
            "Use activations that don't saturate, residual connections or normalisation, "
            "and check the initialisation.",
            key="gradients",
            tensor=vanished[0],
            phase="backward",
            evidence={"tensors": vanished[:MAX_LISTED], "abs_mean": earliest, "largest": largest},
            scope=Scope(
                began=max(each.began for each in self.small.values()),
                tensors=vanished,
                spared_tensors=spared + unoptimized_weights(step),
            ),
        )


def _exchanged(names: Iterable[str]) -> list[str]:
    return [name.removeprefix("local_") for name in names]


def _matrices_in_order(step: Step, gradients: Stats) -> list[str]:
    """The matrices from input to output. The earliest layer gets its gradient last."""
    matrices = _exchanged(name for name in gradients.names if len(gradients.info(name).shape) > 1)
    local = step.select("local_gradients/*")
    arrival = dict(zip(local.names, local.order.max(axis=0), strict=True))
    return sorted(matrices, key=lambda name: -arrival.get(f"local_{name}", 0))
