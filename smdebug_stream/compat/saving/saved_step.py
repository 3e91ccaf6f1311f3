"""One of smdebug's steps while it is being saved, and the messages that it becomes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...protocol.messages import Outgoing
from ...rank.step.block import Block, Held, held
from ...rank.step.recent_batches import Where, chunks
from ...rank.transport.sender import event
from ..config.collection import Collection
from ..config.plan import Recipe
from ..config.reductions import reduce
from ..modes import ModeKeys
from . import index

Copies = dict[str, tuple[Held, Recipe]]
"""By smdebug's name: a tensor's copy, and what to save of it."""


@dataclass
class Saving:
    writer: str
    """Names the `Progress` that counts its parts."""
    block: Block | None = None
    """None before the first step."""
    step: int = -1
    mode: ModeKeys = ModeKeys.GLOBAL
    mode_step: int = -1
    due: list[Collection] = field(default_factory=list)
    """The collections that are saved at this step."""
    scheduled: bool = False
    """Whether a trial lists the step. One with only values that the script saved is not listed."""
    parts: int = 1
    """The main part, and one for each large tensor."""
    unsent: Copies = field(default_factory=dict)
    has_tensors: bool = False
    """Whether any have been sent, so that the main part must follow."""
    _small: dict[str, Any] = field(default_factory=dict)
    """The main part's tensors. The sender's thread fills it in before it gets to that part."""

    def take_unsent(self) -> Copies:
        copies = self.unsent
        self.unsent = {}
        self.has_tensors |= bool(copies)
        return copies

    def take_main_part(self) -> dict[str, Any]:
        """It covers all that was sent so far. What is saved later gets a main part of its own."""
        part = self._part(self._small) | {"parts": self.parts}
        self._small = {}
        self.parts = 1
        self.has_tensors = False
        return part

    # These run on a sender's thread, so that training waits for neither reductions nor the network.

    def small_tensors(self, copies: Copies) -> Callable[[], Iterator[Outgoing]]:
        """Asked on the training thread, which knows the main part that they belong to."""
        return functools.partial(self._save, copies, self._small)

    def large_part(self, copies: Copies) -> Iterator[Outgoing]:
        tensors: dict[str, Any] = {}
        yield from self._save(copies, tensors)
        assert self.block
        yield event(index.SAVED, self._part(tensors), self.block.step)

    def _save(self, copies: Copies, entries: dict[str, Any]) -> Iterator[Outgoing]:
        """Gives the tensors that are stored apart, and adds each one's entry to `entries`."""
        for name, (copy, recipe) in copies.items():
            value = copy.export()
            entry: dict[str, Any] = {}
            if recipe.whole or recipe.shape:
                entry["shape"] = value.shape
            if recipe.operations and not index.is_text(value):
                entry["reductions"] = {each: reduce(value, each) for each in recipe.operations}
            if recipe.whole and index.is_small(value):
                entry["value"] = index.pack(value)
            elif recipe.whole:
                entry["stored"] = index.PREFIX + name
                exported = held(value)._replace(dtype=copy.dtype)
                yield from chunks({entry["stored"]: exported}, self._where())
            entries[name] = entry

    def _where(self) -> Where:
        assert self.block
        return self.block.mode, self.block.step, self.block.batch

    def _part(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return {
            "writer": self.writer,
            "step": self.step,
            "mode": self.mode.name,
            "mode_step": self.mode_step,
            "key": list(self._where()),
            "scheduled": self.scheduled,
            "tensors": tensors,
        }
