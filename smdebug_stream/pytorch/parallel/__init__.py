"""One small resolver for each way to train on several ranks. `resolver.py` has their contract.

To support another way, write a resolver in a file of its own, and add it to `RESOLVERS`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import guard
from .ddp import Ddp
from .deepspeed import DeepSpeed
from .dtensor import DTensor
from .fsdp import FsdpWrapper, FullyShard
from .horovod import Horovod
from .pipeline import PipelineParallel
from .resolver import Resolver
from .smddp import Smddp


class _Guarded(Resolver):
    """Asks a resolver. If that raises, it reports the error and gives `Resolver`'s own answer.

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
