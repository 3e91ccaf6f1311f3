"""The tap, through which an adapter offers the job's own tensors to code that is built on top.

The adapter knows nothing of who listens, or under which names they keep what they take:

    if self.tap.open:
        self.tap.offer("output", module, output)

The listener (`compat/` has one for each framework) opens the tap for the blocks that it wants:

    adapter.tap.listener = listener
    recorder.on_begin.append(lambda block: adapter.tap.set_open(is_due(block)))

A *role* says what a value is to the job: "input", "output", "gradient", and so on. Its *source*
is the framework's own layer or parameter, or a name where the framework has no such object. Each
adapter's docstring lists what it offers.
"""

from __future__ import annotations

from typing import Any, Protocol


class TapListener(Protocol):
    def wants(self, role: str, source: Any) -> bool:
        """Whether such a value is worth preparing. It may be asked while the tap is closed."""

    def take(self, role: str, source: Any, value: Any) -> None:
        """`value` is still the job's. Copy it to keep it, and never change it."""


class Tap:
    def __init__(self) -> None:
        self.listener: TapListener | None = None
        self.open = False
        """Whether anything is taken in this block. Reading it is all that a closed tap costs."""

    def set_open(self, is_open: bool) -> None:
        self.open = is_open and self.listener is not None

    def wants(self, role: str, source: Any = None) -> bool:
        """Ask before computing a costly value, or before tracing one into a graph."""
        return self.listener is not None and self.listener.wants(role, source)

    def offer(self, role: str, source: Any, value: Any) -> None:
        if self.open and self.listener is not None:
            self.listener.take(role, source, value)

    def offer_always(self, role: str, source: Any, value: Any) -> None:
        """For a value so small and rare that it is worth offering while the tap is closed."""
        if self.listener is not None:
            self.listener.take(role, source, value)
