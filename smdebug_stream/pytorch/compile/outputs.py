"""Records layer outputs inside compiled code, through the probes that `inductor.py` inserts."""

from __future__ import annotations

from threading import get_ident
from typing import Any

import torch
from torch import nn

from ...rank.step.block import StepBlock
from ..loop import TrainingLoop
from ..model import wrappers
from ..model.layers import Layer
from ..model.models import Models
from ..tensors.reader import local
from .inductor import ProbeSite

NOT_PROBED = "Layer outputs inside torch.compile are not recorded."
RELUS_FUSED = "Some ReLU layers are fused away by torch.compile and can't be checked."
_RELUS = ("ReLU", "ReLU6")
_LOOKUPS = (nn.Embedding, nn.EmbeddingBag)
"""One of these may share its weight with the layer that multiplies by it."""

Target = tuple[Layer, str] | None
"""A layer, and what the tensor's name adds to the layer's."""


class CompiledOutputs:
    """Handles the probes, and records each probed tensor as the output of its layer."""

    def __init__(self, loop: TrainingLoop) -> None:
        self._loop = loop
        self._recorder = loop.recorder
        self._models = loop.models
        self._reviewed: dict[int, Layer] | None = None
        self._recorder.before_publish.append(self._review)

    def on_probe(self, weight: int, site: tuple[Any, ...], tensor: torch.Tensor) -> None:
        """`weight` is an id, and `site` has the fields of a `ProbeSite`."""
        self._loop.runs_compiled_code = True
        block = self._block(trains=site[0])
        if block is None:
            return
        index = self._models.cached(ProbeTargets)
        if (weight, site) not in index.targets:
            index.targets[weight, site] = index.find(weight, ProbeSite(*site))
        if target := index.targets[weight, site]:
            layer, suffix = target
            calls = self._loop.calls
            has_own_hook = calls and calls[-1].path == layer.path
            if not has_own_hook:
                self._loop.has_compiled_outputs = True
                self._loop.activations.record_buffer(block, layer, suffix, tensor, bool(calls))

    def _review(self, block: StepBlock) -> None:
        """After a model's first step, tell the user which compiled layers were not recorded."""
        layers = self._models.layers
        if block.mode != "train" or "outputs" not in block.collections or self._reviewed is layers:
            return
        self._reviewed = layers
        for layer in layers.values():
            module = layer.module()
            if (
                module is not None
                and wrappers.is_compiled(module)
                and self._has_no_probed_layer(layer, module)
            ):
                self._recorder.note(NOT_PROBED)
        unseen = (each for each in layers.values() if not each.is_seen and each.kind == "layer")
        if self._loop.has_compiled_outputs and any(layer.module_type in _RELUS for layer in unseen):
            self._recorder.note(RELUS_FUSED)

    def _has_no_probed_layer(self, compiled: Layer, module: nn.Module) -> bool:
        submodules = [layer for each in module.modules() if (layer := self._models.layer(each))]
        inner = [layer for layer in submodules if layer.path != compiled.path]
        return bool(inner) and not any(layer.is_seen for layer in inner)

    def _block(self, trains: bool) -> StepBlock | None:
        loop = self._loop
        if loop.backward_depth or get_ident() != self._recorder.heartbeat.thread:
            return None
        if loop.calls:
            return loop.block
        if not trains:
            return None
        # The model is called inside a compiled function, where no hook of its own runs.
        loop.find_models()
        if not self._models.parameters:
            return None
        block = loop.begin_step()
        self._recorder.enter("forward")
        return block


class ProbeTargets:
    """Works out which layer a probed tensor belongs to, from the weight that the probe passes."""

    def __init__(self, models: Models) -> None:
        self.targets: dict[tuple[int, tuple[Any, ...]], Target] = {}
        """A cache of `find`, by the probe's arguments."""
        self._layers = models.layers
        self._by_weight: dict[int, Layer] = {}
        self._by_path: dict[str, Layer] = {}

    def find(self, weight: int, site: ProbeSite) -> Target:
        if weight not in self._by_weight:  # FSDP makes each whole weight as it is first needed
            self._index()
        owner = self._by_weight.get(weight)
        if owner is None:
            return None
        if not site.addend:
            return self._producer(owner, site)
        module = owner.module()
        has_bias = module is not None and _own(module, "bias") is not None
        if site.addend == "other":
            return owner, ":sum"
        return owner, "" if has_bias == (site.addend == "bias") else ":product"

    def _producer(self, owner: Layer, site: ProbeSite) -> Target:
        parts = owner.path.split(".")
        path = ".".join([*parts[: len(parts) - site.up], *site.down])
        layer = self._by_path.get(path) if site.up <= len(parts) else None
        fits = layer is not None and layer.module_type == site.module_type
        return (layer, "") if layer and fits else None

    def _index(self) -> None:
        for layer in self._layers.values():
            module = layer.module()
            if module is None or layer.kind != "layer":
                continue
            self._by_path[layer.path] = layer
            weight = _own(module, "weight")
            if weight is not None and not isinstance(module, _LOOKUPS):
                self._by_weight[id(local(weight))] = layer


def _own(module: nn.Module, name: str) -> torch.Tensor | None:
    """A module's own parameter. Under ZeRO 3, `_parameters[name]` would all-gather it."""
    return dict(module._parameters.items()).get(name)
