"""Says which of torch's hooks and functions raise which event. They are installed once, and stay.

Global hooks are used where torch has them, and patches where it doesn't. Nothing is put on a
module, so a model pickles and copies as it always did.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from ..rank import patching
from .compile import inductor
from .guard import around, module_hook, with_result
from .skipping import optimizer_hook


@functools.cache
def install() -> None:
    warnings.filterwarnings(
        "ignore", r"Using `torch.compile\(module\)` when there are global hooks"
    )
    module_hooks = [
        register_module_forward_pre_hook(module_hook("call")),
        register_module_forward_hook(module_hook("return"), with_kwargs=True, always_call=True),
    ]
    register_optimizer_step_pre_hook(optimizer_hook("optimizer"))
    register_optimizer_step_post_hook(optimizer_hook("optimizer_end"))
    patching.apply("torch.add_param_group", around(after="optimizer_grew"))
    patching.apply("torch.backward", around(before="backward", always="backward_end"))
    patching.apply("torch.scale", around(after="scale"))
    patching.apply("torch.unscale", around(before="gradients_final"))
    patching.apply("torch.scaler_step", around(before="scaler_step", after="scaler_step_end"))
    patching.apply("torch.graph_replay", around(after="graph_replay"))
    patching.apply("torch.loader_indices", with_result("indices"))
    patching.apply("torch.loader_batch", around(after="batch"))
    inductor.install()
    patching.apply("torch.export", functools.partial(_without, module_hooks))


def _without(handles: list[RemovableHandle], original: patching.Function) -> patching.Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for handle in handles:
                stack.enter_context(_lifted(handle))
            return original(*args, **kwargs)

    return wrapper


@contextlib.contextmanager
def _lifted(handle: RemovableHandle) -> Iterator[None]:
    """Take a hook off for a while. It returns to its old place among the script's own hooks."""
    hooks = handle.hooks_dict_ref()
    if hooks is None or handle.id not in hooks:
        yield
        return
    order = list(hooks)
    later = order[order.index(handle.id) + 1 :]
    function = hooks.pop(handle.id)
    try:
        yield
    finally:
        hooks[handle.id] = function
        for key in later:
            if key in hooks:
                hooks.move_to_end(key)
