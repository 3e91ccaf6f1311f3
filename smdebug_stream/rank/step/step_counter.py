"""Numbers a rank's steps, and decides which optimizer's `step` ends a training step.

It keeps three numbers:

- `step` is the training step that is under way, or comes next. Only a restart moves it back.
- A *batch* number counts the blocks of evaluation or prediction since the last training step.
- A *serial* number counts blocks of all modes alike, and the steps that `jump_to` passed over.
  Each block carries its own as `block.serial`.

One optimizer, the *counting* one, ends a training step. The steps of any others fold into it. An
adapter reports every optimizer's step, and ends the training step if told to:

    if recorder.counter.optimizer_stepped(optimizer, max_idle_steps=3):
        recorder.end_step()

| When an optimizer steps, and the counting one is | Then it |
|---|---|
| this one | ends the step |
| not chosen yet, or garbage | takes over, and ends the step |
| another, idle while others made `max_idle_steps` | takes over, and ends the step |
| another, idle for two, which this one `replaces` | takes over, and ends the step |
| another, idle since `expect_another` | takes over, and ends the step |
| another | folds into the step |
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

IDLE_IF_REPLACED = 2
"""Two optimizers may take turns on the same weights, so one idle step shows nothing."""


class StepCounter:
    """The step, batch and serial numbers of one recorder, and its counting optimizer."""

    def __init__(self, on_new_optimizer: Callable[[], None] = lambda: None) -> None:
        self.step = 0
        self._serial = 0
        self._batches = Counter[str]()
        self._counting: Callable[[], Any] = lambda: None
        self._idle: float = 0
        """How many steps other optimizers have made since the counting one's last."""
        self._on_new_optimizer = on_new_optimizer

    # Numbers. The recorder calls these as blocks open and end.

    def next_serial(self) -> int:
        self._serial += 1
        return self._serial - 1

    def next_batch(self, mode: str) -> int:
        self._batches[mode] += 1
        return self._batches[mode] - 1

    def take_back_batch(self, mode: str) -> None:
        """Undo `next_batch`, for a batch that has turned out to be a training step."""
        self._batches[mode] -= 1

    def advance(self) -> None:
        self.step += 1
        self._batches.clear()

    def jump_to(self, step: int) -> None:
        """Go on from a checkpoint's step, which is not before the present one."""
        self._serial += step - self.step
        self.step = step

    def restart_at(self, step: int) -> None:
        """Set the step for a new attempt in the same process."""
        self.step = step
        self._batches.clear()

    # Which optimizer counts. Any object can stand for one, such as its id.

    @property
    def optimizer(self) -> Any:
        """The counting optimizer, or None."""
        return self._counting()

    def may_count(self, optimizer: Any) -> bool:
        """Whether this optimizer's next step is sure to end a training step."""
        return self._counting() in (None, optimizer) or self._idle == math.inf

    def expect_another(self) -> None:
        """A new training may begin, so let another optimizer take over if it steps first."""
        self._idle = math.inf

    def choose(self, optimizer: Any) -> None:
        """Make this the counting optimizer. With None, the next one to step takes over."""
        self._idle = 0
        try:
            self._counting = weakref.ref(optimizer)
        except TypeError:
            self._counting = lambda: optimizer

    def optimizer_stepped(
        self,
        optimizer: Any,
        max_idle_steps: float = math.inf,
        replaces: Callable[[Any, Any], bool] | None = None,
    ) -> bool:
        """Note an optimizer's step, and return whether it ends the training step.

        `replaces` is called with this optimizer and the counting one.
        """
        counting = self._counting()
        if counting is not None:
            if counting == optimizer:
                self._idle = 0
                return True
            self._idle += 1
            replaced = self._idle >= IDLE_IF_REPLACED and replaces and replaces(optimizer, counting)
            if self._idle < max_idle_steps and not replaced:
                return False
        self.choose(optimizer)
        self.start_over()
        return True

    def start_over(self) -> None:
        """Tell the rules that another training begins, such as a cross-validation's next fold."""
        if self.step:
            self._on_new_optimizer()
