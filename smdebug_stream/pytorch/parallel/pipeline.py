"""torch.distributed.pipelining: each rank runs some of the layers, and waits for its neighbours."""

from __future__ import annotations

from typing import Any

from ...rank import patching
from ..guard import around
from .resolver import Resolver


class PipelineParallel(Resolver):
    def patch(self) -> None:
        patching.apply("torch.pipeline_wait", around(before="wait", always="wait_end"))
        patching.apply("torch.pipeline_stage", around(before="stage"))

    def has_no_replica(self, stage: Any, world: int) -> bool:
        return bool(stage.group_size == world)
