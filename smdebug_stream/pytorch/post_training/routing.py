"""Counts the tokens that each expert of a mixture gets, as the collection `routing`.

A *mixture* is a layer with experts, and a child or a weight called `router` or `gate`. What routers
return varies too much to rely on, so tokens are counted in the first of these ways that works:

- Separate modules in a child called `experts` each count the rows of their input.
- One such child for all, as in Transformers, is given each token's experts and their weights.
- The router's choices are read from the layer's autograd graph, by `router_choices.py`.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Conv1d, ConvTranspose1d, Module, ModuleDict, ModuleList
from torch.nn.parameter import is_lazy

from ...rank.recorder import Recorder
from ...rank.step.block import StepBlock
from ..model.layers import Layer
from ..model.models import Models
from ..tensors.dtypes import PLAIN
from ..tensors.reader import TensorReader, leaves
from .router_choices import choices_in

ROWS_A_STEP = 64
"""Mixtures take turns, so that a step has about this many experts' rows at most."""
MAX_SEARCHES = 3
"""After so many in a row that find no choice in a layer's graph, it is not searched again."""
_ROUTER = re.compile("router|gate|gating|switch")


@dataclass(eq=False)
class Mixture:
    """One mixture, with its tokens in the open step."""

    layer: Layer
    experts: int
    turn: int
    rows: list[int] | None = None
    """For each expert that is a module, the rows that it was given."""
    choices: Tensor | None = None
    """For each expert, how often it was chosen. It is on the model's device."""
    searches_left: int = MAX_SEARCHES

    @property
    def has_own_rows(self) -> bool:
        """False if each expert runs on all tokens, or on a padded batch."""
        return len(set(self.rows or ())) > 1

    def add_choices(self, numbers: Tensor) -> None:
        """It waits for no device."""
        # A number past the last is a token for another rank. Any other would be a device's assert.
        numbers = numbers.detach().flatten().long().clamp(-1, self.experts) + 1
        counts = numbers.new_zeros(self.experts + 2).index_add_(
            0, numbers, torch.ones_like(numbers)
        )
        self.choices = counts[1:-1] if self.choices is None else self.choices + counts[1:-1]


class Mixtures:
    """The mixtures of the current models. It marks their layers with `counts_tokens`."""

    def __init__(self, models: Models) -> None:
        self.all: dict[Layer, Mixture] = {}
        self.places: dict[Layer, tuple[Mixture, int | None]] = {}
        """For an expert's layer, its mixture and its number. A layer for all has no number."""
        for layer in models.layers.values():
            module = layer.module()
            if module is not None and layer.kind == "layer":
                if any(map(_ROUTER.search, [*module._modules, *module._parameters])):
                    self._add(models, layer, module)
        rows = sum(mixture.experts for mixture in self.all.values())
        self.period = 1 << (max(rows - 1, 0) // ROWS_A_STEP).bit_length()

    def _add(self, models: Models, layer: Layer, module: Module) -> None:
        experts = module._modules.get("experts")
        members: dict[int | None, Module] = {} if experts is None else {None: experts}
        count = getattr(experts, "num_experts", None)
        if isinstance(experts, ModuleList | ModuleDict):
            members, count = dict(enumerate(experts.children())), len(experts)
        elif type(count) is not int:
            count = _count_by_shapes(module)
        if count > 1:
            mixture = self.all[layer] = Mixture(layer, count, turn=len(self.all))
            layer.counts_tokens = True
            for number, member in members.items():
                if own := models.layer(member):
                    own.counts_tokens = True
                    self.places[own] = mixture, number


class Routing:
    """Adds up each mixture's tokens over a training step, and records a row for each expert."""

    def __init__(self, recorder: Recorder, models: Models, reader: TensorReader) -> None:
        self._recorder = recorder
        self._models = models
        self._reader = reader
        self._counted: dict[Mixture, None] = {}

    def step_begins(self) -> None:
        self._models.cached(Mixtures)
        while self._counted:
            mixture, _ = self._counted.popitem()
            mixture.rows = mixture.choices = None

    def on_return(self, block: StepBlock, layer: Layer, arguments: Any, output: Any) -> None:
        """A mixture or an expert has returned. One layer may be both."""
        if block.mode != "train" or "routing" not in block.collections:
            return
        mixtures = self._models.cached(Mixtures)
        period = 1 if "routing" in self._recorder.capture.every else mixtures.period
        mixture, number = mixtures.places.get(layer, (None, None))
        if mixture and (block.step + mixture.turn) % period == 0:
            self._counted[mixture] = None
            _count_inputs(mixture, number, _tensors_in(arguments))
        mixture = mixtures.all.get(layer)
        if mixture and mixture.searches_left and (block.step + mixture.turn) % period == 0:
            self._counted[mixture] = None
            _search_graph(mixture, _tensors_in(arguments), _tensors_in(output))

    def step_ends(self, block: StepBlock) -> None:
        for mixture in self._counted:
            tokens = mixture.choices
            if mixture.has_own_rows:
                tokens = torch.tensor(mixture.rows, dtype=torch.int64, device="cpu")
            if tokens is not None:
                path = mixture.layer.path or mixture.layer.module_type
                names = (f"routing/{path}.{number}" for number in range(mixture.experts))
                entries = [self._recorder.names.entry(name, (), "int64") for name in names]
                self._reader.measure_many(block, entries, tokens.unbind())


def _count_inputs(mixture: Mixture, number: int | None, given: list[Tensor]) -> None:
    """Count one expert's rows, or with no `number` those of `(states, numbers, weights)`."""
    if number is not None and given and not given[0].is_nested:
        mixture.rows = mixture.rows or [0] * mixture.experts
        mixture.rows[number] += given[0].shape[:-1].numel()
    elif number is None and len(given) == 3:
        if not given[1].is_floating_point() and given[1].shape == given[2].shape:
            mixture.add_choices(given[1])
            mixture.searches_left = 0


def _search_graph(mixture: Mixture, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    module = mixture.layer.module()
    if mixture.has_own_rows:
        mixture.searches_left = 0
    elif module is not None and outputs and outputs[0].grad_fn:
        found = choices_in(outputs[0], inputs, _router_of(module), mixture.experts)
        mixture.searches_left = MAX_SEARCHES if found else mixture.searches_left - 1
        for numbers in found:
            mixture.add_choices(numbers)


def _router_of(module: Module) -> list[Tensor]:
    """The matrices whose names, or whose modules' names, are a router's."""
    own = [each for name, each in module._parameters.items() if _ROUTER.search(name)]
    for name, child in module._modules.items():
        if child is not None and _ROUTER.search(name):
            own += child.parameters()
    return [each for each in own if each is not None and not is_lazy(each) and each.dim() == 2]


def _count_by_shapes(module: Module) -> int:
    """A size of the router that is also the length of a list of modules, or a stack of matrices."""
    children = [own for own in module.children() if not isinstance(own, Conv1d | ConvTranspose1d)]
    lengths = [len(each) for each in children if isinstance(each, ModuleList | ModuleDict)]
    weights = (each for own in (module, *children) for each in own.parameters(recurse=False))
    lengths += [len(each) for each in weights if not is_lazy(each) and each.dim() == 3]
    sizes = {size for matrix in _router_of(module) for size in matrix.shape}
    return next((length for length in lengths if length in sizes), 0)


def _tensors_in(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in leaves(value) if type(tensor) in PLAIN]
