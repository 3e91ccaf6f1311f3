"""The `vanishing_gradient` rule: finds gradients that are too small to train the first layers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Alert, Scope, Stats, Step

from .._built_in import MAX_LISTED, BuiltIn, parameter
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

    def on_step(self, step: Step) -> Iterator[Alert]:
        step = merged_view(step)
        stats = step.select("gradients/*")
        if step.mode != "train" or step.skipped or not stats.names.size or stats.non_finite.any():
            self.abstain("no gradients seen")
            return
        nonzero = (stats.count - stats.zero_count).sum(axis=0)
        sizes = np.nansum(stats.l1, axis=0) / np.maximum(nonzero, 1)
        for name, level in self.vanished.items():
            if not (sizes[stats.names == name] > RECOVERY * level).any():
                self.keep_open("gradients")
        limit = self.threshold
        if self.ratio < 1:
            limit = min(limit, self.ratio * sizes.max())
        is_small = (sizes < limit) & (nonzero > 0)
        # Most steps have no small gradient, and are spared the sorting.
        matrices = _matrices_in_order(step, stats, nonzero > 0) if is_small.any() else []
        if not matrices or not is_small[matrices[:EARLIEST_LAYERS]].all():
            self.level = 0.0
        elif self.level and sizes[matrices[0]] > RECOVERY * self.level:
            self.level = 0.0
        else:
            self.level = self.level or float(sizes[matrices[0]])
            self.vanished = {stats.names[matrices[0]]: self.level}
            yield self._report(step, stats.names, sizes, [i for i in matrices if is_small[i]])

    def _report(
        self, step: Step, names: np.ndarray, sizes: np.ndarray, columns: list[int]
    ) -> Alert:
        vanished = list(names[columns])
        earliest = sizes[columns[0]]
        largest = sizes.max()
        is_healthy = sizes >= HEALTHY_SHARE * largest
        is_healthy[columns] = False
        spared = [name.replace("gradients/", "weights/", 1) for name in names[is_healthy]]
        return self.alert(
            step,
            f"gradients vanish in {and_more(vanished)}, as of step {step.step}\n"
            f"its mean size is {earliest:.2g}, against {largest:.2g} in {names[sizes.argmax()]}\n"
            "Use activations that don't saturate, residual connections or normalisation, "
            "and check the initialisation.",
            key="gradients",
            tensor=vanished[0],
            phase="backward",
            evidence={"tensors": vanished[:MAX_LISTED], "abs_mean": earliest, "largest": largest},
            scope=Scope(tensors=vanished, spared_tensors=spared + unoptimized_weights(step)),
        )


def _matrices_in_order(step: Step, gradients: Stats, among: np.ndarray) -> list[int]:
    """The matrices' columns from input to output. The earliest layer gets its gradient last."""
    names = gradients.names
    matrices = [int(i) for i in np.flatnonzero(among) if len(gradients.info(names[i]).shape) > 1]
    local = step.select("local_gradients/*")
    arrival = dict(zip(local.names, local.order.max(axis=0), strict=True))
    return sorted(matrices, key=lambda i: -arrival.get(f"local_{names[i]}", 0))
