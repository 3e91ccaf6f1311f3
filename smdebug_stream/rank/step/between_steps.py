"""Values that the user saves while no step is open."""

from __future__ import annotations

from ...protocol.capture import COLLECTIONS
from .block import Block


class LooseValues:
    """Before the first step they belong to it. Later they follow the step that ended last.

    A name that is saved again for the same step goes under the next `batch`, so that no row is
    stored twice.
    """

    def __init__(self) -> None:
        self._block: Block | None = None
        """The one that is being filled."""
        self._last: Block | None = None
        """The training step that ended last."""
        self._batch = 0
        self._saved: set[int] | None = None
        """The entries that this batch has. Most steps never need them, so they are found late."""

    def step_ended(self, block: Block) -> None:
        self._last = block
        self._batch = 0
        self._saved = None

    def is_repeat(self, entry: int) -> bool:
        return self._last is not None and entry in self._entries_saved()

    def block_for(self, entry: int) -> Block:
        """After a repeat, the caller has taken the block that was open."""
        if self.is_repeat(entry):
            self._batch += 1
            self._saved = set()
        if self._block is None:
            step = self._last.step if self._last else 0
            self._block = Block("train", step, self._batch, frozenset(COLLECTIONS))
        self._entries_saved().add(entry)
        return self._block

    def _entries_saved(self) -> set[int]:
        if self._saved is None:
            self._saved = set(self._last.entries if self._last else ())
        return self._saved

    def take_early(self) -> Block | None:
        return None if self._last else self._take()

    def take_following(self) -> Block | None:
        return self._take() if self._last else None

    def _take(self) -> Block | None:
        block, self._block = self._block, None
        return block
