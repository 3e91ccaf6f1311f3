"""smdebug's hook for MXNet Gluon, and its names for Gluon's tensors."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from mxnet import gluon

from ..mxnet.adapter import MXNetAdapter
from ..rank import arrays
from ..rank.recorder import Recorder
from ..rank.step.block import Block, TensorCopy
from .config.plan import LAYERED
from .exceptions import SMDebugTypeError
from .hook import CollectingHook, HookRegistry
from .saving.saver import Saver


class Hook(CollectingHook):
    """Records a Gluon job. It puts nothing on the model itself.

    hook = Hook("runs/a")
    hook.register_block(net)
    hook.register_block(loss)
    """

    _framework = MXNetAdapter.framework
    dialect = replace(LAYERED, collections={**LAYERED.collections, "losses": (r"loss\d*_output",)})

    def register_block(self, block: gluon.Block) -> None:
        """Record a model's inputs and its layers' outputs, or a loss block's result."""
        if not isinstance(block, gluon.Block):
            raise SMDebugTypeError(
                f"register_block needs a gluon.Block, not {type(block).__name__}"
            )
        self._activate()
        self._registered[id(block)] = block
        self._tell_recorder(block)

    register_hook = register_block

    @functools.cached_property
    def _registered(self) -> WeakValueDictionary[int, gluon.Block]:
        return WeakValueDictionary()

    def _register_again(self) -> None:
        for block in list(self._registered.values()):
            self._tell_recorder(block)

    def _tell_recorder(self, block: gluon.Block) -> None:
        if self._recorder and self._recorder.active:
            with self._recorder.error_guard("registering a block"):
                self._recorder.adapter(MXNetAdapter).layers.register(block)

    def _attach(self, recorder: Recorder, saver: Saver) -> None:
        saver.listen(recorder.adapter(MXNetAdapter).tap, _GluonListener(saver))

    def _add(self, block: Block, entry: int, value: Any) -> None:
        super()._add(block, entry, _on_host(value))

    def _copy(self, value: Any) -> TensorCopy:
        return super()._copy(_on_host(value))


def _on_host(value: Any) -> Any:
    return value.asnumpy() if hasattr(value, "asnumpy") else value


class _GluonListener:
    """Gives the adapter's tensors smdebug's names, such as `dense0_output_0`, and saves them."""

    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._counts = Counter[str]()
        """A layer's inputs and outputs are numbered on, if it is called again in the step."""

    def begin(self, block: Block) -> None:
        self._counts.clear()

    def wants(self, role: str, source: Any) -> bool:
        return True

    def take(self, role: str, source: Any, value: Any) -> None:
        if role == "parameter":
            name = source.name
        elif role == "gradient":
            name = f"gradient/{source.name}"
        else:
            stem = f"{source.name}_{role}"
            name = f"{stem}_{self._counts[stem]}"
            self._counts[stem] += 1
        self._saver.offer(name, lambda: arrays.copy_of(value.asnumpy()))


_hooks = Hook._registry = HookRegistry(Hook.create_from_json_file)
get_hook = _hooks.get
set_hook = _hooks.set
del_hook = _hooks.delete
