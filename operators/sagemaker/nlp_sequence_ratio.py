"""The `nlp_sequence_ratio` rule: finds batches that are mostly one token, such as padding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from smdebug_stream import Alert, Need, Step

from .._built_in import BuiltIn
from .._choosing_tensors import by_regex
from .._steps import joined


@dataclass(kw_only=True)
class NLPSequenceRatio(BuiltIn):
    """One token, such as padding or the unknown word, makes up too much of a batch."""

    tensor_regex: str = "^inputs/(0|input_ids)$"
    """Chooses the input. Only one of whole numbers is looked at."""
    token_values: str = "0"
    """Separated by commas."""
    token_thresholds_percent: str = "50"
    """One for each token, or one for all."""
    every: int = 10
    """Steps between the batches that are looked at."""

    def __post_init__(self) -> None:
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
