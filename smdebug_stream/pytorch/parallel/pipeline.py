"""torch.distributed.pipelining: each rank runs some of the layers, and waits for its neighbours."""

from __future__ import annotations

from typing import Any

from .resolver import Resolver


class PipelineParallel(Resolver):
    def has_no_replica(self, stage: Any, world: int) -> bool:
        return bool(stage.group_size == world)
