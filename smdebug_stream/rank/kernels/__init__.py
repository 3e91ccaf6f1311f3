"""Computes a tensor's statistics and fingerprint (a hash of its values) from its memory.

A function that does so is a *reducer*. `reducer.py` has its contract, which NumPy, Numba and Triton
each implement. In this package, a *cell* is one element of a tensor.
"""

from __future__ import annotations

import os
import sys
import warnings
from functools import cache
from types import ModuleType

import numpy as np

from ...events import rows as R
from ...job_log import log
from . import numpy_reducer
from .reducer import FLOAT64, Reducer

SWITCH = "_SMDEBUG_STREAM_KERNEL"


def triton_is_forced() -> bool:
    """Whether host memory is to go through the GPU's kernel, which needs `TRITON_INTERPRET=1`."""
    return os.environ.get(SWITCH) == "triton"


def load_triton(for_host_memory: bool) -> ModuleType:
    """Import and return `triton_reducer`. Raises if it can't be used here."""
    if "tensorflow" in sys.modules and "triton" not in sys.modules:
        raise ImportError("loading Triton after TensorFlow can crash the process")
    from . import triton_reducer

    triton_reducer.check_mode(for_host_memory)
    return triton_reducer


@cache
def best_reducer() -> Reducer:
    """The fastest reducer for host memory that works in this environment."""
    if triton_is_forced():
        try:
            return _self_tested(load_triton(for_host_memory=True).measure)
        except Exception as error:
            log.warning("smdebug_stream: %s=triton has no effect: %s", SWITCH, error)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from .numba_reducer import measure
    except Exception:  # Numba is not installed, or is at odds with this NumPy
        return numpy_reducer.measure
    return measure


def _self_tested(measure: Reducer) -> Reducer:
    one = np.ones(1)
    measure(one.ctypes.data, 1, FLOAT64, False, np.zeros((1, R.WIDTH)), 0)
    return measure
