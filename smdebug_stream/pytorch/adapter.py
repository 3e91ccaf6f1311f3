"""The PyTorch adapter: it puts the parts together, and says which handles which event.

`hooks.py` and the resolvers in `parallel/` say what raises each event, and `loop.py` has the
states. The tap offers these, and never while torch compiles:

| Role | Source | Value |
|---|---|---|
| "input", "output" | any module, as it returns | its positional arguments; its result |
| "gradient" | a parameter of a model | its local gradient |
"""

from __future__ import annotations

import functools
from typing import Any

from ..protocol.messages import Collective
from ..rank import process
from ..rank.recorder import Recorder
from ..rank.step.block import Block
from ..rank.step.budget import Budget
from ..rank.step.tap import Tap
from . import guard, hooks
from .backward_pass import BackwardPass
from .compile.outputs import CompiledOutputs
from .forward_pass import ForwardPass
from .loop import Loop
from .model import module_registry
from .model.models import Models
from .parallel import RESOLVERS
from .record.activations import Activations
from .record.collectives import Collectives
from .record.gradients import Gradients
from .record.loaders import Loaders
from .record.loop_signals import LoopSignals
from .record.parameters import Parameters
from .record.rotation import Rotation
from .record.unused import UnusedParameters
from .replay.tracer import Tracer
from .skipping import Skipping
from .steps import Steps
from .tensors.reader import TensorReader
from .update import Update


def attach() -> None:
    """Watch this process for the run that started it."""
    if recorder := process.recorder():
        recorder.adapter(TorchAdapter)


class TorchAdapter:
    framework = "torch"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._budget = Budget()
        self.tap = Tap()
        self.models = models = Models(recorder)
        self.reader = reader = TensorReader(recorder)
        self._parameters = parameters = Parameters(recorder, models, reader)
        loop = Loop()
        self._tracer = tracer = Tracer(recorder, models, reader)
        gradients = Gradients(recorder, parameters, reader)
        skipping = Skipping(recorder, models)
        self._steps = steps = Steps(
            self, recorder, loop, models, parameters, gradients, tracer, skipping
        )

        loaders = Loaders(recorder)
        signals = LoopSignals(models, reader, loaders, UnusedParameters(recorder, models))
        rotation = Rotation(models)
        activations = Activations(recorder, reader, rotation)
        compiled = CompiledOutputs(recorder, loop, models, steps, activations)
        forward = ForwardPass(
            recorder, loop, models, steps, activations, rotation, signals, self.tap
        )
        backward = BackwardPass(
            recorder, loop, models, steps, parameters, gradients, reader, signals, self.tap
        )
        update = Update(recorder, loop, models, steps, parameters, gradients, reader, signals)
        self._collectives = Collectives()
        self._handlers: dict[str, guard.Handler] = {
            "call": forward.on_call,
            "return": forward.on_return,
            "compiled_output": compiled.on_tap,
            "stage": forward.on_stage,
            "scale": backward.on_scale,
            "engine_backward": backward.on_engine_backward,
            "backward": backward.on_backward,
            "gradient": backward.on_gradient,
            "arriving_gradient": backward.on_arriving_gradient,
            "pass_end": gradients.read_waiting,
            "output_gradient": backward.on_output_gradient,
            "backward_end": _or_else(backward.on_backward_end, backward.end_after_error),
            "wait": backward.on_wait,
            "wait_end": backward.on_wait_end,
            "gradients_changed": gradients.on_changed,
            "gradients_final": gradients.read_final,
            "optimizer_grew": update.on_optimizer_grew,
            "optimizer": update.on_optimizer,
            "optimizer_end": _or_else(update.on_optimizer_end, update.end_after_error),
            "scaler_step": update.on_scaler_step,
            "scaler_step_end": update.on_scaler_step_end,
            "engine_step": update.on_engine_step,
            "engine_step_end": _or_else(update.on_engine_step_end, update.end_after_error),
            "joined_step": update.on_joined_step,
            "indices": loaders.on_indices,
            "batch": loaders.on_batch,
            "graph_replay": steps.on_graph_replay,
        }

    def attach(self) -> None:
        module_registry.start(late=True)
        guard.connect(self._recorder, self._handlers)
        self._recorder.on_restart += [self._steps.forget_step, self.models.regroup]
        self._recorder.on_begin.append(self._open_account)
        self._recorder.heartbeat.pending_collective = self._pending_collective
        hooks.install()
        for resolver in RESOLVERS:
            resolver.patch()

    def _open_account(self, block: Block) -> None:
        recorder = self._recorder
        is_training = block.mode == "train"
        block.account = self._budget.open_account(is_training, recorder.capture, recorder.clock)

    def _pending_collective(self, idle: float) -> Collective | None:
        with self._recorder.error_guard("looking for a pending collective"):
            return self._collectives.pending(idle)
        return None

    def weights_finite(self) -> bool:
        return self._parameters.all_finite()

    def flush(self) -> None:
        self._steps.end_if_updated_unseen()
        if block := self._recorder.train:
            with self._recorder.error_guard("tracing non-finite values"):
                self._tracer.step_is_abandoned(block)

    def close(self) -> None:
        self._steps.skipping.close()
        self._parameters.unhook_all()
        self.models.retire()


def _or_else(handler: guard.Handler, fallback: guard.Handler) -> guard.Handler:
    """Run `fallback` if `handler` raises. Steps that never ended would look like a hang."""

    @functools.wraps(handler)
    def handle(*args: Any, **kwargs: Any) -> None:
        try:
            handler(*args, **kwargs)
        except Exception:
            fallback(*args, **kwargs)
            raise

    return handle
