"""Records facts about the training loop, such as learning rates and train or eval mode.

They go in each step's `Signals` or in events, where rules look for mistakes like a missing
`zero_grad()`. Nothing here waits for a device.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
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
from ...rank.step.block import DISCARD, StepBlock
from ..model import module_registry, wrappers
from ..model.layers import Layer, Parameter, tensors_of
from ..model.models import Models
from ..tensors import streams
from ..tensors.dtypes import PLAIN
from ..tensors.reader import TensorReader, local
from . import schedule
from .loaders import Loaders

GRADIENTS_CONSIDERED = 8
"""The smallest of this many gradients is read, to tell whether they were zeroed."""
STEPS_BETWEEN_MEMORY_READINGS = 4
STEPS_BETWEEN_DTYPE_CHECKS = 32
STEPS_BETWEEN_ESTIMATES = 16
MAX_NAME_LENGTH = 200
MAX_OTHER_WEIGHTS = 2
MAX_OTHER_WEIGHT_SIZE = 1 << 16
"""In elements."""
MAX_UNUSED_NAMED = 20
MAX_UNSTEPPED_NAMED = 256
_16_BITS = (torch.bfloat16, torch.float16)

Modules = list[Callable[[], Module | None]]


class LoopSignals:
    """Fills in a step's `Signals` as its forward pass, backward pass and optimizer run."""

    def __init__(
        self, recorder: Recorder, models: Models, reader: TensorReader, loaders: Loaders
    ) -> None:
        self._recorder = recorder
        self._models = models
        self._reader = reader
        self._loaders = loaders
        self._rates: dict[int, list[float | None]] = {}
        """By the id of each optimizer that has stepped since the last step ended."""
        self._had_gradients = False
        self._in_16_bits: tuple[Any, bool | None] = None, None
        """A cache of `_updates_in_16_bits`: the period and the optimizer, and the answer."""
        self._untrained: list[tuple[weakref.ref[Module], str]] = []
        """Modules that ran in this step and are in no model, each with its parameter's name."""
        self._has_reported_unused = False
        self._have_counted = weakref.WeakValueDictionary[int, Optimizer]()
        """By id, every optimizer that has ended a step."""
        self._optimizers_checked: tuple[int, int, list[Parameter]] | None = None
        """The counting optimizer's id, how many had stepped, and the parameters, at that time."""
        self._optimizers_event: dict[str, Any] | None = None

    def forward_begins(self, block: StepBlock, layer: Layer) -> None:
        """The script itself has called a layer."""
        if block.mode != "train":
            self._loaders.evaluation_begins()
            return
        self._loaders.training_begins(block)
        bypasses_ddp = layer.kind == "layer" and self._models.ddps
        if layer.is_model and not layer.path and not bypasses_ddp and torch.is_grad_enabled():
            block.count("forward_passes")

    def on_untrained_module(self, module: Module) -> None:
        """Note a module that runs but is not trained, such as a target network."""
        if len(self._untrained) < MAX_OTHER_WEIGHTS:
            for name, tensor in module._parameters.items():
                is_plain = type(tensor) in PLAIN
                if tensor is not None and is_plain and tensor.numel() <= MAX_OTHER_WEIGHT_SIZE:
                    self._untrained.append((weakref.ref(module), name))
                    return

    def backward_begins(self, block: StepBlock) -> None:
        self._loaders.training_begins(block)
        block.count("backward_passes")
        self._read_modes(block)
        if isinstance(counting := self._recorder.counter.optimizer, Optimizer):
            self._sample_gradient(block, counting)

    def optimizer_begins(self, optimizer: Optimizer) -> None:
        if len(self._rates) <= MAX_LISTED:
            groups = optimizer.param_groups
            self._rates[id(optimizer)] = [_number(group.get("lr")) for group in groups]
        self._had_gradients |= _has_gradients(optimizer)

    def step_ends(
        self, block: StepBlock, counting: Optimizer, have_stepped: Mapping[int, Optimizer]
    ) -> None:
        """`counting` has ended the step. `have_stepped` has, by id, every optimizer so far."""
        self._check_other_optimizers(counting, have_stepped)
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
        self._read_untrained(block)
        if block.step % STEPS_BETWEEN_ESTIMATES == 0:
            block.signals["steps_left"] = schedule.steps_left(counting, block.step)
        self._rates = {}
        self._had_gradients = False

    def engine_begins(self, block: StepBlock, engine: Any) -> None:
        """An engine, such as DeepSpeed's, is about to step the optimizer that it keeps."""
        groups = list(getattr(engine.optimizer, "param_groups", ()))[:MAX_LISTED]
        rates = tuple(_number(group.get("lr")) for group in groups)
        if None not in rates:
            block.signals["learning_rates"] = rates
        block.signals["optimizer_steps"] = int(engine.global_steps)
        self._read_device_memory(block)

    def _read_device_memory(self, block: StepBlock) -> None:
        gpu = self._reader.gpu()
        if gpu is not None and block.step % STEPS_BETWEEN_MEMORY_READINGS == 0:
            held, total = streams.memory_of(gpu)
            block.signals |= {"device_memory": held, "device_memory_left": max(total - held, 0)}

    def _sample_gradient(self, block: StepBlock, optimizer: Optimizer) -> None:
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

    def _read_modes(self, block: StepBlock) -> None:
        earlier = block.signals.get("in_train_mode", ())
        training, evaluating = [], []
        for name, modules in self._models.cached(_with_modes).items():
            model = modules[0]()
            if name in earlier or any(getattr(each(), "training", False) for each in modules):
                training.append(name)
            elif model is not None and any(each.requires_grad for each in model.parameters()):
                evaluating.append(name)
        block.signals["in_train_mode"] = tuple(training)
        block.signals["in_eval_mode"] = tuple(evaluating)

    def _read_untrained(self, block: StepBlock) -> None:
        """Fingerprint the weights of the untrained modules that ran in this step."""
        called, self._untrained = self._untrained, []
        owners = [(module, name) for known, name in called if (module := known()) is not None]
        found = [module._parameters.get(name) for module, name in owners]
        tensors = [tensor for tensor in found if tensor is not None]
        if slots := self._reader.measure_many(block, [DISCARD] * len(tensors), tensors, True):
            block.derived.append(functools.partial(_note_fingerprint, slots))

    def _check_other_optimizers(
        self, counting: Optimizer, have_stepped: Mapping[int, Optimizer]
    ) -> None:
        """Report optimizers that train other weights than the counting one does, as in a GAN.

        The event, `other_optimizers`, names the weights whose optimizer has never stepped.
        """
        state = id(counting), len(have_stepped), self._models.parameters
        # In a GAN's first step, the second optimizer has not had its turn.
        if state == self._optimizers_checked or not self._recorder.step:
            return
        self._optimizers_checked = state
        self._have_counted[id(counting)] = counting
        own = set(map(id, tensors_of(counting)))
        of_others: set[int] = set()
        updated: set[int] = set()
        for optimizer in module_registry.optimizers():
            held = set(map(id, tensors_of(optimizer)))
            if id(optimizer) in have_stepped:
                updated |= held
            if id(optimizer) not in self._have_counted and held.isdisjoint(own):
                of_others |= held
        others = [each for each in self._models.parameters if id(each.get()) in of_others]
        unstepped = [each.path for each in others if id(each.get()) not in updated]
        data = {"unstepped": unstepped[:MAX_UNSTEPPED_NAMED]}
        if (others or self._optimizers_event) and data != self._optimizers_event:
            self._optimizers_event = data
            self._recorder.emit("other_optimizers", data)

    def check_unused(self, have_gradients: list[Parameter]) -> None:
        """Report the parameters that got no gradient, if they keep DDP's all-reduce from ending.

        Call it as an optimizer begins, since one all-reduce may follow several backward passes.
        """
        unfinished = [ddp for ddp in self._models.live_ddps() if _is_unfinished(ddp)]
        was_reported, self._has_reported_unused = self._has_reported_unused, bool(unfinished)
        if was_reported or not unfinished:
            return
        awaited = {
            id(each) for ddp in unfinished for each in ddp.parameters() if each.requires_grad
        }
        arrived = set(have_gradients)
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


def _note_fingerprint(slots: list[int], rows: R.Array, signals: dict[str, Any]) -> None:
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


def _with_modes(models: Models) -> dict[str, Modules]:
    """By each model's name: the model, and those of its layers that evaluation changes."""
    found = []
    for layer in models.layers.values():
        model = layer.module()
        if layer.is_model and model is not None and wrappers.core(model) is model:
            if changed := [each for each in model.modules() if _differs_in_evaluation(each)]:
                modules: Modules = [weakref.ref(each) for each in (model, *changed)]
                found.append(((layer.path or layer.module_type)[:MAX_NAME_LENGTH], modules))
    return dict(found[:MAX_LISTED])


def _differs_in_evaluation(module: Module) -> bool:
    if isinstance(module, _DropoutNd):
        return module.p > 0
    return isinstance(module, _BatchNorm) and module.track_running_stats
