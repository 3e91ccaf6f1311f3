"""The GPU, or its stand-in. Run by itself, it says which, or why there is neither."""

import contextlib
import importlib.util
import os
import sys

import torch

IS_REHEARSAL = os.environ.get("GPU_CHECK_IS_REHEARSAL") == "1"
DEVICE = "cpu" if IS_REHEARSAL else "cuda"
CYCLES_A_SECOND = 2e9
"""About the most that a GPU has, so a stall is no shorter than was asked."""

_to_the_end = contextlib.ExitStack()
if IS_REHEARSAL:
    from stand_in_gpu import stand_in_gpu

    cuda = _to_the_end.enter_context(stand_in_gpu())
else:
    cuda = torch.cuda


def stall(seconds):
    """Keep the current stream busy. The host goes on at once."""
    cuda._sleep(int(seconds * CYCLES_A_SECOND))


def show(what, result):
    print(f"| {what} | {result} |", flush=True)


def show_speed(what, result):
    show(what, "rehearsed, and not measured" if IS_REHEARSAL else result)


def main():
    needed = ("triton", "numpy", "pyarrow", "psutil", "msgspec", "wrapt")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}; PYTHON= names another")
    if not IS_REHEARSAL and not cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU; ARGS=--rehearse needs none")
    import triton

    name = "A rehearsal with no GPU" if IS_REHEARSAL else cuda.get_device_name()
    print(f"{name}; torch {torch.__version__}, Triton {triton.__version__}")


if __name__ == "__main__":
    main()
