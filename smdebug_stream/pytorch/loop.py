"""Follows the script's training loop through PyTorch's hooks, and opens and ends its steps.

The *counting optimizer* is the one whose `step()` ends a training step (see `StepCounter`). An
*engine* is DeepSpeed's object that runs the backward pass and the optimizer for the script.

The states, and how each is recognised:

- BETWEEN steps: `recorder.train` is None. An evaluation batch may be open (`recorder.inference`).
- FORWARD: `calls` is not empty. A model's forward pass is running.
- IN STEP: `recorder.train` is open, and neither pass is running.
- BACKWARD: `backward_depth` is above 0.

`forward_pass.py` and `compile/outputs.py` handle the first three events, and this file the rest.

| State | Event | Next state |
|---|---|---|
| BETWEEN, IN STEP | a known model is called | FORWARD; opens a step or a batch |
| FORWARD | that model returns or raises | IN STEP, or BETWEEN for a batch |
| BETWEEN | a compiled function calls a probe | IN STEP |
| any other | `backward` begins | BACKWARD; an open batch becomes the step |
| BACKWARD | the outermost `backward` ends | IN STEP |
| BACKWARD | the counting optimizer has stepped | BETWEEN, as `backward` ends |
| BETWEEN | the counting optimizer begins | IN STEP |
| IN STEP | the counting optimizer or an engine has stepped | BETWEEN |
| IN STEP | a GradScaler has skipped the optimizer | BETWEEN |
| IN STEP | the weights have been updated with no hook called | BETWEEN, before the next event |

Invariants:

- One thread is followed: the one that began the step. Other threads' layers are not recorded.
- A layer that runs during BACKWARD is a checkpoint's second run, and is not recorded.
- A step never ends during BACKWARD.
- No error in recording a step keeps it from ending, which would look like a hang.
- `TrainingStopped` is raised only BETWEEN steps, and outside any optimizer that wraps another.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.optim import Optimizer

from ..rank.adapter import Adapter
from ..rank.lifecycle.heartbeat import DeviceWork
from ..rank.recorder import Recorder
from ..rank.step.block import DISCARD, StepBlock
from ..rank.step.phases import Timeline
from .model import updates
from .model.layers import Layer
from .model.models import Models
from .parallel import deepspeed, horovod
from .parallel.torch_distributed import kind_of_exchange
from .post_training.copies import Copies
from .post_training.generation import Generation
from .post_training.input_copying import InputCopying
from .post_training.routing import Routing
from .record import buffers, optimizers
from .record.activations import Activations
from .record.gradients import Gradients
from .record.loaders import Loaders
from .record.loop_signals import LoopSignals
from .record.parameters import Parameters
from .record.rotation import Rotation
from .replay.tracer import Tracer
from .roll_back.keeper import SnapshotKeeper
from .skipping import UpdateSkipper
from .tensors import streams
from .tensors.reader import TensorReader
from .tensors.streams import CudaClock

FIRST_STEPS = 3
"""If one of these has no forward pass that we see, the summary says so."""
MAX_UNCOUNTED_STEPS = 51
"""After this many steps of other optimizers alone, one of them becomes the counting optimizer."""
STARTUP_STEPS = 5
"""An optimizer that first steps within these trains a second model, and replaces no other."""


class TrainingLoop:
    """The state machine of the training loop. It owns the parts that record, and calls each."""

    def __init__(
        self, adapter: Adapter, recorder: Recorder, models: Models, reader: TensorReader
    ) -> None:
        self.adapter = adapter
        self.recorder = recorder
        self.models = models
        self._reader = reader
        self.rotation = Rotation(recorder, models)
        self.parameters = Parameters(recorder, models, reader, self.rotation)
        self.tracer = Tracer(recorder, models, reader, self.parameters.record_other_weights)
        self.gradients = Gradients(recorder, self.parameters, self.tracer, adapter.tap)
        self.routing = Routing(recorder, models, reader)
        self.activations = Activations(
            recorder, models, reader, self.gradients, self.tracer, self.rotation, self.routing
        )
        self.input_copying = InputCopying(reader)
        self.copies = Copies(models, reader)
        self.generation = Generation(recorder)
        self.loaders = Loaders(recorder)
        self.signals = LoopSignals(recorder, models, reader, self.loaders)
        self.skipper = UpdateSkipper(recorder, models)
        self.keeper = SnapshotKeeper(recorder, models, self.parameters)

        self.calls: list[Layer] = []
        """The known layers that are running, outermost first."""
        self.untracked: dict[int, Layer] = {}
        """By module id, the layers whose pre-forward hook is skipped. They are not in `calls`."""
        self.unsampled: Container[int] = ()
        """The ids of the untracked modules whose outputs this step doesn't read either."""
        self.block: StepBlock | None = None
        """The step or evaluation batch that the running layers' outputs are recorded in."""
        self.called: set[Layer] = set()
        """The layers that the script itself has called in this block."""
        self.has_ended_a_step = False
        self.runs_compiled_code = False
        self.has_compiled_outputs = False
        """Whether a layer's output has ever been recorded inside compiled code."""
        self.backward_depth = 0
        """It is above 1 inside a reentrant checkpoint."""
        self._interrupted: list[str] = []
        """A stack of the phases to go back to, one for each wait for other ranks."""
        self._have_stepped = weakref.WeakValueDictionary[int, Optimizer]()
        """By id, every optimizer that has stepped."""
        self._weight_versions: list[updates.WeightVersions] = []
        """From the end of the last backward pass, until an optimizer's hook is called."""
        self._step_before_scaler = 0
        self._postponed_skip: bool | None = None
        """Set if the step is to end with the backward pass: whether it was skipped."""

    def find_models(self, called: Module | None = None) -> None:
        """Bring the tables of layers and parameters up to date, if they are stale."""
        if self.models.stale:
            self.models.search(called)
            if self.recorder.train is not None:
                self.gradients.register_hooks()

    # Opening and ending a step

    def begin_step(self) -> StepBlock:
        """Return the open training step, after opening it if need be."""
        recorder = self.recorder
        self.end_step_if_weights_changed()
        self.generation.end()
        if recorder.stop_due and not updates.optimizer_depth():
            recorder.stop_if_due()
        if recorder.train is not None:
            return recorder.begin_train(self.adapter)
        with recorder.error_guard("finding the models"):
            self.find_models()
            is_on_host = recorder.clock.name != CudaClock.name
            if is_on_host and (gpu := self.parameters.gpu()) is not None:
                recorder.end_inference()
                recorder.use_clock(CudaClock(gpu))
        block = recorder.begin_train(self.adapter)
        self._prepare(block)
        return block

    def _begin_step_at_backward(self) -> StepBlock:
        """Like `begin_step`. A backward pass shows that an open evaluation batch was training."""
        if self.recorder.forced_mode is None:
            block = self.recorder.inference_was_training(self.adapter)
            if block is not None:
                for layer in self.called:
                    layer.trains_in_eval_mode = True
                block.drop_loss()
                self._prepare(block)
        return self.begin_step()

    def _prepare(self, block: StepBlock) -> None:
        self.called.clear()
        with self.recorder.error_guard("beginning a step"):
            self.keeper.repeat_return()
            self.skipper.step_begins()
            self.gradients.step_begins(block)
            self.routing.step_begins()
            self.parameters.record_weights(block)
        self.keeper.step_has_begun(block)

    def _end_step(self, skipped: bool = False) -> None:
        recorder = self.recorder
        if self.backward_depth:  # an optimizer that steps from a gradient's hook
            self._postponed_skip = skipped
            return
        if not self.called and recorder.step < FIRST_STEPS:
            lacking = "inputs" if self.has_compiled_outputs else "inputs and layer outputs"
            recorder.note(f"No call of the model was seen, so {lacking} are not recorded.")
        if block := recorder.train:
            with recorder.error_guard("skipping a step"):
                self.skipper.step_ends(scaler_has_skipped=skipped)
            skipped |= block.signals.get("update_withheld", False)
            with recorder.error_guard("reading experts, buffers and copies of the model"):
                self.routing.step_ends(block)
                self.copies.step_ends(block)
                self.generation.step_ends(block)
                block.skipped = skipped
                buffers.check(block, self.models, self._reader)
        self.forget_step()
        recorder.end_step(skipped)
        self.keeper.step_has_ended(block)

    def end_step_if_weights_changed(self) -> None:
        """End the step if an update has called no hook: a compiled optimizer's, or one by hand."""
        if not self._weight_versions:
            return
        versions, self._weight_versions = self._weight_versions, []
        with self.recorder.error_guard("looking for an update"):
            updaters = [each.optimizer() for each in versions if each.have_changed()]
            ends = None in updaters
            if updaters:
                self.skipper.weights_changed_outside_step(have_no_optimizer=ends)
            for optimizer in filter(None, updaters):
                self._note_optimizer(optimizer)
                ends |= self._count(optimizer)
            if ends:
                with self.recorder.error_guard("reading the gradients"):
                    self.gradients.read_final()
                self._end_step()

    def forget_forward_pass(self) -> None:
        self.calls.clear()
        self.untracked = {}
        self.unsampled = ()

    def forget_step(self) -> None:
        self.has_ended_a_step = True
        self.block = self._postponed_skip = None
        self._weight_versions = []
        self._interrupted.clear()
        self.gradients.unread = False
        with self.recorder.error_guard("ending a step"):
            self.forget_forward_pass()
            self.tracer.step_ends()

    # The backward pass

    def on_scale(self, scaler: Any, /, *_: Any, **__: Any) -> None:
        """A GradScaler has scaled a loss."""
        if scaler.is_enabled() and scaler._scale is not None and not self.backward_depth:
            self.keeper.state.scalers[id(scaler)] = scaler
            self.gradients.use_scale(self._begin_step_at_backward(), scaler._scale)

    def on_engine_backward(self, engine: Any, /, *_: Any, **__: Any) -> None:
        if scale := deepspeed.loss_scale(engine):
            block = self._begin_step_at_backward()
            self.gradients.use_scale(block, torch.from_numpy(np.array(scale)))

    def on_backward(self, tensors: Any = None, *args: Any, **keywords: Any) -> None:
        self.end_step_if_weights_changed()
        self.backward_depth += 1
        if self.backward_depth > 1:
            return
        self.forget_forward_pass()
        self.find_models()
        if not self.models.parameters:
            return
        block = self._begin_step_at_backward()
        self.gradients.pass_begins(block)
        self.recorder.enter("backward")
        self.gradients.record_loss(block, tensors)
        self.signals.backward_begins(block)
        self.tracer.backward_begins(block, tensors)
        self.gradients.lost_passes.pass_begins(block, _is_plain_pass(*args, **keywords))

    def on_backward_end(self, /, *_: Any, **__: Any) -> None:
        self.backward_depth = max(self.backward_depth - 1, 0)
        if self.backward_depth:
            return
        with self.recorder.error_guard("ending a backward pass"):
            self._record_backward_end()
        if self._postponed_skip is not None:
            self._end_step(self._postponed_skip)

    def _record_backward_end(self) -> None:
        recorder = self.recorder
        self.gradients.pass_ends()
        if recorder.train is None:
            return
        self._weight_versions = updates.weight_versions(self.models, recorder.counter.optimizer)
        recorder.enter("optimizer")
        recorder.heartbeat.phase = "input"
        self.tracer.backward_ends(recorder.train)
        self.gradients.lost_passes.pass_ends(recorder.train)
        exchange = kind_of_exchange(self.models.live_ddps())
        if self.gradients.are_exchanged():
            self.gradients.note_exchange(recorder.train, exchange or "all_reduce")  # or FSDP's
            self.gradients.read_final()
        elif exchange:
            self.gradients.note_exchange(recorder.train, exchange)

    # Optimizers

    def on_optimizer(self, optimizer: Optimizer, args: Any, keywords: Any) -> None:
        if updates.is_internal_step():
            return
        recorder = self.recorder
        self._weight_versions = []
        with recorder.error_guard("reading the optimizer"):
            self.models.add_optimizer(optimizer)
            self._note_optimizer(optimizer)
            if recorder.train is None and recorder.counter.may_count(optimizer):
                self.begin_step()
            self.signals.optimizer_begins(optimizer)
            if recorder.train is not None and not self.backward_depth:
                self._record_before_update(recorder.train, optimizer)
        if self.backward_depth:
            recorder.cannot_skip("an optimizer that steps during the backward pass")
        else:
            self.skipper.optimizer_begins(optimizer, args, keywords)

    def _record_before_update(self, block: StepBlock, optimizer: Optimizer) -> None:
        self.tracer.update_begins(block)
        self.signals.check_unused(self.gradients.arrived)
        self.gradients.lost_passes.optimizer_begins(block, optimizer)
        if self.recorder.counter.may_count(optimizer):
            optimizers.record_state(optimizer, block, self._reader)
        if horovod.exchanges_in_step(optimizer):
            self.gradients.note_exchange(block, horovod.kind_of_exchange(optimizer))
        else:
            self.gradients.read_final()
        self.recorder.enter("sync" if horovod.is_adasum(optimizer) else "optimizer")

    def on_optimizer_end(self, optimizer: Optimizer, *_: Any) -> None:
        recorder = self.recorder
        with recorder.error_guard("reading the optimizer"):
            if updates.is_internal_step():
                return
            self._record_after_update(optimizer)
        if recorder.train is not None and self._count(optimizer):
            with recorder.error_guard("reading the optimizer"):
                self.signals.step_ends(recorder.train, optimizer, self._have_stepped)
            self._end_step()
        elif recorder.train is not None and not self.backward_depth:
            self.keeper.repeat_return()
        # An optimizer that wraps this one must finish first.
        if recorder.stop_due and updates.optimizer_depth() <= 1:
            recorder.stop_if_due()

    def _record_after_update(self, optimizer: Optimizer) -> None:
        self._weight_versions = []
        self.skipper.optimizer_ends(optimizer)
        if block := self.recorder.train:
            self.gradients.read_final()  # a closure may have run in the meantime
            self.parameters.record_optimizer(block, optimizer)
            # A GradScaler always calls a fused optimizer, whose update `found_inf` then cancels.
            found_inf = getattr(optimizer, "found_inf", None)
            if isinstance(found_inf, torch.Tensor):
                block.skipped_if += self._reader.measure_many(block, [DISCARD], [found_inf])

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        """Note that it steps. A new one may replace the counting one, as after a resume."""
        counter = self.recorder.counter
        is_new = id(optimizer) not in self._have_stepped and counter.step >= STARTUP_STEPS
        if is_new and updates.have_same_shapes(counter.optimizer, optimizer):
            counter.expect_another()
        self._have_stepped[id(optimizer)] = optimizer

    def _count(self, optimizer: Any) -> bool:
        """Count the step of an optimizer or an engine, and say if it ends the training step."""
        # Optimizers that step during the backward pass are many: one for each parameter.
        limit = math.inf if self.backward_depth else MAX_UNCOUNTED_STEPS
        return self.recorder.counter.optimizer_stepped(optimizer, limit, updates.train_the_same)

    # Loss scalers and engines, which step the optimizer for the script

    def on_unscale(self, scaler: Any, /, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        self.gradients.clipping.unscaling_begins(self.recorder.train, optimizer)
        self.gradients.read_final()

    def on_scaler_step(self, scaler: Any, /, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        self._step_before_scaler = self.recorder.step
        self.gradients.clipping.unscaling_begins(self.recorder.train, optimizer)
        if block := self.recorder.train:
            self.tracer.update_begins(block)
        self.gradients.read_final()

    def on_scaler_step_end(self, scaler: Any, /, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        if updates.is_internal_step():
            return
        recorder = self.recorder
        is_still_open = recorder.train is not None and recorder.step == self._step_before_scaler
        if is_still_open and scaler.is_enabled() and recorder.counter.may_count(optimizer):
            self._end_step(skipped=True)
            recorder.stop_if_due()

    def on_engine_step(self, engine: Any, /, *_: Any, **__: Any) -> None:
        self._weight_versions = []
        has_loss_scaler = False
        with self.recorder.error_guard("reading DeepSpeed's loss scaler"):
            has_loss_scaler = deepspeed.has_loss_scaler(engine)
        if not has_loss_scaler:
            self.recorder.cannot_skip("DeepSpeed, unless it scales the loss, as in fp16")
        block = self.begin_step()
        self.recorder.cannot_roll_back("--roll-back does not work with DeepSpeed")
        self.signals.engine_begins(block, engine)
        self.tracer.update_begins(block)
        self.gradients.read_final()
        self.recorder.enter("optimizer")

    def on_engine_step_end(self, engine: Any, /, *_: Any, **__: Any) -> None:
        """End the step. A stop waits for the next forward pass, since the engine has more to do."""
        skipped = False
        with self.recorder.error_guard("reading DeepSpeed's loss scaler"):
            skipped = deepspeed.has_loss_scaler(engine) and not engine.was_step_applied()
        if self._count(engine):
            self._end_step(skipped)

    # Other events

    def on_wait(self, /, *_: Any, **__: Any) -> None:
        """The rank begins to wait for its peers."""
        self._interrupted.append(self.recorder.timeline.phase)
        self.recorder.enter("sync")

    def on_wait_end(self, /, *_: Any, **__: Any) -> None:
        if self._interrupted:
            self.recorder.enter(self._interrupted.pop())

    def on_joined_step(self, /, *_: Any, **__: Any) -> None:
        """Count a step that this rank, out of data, only shadows under `DDP.join`."""
        self.recorder.end_step()
        self.keeper.step_has_ended(None)

    def on_graph_replay(self, /, *_: Any, **__: Any) -> None:
        """Count a CUDA graph's replay as progress once it has run. It may be a whole step."""
        recorder = self.recorder
        timeline = Timeline(CudaClock(streams.cuda.current_device()), recorder.own_time)
        recorder.heartbeat.expect(DeviceWork(recorder.step, recorder.heartbeat.mode, timeline))


def _is_plain_pass(
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *_: Any,
    inputs: Any = None,
    **__: Any,
) -> bool:
    """Whether these further arguments of `torch.autograd.backward` are those of `backward()`."""
    return grad_tensors is None and inputs is None and not (retain_graph or create_graph)
