"""smdebug's hook for PyTorch, and its names for the tensors of registered modules."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from torch.nn.modules.loss import _Loss
from torch.nn.parameter import is_lazy

from ..pytorch.adapter import TorchAdapter
from ..pytorch.tensors.dtypes import KNOWN
from ..pytorch.tensors.reader import copy_tensor
from ..rank.recorder import Recorder
from ..rank.step.block import StepBlock, TensorCopy
from .config.plan import SavePlan
from .exceptions import SMDebugTypeError
from .hook import CollectingHook, HookRegistry
from .saving.saver import Saver, SaverListener


class Hook(CollectingHook):
    """Records every model that an optimizer trains in this process. It puts nothing on the model.

    hook = Hook("runs/a")
    hook.register_module(model)
    hook.save_scalar("lr", lr)
    """

    _framework = TorchAdapter.framework
    _listener: _TorchListener | None = None

    def register_module(self, module: Module) -> None:
        """Watch this model, even if no optimizer trains it. The first one's names get no prefix."""
        _check_module(module, "register_module")
        self._register(module, is_model=not isinstance(module, _Loss))

    register_hook = register_module

    def register_loss(self, loss_module: Module) -> None:
        """Offer this module's inputs and output to the collections.

        The statistics find the loss by themselves.
        """
        _check_module(loss_module, "register_loss")
        self._register(loss_module, is_model=False)

    def record_tensor_value(self, tensor_name: str, tensor_value: torch.Tensor) -> None:
        """Offer a tensor, such as a functional loss, to the collections as `<name>_output_0`."""
        if not isinstance(tensor_value, torch.Tensor):
            raise SMDebugTypeError(
                f"record_tensor_value needs a torch.Tensor, not {type(tensor_value).__name__}"
            )
        if torch.compiler.is_compiling():
            return
        if self._listener and self._saver and self._saver.current.due:
            with self._saver.recorder.timed(f"saving {tensor_name}"):
                self._listener.offer_numbered(f"{tensor_name}_output", tensor_value)

    @staticmethod
    def count_parameters(model: Module) -> int:
        return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)

    def _attach(self, recorder: Recorder, saver: Saver) -> None:
        self._listener = saver.listen(recorder.adapter(TorchAdapter).tap, _TorchListener(saver))

    def _watch(self, recorder: Recorder, layer: Module, is_model: bool) -> None:
        if is_model:
            recorder.adapter(TorchAdapter).models.register(layer)
        if self._listener:
            self._listener.register(layer, self._plan)

    def _add(self, block: StepBlock, entry: int, value: Any) -> None:
        if isinstance(value, torch.Tensor) and self._recorder:
            self._recorder.adapter(TorchAdapter).reader.measure_saved(block, entry, value)
        else:
            super()._add(block, entry, value)

    def _copy(self, value: Any) -> TensorCopy:
        return copy_tensor(value) if isinstance(value, torch.Tensor) else super()._copy(value)


def _check_module(module: object, method: str) -> None:
    if not isinstance(module, Module):
        raise SMDebugTypeError(f"{method} needs a torch.nn.Module, not {type(module).__name__}")


class _TorchListener(SaverListener):
    """Gives the adapter's tensors smdebug's names, such as `fc1_output_0`, and saves them."""

    def __init__(self, saver: Saver) -> None:
        super().__init__(saver)
        self._roots: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
        """The registered modules, each with the prefix of its parameters' names."""
        self._plans: dict[str, SavePlan] = {}
        """For each prefix, the plan of the hook that registered it last."""
        self._module_names: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
        self._parameter_names: dict[int, str] = {}
        """By the parameter's id. Ids can be reused, so it is rebuilt at each saved step."""

    def register(self, root: Module, plan: SavePlan) -> None:
        """Name a model's modules. It replaces any model of its class from another hook's plan."""
        prefix = type(root).__name__
        replaces = self._plans.get(prefix) is not plan
        self._plans[prefix] = plan
        for known, name in list(self._roots.items()):
            if known is root or (replaces and name == prefix):
                del self._roots[known]
        self._roots[root] = prefix
        for path, module in root.named_modules():
            self._module_names.setdefault(module, path or self._roots[root])

    def begin(self, block: StepBlock) -> None:
        super().begin(block)
        self._include_chosen_modules()
        self._offer_parameters()

    def take(self, role: str, source: Any, value: Any) -> None:
        if role == "gradient":
            name = self._parameter_names.get(id(source))
            if name and value is not None:
                self._offer(f"gradient/{name}", value)
        elif name := self._module_names.get(source):
            self.offer_numbered(f"{name}_{role}", value)

    def offer_numbered(self, stem: str, value: Any) -> None:
        """Offer each tensor in a value, as `<stem>_0`, `<stem>_1` and so on through the step."""
        for tensor in _tensors(value):
            self._offer(f"{stem}_{self._next_number(stem)}", tensor)

    def _include_chosen_modules(self) -> None:
        """Add patterns for `add_module_tensors`, since only this listener knows modules' names."""
        for collection in self._saver.current.due:
            for known, side in collection.modules:
                module = known()
                if module is not None and module in self._module_names:
                    collection.include(f"^{re.escape(self._module_names[module])}_{side}_")

    def _offer_parameters(self) -> None:
        self._parameter_names.clear()
        for root, prefix in self._roots.items():
            for path, parameter in root.named_parameters():
                if not is_lazy(parameter):
                    name = self._parameter_names[id(parameter)] = f"{prefix}_{path}"
                    self._offer(name, parameter)

    def _offer(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.dtype in KNOWN:
            self._saver.offer(name, functools.partial(copy_tensor, tensor))


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


_hooks = Hook._registry = HookRegistry(Hook.create_from_json_file)
get_hook = _hooks.get
set_hook = _hooks.set
del_hook = _hooks.delete
