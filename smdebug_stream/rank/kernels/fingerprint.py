"""Defines a tensor's fingerprint, a 64-bit hash of its values that is the same on every device.

Each element gives a word: a float of up to 32 bits gives its float32 bits, and a 64-bit value x
gives x ^ (x >> 32). The fingerprint is, modulo 2**64,

    SEED * (count + 1) + sum(word[i] * KEYS[i % BLOCK] * STRIDE ** (i // BLOCK))

All factors are odd, so a change to one element always changes it. It is no defence against an
adversary.
"""

from __future__ import annotations

import hashlib

import numpy as np

from ...events.rows import Array

BLOCK = 2048
_KEY_BYTES = hashlib.shake_128(b"smdebug_stream fingerprint").digest(4 * BLOCK)
KEYS = np.frombuffer(_KEY_BYTES, "<u4") | np.uint32(1)
STRIDE = 0x9E3779B97F4A7C15
SEED = 0xD6E8FEB86659FD93
MASK = 2**64 - 1


def strides(blocks: Array) -> Array:
    return np.power(np.uint64(STRIDE), blocks.astype(np.uint64))


def seed(count: int) -> int:
    return SEED * (count + 1) & MASK
