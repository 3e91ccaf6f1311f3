"""Starts and ends a process for each tracker, so that no client's fault reaches the caller."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...errors import Error


class TrackerKind(NamedTuple):
    """How to reach one kind of tracker. The extra that installs its client has its name."""

    implementation: str
    distributions: tuple[str, ...]
    """Any of these is its client."""
    has_runs: bool = True


TRACKERS = {
    "wandb": TrackerKind("wandb:WandbTracker", ("wandb",)),
    "mlflow": TrackerKind("mlflow:MlflowTracker", ("mlflow-skinny", "mlflow")),
    "otlp": TrackerKind("otlp:OtlpTracker", ("opentelemetry-exporter-otlp-proto-http",), False),
}
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # the forwarder tries again, and says why
    "WANDB_ERROR_REPORTING": "false",
}


def check(names: Iterable[str]) -> None:
    """Raise `Error` if a tracker can't work as it is set up. No server is asked."""
    for name in names:
        clients = TRACKERS[name].distributions
        if not any(any(importlib.metadata.distributions(name=each)) for each in clients):
            raise Error(f"--to {name} needs its client: pip install 'smdebug-stream[{name}]'")
        if name == "mlflow" and not os.environ.get("MLFLOW_TRACKING_URI"):
            raise Error("--to mlflow needs MLFLOW_TRACKING_URI, such as http://localhost:5000")
        if name == "otlp" and os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") == "grpc":
            raise Error(
                "--to otlp sends over HTTP, but OTEL_EXPORTER_OTLP_PROTOCOL is grpc. Set it to"
                " http/protobuf, and give the receiver's HTTP port, which is usually 4318"
            )


class TrackerProcesses:
    """Sends a run to each of the named trackers, from its first step until it is finished."""

    def __init__(
        self,
        names: Iterable[str],
        run: str,
        say: Callable[[str], None],
        timeout: float,
        role: str | None = None,
    ) -> None:
        """`timeout` is how long to wait for the run to begin, or for a lost bus."""
        self._say = say
        self._processes: dict[str, subprocess.Popen[str]] = {}
        self._relays: list[threading.Thread] = []
        for name in dict.fromkeys(names):
            arguments = [name, run, str(timeout), *([role] if role else [])]
            try:
                self._start(name, arguments)
            except OSError as error:
                say(f"--to {name}: {error}")

    def wait(self, seconds: float | None) -> list[str]:
        """Wait for the processes to end, and return the trackers that lack some of the run."""
        deadline = None if seconds is None else time.monotonic() + seconds
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline and max(deadline - time.monotonic(), 0))
        behind = [name for name, process in self._processes.items() if process.returncode != 0]
        self.stop()
        return behind

    def stop(self) -> None:
        for process in self._processes.values():
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        for relay in self._relays:
            relay.join(1)

    def _start(self, name: str, arguments: list[str]) -> None:
        # A file in the working folder, such as the folder `wandb`, must not shadow a package.
        start = f"import sys; del sys.path[0]; from {__package__}.forward import main;"
        process = self._processes[name] = subprocess.Popen(
            [sys.executable, "-c", f"{start} main(*sys.argv[1:])", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=_DEFAULTS | dict(os.environ),
            encoding="utf-8",
            start_new_session=True,  # it outlives a Ctrl-C, to send the verdict
        )

        def relay() -> None:
            for line in process.stdout or ():
                self._say(f"--to {name}: {line.strip()}")

        self._relays.append(threading.Thread(target=relay, name=name, daemon=True))
        self._relays[-1].start()
