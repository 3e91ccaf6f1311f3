"""Pairs each parameter's exchanged gradient with the mean of the ranks' own, by their sums.

A sum is linear, so the sum of the mean gradient is the mean of the ranks' sums. And the sum of its
magnitudes, its L1 norm, can't exceed the mean of theirs.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from smdebug_stream import Stats, Step

from .._rotation import is_uneven
from .._steps import merged_view

EPSILONS = {"bfloat16": 2.0**-8, "float16": 2.0**-10}
EPSILON = 1e-6
"""For wider types. A device adds up a tensor's statistics in float32."""


class Sums(NamedTuple):
    """An item for each parameter that can be compared at a step."""

    names: np.ndarray
    exchanged: np.ndarray
    exchanged_l1: np.ndarray
    own: np.ndarray
    own_l1: np.ndarray
    own_l2: np.ndarray
    """The norm that the mean would have if the ranks' gradients were independent."""
    size: np.ndarray
    epsilon: np.ndarray


@dataclass
class Pairing:
    """Computes `Sums`, and caches what the catalog says of each parameter."""

    known: dict[str, tuple[float, bool]] = field(default_factory=dict)
    """By name: the precision of its gradients, and whether the exchange shards it."""

    def sums(self, step: Step) -> Sums | None:
        """None unless the step has both kinds of gradient, from whole data-parallel groups."""
        groups = step.data_groups
        if step.missing or not groups or (step.digest and len(groups[0]) < step.world_size):
            return None
        view = merged_view(step)
        local, final = view.select("local_gradients/*"), view.select("gradients/*")
        index = {name.removeprefix("local_"): column for column, name in enumerate(local.names)}
        partners = np.array([index.get(name, -1) for name in final.names], int)
        if not (partners >= 0).any():
            return None
        described = [self._describe(name, local, final) for name in final.names]
        epsilon, is_sharded = map(np.array, zip(*described, strict=True))
        is_even = not is_uneven(step, "gradients")
        if step.digest:
            ranks = step.world_size
            own_weights, weights = np.full((1, 1), 1 / ranks), np.ones((1, 1))
            is_whole = local.count[0, partners] % np.maximum(ranks * final.count[0], 1) == 0
            is_whole &= np.where(is_sharded, is_even, ~final.has("replicas", "")[0])
        else:
            present = local.present[:, partners]
            own_weights, weights, is_whole = _weights(groups, present, final, is_sharded, is_even)
        is_finite = ~(local.non_finite[:, partners] | final.non_finite).any(axis=0)
        kept = (partners >= 0) & is_whole & is_finite

        def own(values: np.ndarray) -> np.ndarray:
            return np.asarray(np.nansum(values[:, partners] * own_weights, axis=0))

        def exchanged(values: np.ndarray) -> np.ndarray:
            return np.asarray(np.nansum(values * weights, axis=0))

        with np.errstate(all="ignore"):
            columns = (
                final.names,
                *(exchanged(values) for values in (final.mean * final.count, final.l1)),
                *(own(values) for values in (local.mean * local.count, local.l1)),
                np.sqrt(own(local.l2**2 * own_weights)),
                exchanged(final.count),
                epsilon,
            )
        return Sums(*(column[kept] for column in columns)) if kept.any() else None

    def _describe(self, name: str, local: Stats, final: Stats) -> tuple[float, bool]:
        if name not in self.known:
            if f"local_{name}" not in local:
                return EPSILON, False
            before, after = local.info(f"local_{name}"), final.info(name)
            epsilon = max(EPSILONS.get(each.dtype, EPSILON) for each in (before, after))
            self.known[name] = epsilon, after.shards not in ("", before.shards)
        return self.known[name]


def _weights(
    groups: list[np.ndarray], local: np.ndarray, final: Stats, is_sharded: np.ndarray, is_even: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """How much each rank's own and exchanged gradient count, and which tensors are all there.

    `local` says where an own gradient is present. A tensor's sums run over all groups that have it.
    """
    members = np.zeros((len(groups), len(local)))
    for row, group in enumerate(groups):
        members[row, group] = 1
    sizes = members.sum(axis=1, keepdims=True)
    copies = np.ones(local.shape)
    is_replicated = np.zeros(local.shape[1], bool)
    for _, holders in final.replica_groups():
        in_group = members.T @ (members @ holders)
        copies = np.where(holders, np.maximum(in_group, 1), copies)
        is_replicated |= (holders & (in_group > 1)).any(axis=0)
    with_own, with_final = members @ local, members @ final.present
    has_all_parts = (with_final == sizes) | ((with_final > 0) & (is_even | ~is_sharded))
    is_whole = ((with_own == sizes) & has_all_parts) | (with_own + with_final == 0)
    is_comparable = is_whole.all(axis=0) & with_own.any(axis=0) & (is_sharded | is_replicated)
    return members.T @ (1 / sizes), members.sum(axis=0)[:, None] / copies, is_comparable
