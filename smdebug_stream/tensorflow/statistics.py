"""Computes a tensor's statistics with TensorFlow ops, so that only they leave its device.

It gives the same numbers as the kernels do, in the order of `events/rows.py`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from ..rank.kernels import fingerprint as F

_LOW_HALF = 0xFFFFFFFF
_TINY = 1e-300
"""Keeps a tensor of zeros from being divided by zero."""


def row(tensor: Any, hashed: bool) -> Any:
    """The statistics, bit-cast to int64, since a fingerprint might not survive as a float."""
    flat = _flattened(tensor)
    cells = tf.bitcast(_statistics(tf.cast(flat, tf.float64)), tf.int64)
    fingerprint = _fingerprint(flat) if hashed else tf.constant(0, tf.int64)
    return tf.concat([cells, [fingerprint]], 0)


def _flattened(tensor: Any) -> Any:
    """Flatten a tensor to float32, float64 or int64. A complex number becomes its two parts."""
    flat = tf.reshape(tensor, [-1])
    if flat.dtype.is_complex:
        parts = tf.stack([tf.math.real(flat), tf.math.imag(flat)], 1)
        flat = tf.reshape(parts, [-1])
    if flat.dtype == tf.float64:
        return flat
    return tf.cast(flat, tf.float32 if flat.dtype.is_floating else tf.int64)


def _count(mask: Any) -> Any:
    return tf.math.count_nonzero(mask, dtype=tf.float64)


def _statistics(values: Any) -> Any:
    """Compute a row without its fingerprint. All but the counts are of the finite values."""
    zero = tf.constant(0, tf.float64)
    infinity = tf.constant(np.inf, tf.float64)
    is_finite = tf.math.is_finite(values)

    count = _count(tf.ones_like(is_finite))
    finite = _count(is_finite)
    nans = _count(tf.math.is_nan(values))
    infinities = count - finite - nans
    zeros = _count(tf.equal(values, 0))

    clean = tf.where(is_finite, values, zero)
    low = tf.reduce_min(tf.where(is_finite, values, infinity))
    high = tf.reduce_max(tf.where(is_finite, values, -infinity))
    mean = tf.math.divide_no_nan(tf.reduce_sum(clean), finite)
    l1 = tf.reduce_sum(tf.abs(clean))

    # Squares are taken in units of the largest value, so that they neither overflow nor vanish.
    largest = tf.maximum(tf.abs(low), tf.abs(high))
    unit = tf.where(finite > 0, tf.maximum(largest, _TINY), 1)
    deviations = tf.where(is_finite, (clean - mean) / unit, zero)
    variance = tf.math.divide_no_nan(tf.reduce_sum(tf.square(deviations)), finite)
    std = tf.sqrt(variance) * unit
    l2 = tf.sqrt((variance + tf.square(mean / unit)) * finite) * unit

    entry = zero  # the block fills it in
    counts = tf.stack([entry, count, nans, infinities, zeros])
    distribution = tf.where(finite > 0, tf.stack([low, high, mean, std]), np.nan)
    return tf.concat([counts, distribution, [l1, l2]], 0)


def _fingerprint(flat: Any) -> Any:
    """The sum that `rank/kernels/fingerprint.py` defines, in int64, which wraps around alike."""
    words = _words(flat)
    count = tf.size(words, tf.int64)
    padded = tf.pad(words, [[0, -count % F.BLOCK]])
    blocks = tf.reshape(padded, [-1, F.BLOCK])
    sums = tf.reduce_sum(blocks * F.KEYS.astype(np.int64), 1)
    powers = tf.math.cumprod(tf.fill(tf.shape(sums), _signed(F.STRIDE)), exclusive=True)
    total = tf.reduce_sum(sums * powers) + _signed(F.SEED) * (count + 1)
    return tf.where(count > 0, total, 0)


def _words(flat: Any) -> Any:
    """Each element's bits. The upper half of a wide one is mixed into its lower."""
    if flat.dtype == tf.float32:
        return tf.bitwise.bitwise_and(tf.cast(tf.bitcast(flat, tf.int32), tf.int64), _LOW_HALF)
    bits = tf.bitcast(flat, tf.int64)
    upper = tf.bitwise.bitwise_and(tf.bitwise.right_shift(bits, 32), _LOW_HALF)
    return tf.bitwise.bitwise_xor(bits, upper)


def _signed(value: int) -> Any:
    return tf.constant(np.uint64(value).view(np.int64))
