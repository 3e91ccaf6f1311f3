"""Counts the tokens that each expert of a mixture gets, as the collection `routing`.

A *mixture* is a layer with a child called `experts`, and another called `router` or `gate`. What
routers return varies too much to rely on, so tokens are counted as the experts are called:

- Experts that are separate modules each count the rows of their input.
- One module for all, as in Transformers, is given each token's experts and their weights.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module, ModuleDict, ModuleList

from ...rank.recorder import Recorder
from ...rank.step.block import StepBlock
from ..model.layers import Layer
from ..model.models import Models
from ..tensors.dtypes import PLAIN
from ..tensors.reader import TensorReader, leaves

ROWS_A_STEP = 64
"""Mixtures take turns, so that a step has about this many experts' rows at most."""
_ROUTER = re.compile("router|gate|gating|switch")


@dataclass(eq=False)
class Mixture:
    """One mixture, with its tokens in the open step."""

    path: str
    experts: int
    turn: int
    tokens: Any = None
    """For each expert: a list, or a tensor on the model's device."""


class Mixtures:
    """The mixtures of the current models. It marks their experts' layers with `is_expert`."""

    def __init__(self, models: Models) -> None:
        self.all: list[Mixture] = []
        self.places: dict[Layer, tuple[Mixture, int | None]] = {}
        """For an expert's layer, its mixture and its number. A layer for all has no number."""
        for layer in models.layers.values():
            children = getattr(layer.module(), "_modules", {})
            if isinstance(children, dict) and (experts := children.get("experts")) is not None:
                if any(map(_ROUTER.search, children)):
                    self._add(models, layer.path or layer.module_type, experts)
        rows = sum(mixture.experts for mixture in self.all)
        self.period = 1 << (max(rows - 1, 0) // ROWS_A_STEP).bit_length()

    def _add(self, models: Models, path: str, experts: Module) -> None:
        members: dict[int | None, Module] = {None: experts}
        count = getattr(experts, "num_experts", None)
        if isinstance(experts, ModuleList | ModuleDict):
            members, count = dict(enumerate(experts.children())), len(experts)
        if type(count) is int and count > 1:
            mixture = Mixture(path, count, turn=len(self.all))
            self.all.append(mixture)
            for number, member in members.items():
                if layer := models.layer(member):
                    layer.is_expert = True
                    self.places[layer] = mixture, number


class Routing:
    """Adds up each mixture's tokens over a training step, and records a row for each expert."""

    def __init__(self, recorder: Recorder, models: Models, reader: TensorReader) -> None:
        self._recorder = recorder
        self._models = models
        self._reader = reader
        self._counted: list[Mixture] = []

    def step_begins(self) -> None:
        self._models.cached(Mixtures)
        while self._counted:
            self._counted.pop().tokens = None

    def on_expert(self, block: StepBlock, layer: Layer, args: Any, keywords: Any) -> None:
        mixtures = self._models.cached(Mixtures)
        mixture, number = mixtures.places[layer]
        period = 1 if "routing" in self._recorder.capture.every else mixtures.period
        is_due = (block.step + mixture.turn) % period == 0
        if not is_due or block.mode != "train" or "routing" not in block.collections:
            return
        given = [tensor for _, tensor in leaves((args, keywords)) if type(tensor) in PLAIN]
        was_counted = mixture.tokens is not None
        if number is None:
            _count_choices(mixture, given)
        elif given and not given[0].is_nested:
            mixture.tokens = mixture.tokens or [0] * mixture.experts
            mixture.tokens[number] += given[0].shape[:-1].numel()
        if not was_counted and mixture.tokens is not None:
            self._counted.append(mixture)

    def step_ends(self, block: StepBlock) -> None:
        for mixture in self._counted:
            tokens = mixture.tokens
            if isinstance(tokens, list):
                if len(set(tokens)) == 1:  # each runs on all tokens, or on a padded batch
                    continue
                tokens = torch.tensor(tokens, dtype=torch.int64, device="cpu")
            names = (f"routing/{mixture.path}.{number}" for number in range(mixture.experts))
            entries = [self._recorder.names.entry(name, (), "int64") for name in names]
            self._reader.measure_many(block, entries, tokens.unbind())


def _count_choices(mixture: Mixture, given: list[torch.Tensor]) -> None:
    """Count the experts' numbers in `(states, numbers, weights)`. It waits for no device."""
    if len(given) != 3 or given[1].is_floating_point() or given[1].shape != given[2].shape:
        return
    # A number past the last marks a token for another rank. Any other would be a device's assert.
    numbers = given[1].detach().flatten().long().clamp(-1, mixture.experts) + 1
    counts = numbers.new_zeros(mixture.experts + 2).index_add_(0, numbers, torch.ones_like(numbers))
    mixture.tokens = counts[1:-1] if mixture.tokens is None else mixture.tokens + counts[1:-1]
