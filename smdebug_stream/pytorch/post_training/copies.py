"""Compares a model with its untrained copies: generators, references, targets and averages.

A *copy* is a module that the script calls, that no optimizer trains, and whose weights have the
same shapes as a trained model's. After each step, a sample of one matrix is compared in the two.
"""

from __future__ import annotations

import functools
import os
import traceback
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from ...events import rows as R
from ...events.signals import MAX_COPIES, CopyState
from ...rank.step.block import DISCARD, StepBlock
from ..model import wrappers
from ..model.models import Models, shapes_of
from ..tensors.dtypes import PLAIN
from ..tensors.reader import TensorReader

SAMPLE_SIZE = 4096
FAR = 0.02
"""A value that differs from the model's by this share of itself should move when it is updated."""
MAX_NAME_LENGTH = 200
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_NOT_THE_SCRIPT = ("torch", "smdebug_stream")


@dataclass(kw_only=True)
class _Pair:
    """A copy and its model, with their samples as the last step ended."""

    name: str
    copy: weakref.ref[Module]
    owners: tuple[weakref.ref[Module], ...]
    """The layer that holds the matrix, in the copy and in the model."""
    matrix: str
    ran: bool = False
    version: int | None = None
    samples: tuple[torch.Tensor, torch.Tensor] | None = None

    def matrices(self) -> list[Any]:
        """The copy's and the model's, or none if they can't be compared at present."""
        found = [layer._parameters.get(self.matrix) for own in self.owners if (layer := own())]
        return found if len(found) == 2 and _are_comparable(*found) else []


class Copies:
    """Finds the copies as they are called, and adds a `CopyState` for each to a step's signals."""

    def __init__(self, models: Models, reader: TensorReader) -> None:
        self._models = models
        self._reader = reader
        self._pairs: list[_Pair] = []

    def on_untrained_module(self, module: Module) -> None:
        for pair in self._pairs:
            if pair.copy() is module:
                pair.ran = True
                return
        if not (module._modules or module._parameters):
            return
        examined = self._models.cached(_no_modules)
        if id(module) not in examined:
            examined[id(module)] = module
            self._forget_gone()
            if len(self._pairs) < MAX_COPIES and (found := self._pair_up(module)):
                self._pairs.append(found)

    def step_ends(self, block: StepBlock) -> None:
        if self._pairs:
            self._forget_gone()
            for pair in self._pairs:
                if matrices := pair.matrices():
                    self._compare(block, pair, *matrices)

    def _forget_gone(self) -> None:
        """Drop copies that were freed, or that an optimizer now trains."""
        self._pairs = [
            pair
            for pair in self._pairs
            if (copy := pair.copy()) is not None and not self._models.layer(copy)
        ]

    def _pair_up(self, copy: Module) -> _Pair | None:
        if any(parameter.sharded_over for parameter in self._models.parameters):
            return None
        shapes = shapes_of(copy)
        for layer in self._models.layers.values():
            model = layer.module() if layer.is_model else None
            if model is None or shapes_of(model) != shapes:
                continue
            places = zip(_places(copy), _places(model), strict=False)
            for (ours, name, own), (theirs, _, trained) in reversed(list(places)):
                if trained.requires_grad and trained.dim() > 1 and _are_comparable(own, trained):
                    owners = weakref.ref(ours), weakref.ref(theirs)
                    label = self._name_of(copy)
                    return _Pair(
                        name=label, copy=weakref.ref(copy), owners=owners, matrix=name, ran=True
                    )
        return None

    def _name_of(self, copy: Module) -> str:
        """Its class and the line that first called it, as in "Policy at train.py:12"."""
        name = wrappers.class_name(copy)
        for frame, line in traceback.walk_stack(None):
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_SCRIPT:
                name += f" at {os.path.basename(frame.f_code.co_filename)}:{line}"
                break
        name = name.encode(errors="replace").decode()[:MAX_NAME_LENGTH]
        taken = {pair.name for pair in self._pairs}
        numbered = (f"{name} ({number})" for number in range(2, MAX_COPIES + 2))
        return next(each for each in (name, *numbered) if each not in taken)

    def _compare(
        self, block: StepBlock, pair: _Pair, copy: torch.Tensor, model: torch.Tensor
    ) -> None:
        own = copy.detach().view(-1)[:SAMPLE_SIZE].clone()
        trained = model.detach().view(-1)[:SAMPLE_SIZE].to(copy.dtype, copy=True)
        version = None if copy.is_inference() else copy._version
        earlier, pair.samples = pair.samples, (own, trained)
        known: dict[str, Any] = {
            "name": pair.name,
            "ran": pair.ran,
            "was_written": version != pair.version,
            "in_16_bits": copy.element_size() == 2,
        }
        pair.ran, pair.version = False, version
        if earlier is None or not _are_comparable(own, earlier[0]) or own.dtype != earlier[0].dtype:
            return
        moved = own != earlier[0]
        behind = (own != trained) & (own != earlier[1])
        stuck = ~moved & ((own - earlier[1]).abs() > FAR * own.abs())
        tensors = [*(mask.float() for mask in (moved, behind, stuck)), own, trained]
        slots = self._reader.measure_many(block, [DISCARD] * len(tensors), tensors)
        if len(slots) == len(tensors):
            block.derived.append(functools.partial(_note_copy, known, slots))


def _no_modules(_: Models) -> weakref.WeakValueDictionary[int, Module]:
    return weakref.WeakValueDictionary()


def _places(model: Module) -> list[tuple[Module, str, torch.Tensor]]:
    """Each parameter, with the layer that holds it and its name there."""
    return [
        (layer, name, tensor)
        for layer in model.modules()
        if not isinstance(layer, torch.jit.ScriptModule)
        for name, tensor in layer._parameters.items()
        if tensor is not None
    ]


def _are_comparable(one: Any, other: Any) -> bool:
    both = one, other
    if not all(type(each) in PLAIN and each.dtype in _DTYPES for each in both):
        return False
    is_dense = all(each.layout == torch.strided and each.is_contiguous() for each in both)
    if not is_dense or one.device != other.device or one.shape != other.shape:
        return False
    return not one.is_meta and all(each.untyped_storage().nbytes() for each in both)


def _note_copy(
    known: dict[str, Any], slots: list[int], rows: R.Array, signals: dict[str, Any]
) -> None:
    moved, behind, stuck = rows[slots[:3], R.MEAN].tolist()
    norm, model_norm = rows[slots[3:], R.L2].tolist()
    if rows[slots, R.COUNT].all() and not rows[slots, R.NANS].any():
        shares = {"moved": moved, "behind": behind, "stuck": stuck}
        copy = CopyState(**known, **shares, norm=norm, model_norm=model_norm)
        signals["copies"] = (*signals.get("copies", ()), copy)
