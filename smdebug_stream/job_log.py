"""The logger that the monitor uses inside a training process.

If a write to `sys.stderr` fails, the text stays in its buffer, and Python later exits with status
120. A full disk would do that just when we have something to say. So we write past the buffer.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from typing import TextIO


def _write(text: str) -> None:
    stream: TextIO | None = sys.stderr
    is_redirected = stream is not sys.__stderr__  # by a notebook, or by the script itself
    if stream is None:
        return
    with contextlib.suppress(OSError, ValueError):
        if is_redirected:
            stream.write(text)
        else:
            os.write(stream.fileno(), text.encode(stream.encoding, "backslashreplace"))


class _LastResort(logging.Handler):
    """Prints warnings if the script has set up no handler, in place of `logging.lastResort`."""

    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not logging.getLogger().handlers:
            _write(f"{self.format(record)}\n")


log = logging.getLogger("smdebug_stream")
log.addHandler(_LastResort(logging.WARNING))
