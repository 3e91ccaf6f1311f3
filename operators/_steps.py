"""Helpers that read a `Step` for the built-in rules: views of its digest, and values across ranks.

In a very large job a step comes with a *digest*: statistics merged over all ranks, and full rows
for a few sampled ranks. For a step with no digest, both views are the step itself.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from smdebug_stream import Step

NOT_SHOWN = "the training loop doesn't show it"


def merged_view(step: Step) -> Step:
    """The step with each tensor's statistics merged over ranks, for checks that blame no rank."""
    return step.digest.merged if step.digest else step


def sampled_view(step: Step) -> Step:
    """The step with separate statistics for each rank. With a digest, only the sampled ranks."""
    return step.digest.specimens if step.digest else step


def with_similar_ranks(step: Step, ranks: np.ndarray) -> np.ndarray:
    """Extend sampled ranks with the other ranks that have the same non-finite tensors."""
    return step.digest.ranks_like(ranks) if step.digest else ranks


def mean_loss(step: Step) -> float | None:
    """The mean over the ranks whose loss is finite."""
    finite = step.loss[np.isfinite(step.loss)]
    return float(finite.sum() / len(finite)) if len(finite) else None


def longest_time(step: Step) -> float:
    """The slowest rank's seconds in this step. Unlike its duration, they leave out evaluation."""
    return float(np.sum(list(step.phases.values()), axis=0).max())


def joined(by_rank: Mapping[int, np.ndarray]) -> np.ndarray:
    """The ranks' batches, concatenated."""
    values = [np.atleast_1d(value) for value in by_rank.values()]
    return np.concatenate([value for value in values if value.shape[1:] == values[0].shape[1:]])


def of_first_rank(by_rank: Mapping[int, np.ndarray]) -> np.ndarray:
    return next(iter(by_rank.values()))


def shows_its_loop(step: Step) -> bool:
    """Whether some rank's adapter saw an optimizer step, and so can fill in `Step.signals`."""
    return any(signals.optimizer_had_gradients is not None for signals in step.signals)


def unless_all(step: Step, chosen: Sequence[bool] | np.ndarray) -> list[int]:
    """The ranks to blame, or none if all are chosen: then the script is at fault, not a rank."""
    return [] if all(chosen) else step.ranks[np.asarray(chosen, bool)].tolist()


def unoptimized_weights(step: Step) -> list[str]:
    """The weights that are in no optimizer. No other fault can be why they don't change."""
    weights = merged_view(step).select("weights/*")
    return list(weights.names[weights.has("optimized", False).any(axis=0)])
