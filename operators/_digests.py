"""Three views of a step that may have a digest. A step that has none is all three itself."""

from __future__ import annotations

import numpy as np

from smdebug_stream import Step


def by_tensor(step: Step) -> Step:
    """For what is judged over all ranks together."""
    return step.digest.merged if step.digest else step


def in_full(step: Step) -> Step:
    """For what is judged rank by rank and tensor by tensor. It may have only some of the ranks."""
    return step.digest.specimens if step.digest else step


def with_their_like(step: Step, ranks: np.ndarray) -> np.ndarray:
    """Ranks of `in_full`, and those whose non-finite values they stand for."""
    return step.digest.ranks_like(ranks) if step.digest else ranks
