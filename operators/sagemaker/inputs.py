"""Rules about a batch's contents: `check_input_images` and `nlp_sequence_ratio`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Alert, Need, Stats, Step

from .._built_in import BuiltIn, parameter
from .._choosing_tensors import IMAGE_DIMENSIONS, by_regex, chosen
from .._steps import joined


@dataclass(kw_only=True)
class CheckInputImages(BuiltIn):
    """Finds input images that are not normalised: their mean, over all channels, is far from 0."""

    threshold_mean: float = parameter(0.2, at_least=0)
    threshold_samples: int = parameter(500, at_least=1)
    """Images in one verdict."""
    regex: str = ""
    """Chooses the input. By default the first with four dimensions."""
    channel: int = 1
    """Has no effect."""
    images: int = field(default=0, init=False)
    total: float = field(default=0.0, init=False)
    """The sum of those images' means."""

    def __post_init__(self) -> None:
        super().__post_init__()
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


@dataclass(kw_only=True)
class NLPSequenceRatio(BuiltIn):
    """Finds a batch in which one token, such as padding or the unknown word, is too common."""

    tensor_regex: str = "^inputs/(0|input_ids)$"
    """Chooses the input. Only one of whole numbers is looked at."""
    token_values: str = "0"
    """Separated by commas."""
    token_thresholds_percent: str = "50"
    """One for each token, or one for all."""
    every: int = 10
    """Steps between the batches that are looked at."""

    def __post_init__(self) -> None:
        super().__post_init__()
        tokens = self.token_values.split(",")
        limits = self.token_thresholds_percent.split(",")
        if len(limits) == 1:
            limits *= len(tokens)
        if len(limits) != len(tokens):
            raise ValueError(
                "token_thresholds_percent needs one number, or one for each of token_values"
            )
        self._limits = dict(zip(map(int, tokens), map(float, limits), strict=True))

    @property
    def needs(self) -> Sequence[Need]:
        return [by_regex("inputs/*", self.tensor_regex, every=self.every, mode="train")]

    def on_step(self, step: Step) -> Iterator[Alert]:
        sent = step.tensors()
        inputs = {name: joined(sent[name]) for name in filter(self.needs[0].covers, sent)}
        names = [name for name, value in inputs.items() if value.dtype.kind in "iu" and value.size]
        if not names:
            self.abstain("no tokens seen")
        for name in names:
            for token, limit in self._limits.items():
                share = 100 * np.mean(inputs[name] == token)
                if share > limit:
                    yield self.alert(
                        step,
                        f"the token {token} makes up {share:.0f}% of {name}, at step {step.step}\n"
                        "Batch sequences of like length, or check the vocabulary.",
                        key=f"{name} {token}",
                        tensor=name,
                        phase="input",
                    )
