"""Tracks the phase of the script's training loop, as far as PyTorch's hooks show it.

The *counting optimizer* is the one whose `step()` ends a training step (see `StepCounter`). It
steps *unseen* if it calls no hook, as when it is compiled. The states, and how each is recognised:

- BETWEEN steps: `recorder.train` is None. An evaluation batch may be open (`recorder.inference`).
- FORWARD: `calls` is not empty. A model's forward pass is running.
- IN STEP: `recorder.train` is open, and neither pass is running.
- BACKWARD: `backward_depth` is above 0.

| State | Event | Next state | Handled in |
|---|---|---|---|
| BETWEEN, IN STEP | a known model is called | FORWARD; opens a step or a batch | forward_pass.py |
| BETWEEN | a compiled function calls a tap | IN STEP | compile/outputs.py |
| FORWARD | that model returns or raises | IN STEP, or BETWEEN for a batch | forward_pass.py |
| any other | `backward` begins | BACKWARD; an open batch becomes the step | backward_pass.py |
| BACKWARD | the outermost `backward` ends | IN STEP | backward_pass.py |
| BACKWARD | the counting optimizer has stepped | BETWEEN, as `backward` ends | steps.py |
| BETWEEN | the counting optimizer begins | IN STEP | update.py |
| IN STEP | the counting optimizer has stepped | BETWEEN | update.py |
| IN STEP | an engine, such as DeepSpeed's, has stepped | BETWEEN | update.py |
| IN STEP | a GradScaler has skipped it | BETWEEN | update.py |
| IN STEP | the counting optimizer has stepped unseen | BETWEEN, before the next event | steps.py |

Invariants:

- One thread is followed: the one that began the step. Other threads' layers are not recorded.
- A layer that runs during BACKWARD is a checkpoint's second run, and is not recorded.
- A step never ends during BACKWARD.
- No error in recording a step keeps it from ending.
- `TrainingStopped` is raised only BETWEEN steps, and outside any optimizer that wraps another.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field

from ..rank.step.block import Block
from .model.layers import Layer


@dataclass(slots=True)
class Loop:
    """The state of the training loop that the forward, backward and optimizer handlers share."""

    calls: list[Layer] = field(default_factory=list)
    """The known layers that are running, outermost first."""
    untracked: dict[int, Layer] = field(default_factory=dict)
    """By module id, the layers whose pre-forward hook is skipped, so that they are not in `calls`.
    """
    unsampled: Container[int] = ()
    """The ids of the untracked modules whose outputs this step doesn't read either."""
    block: Block | None = None
    """The step or evaluation batch that the running layers' outputs are recorded in."""
    called: set[Layer] = field(default_factory=set)
    """The layers that the script itself has called in this block."""
    has_ended_a_step: bool = False
    runs_compiled_code: bool = False
    has_taps: bool = False
    """Whether a layer's output has ever been recorded inside compiled code."""
    backward_depth: int = 0
    """It is above 1 inside a reentrant checkpoint."""
    interrupted: list[str] = field(default_factory=list)
    """A stack of the phases to go back to, one for each wait for other ranks that is under way."""

    def forward_ended(self) -> None:
        self.calls.clear()
        self.untracked = {}
        self.unsampled = ()

    def step_ended(self) -> None:
        self.has_ended_a_step = True
        self.block = None
        self.forward_ended()
        self.interrupted.clear()
