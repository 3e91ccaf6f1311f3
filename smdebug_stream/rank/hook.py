"""The base class of every framework's `Hook`, through which a script talks to the monitor."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, TypeVar

import numpy as np

from ..errors import Error
from ..events.records import MODES
from ..job_log import log
from ..protocol.link import canonical_location, disabled
from . import process
from .saved_values import save_value
from .step.block import StepBlock

_Hook = TypeVar("_Hook", bound="BaseHook")


class BaseHook:
    """Lets a script start or join a run, and record its own scalars, losses and spans in it."""

    _framework: ClassVar[str] = ""
    """The same name as its adapter's `framework`."""
    _folder: str | None = None
    """`out_dir` as an absolute location, since the script may change its working directory."""
    _is_closed = False
    _has_warned = False

    def __init__(
        self, out_dir: str | os.PathLike[str] | None = None, *, resume: bool = False
    ) -> None:
        """Start or join the bus of the run in `out_dir`.

        Under `smdebug-stream run`, that run is used instead. Raises `Error` if `out_dir` holds
        another run and `resume` is not set.
        """
        self._folder = None if out_dir is None else canonical_location(out_dir)
        self._recorder = process.recorder(self._folder, resume, self._framework)
        if self._recorder is None and not disabled():
            raise Error("a hook needs out_dir, unless `smdebug-stream run` started the script")

    def save_scalar(self, name: str, value: Any) -> None:
        """Record a number as `scalars/<name>`, with the step under way or just ended."""
        self._save("scalars", name, value)

    def save_loss(self, value: Any, name: str = "loss") -> None:
        """Record `losses/<name>`. The name "loss" replaces the loss that is found automatically."""
        self._save("losses", name, value)

    @contextlib.contextmanager
    def span(self, name: str, /, **args: Any) -> Iterator[None]:
        """Time a `with` block, or each call of a decorated function. `args` are stored with it."""
        torch = sys.modules.get("torch")
        recorder = None if torch and torch.compiler.is_compiling() else self._recorder
        if recorder is None or not recorder.active:
            yield
            return
        step = recorder.step
        began = time.time()
        try:
            yield
        finally:
            with recorder.error_guard("recording a span"):
                recorder.profiler.add_span(name, began, time.time() - began, args, step)

    def set_mode(self, mode: str | None) -> None:
        """Say that what follows is "train", "eval" or "predict". With None, it is worked out."""
        if mode is not None and mode not in MODES:
            raise ValueError(f"mode must be None or one of {', '.join(MODES)}, not {mode!r}")
        if self._recorder:
            self._recorder.forced_mode = mode

    def set_step(self, step: int) -> None:
        """Set the number of the next training step, after loading a checkpoint."""
        if self._recorder:
            self._recorder.set_step(int(step))

    def declare_data_parallel(self, ranks: Iterable[int]) -> None:
        """Say which ranks, this one among them, train replicas of this model on different data.

        It is needed only where the script exchanges gradients by hand, and must come before the
        first step.
        """
        if self._recorder:
            self._recorder.declare_group(ranks)

    def close(self) -> None:
        """End this process's part in the run. It happens by itself at exit."""
        self._is_closed = True
        if self._recorder:
            process.close(self._recorder)

    def __enter__(self: _Hook) -> _Hook:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {"_recorder": None}  # a hook that is copied or saved with its owner records nothing

    def _resume_superseded_run(self) -> bool:
        """Reopen this hook's run if another folder's superseded it. Returns whether it did."""
        old = self._recorder
        if old is None or not old.is_superseded or self._is_closed or self._folder is None:
            return False
        with old.error_guard(f"going on with {self._folder}"):
            self._recorder = process.recorder(self._folder, framework=self._framework)
        if self._recorder is None or self._recorder is old:
            return False
        self._recorder.forced_mode = old.forced_mode
        return True

    def _warn_if_lost(self, name: str) -> None:
        """Warn once if a value can't be saved because this hook's run has been superseded."""
        if self._recorder and self._recorder.is_superseded and not self._has_warned:
            self._has_warned = True
            log.warning(
                "smdebug_stream: %s is not saved in %s: a later hook has taken over."
                " This one records again when it is given a model.",
                name,
                self._recorder.location,
            )

    def _save(self, collection: str, name: str, value: Any) -> None:
        self._warn_if_lost(name)
        if (recorder := self._recorder) and recorder.active:
            with recorder.timed(f"saving {collection}/{name}"):
                save_value(recorder, collection, name, value, self._add)

    def _add(self, block: StepBlock, entry: int, value: Any) -> None:
        block.add_array(entry, np.asarray(value))
