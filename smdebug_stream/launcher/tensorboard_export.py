"""Writes TensorBoard's files beside a bus, for hooks that ask for them."""

from __future__ import annotations

import contextlib
import json
import threading
from pathlib import Path

from ..client.feeds import whole
from ..protocol.link import Link
from ..rank.profiler.rank_profiler import TENSORBOARD_REQUEST
from ..views import console


class TensorBoardExport:
    """Writes TensorBoard's files beside a bus, once a hook on its host has asked for them."""

    def __init__(self, link: Link, out: str) -> None:
        self._request, self._out, self._ending = (
            Path(link.spool, TENSORBOARD_REQUEST),
            out,
            threading.Event(),
        )
        self._thread = threading.Thread(target=self._run, name="tensorboard", daemon=True)
        self._thread.start()

    def finish(self, timeout: float = 120) -> None:
        """After the run is finished."""
        self._ending.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        while not self._request.exists() and not self._ending.wait(1):
            pass
        if not self._request.exists():
            return
        from ..views.export.tensorboard import Board

        folder = json.loads(self._request.read_text()) or f"{self._out}/tensorboard"
        try:
            with contextlib.closing(Board(folder)) as board:
                for item in whole(self._out):
                    board.take(item)
        except Exception as error:
            console.say(f"TensorBoard's files can't be written to {folder}: {error}")
