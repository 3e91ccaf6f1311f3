"""Keeps one engine running. An *engine* runs the bus's actors, on Ray or as threads.

Ray restarts an actor that dies. This restarts an engine that dies. If Ray keeps failing or does not
come up, it turns to threads. If those keep failing too, it gives up. Both are always reported.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable
from typing import Protocol

from ...errors import Error
from ...protocol.channel import ask
from ...protocol.link import Link, link_path
from ...protocol.messages import AskStatus
from ..settings import BusSettings
from .driver_engine import DriverEngine, DriverFolder

ENGINE = "_SMDEBUG_STREAM_ENGINE"
"""Set to "threads" by tests of other things than Ray."""
MAX_FAILED_STARTS = 3
"""How many engines in a row may end before the bus has answered."""
MAX_CRASHES = 6
"""How many engines in a row may end within `STEADY_SECONDS`."""
STEADY_SECONDS = 300.0
START_SECONDS = 120.0
"""How long a living engine may take to answer."""
WATCH_SECONDS = 0.25


class Engine(Protocol):
    """One start of all the bus's actors, on Ray or as threads."""

    def alive(self) -> bool: ...

    def exit_reason(self) -> str:
        """Why it ended."""

    def stop(self) -> None: ...


class Supervisor:
    """Starts an engine, watches it from a thread, and replaces it when it fails."""

    def __init__(
        self,
        settings: BusSettings,
        link: Link,
        ray_address: str | None,
        threads: bool,
        on_fallback: Callable[[str], None],
        say: Callable[[str], None],
    ) -> None:
        """With `threads`, the actors run in this very process.

        `on_fallback` is told why Ray was given up. `say` gets what no bus is there to report.
        """
        in_process = threads or os.environ.get(ENGINE) == "threads"
        self.on_ray = not in_process
        self.has_given_up = False
        self.problems: list[str] = []
        self._settings = settings
        self._link = link
        self._ray_address = ray_address
        self._on_fallback = on_fallback
        self._say = say
        self._failed_starts = self._crashes = 0
        self._has_crashed = False
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._folder = None if in_process else DriverFolder()
        self._start()
        threading.Thread(target=self._watch, name="supervisor", daemon=True).start()

    def finish_without_ray(self) -> None:
        """Switch to threads, since the job has ended while Ray is frozen or still starting."""
        with self._lock:
            what = "the bus on Ray stalled" if self._has_answered else self._not_started()
            self.problems.append(f"{what}, so the run was finished in threads after the job's end")
            self.on_ray = False
            self._restart()

    def listen_on(self, host: str) -> None:
        with self._lock:
            self._settings = dataclasses.replace(self._settings, host=host)
            self._restart()

    def stop(self, failed: bool = False) -> None:
        """The logs are kept if the run has `failed`, or if the bus has had any trouble."""
        with self._lock:
            if self._stopped.is_set():
                return
            self._stopped.set()
            self.engine.stop()
            if failed and not self._has_answered and not self.has_given_up:
                self._tell("the bus had not started by the end of the run")
            if folder := self._folder:
                if failed or self.problems or self._has_crashed or folder.has_logged_an_error():
                    self._keep_logs(folder)
                folder.remove()

    def _keep_logs(self, folder: DriverFolder) -> None:
        try:
            kept = folder.keep_logs(link_path(self._settings.out).parent)
        except (OSError, Error) as error:
            self._say(f"the bus's logs can't be kept: {error}")
        else:
            self._say(f"the bus's logs are in {kept}")

    def _start(self) -> None:
        self._began = time.monotonic()
        self._has_answered = False
        self._rounds_unanswered = 0
        self.engine: Engine
        if self._folder:
            self.engine = DriverEngine(
                self._settings,
                self._folder,
                on_ray=self.on_ray,
                ray_address=self._ray_address,
                is_minimal_ray=not self._failed_starts,
            )
        else:
            from .thread_engine import ThreadEngine  # `run` starts sooner without the actors' code

            self.engine = ThreadEngine(self._settings, logs_to_terminal=True)

    def _restart(self) -> None:
        if self._stopped.is_set() or self.has_given_up:
            return
        self.engine.stop()
        try:
            self._start()
        except OSError as error:
            self._give_up(str(error))

    def _watch(self) -> None:
        while not self._stopped.wait(WATCH_SECONDS) and not self.has_given_up:
            engine = self.engine
            has_answered = self._has_answered
            with contextlib.suppress(Error):
                has_answered = has_answered or ask(self._link, AskStatus()) is not None
            with self._lock:
                if self.engine is not engine or self._stopped.is_set():
                    continue
                self._has_answered = has_answered
                if not engine.alive():
                    self._after_a_crash()
                elif not has_answered:
                    self._await_the_start()

    def _await_the_start(self) -> None:
        """Time out a slow start. Polls are counted, since the clock runs on during a Ctrl-Z."""
        self._rounds_unanswered += 1
        if self._rounds_unanswered != round(START_SECONDS / WATCH_SECONDS):
            return
        if self.on_ray:
            self._turn_to_threads(self._not_started())
        else:
            self._tell(f"the bus did not start in {START_SECONDS:g} s; no rule runs until it does")

    def _after_a_crash(self) -> None:
        self._has_crashed = True
        was_steady = time.monotonic() - self._began > STEADY_SECONDS
        self._crashes = 1 if was_steady else self._crashes + 1
        self._failed_starts = 0 if self._has_answered else self._failed_starts + 1
        if self._failed_starts < MAX_FAILED_STARTS and self._crashes < MAX_CRASHES:
            self._restart()
        elif self.on_ray:
            what = "keeps dying" if self._has_answered else "can't be started"
            self._turn_to_threads(f"Ray {what} ({self.engine.exit_reason()})")
        else:
            self._give_up(self.engine.exit_reason())

    def _not_started(self) -> str:
        return f"Ray did not start the bus in {time.monotonic() - self._began:.0f} s"

    def _turn_to_threads(self, why: str) -> None:
        problem = f"{why}, so the bus runs in threads of one process"
        self.problems.append(problem)
        self._on_fallback(problem)
        self.on_ray = False
        self._failed_starts = self._crashes = 0
        self._restart()

    def _give_up(self, why: str) -> None:
        self._tell(f"the bus has failed ({why}), and is not started again; the job is unwatched")
        self.has_given_up = True

    def _tell(self, problem: str) -> None:
        self.problems.append(problem)
        self._say(problem)
