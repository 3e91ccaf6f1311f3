"""The `check_input_images` rule: finds input images that are not normalised."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

import numpy as np

from smdebug_stream import Alert, Stats, Step

from .._built_in import BuiltIn
from .._choosing_tensors import by_regex, chosen

IMAGE_DIMENSIONS = 4


@dataclass(kw_only=True)
class CheckInputImages(BuiltIn):
    """Input images that are not normalised: their mean, over all channels, is far from 0."""

    threshold_mean: float = 0.2
    threshold_samples: int = 500
    """Images in one verdict."""
    regex: str = ""
    """Chooses the input. By default the first with four dimensions."""
    channel: int = 1
    """Has no effect."""
    images: int = field(default=0, init=False)
    total: float = field(default=0.0, init=False)
    """The sum of those images' means."""

    def __post_init__(self) -> None:
        self.require(threshold_mean=(0, inf), threshold_samples=(1, inf))
        self._input = by_regex("inputs/*", self.regex)

    def on_step(self, step: Step) -> Iterator[Alert]:
        inputs = step.select("inputs/*")
        names = list(inputs.names[chosen(inputs, [self._input])])
        if not self.regex:
            names = [name for name in names if len(inputs.info(name).shape) == IMAGE_DIMENSIONS]
        if step.mode == "train" and names:
            self._add(inputs, names[0])
        if self.images < self.threshold_samples:
            self.abstain("too few images")
            return
        mean = self.total / self.images
        self.images = 0
        self.total = 0.0
        if abs(mean) > self.threshold_mean:
            yield self.alert(
                step,
                f"the images in {names[0]} are not normalised\n"
                f"their mean is {mean:.3g}\n"
                "Subtract the dataset's mean.",
                key="mean",
                tensor=names[0],
                phase="input",
            )

    def _add(self, inputs: Stats, name: str) -> None:
        mean = float(inputs[name].spread().mean)
        if np.isfinite(mean):
            image_size = max(np.prod(inputs.info(name).shape[1:]), 1)
            images = int(inputs[name].count.sum() // image_size)
            self.images += images
            self.total += images * mean
