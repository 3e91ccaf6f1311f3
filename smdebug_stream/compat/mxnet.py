"""smdebug's hook for MXNet Gluon, and its names for Gluon's tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from mxnet import gluon

from ..mxnet.adapter import MXNetAdapter
from ..rank import arrays
from ..rank.recorder import Recorder
from ..rank.step.block import StepBlock, TensorCopy
from .config.plan import TORCH_DEFAULTS
from .exceptions import SMDebugTypeError
from .hook import CollectingHook, HookRegistry
from .saving.saver import Saver, SaverListener


class Hook(CollectingHook):
    """Records a Gluon job. It puts nothing on the model itself.

    hook = Hook("runs/a")
    hook.register_block(net)
    hook.register_block(loss)
    """

    _framework = MXNetAdapter.framework
    _defaults = replace(
        TORCH_DEFAULTS, collections={**TORCH_DEFAULTS.collections, "losses": (r"loss\d*_output",)}
    )

    def register_block(self, block: gluon.Block) -> None:
        """Record a model's inputs and its layers' outputs, or a loss block's result."""
        if not isinstance(block, gluon.Block):
            raise SMDebugTypeError(
                f"register_block needs a gluon.Block, not {type(block).__name__}"
            )
        self._register(block, is_model=not isinstance(block, gluon.loss.Loss))

    register_hook = register_block

    def _watch(self, recorder: Recorder, layer: gluon.Block, is_model: bool) -> None:
        if is_model:
            recorder.adapter(MXNetAdapter).models.add(layer)

    def _attach(self, recorder: Recorder, saver: Saver) -> None:
        saver.listen(recorder.adapter(MXNetAdapter).tap, _GluonListener(saver))

    def _add(self, block: StepBlock, entry: int, value: Any) -> None:
        super()._add(block, entry, _on_host(value))

    def _copy(self, value: Any) -> TensorCopy:
        return super()._copy(_on_host(value))


def _on_host(value: Any) -> Any:
    return value.asnumpy() if hasattr(value, "asnumpy") else value


class _GluonListener(SaverListener):
    """Gives the adapter's tensors smdebug's names, such as `dense0_output_0`, and saves them."""

    def take(self, role: str, source: Any, value: Any) -> None:
        if role == "parameter":
            name = source.name
        elif role == "gradient":
            name = f"gradient/{source.name}"
        else:
            stem = f"{source.name}_{role}"
            name = f"{stem}_{self._next_number(stem)}"
        self._saver.offer(name, lambda: arrays.copy_of(value.asnumpy()))


_hooks = Hook._registry = HookRegistry(Hook.create_from_json_file)
get_hook = _hooks.get
set_hook = _hooks.set
del_hook = _hooks.delete
