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

from typing import Protocol

from .step.tap import Tap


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
