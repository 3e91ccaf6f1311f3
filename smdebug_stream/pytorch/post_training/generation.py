"""Tells when a model generates, token by token, so that each token isn't taken for an evaluation.

That is inside Transformers' `generate`, or once the model's input has twice in a row been its last
one with another token, or a single token. The time goes to the next training step's `forward`.
"""

from __future__ import annotations

import time
from threading import get_ident
from typing import Any

from ...rank.recorder import Recorder
from ...rank.step.block import StepBlock
from ...rank.step.phases import Timeline, Timestamp
from ..tensors.reader import leaves

TOKENS_TO_TELL = 2


class Generation:
    """Follows the calls without gradients, and times the stretches that are generation."""

    def __init__(self, recorder: Recorder) -> None:
        self.is_under_way = False
        self._recorder = recorder
        self._depth = 0
        """Of calls of `generate`."""
        self._shape: tuple[int, ...] = ()
        """Of the last call's tokens."""
        self._tokens = 0
        """Calls in a row that went on from the one before."""
        self._began = self._ended = self._seconds = 0.0
        self._last_token: tuple[Timeline, Timestamp] | None = None

    def on_generate(self, /, *_: Any, **__: Any) -> None:
        if get_ident() == self._recorder.heartbeat.thread and not self._recorder.forced_mode:
            self._depth += 1
            self._begin()

    def on_generate_end(self, /, *_: Any, **__: Any) -> None:
        if self._depth and get_ident() == self._recorder.heartbeat.thread:
            self._depth -= 1
            self._note_token()
            self.end()

    def on_return(self, batch: StepBlock | None, arguments: Any) -> None:
        """A model has returned from an evaluation `batch`, or else from what seemed a token."""
        if self._depth:
            self._recorder.heartbeat.progress()
            return
        tokens = (each for _, each in leaves(arguments) if not each.is_floating_point())
        shape = next((tuple(each.shape) for each in tokens if not each.is_nested), ())
        last, self._shape = self._shape, shape
        is_same_batch = len(shape) == len(last) == 2 and shape[0] == last[0]
        if self.is_under_way:  # a window that is full stays as long
            if is_same_batch and shape[1] in (1, last[1], last[1] + 1):
                self._note_token()
            else:
                self.end()
            return
        has_a_cache = is_same_batch and shape[1] == 1 and (self._tokens or last[1] > 1)
        is_next = has_a_cache or (is_same_batch and shape[1] == last[1] + 1)
        self._tokens = self._tokens + 1 if is_next and batch and not batch.loss else 0
        if self._tokens >= TOKENS_TO_TELL and not self._recorder.forced_mode:
            self._begin()
            self._note_token()

    def end(self) -> None:
        """Call it when anything but a token follows."""
        self._tokens = 0
        if self._depth or not self.is_under_way:
            return
        self.is_under_way = False
        recorder, seconds = self._recorder, self._ended - self._began
        self._seconds += seconds
        timeline, at = self._last_token or (None, None)
        recorder.enter("input", at if timeline is recorder.timeline else None)
        recorder.profiler.add_span("generation", self._began, seconds, step=recorder.step)

    def step_ends(self, block: StepBlock) -> None:
        seconds, self._seconds, self._shape = self._seconds, 0.0, ()
        if seconds > 0:
            block.signals["generation_seconds"] = seconds

    def _begin(self) -> None:
        if not self.is_under_way:
            self.is_under_way = True
            self._recorder.end_inference()
            self._recorder.enter("forward")
            self._began = time.time()

    def _note_token(self) -> None:
        timeline = self._recorder.timeline
        self._last_token, self._ended = (timeline, timeline.now()), time.time()
        self._recorder.heartbeat.progress()
