"""The statistics kernel beside one plain read of the same tensor."""

from __future__ import annotations

import functools
import timeit
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .common import Row, spread

CELLS = 6_800_000
"""As many as the reference model has weights."""


def measure(_: Path) -> Iterator[Row]:
    import torch

    from smdebug_stream.events.rows import WIDTH
    from smdebug_stream.rank.kernels.numba_reducer import measure as kernel
    from smdebug_stream.rank.kernels.reducer import BFLOAT16, FLOAT32

    torch.set_num_threads(1)
    for name, dtype, kind in (("fp32", torch.float32, FLOAT32), ("bf16", torch.bfloat16, BFLOAT16)):
        tensor = torch.randn(CELLS).to(dtype)
        scan = functools.partial(kernel, tensor.data_ptr(), CELLS, kind)
        calls = [
            tensor.sum,
            *(functools.partial(scan, hashed, np.zeros((1, WIDTH)), 0) for hashed in (False, True)),
        ]
        read, plain, hashed = np.array(
            [[timeit.timeit(call, number=1) for call in calls] for _ in range(500)]
        ).T
        yield Row(
            f"Statistics kernel, {name}",
            f"{spread(plain / read, digits=2)};"
            f" with the fingerprint {spread(hashed / read, digits=2)}",
            f"`sum` {spread(read * 1e3, ' ms', 2)}",
        )
