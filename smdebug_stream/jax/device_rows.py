"""Computes statistics inside the JAX graph, so that an accelerator sends no arrays to the host."""

from __future__ import annotations

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..events import rows as R

SWITCH = "_SMDEBUG_STREAM_JAX_IN_GRAPH"
"""The variable that forces this on a CPU, for tests."""
NO_FINGERPRINTS = "Under JAX on an accelerator, weights get no fingerprints."
_COUNTS = [R.NANS, R.INFS, R.ZEROS]
_MEASURES = [R.MIN, R.MAX, R.MEAN, R.STD, R.L1]
_WRAP = 2.0**32


def are_needed() -> bool:
    return jax.default_backend() != "cpu" or SWITCH in os.environ


def of(array: Any) -> tuple[Any, Any, Any]:
    """An array's statistics, for `fill`. Values are scaled to at most 1, so no sum overflows."""
    array = jax.lax.stop_gradient(jax.lax.optimization_barrier(array))
    values = jnp.abs(array) if jnp.iscomplexobj(array) else array
    values = jnp.atleast_1d(values.astype(values.dtype if values.dtype == "float64" else "float32"))
    is_finite = jnp.isfinite(values)
    # JAX has no 64-bit integers by default. A count in uint32 is exact but wraps around, and the
    # same count in float32 tells how often it did.
    masks = jnp.isnan(values), jnp.isinf(values), values == 0
    partial = [mask.sum(-1, dtype=jnp.uint32) for mask in masks]
    wrapped = jnp.stack([each.sum(dtype=jnp.uint32) for each in partial])
    rough = jnp.stack([each.sum(dtype=jnp.float32) for each in partial])
    low = values.min(where=is_finite, initial=jnp.inf)
    high = values.max(where=is_finite, initial=-jnp.inf)
    limit = float(jnp.finfo(values.dtype).max) / 1e8
    scale = jnp.clip(jnp.maximum(-low, high), 1 / limit, limit)
    scaled = values / scale
    mean = scaled.mean(where=is_finite) * scale
    std = scaled.std(where=is_finite) * scale
    mean_size = jnp.abs(scaled).mean(where=is_finite) * scale
    return wrapped, rough, jnp.stack([low, high, mean, std, mean_size])


def fill(row: R.Array, values: Any, count: int) -> None:
    """Fill in a row of statistics on the host, from what `of` returned."""
    row[R.COUNT] = count
    wrapped, rough, row[_MEASURES] = (np.asarray(each, float) for each in values)
    row[_COUNTS] = wrapped + _WRAP * np.round((rough - wrapped) / _WRAP)
    finite = count - row[R.NANS] - row[R.INFS]
    if finite <= 0:
        row[R.MIN : R.STD + 1] = np.nan
        row[R.L1] = row[R.L2] = 0
        return
    row[R.L1] *= finite
    row[R.L2] = np.hypot(row[R.MEAN], row[R.STD]) * np.sqrt(finite)
