"""Follows the weights of a model in a process that doesn't train, such as an RL job's generator.

It sends `weights` events, from which `model_copy` tells whether they are the trainer's, and how
old. Weights are read only as the model is called: between calls, an inference engine may have
unmapped their memory. It stops for good when the process makes an optimizer.
"""

from __future__ import annotations

import contextlib
import math
import sys
import time
import weakref
from typing import Any

import torch
from torch._C import _DisableTorchDispatch, _get_tracing_state
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from ..rank import patching
from ..rank.observer import observer
from ..rank.patching.dynamo import not_compiled
from . import global_hooks
from .post_training import marks
from .tensors import streams

LAST_MATRICES = OTHER_MATRICES = 8
"""The last ones are read, since the trainer marks one of those, and as many from all over."""
PAUSE_FACTOR = 50
"""After a reading, the next waits for this many times as long as it took."""
MIN_REPEAT_SECONDS, MAX_REPEAT_SECONDS, REPEAT_SHARE = 0.05, 10.0, 0.1
"""Weights that stay the same are reported again after this share of the time since they changed."""
MAX_NAME_LENGTH = 200


class UntrainedModel:
    """The first module with matrices that this process calls."""

    def __init__(self, model: Module) -> None:
        self.model = weakref.ref(model)
        self.due = 0.0
        self.lost_loads = 0
        """Calls of `load_state_dict` in a row that had none of its names."""
        self.stray_name = ""
        """A name that the last of those had."""
        places = [
            (weakref.ref(layer), name)
            for layer in model.modules()
            if not isinstance(layer, torch.jit.ScriptModule)
            for name, weight in layer._parameters.items()
            if weight is not None and marks.sample_of(weight) is not None
        ]
        others = places[:-LAST_MATRICES]
        spacing = math.ceil(len(others) / OTHER_MATRICES) or 1
        self.places = others[::spacing] + places[-LAST_MATRICES:]
        self._download: tuple[streams.Download, list[int]] | None = None
        self._values = b""
        self._marks: list[int] = []
        self._changed_at = self._sent_at = 0.0

    def read(self) -> None:
        """Copy the samples to the host. From a GPU, they are looked at by a later call."""
        began = time.monotonic()
        if self._download is None:
            self._start_download()
        if self._download and self._download[0].ready():
            (download, sizes), self._download = self._download, None
            self._report(download.result(), sizes, began)
        self.due = began + PAUSE_FACTOR * min(time.monotonic() - began, 1e-3)

    def _start_download(self) -> None:
        weights = [layer._parameters.get(name) for own, name in self.places if (layer := own())]
        found = [marks.sample_of(weight) for weight in weights if weight is not None]
        samples = [each for each in found if each is not None]
        if samples := [each.float() for each in samples if each.device == samples[-1].device]:
            stream = streams.current(samples[-1].get_device())
            self._download = streams.Download(torch.cat(samples), stream), list(map(len, samples))

    def _report(self, samples: torch.Tensor, sizes: list[int], now: float) -> None:
        values = samples.numpy().tobytes()
        has_changed = values != self._values
        pause = min(REPEAT_SHARE * (now - self._changed_at), MAX_REPEAT_SECONDS)
        if not has_changed and now < self._sent_at + max(pause, MIN_REPEAT_SECONDS):
            return
        if has_changed:
            self._marks = [marks.mark_of(sample) for sample in samples.split(sizes)]
            self._changed_at = now
        if sender := observer():
            who = sender.who
            data = {"role": who.role, "rank": who.rank, "host": who.host, "pid": who.pid}
            data |= {"changed": has_changed and bool(self._values), "marks": self._marks}
            if self.lost_loads:
                data |= {"lost_loads": self.lost_loads, "stray_name": self.stray_name}
            sender.emit("weights", data)
        self._values, self._sent_at = values, now


_followed: UntrainedModel | None = None
_without_matrices = weakref.WeakValueDictionary[int, Module]()
_hook: RemovableHandle | None = None


def start() -> None:
    global _hook
    _hook = register_module_forward_pre_hook(_before_module)
    global_hooks.add(_hook)
    patching.apply("torch.load_state_dict", _noting_names)


def stop() -> None:
    global _followed
    _followed = None
    if _hook:
        _hook.remove()


@not_compiled
def _before_module(module: Module, args: Any) -> None:
    if is_dynamo_compiling():
        return
    model = _followed and _followed.model()
    if model is None or (module is model and _followed and time.monotonic() >= _followed.due):
        if id(module) not in _without_matrices and not is_compiling():
            compiles = "torch._dynamo" in sys.modules
            (torch.compiler.disable(_read) if compiles else _read)(module)


def _read(module: Module) -> None:
    global _followed
    if _get_tracing_state() or streams.is_capturing():
        return
    with contextlib.suppress(Exception), _DisableTorchDispatch():
        if _followed is None or _followed.model() is None:
            found = UntrainedModel(module)
            if not found.places:
                _without_matrices[id(module)] = module
                return
            _followed = found
        _followed.read()


def _noting_names(original: patching.Function) -> patching.Function:
    def wrapper(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        if _followed and _followed.model() is module:
            with contextlib.suppress(Exception):
                given = args[0] if args else kwargs["state_dict"]
                is_lost = 0 < len(given) == len(result.unexpected_keys)
                _followed.lost_loads = _followed.lost_loads + 1 if is_lost else 0
                _followed.stray_name = str(next(iter(given)))[:MAX_NAME_LENGTH]
                _followed.due = 0.0
        return result

    return wrapper
