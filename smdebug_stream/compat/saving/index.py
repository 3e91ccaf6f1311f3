"""What each worker saved at each of smdebug's steps, built from the run's "saved" events.

An event's data is a header, or a part of what one worker saved at one step. Either may name its
`writer`, a `SaverProgress`. A header has:

    collections   each collection's settings, by name
    workers       how many workers save

A part has:

    step              smdebug's global step
    mode, mode_step   smdebug's mode, and the step's number within it
    key               the [mode, step, batch] under which the run stores that step
    scheduled         false if it has only scalars that the save configuration didn't ask for
    tensors           for each name, any of: "shape"; "reductions", such as {"abs_max": 1.5};
                      and either "value", for a small tensor, or "stored", its name in the run
    parts             how many parts this worker's step has

Each large tensor is a part of its own. It travels on a second connection, so parts come in any
order. Only a main part has `parts`, and a worker's main parts do come in the order of its steps.
A step has a second one if the script saves more after it has read the step back.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...events.records import Event, StepKey
from ...events.rows import Array
from ..config.collection import Collection
from ..modes import ModeKeys

SAVED = "saved"
"""The kind of the events."""
PREFIX = "smdebug/"
"""Starts the stored name of a tensor that has none but smdebug's."""


def is_text(value: Array) -> bool:
    return value.dtype.kind in "US"


def is_small(value: Array) -> bool:
    """Whether a value goes in the index itself, as text and single real numbers do."""
    return is_text(value) or (value.size == 1 and value.dtype.kind in "biuf")


def pack(value: Array) -> dict[str, Any]:
    """A small tensor in a form that JSON can hold."""
    cells = value.astype(str) if value.dtype.kind == "S" else value
    return {"dtype": cells.dtype.str, "shape": cells.shape, "cells": cells.ravel().tolist()}


def unpack(packed: Mapping[str, Any]) -> Array:
    return np.array(packed["cells"], object).astype(packed["dtype"]).reshape(packed["shape"])


class SavedTensor(NamedTuple):
    """One tensor of one worker at one step."""

    key: StepKey
    rank: int
    saved: Mapping[str, Any]
    """Its entry in a part's `tensors`."""


@dataclass
class SavedStep:
    """The index's entry for one of smdebug's steps, over all workers."""

    mode: ModeKeys
    mode_step: int
    key: StepKey
    scheduled: bool = False
    parts_left: dict[int, int] = field(default_factory=dict)
    """By rank. It is below zero while only large tensors have come, and not the main part."""
    tensors: dict[str, dict[int, SavedTensor]] = field(default_factory=dict)
    """By name and rank."""


class Index:
    """Which tensors each worker saved at each step, and which steps are complete.

    Steps go by their global number, unless a mode is given with them.
    """

    def __init__(self) -> None:
        self.collections: dict[str, Collection] = {}
        self.workers = 1
        self.ended = False
        """Whether the job is over, so that nothing more will be added."""
        self.worker_names: dict[int, str] = {}
        self.steps: dict[int, SavedStep] = {}
        self.steps_of: dict[str, set[int]] = {}
        """The steps at which each tensor was saved."""
        self.by_mode: dict[ModeKeys, dict[int, int]] = {}
        """The global step of each mode step."""
        self._passed = -1
        """The latest step whose main part has come from every worker."""

    def add(self, event: Event) -> None:
        if "collections" in event.data:
            self._add_header(event.data)
        else:
            self._add_part(event.data, event.rank or 0, event.attempt)

    def forget(self, number: int) -> None:
        step = self.steps.pop(number)
        self.by_mode[step.mode].pop(step.mode_step, None)
        for name in step.tensors:
            self.steps_of[name].discard(number)

    def settled(self, number: int) -> bool:
        """Whether no more data will come for this step, whether or not it was saved."""
        if self.ended:
            return True
        step = self.steps.get(number)
        awaits_parts = step is not None and any(step.parts_left.values())
        return number <= self._passed and not awaits_parts

    def global_step(self, mode: ModeKeys, step: int) -> int | None:
        """Convert a mode's step number to the global one. None if no such step was saved."""
        if mode == ModeKeys.GLOBAL:
            return step
        return self.by_mode.get(mode, {}).get(step)

    def in_mode(self, numbers: Iterable[int], mode: ModeKeys, incomplete: bool) -> list[int]:
        """Those of these steps that are the mode's, in order and by the mode's own numbers."""
        chosen = [number for number in numbers if incomplete or self.settled(number)]
        if mode == ModeKeys.GLOBAL:
            return sorted(chosen)
        steps = [self.steps[number] for number in chosen]
        return sorted(step.mode_step for step in steps if step.mode == mode)

    def last_step(self, mode: ModeKeys, incomplete: bool) -> int:
        """A mode's last saved step, by its own numbers, or -1 if there is none."""
        return max(self.in_mode(self.steps, mode, incomplete), default=-1)

    def names_in(self, mode: ModeKeys) -> list[str]:
        """The tensors that were saved at any step of a mode."""
        if mode == ModeKeys.GLOBAL:
            return [name for name, numbers in self.steps_of.items() if numbers]
        own = set(self.by_mode.get(mode, {}).values())
        return [name for name, numbers in self.steps_of.items() if not numbers.isdisjoint(own)]

    def _add_header(self, header: Mapping[str, Any]) -> None:
        self.workers = header["workers"]
        for name, settings in header["collections"].items():
            latest = Collection.from_dict(settings)
            known = self.collections.setdefault(name, latest)
            latest.include(known.include_regex)  # a trial's reader may have added members
            latest.tensor_names |= known.tensor_names
            vars(known).update(vars(latest))

    def _add_part(self, part: Mapping[str, Any], rank: int, attempt: int) -> None:
        number = part["step"]
        if known := self.steps.get(number):  # a restarted job repeats steps, and its last try wins
            if known.key.attempt > attempt:
                return
            if known.key.attempt < attempt:
                self.forget(number)

        key = StepKey(attempt, *part["key"])
        mode = ModeKeys[part["mode"]]
        step = self.steps.setdefault(number, SavedStep(mode, part["mode_step"], key))
        step.scheduled |= part["scheduled"]
        self.by_mode.setdefault(step.mode, {})[step.mode_step] = number
        self.worker_names[rank] = part.get("worker") or f"worker_{rank}"
        for name, saved in part["tensors"].items():
            step.tensors.setdefault(name, {})[rank] = SavedTensor(key, rank, saved)
            self.steps_of.setdefault(name, set()).add(number)

        announced = part.get("parts", 0)
        step.parts_left[rank] = step.parts_left.get(rank, 0) + announced - 1
        all_heard = len(step.parts_left) >= self.workers
        if "parts" in part and all_heard and min(step.parts_left.values()) >= 0:
            self._passed = max(self._passed, number)
