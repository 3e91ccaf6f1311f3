"""Records facts about the training loop, such as learning rates and train or eval mode.

They go in each step's `Signals`, where rules look for mistakes like a missing `zero_grad()`.
Nothing here waits for a device.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from itertools import islice
from numbers import Real
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import Optimizer

from ...events import rows as R
from ...events.field_types import MAX_COUNT
from ...events.signals import MAX_LISTED
from ...rank import patching
from ...rank.recorder import Recorder
from ...rank.step.block import DISCARD, Block
from ..model import wrappers
from ..model.layers import Layer, Parameter
from ..model.models import Models
from ..tensors import streams
from ..tensors.addresses import PLAIN
from ..tensors.reader import TensorReader, local
from .loaders import Loaders

GRADIENTS_CONSIDERED = 8
"""The smallest of this many gradients is read, to tell whether they were zeroed."""
STEPS_BETWEEN_MEMORY_READINGS = 4
STEPS_BETWEEN_DTYPE_CHECKS = 32
MAX_NAME_LENGTH = 200
MAX_OTHER_WEIGHTS = 2
MAX_OTHER_WEIGHT_SIZE = 1 << 16
"""In elements."""
MAX_UNUSED_NAMED = 20
_16_BITS = (torch.bfloat16, torch.float16)

Modules = list[Callable[[], Module | None]]


class LoopSignals:
    """Fills in a step's `Signals` as its forward pass, backward pass and optimizer run."""

    def __init__(
        self, models: Models, reader: TensorReader, loaders: Loaders, unused: UnusedParameters
    ) -> None:
        self.unused = unused
        self.other_weights = OtherWeights(reader)
        self._loaders = loaders
        self._in_16_bits: tuple[Any, bool | None] = None, None
        """A cache of `_updates_in_16_bits`: the period of steps and the optimizer, and the answer.
        """
        self._models = models
        self._reader = reader
        self._rates: dict[int, list[float | None]] = {}
        """By the id of each optimizer that has stepped since the last step ended."""
        self._had_gradients = False
        self._layers: dict[int, Layer] | None = None
        """The table from which `_with_modes` was made."""
        self._with_modes: dict[str, Modules] = {}
        """By a model's name: the model, and its layers that evaluation changes."""

    def forward_begins(self, block: Block, layer: Layer) -> None:
        """The script itself has called a layer."""
        if block.mode != "train":
            self._loaders.evaluation_begins()
            return
        self._loaders.training_begins(block)
        bypasses_ddp = layer.kind == "layer" and self._models.ddps
        if layer.is_model and not layer.path and not bypasses_ddp and torch.is_grad_enabled():
            block.count("forward_passes")

    def backward_begins(self, block: Block, counting: Any) -> None:
        """`counting` is the optimizer that ends steps, once that is known."""
        self._loaders.training_begins(block)
        block.count("backward_passes")
        self._read_modes(block)
        if isinstance(counting, Optimizer):
            self._sample_gradient(block, counting)

    def optimizer_begins(self, optimizer: Optimizer) -> None:
        if len(self._rates) <= MAX_LISTED:
            groups = optimizer.param_groups
            self._rates[id(optimizer)] = [_number(group.get("lr")) for group in groups]
        self._had_gradients |= _has_gradients(optimizer)

    def step_ends(self, block: Block, counting: Optimizer) -> None:
        rates = [rate for of_optimizer in self._rates.values() for rate in of_optimizer]
        if None not in rates and len(rates) <= MAX_LISTED:
            block.signals["learning_rates"] = tuple(rates)
        # A closure makes them only once the optimizer has begun.
        block.signals["optimizer_had_gradients"] = self._had_gradients or _has_gradients(counting)
        occasion = block.step // STEPS_BETWEEN_DTYPE_CHECKS, id(counting)
        if occasion != self._in_16_bits[0]:
            self._in_16_bits = occasion, _updates_in_16_bits(counting)
        block.signals["updates_in_16_bits"] = self._in_16_bits[1]
        block.signals.setdefault("backward_passes", 0)
        self._read_device_memory(block)
        self.other_weights.read(block)
        self._rates = {}
        self._had_gradients = False

    def engine_begins(self, block: Block, engine: Any) -> None:
        """An engine, such as DeepSpeed's, is about to step the optimizer that it keeps."""
        groups = list(getattr(engine.optimizer, "param_groups", ()))[:MAX_LISTED]
        rates = tuple(_number(group.get("lr")) for group in groups)
        if None not in rates:
            block.signals["learning_rates"] = rates
        block.signals["optimizer_steps"] = int(engine.global_steps)
        self._read_device_memory(block)

    def _read_device_memory(self, block: Block) -> None:
        gpu = self._reader.gpu()
        if gpu is not None and block.step % STEPS_BETWEEN_MEMORY_READINGS == 0:
            held, total = streams.memory_of(gpu)
            block.signals |= {"device_memory": held, "device_memory_left": max(total - held, 0)}

    def _sample_gradient(self, block: Block, optimizer: Optimizer) -> None:
        """Record whether the gradients were zeroed before this backward pass.

        One gradient's values are read, since `grad.data.zero_()` leaves no other trace.
        """
        tensors = islice(_trained_by(optimizer), GRADIENTS_CONSIDERED)
        holders = [each for each in tensors if each.grad is not None and local(each).numel()]
        if not holders:
            block.signals["kept_gradients"] = False
            return
        smallest: Any = min(holders, key=torch.Tensor.numel)
        # The gradient of a master copy, which is in no model, is overwritten and not added to.
        if any(each.get() is smallest for each in reversed(self._models.parameters)):
            slot = self._reader.measure(block, DISCARD, smallest.grad)
            if slot is not None:
                block.derived.append(functools.partial(_note_if_kept, slot))

    def _read_modes(self, block: Block) -> None:
        if self._layers is not self._models.layers:
            self._layers = self._models.layers
            self._with_modes = dict(islice(_with_modes(self._layers), MAX_LISTED))
        earlier = block.signals.get("in_train_mode", ())
        training, evaluating = [], []
        for name, modules in self._with_modes.items():
            model = modules[0]()
            if name in earlier or any(getattr(each(), "training", False) for each in modules):
                training.append(name)
            elif model is not None and any(each.requires_grad for each in model.parameters()):
                evaluating.append(name)
        block.signals["in_train_mode"] = tuple(training)
        block.signals["in_eval_mode"] = tuple(evaluating)


class UnusedParameters:
    """Reports the parameters that got no gradient, when they keep DDP's all-reduce from ending."""

    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder = recorder
        self._models = models
        self.arrived: list[Parameter] = []
        """Those whose gradients the latest backward pass has finished."""
        self._is_reported = False

    def check(self) -> None:
        """Check as an optimizer begins, since one all-reduce may follow several backward passes."""
        ddps = [ddp for known in self._models.ddps if (ddp := known()) is not None]
        unfinished = [ddp for ddp in ddps if _is_unfinished(ddp)]
        was_reported, self._is_reported = self._is_reported, bool(unfinished)
        if was_reported or not unfinished:
            return
        awaited = {
            id(each) for ddp in unfinished for each in ddp.parameters() if each.requires_grad
        }
        arrived = set(self.arrived)
        names = [
            parameter.path
            for parameter in self._models.parameters
            if parameter not in arrived and id(parameter.get()) in awaited
        ]
        self._recorder.emit("unused", {"parameters": names[:MAX_UNUSED_NAMED], "count": len(names)})


def _is_unfinished(ddp: object) -> bool:
    reducer = getattr(ddp, "reducer", None)
    check = patching.function("torch.ddp_finalized") if reducer else None
    try:
        if check:
            check(reducer)
    except RuntimeError:
        return True
    except TypeError:  # another library's wrapper
        return False
    return False


class OtherWeights:
    """Fingerprints the weights of models that run in a step untrained, such as a target network."""

    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self._called: list[tuple[weakref.ref[Module], str]] = []
        """Modules, each with the name of its parameter."""

    def on_call(self, module: Module) -> None:
        if len(self._called) < MAX_OTHER_WEIGHTS:
            for name, tensor in module._parameters.items():
                if (
                    tensor is not None
                    and type(tensor) in PLAIN
                    and tensor.numel() <= MAX_OTHER_WEIGHT_SIZE
                ):
                    self._called.append((weakref.ref(module), name))
                    return

    def read(self, block: Block) -> None:
        """Add the fingerprint to the signals of a step that ends."""
        called, self._called = self._called, []
        owners = [(module, name) for known, name in called if (module := known()) is not None]
        tensors = [module._parameters.get(name) for module, name in owners]
        items = [(DISCARD, tensor) for tensor in tensors if tensor is not None]
        if items and (slots := self._reader.measure_all(block, items, hashed=True)):
            block.derived.append(functools.partial(_note_mark, slots))


def _note_mark(slots: list[int], rows: R.Array, signals: dict[str, Any]) -> None:
    signals["other_weights"] = sum(R.fingerprints(rows[slots]).tolist()) % MAX_COUNT


def _note_if_kept(slot: int, rows: R.Array, signals: dict[str, Any]) -> None:
    was_kept = bool(rows[slot, R.L1])
    signals["kept_gradients"] = was_kept and signals.get("kept_gradients", True)


def _trained_by(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """The optimizer's trainable parameters, in reverse order."""
    for group in reversed(optimizer.param_groups):
        for tensor in reversed(group["params"]):
            if tensor.requires_grad or tensor.grad is not None:
                yield tensor


def _has_gradients(optimizer: Optimizer) -> bool:
    for group in reversed(optimizer.param_groups):
        for tensor in reversed(group["params"]):
            if tensor.grad is not None:
                return True
    return False


def _number(rate: Any) -> float | None:
    if type(rate) is float:  # the usual case, which the checks below take far longer to tell
        return rate
    if isinstance(rate, torch.Tensor):
        return float(rate.detach()) if rate.is_cpu and rate.numel() == 1 else None
    return float(rate) if isinstance(rate, Real) else None


def _updates_in_16_bits(optimizer: Optimizer) -> bool | None:
    """Whether updates are applied to 16-bit weights.

    None for an optimizer that is not torch's, as it may keep master weights or the rounding error.
    """
    if not any(tensor.dtype in _16_BITS for tensor in islice(_trained_by(optimizer), MAX_LISTED)):
        return False
    package = type(optimizer).__module__.split(".")[:2]
    return True if package == ["torch", "optim"] else None


def _with_modes(layers: dict[int, Layer]) -> Iterator[tuple[str, Modules]]:
    for layer in layers.values():
        model = layer.module()
        if layer.is_model and model is not None and wrappers.core(model) is model:
            if changed := [each for each in model.modules() if _differs_in_evaluation(each)]:
                name = (layer.path or layer.module_type)[:MAX_NAME_LENGTH]
                yield name, [weakref.ref(each) for each in (model, *changed)]


def _differs_in_evaluation(module: Module) -> bool:
    if isinstance(module, _DropoutNd):
        return module.p > 0
    return isinstance(module, _BatchNorm) and module.track_running_stats
