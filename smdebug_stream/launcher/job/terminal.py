"""Lends the terminal to a job that has left our process group, as it would have kept it."""

from __future__ import annotations

import os
import signal
import stat

_INPUT, _OUTPUT = 0, 1


def lend_to(group: int) -> bool:
    """Whether it was ours to lend. It is not in a pipeline, whose other commands may need it."""
    try:
        in_a_pipeline = stat.S_ISFIFO(os.fstat(_OUTPUT).st_mode)
    except OSError:
        return False
    return not in_a_pipeline and _move(os.getpgrp(), group)


def take_back_from(group: int) -> None:
    _move(group, os.getpgrp())


def _move(holder: int, to: int) -> bool:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])  # or we would be stopped
    try:
        if os.tcgetpgrp(_INPUT) != holder:
            return False
        os.tcsetpgrp(_INPUT, to)
    except OSError:  # there is no terminal, or the group is in another session
        return False
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return True
