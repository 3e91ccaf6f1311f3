"""Support for DDP, FSDP, DeepSpeed and the other ways to train on several ranks.

Each has a *resolver*, which answers the adapter's questions about that library's objects. To
support another, subclass `Resolver` and add it to `RESOLVERS`. If some of its functions must be
wrapped, add them to `WRAPPERS` in `../hooks.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import guard
from .ddp import Ddp, Smddp
from .deepspeed import DeepSpeed
from .fsdp import FsdpWrapper, FullyShard
from .horovod import Horovod
from .model_parallel import DTensor, PipelineParallel
from .resolver import Resolver


class _Guarded(Resolver):
    """Wraps a resolver so that an error is reported, and the default answer is returned.

    Resolvers read other libraries' private attributes, which change from release to release.
    """

    def __init__(self, resolver: Resolver) -> None:
        for name in vars(Resolver):
            if not name.startswith("_"):
                setattr(self, name, _guarded(resolver, name))


def _guarded(resolver: Resolver, name: str) -> Callable[..., Any]:
    def ask(*arguments: Any) -> Any:
        try:
            return getattr(resolver, name)(*arguments)
        except Exception:
            with guard.error_guard(f"following {type(resolver).__name__} ({name})"):
                raise
        return getattr(Resolver, name)(resolver, *arguments)

    return ask


RESOLVERS: tuple[Resolver, ...] = tuple(
    _Guarded(kind())
    for kind in (Ddp, Smddp, FsdpWrapper, FullyShard, DTensor, PipelineParallel, DeepSpeed, Horovod)
)
