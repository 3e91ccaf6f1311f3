"""The PyTorch adapter, which records a training process through PyTorch's hooks.

This file builds the parts. `hooks.py` connects each hook to its handler, and `loop.py` lists the
states of the training loop. The adapter's `Tap` offers these tensors to `compat/`, except while
torch compiles:

| Role | Source | Value |
|---|---|---|
| "input", "output" | any module, as it returns | its positional arguments; its result |
| "gradient" | a parameter of a model | its local gradient |
"""

from __future__ import annotations

from ..protocol.messages import Collective
from ..rank import process
from ..rank.adapter import Tap
from ..rank.recorder import Recorder
from ..rank.step.block import Block
from ..rank.step.budget import Budget
from . import guard, hooks
from .backward_pass import BackwardPass
from .compile.outputs import CompiledOutputs
from .forward_pass import ForwardPass
from .loop import Loop
from .model import module_registry
from .model.models import Models
from .record.activations import Activations
from .record.collectives import Collectives
from .record.gradients import Gradients
from .record.loaders import Loaders
from .record.loop_signals import LoopSignals, UnusedParameters
from .record.parameters import Parameters
from .replay.tracer import Tracer
from .skipping import Skipping
from .steps import Steps
from .tensors.reader import TensorReader
from .update import Update


def attach() -> None:
    """Start recording this process, if it belongs to a monitored job."""
    if recorder := process.recorder():
        recorder.adapter(TorchAdapter)


class TorchAdapter:
    """Builds and owns all the parts that record PyTorch for one `Recorder`."""

    framework = "torch"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._budget = Budget()
        self.tap = Tap()
        self.models = models = Models(recorder, hooks.hook_optimizer_class)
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
        activations = Activations(recorder, models, reader, gradients)
        compiled = CompiledOutputs(recorder, loop, models, steps, activations)
        forward = ForwardPass(recorder, loop, models, steps, activations, reader, signals, self.tap)
        backward = BackwardPass(
            recorder, loop, models, steps, parameters, gradients, reader, signals, self.tap
        )
        parameters.gradient_handler = backward
        update = Update(recorder, loop, models, steps, parameters, gradients, reader, signals)
        self._collectives = Collectives()
        self._handlers = hooks.Handlers(
            loop, forward, compiled, backward, gradients, update, steps, loaders
        )

    def attach(self) -> None:
        module_registry.start(late=True)
        guard.connect(self._recorder)
        self._recorder.on_restart += [self._steps.forget_step, self.models.regroup]
        self._recorder.on_begin.append(self._open_account)
        self._recorder.heartbeat.pending_collective = self._pending_collective
        hooks.connect(self._handlers)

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
