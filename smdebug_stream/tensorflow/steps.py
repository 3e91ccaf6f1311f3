"""Tells the recorder where TensorFlow's steps and their phases begin and end.

The emitter calls it as tensors get their values. A training step goes through these rows, and
through the first three once for each replica or micro-batch:

| When these have values | The emitter calls | The phase becomes |
|---|---|---|
| the weights and inputs | `begin`, `drop_repeated_weights` | forward |
| the outputs and the loss | `after_forward` | backward |
| the local gradients | `after_backward` | sync, or optimizer if there is no other rank |
| the exchanged gradients | `begin_update` | optimizer |
| the updated weights | `end` | input, of the next step |
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ..events.rows import Array
from ..events.signals import MAX_LISTED
from ..rank.adapter import Adapter
from ..rank.recorder import Recorder
from ..rank.step.block import DISCARD, StepBlock
from ..rank.step.phases import Timestamp
from .emit import Slots
from .items import SCALE
from .replicas import Replicas

UNUSED_AFTER_STEPS = 3
"""After so many steps of other optimizers, the one that counts steps is taken to be unused."""


@dataclass
class _StepProgress:
    """What has happened in one training step."""

    block: StepBlock | None = None
    weights: set[str] = field(default_factory=set)
    updated: bool = False


class TensorFlowSteps:
    """Opens each step's block of statistics, marks its phases, and ends it."""

    def __init__(self, recorder: Recorder, adapter: Adapter, replicas: Replicas) -> None:
        self._recorder = recorder
        self._adapter = adapter
        self._replicas = replicas
        self._progress = _StepProgress()

    def expect(self) -> None:
        """Announce a step from the training thread. The graph then calls the rest from others."""
        self._recorder.expect_step(self._adapter)

    # Which block to record in

    def begin(self, forward_began: Timestamp | None = None) -> StepBlock:
        """Open the training step, unless it is open."""
        if self._recorder.train is None:
            self._replicas.tell_recorder()
        block = self._recorder.begin_train(self._adapter)
        self._recorder.enter("forward", forward_began)
        return block

    def begin_inference(self, mode: str, first_replica: bool) -> StepBlock | None:
        """Open a batch of evaluation or prediction. Later replicas add to the first one's."""
        return self._recorder.begin_inference(mode) if first_replica else self._recorder.inference

    def training(self) -> StepBlock | None:
        return self._recorder.train

    def inference(self) -> StepBlock | None:
        return self._recorder.inference

    def begin_update(self) -> StepBlock | None:
        block = self._recorder.train
        if block is not None:
            self._progress_of(block).updated = True
            self._recorder.enter("optimizer")
        return block

    # What to do once items are recorded

    def drop_repeated_weights(self, block: StepBlock, slots: Slots) -> None:
        """Keep only the first value of each weight in a step."""
        seen = self._progress_of(block).weights
        for item, slot in slots:
            if item.collection == "weights":
                if item.name in seen:
                    block.entries[slot] = DISCARD
                seen.add(item.name)

    def after_forward(self, block: StepBlock, slots: Slots) -> None:
        losses = [slot for item, slot in slots if item.name == "losses/loss"]
        block.loss += losses
        if block.loss_named:
            block.drop_loss()
        _unscale(block, slots, losses)
        block.count("backward_passes")
        self._recorder.enter("backward")

    def after_backward(self, block: StepBlock, slots: Slots) -> None:
        gradients = [slot for item, slot in slots if item.name != SCALE]
        _unscale(block, slots, gradients)
        self._recorder.enter("sync" if self._recorder.data_group else "optimizer")

    def end(self, optimizer: object, may_skip: bool, numbers: dict[str, Array]) -> None:
        """End the step, if this optimizer counts steps. A loss scaler `may_skip` its update.

        `numbers` may have its learning "rate", and its count of "steps", including this one.
        """
        counts = self._recorder.counter.optimizer_stepped(optimizer, UNUSED_AFTER_STEPS)
        block = self._recorder.begin_train(self._adapter) if counts else self._recorder.train
        if block is None:
            return
        skipped = may_skip and not self._progress_of(block).updated
        with self._recorder.error_guard("reading the optimizer"):
            rates = block.signals.get("learning_rates", ())
            if "rate" in numbers and numbers["rate"].size == 1 and len(rates) < MAX_LISTED:
                block.signals["learning_rates"] = (*rates, float(numbers["rate"].item()))
            if counts and "steps" in numbers:
                block.signals["optimizer_steps"] = max(int(numbers["steps"]) - (not skipped), 0)
        if counts:
            self._recorder.end_step(skipped)

    def _progress_of(self, block: StepBlock) -> _StepProgress:
        if self._progress.block is not block:
            self._progress = _StepProgress(block)
        return self._progress


def _unscale(block: StepBlock, slots: Slots, scaled: list[int]) -> None:
    """If the loss scale is among the items, have the `scaled` slots divided by it."""
    for item, slot in slots:
        if item.name == SCALE:
            block.scaled[slot] = scaled
