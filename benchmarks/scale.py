"""Many simulated ranks over real sockets, through the merge, the default rules and the files."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import smdebug_stream as ss
from smdebug_stream.client.subscription import Subscription
from smdebug_stream.protocol.link import live_link
from smdebug_stream.protocol.wire import Kind

from .common import Row, family, memory, report_row, started, wait_for_bus
from .simulation import TENSORS, Ranks

SECONDS = 45


class Load(NamedTuple):
    cores: float
    megabytes: float
    rules: list[float]
    files: list[float]
    """The worst lag in seconds, in each third of the run."""

    @property
    def keeps_up(self) -> bool:
        return all(
            lags[2] <= max(lags[:2]) + 0.5 and lags[2] < 5 for lags in (self.rules, self.files)
        )

    def __str__(self) -> str:
        rules, files = (
            ", ".join(f"{lag:.1f}" for lag in lags) for lags in (self.rules, self.files)
        )
        return (
            f"{self.cores:.2f} cores, {self.megabytes:.0f} MB; rules lag {rules} s, files {files} s"
        )


def measure(folder: Path) -> Iterator[Row]:
    for world, rate in ((256, 5), (1024, 1)):
        many = load(folder / str(world), world, rate)
        yield Row(
            f"{world:,} ranks of {TENSORS} tensors at {rate} a second",
            str(many),
            "",
            "no growing lag",
            many.keeps_up,
        )
    yield report_row(folder / "256", f"256 ranks and {5 * SECONDS} steps")
    few = load(folder / "100", 100, 1)
    growth = many.cores / few.cores, many.megabytes / few.megabytes
    result = f"CPU {growth[0]:.1f}x, memory {growth[1]:.1f}x"
    yield Row("From 100 to 1,024 ranks", result, f"100 ranks: {few}", "10x", max(growth) <= 10)


def load(out: Path, world: int, rate: int) -> Load:
    serve = [
        sys.executable,
        "-m",
        "smdebug_stream",
        "serve",
        "--out",
        out,
        "--listen",
        "127.0.0.1:0",
    ]
    with started(serve, out.with_suffix(".log"), SMDEBUG_STREAM_TOKEN="benchmark") as bus:
        wait_for_bus(out)
        link, members, steps = live_link(out), family(bus), SECONDS * rate
        assert link
        ranks, judged = Ranks(link, world).join(), dict[int, float]()
        metrics = Subscription(link, [Kind.METRIC], (), None, 60, position=0)
        listener = threading.Thread(
            target=lambda: judged.update((item.step, time.monotonic()) for item in metrics)
        )
        listener.start()
        began, used, peak = time.monotonic(), _cpu(members), 0.0
        for step in range(steps):
            ranks.wait_until(began + step / rate)
            ranks.step(step, 1 / rate)
            peak = max(peak, memory(members)) if step % (5 * rate) == 4 else peak
        ranks.wait_until(began + SECONDS)
        cores = (_cpu(members) - used) / (time.monotonic() - began)
        ranks.close()
        bus.send_signal(signal.SIGTERM)
        bus.wait(240)
        listener.join()
    run = ss.open_run(out)
    alarms = [alert.message for alert in run.alerts() if alert.severity != "info"]
    if alarms or len(run.table("stats", ["rank"])) != world * steps * TENSORS:
        raise RuntimeError(f"the run is not whole and healthy: {alarms}")

    def worst(times: dict[int, float]) -> list[float]:
        lags = [at - began - step / rate for step, at in sorted(times.items())]
        return [float(third.max()) for third in np.array_split(lags, 3)]

    return Load(cores, peak / 1e6, worst(judged), worst(ranks.stored))


def _cpu(members: list[psutil.Process]) -> float:
    total = 0.0
    for member in members:
        with contextlib.suppress(psutil.Error):
            total += sum(member.cpu_times()[:2])
    return total
