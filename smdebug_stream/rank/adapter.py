"""The interface that a framework's adapter implements, and how it passes on the job's tensors.

An adapter hooks into one framework, and tells the recorder what happens there. It is a class that
takes the recorder. `recorder.adapter(TheClass)` makes and attaches it the first time, and returns
the same instance afterwards. Its package has a module `adapter` with a function `attach()`, which
`autoattach.py` calls in a process that trains.

From the framework's hooks, and always inside `recorder.timed`, it reports each step:

    block = recorder.begin_train(self)          # or recorder.begin_inference("eval")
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


class TensorListener(Protocol):
    """Receives the tensors that an adapter offers at its `TensorTap`."""

    def wants(self, role: str, source: Any) -> bool:
        """Whether to prepare such a value at all. This may be asked while the tap is closed."""

    def take(self, role: str, source: Any, value: Any) -> None:
        """Receive a value that the job still owns. Copy it to keep it, and never change it."""


class TensorTap:
    """A callback point at which an adapter hands the job's own tensors to one optional listener.

    smdebug's hooks in `compat/` save tensors this way, so that adapters need not know of them:

        if self.tap.open:
            self.tap.offer("output", module, output)

    The listener opens the tap for the steps that it wants:

        adapter.tap.listener = listener
        recorder.on_begin.append(lambda block: adapter.tap.set_open(is_due(block)))

    A *role* says what a value is to the job: "input", "output", "gradient", and so on. Its *source*
    is the framework's own layer or parameter, or a name where the framework has no such object.
    Each adapter's docstring lists what it offers.
    """

    def __init__(self) -> None:
        self.listener: TensorListener | None = None
        self.open = False
        """Whether the listener wants this step. A closed tap costs only the check of this flag."""

    def set_open(self, is_open: bool) -> None:
        self.open = is_open and self.listener is not None

    def wants(self, role: str, source: Any = None) -> bool:
        """Ask before computing a costly value, or before tracing one into a graph."""
        return self.listener is not None and self.listener.wants(role, source)

    def offer(self, role: str, source: Any, value: Any) -> None:
        if self.open and self.listener is not None:
            self.listener.take(role, source, value)

    def offer_always(self, role: str, source: Any, value: Any) -> None:
        """Offer a value even while the tap is closed. Use it only for small, rare values."""
        if self.listener is not None:
            self.listener.take(role, source, value)


class Adapter(Protocol):
    """What the recorder needs from the code that hooks into one framework.

    A class that derives from it may leave out `attach`, `flush` and `close`.
    """

    framework: str
    """Such as "torch". A script may import several, and the one that trains is profiled."""
    tap: TensorTap

    def attach(self) -> None:
        """Install the hooks. An earlier recorder of this process may have installed some."""
        return None

    def weights_finite(self) -> bool:
        """Whether the weights are free of NaN and infinity. Asked only as the job is stopped."""

    def flush(self) -> None:
        """Before the recorder closes, end a step that is over but has not been reported."""
        return None

    def close(self) -> None:
        """After the recorder has closed, remove our hooks from the script's objects."""
        return None
