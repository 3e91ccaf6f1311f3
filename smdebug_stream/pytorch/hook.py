"""The explicit way to watch a PyTorch job."""

from __future__ import annotations

import os
from typing import Any

import torch

from ..rank import process
from ..rank.block import Block
from ..rank.hook import BaseHook
from . import patches


def attach() -> None:
    """Watch this process for the run that started it."""
    if recorder := process.recorder():
        patches.watcher_for(recorder)


class Hook(BaseHook):
    """Records every model that an optimizer trains in this process. It puts nothing on the model itself.

    hook = Hook("runs/a")
    hook.register_module(model)
    hook.save_scalar("lr", lr)
    """

    def __init__(self, out_dir: str | os.PathLike[str] | None = None, *, resume: bool = False) -> None:
        super().__init__(out_dir, resume=resume)
        if self._recorder:
            with self._recorder.shield("attaching to PyTorch"):
                patches.watcher_for(self._recorder)

    def register_module(self, module: torch.nn.Module) -> None:
        """Watch this model, even if no optimizer trains it. The first one registered gets names with no prefix."""
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"register_module needs a torch.nn.Module, not {type(module).__name__}")
        if self._recorder and self._recorder.active:
            with self._recorder.shield("registering a module"):
                patches.watcher_for(self._recorder).models.register(module)

    def _add(self, block: Block, entry: int, value: Any) -> None:
        if isinstance(value, torch.Tensor) and self._recorder:
            patches.watcher_for(self._recorder).probe.measure(block, entry, value)
        else:
            super()._add(block, entry, value)
