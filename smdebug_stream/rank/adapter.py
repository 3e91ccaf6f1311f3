"""The contract between the recorder and the code that follows one framework.

An adapter is a class that takes the recorder. `recorder.adapter(TheClass)` makes and attaches it
the first time, and returns that same one afterwards. Its package has a module `adapter` with a
function `attach()`, which `autoattach.py` calls in a process that trains.

From the framework's hooks, and always inside `recorder.timed`, it tells the recorder of each step:

    block = recorder.begin_train(self)          # or recorder.begin_side("eval")
    recorder.enter("forward")                   # and each later phase
    arrays.record(recorder, block, name, value) # or a quicker way of its own
    if recorder.counter.optimizer_stepped(optimizer):
        recorder.end_step()
    recorder.stop_if_due()                      # wherever it is safe to raise

An adapter counts no steps (`step/step_counter.py` does), wraps functions only through `patching/`,
and imports nothing of `compat/`, which listens at its `tap`.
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


class Adapter(Protocol):
    framework: str
    """Such as "torch". A script may import several, and the one that trains is profiled."""
    tap: Tap

    def attach(self) -> None:
        """Connect to the framework. An earlier recording of this process may have done part."""

    def weights_finite(self) -> bool:
        """Whether the weights are worth saving. It is asked only as the job is stopped."""

    def flush(self) -> None:
        """The recording is about to end: end a step that is over but has not been reported."""

    def close(self) -> None:
        """The recording has ended: take off whatever was put on the script's objects."""
