"""Unwraps modules such as DDP and torch.compile's, so that layers keep the script's own names."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.nn import DataParallel, Module

from ..parallel import deepspeed
from ..parallel.torch_distributed import FSDP_WRAPPED, is_ddp, is_fully_sharded

COMPILED = "_orig_mod"
CHECKPOINTED = "_checkpoint_wrapped_module"


def wrapped_child(module: Module) -> str:
    """The name of the child that this module wraps. Empty if it is no wrapper."""
    if isinstance(module, DataParallel) or is_ddp(module) or deepspeed.is_engine(module):
        return "module"
    names = FSDP_WRAPPED, COMPILED, CHECKPOINTED
    return next((name for name in names if name in module._modules), "")


def children(module: Module) -> Iterator[tuple[str, Module]]:
    """Each child, with the part that it adds to a path."""
    wrapped = wrapped_child(module)
    for name, child in module._modules.items():
        if child is not None:
            yield "" if name == wrapped else name, child


def core(module: Module) -> Module:
    """The module inside all its wrappers."""
    name = wrapped_child(module)
    inner = module._modules[name] if name in module._modules else None
    return module if inner is None else core(inner)


def class_name(module: Module) -> str:
    """The name of the module's class as the script wrote it, before any library wrapped it."""
    inner = core(module)
    name = type(inner).__name__
    return name.removeprefix("FSDP") if is_fully_sharded(inner) else name


def is_compiled(module: Module) -> bool:
    """Whether it was compiled by `torch.compile(module)`, or by `module.compile()`."""
    return COMPILED in module._modules or bool(getattr(module, "_compiled_call_impl", None))


def is_compilers_own(module: Module) -> bool:
    """Whether it is one of torch.compile's graphs, which hold the script's parameters too."""
    if not isinstance(module, torch.fx.GraphModule):
        return False
    return "dynamo_compile_id" in module.meta or hasattr(module, "compile_subgraph_reason")
