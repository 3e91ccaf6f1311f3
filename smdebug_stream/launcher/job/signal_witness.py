"""Tells whether a signal was sent to us alone, or to a crowd that the job is part of.

The kernel doesn't say which. So a small process stands beside the job with all signals blocked.
Whatever was sent to the whole process group, or to every process of a control group, is pending
there. It carries the job's command line, so that what picks processes by that picks it too.
"""

from __future__ import annotations

import contextlib
import select
import signal
import subprocess
import sys

ANSWER_SECONDS = 10.0
_FORGET = 0

# A scheduler signals processes one by one, so the witness gives it a moment. A signal that only
# the witness got is dropped the second time that it is seen, or it would answer for a later one.
_PROGRAM = """
import os, signal
seen = set()
while question := os.read(0, 1):
    if question[0]:
        os.write(1, b"y" if signal.sigtimedwait(question, 0.1) else b"n")
        seen.discard(question[0])
    else:
        for stale in seen:
            signal.sigtimedwait([stale], 0)
        seen = signal.sigpending()
"""


class Witness:
    def __init__(self, command: list[str], outside_our_group: bool = False) -> None:
        # Python goes by another path, which no pattern that is meant for `run` alone can match.
        python = "/proc/self/exe" if sys.platform == "linux" else sys.executable
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._process = subprocess.Popen(
                [python, "-I", "-S", "-c", _PROGRAM, *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                cwd="/",
                start_new_session=outside_our_group,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def got(self, number: int) -> bool:
        """Whether it has had this signal since it was last asked. False if it can't answer."""
        answers = self._process.stdout
        assert answers
        self._say(number)
        if not select.select([answers], [], [], ANSWER_SECONDS)[0]:
            self._process.kill()  # or its late answer would be taken for the next one
            return False
        return answers.read(1) == b"y"

    def forget_old(self) -> None:
        """Call it about once a second, while no signal of ours waits."""
        self._say(_FORGET)

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _say(self, byte: int) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(bytes([byte]))
