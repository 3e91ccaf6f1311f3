"""Many simulated ranks over real sockets, through the merge, the default rules and the files."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import smdebug_stream as ss
from smdebug_stream.client.subscription import Subscription
from smdebug_stream.protocol.wire import Kind

from .common import Row, cpu_seconds, family, memory, report_row, served
from .simulation import TENSORS, Ranks

SECONDS = 45


class Load(NamedTuple):
    cores: float
    megabytes: float
    rules: list[float]
    files: list[float]
    """The worst lag in seconds, in each third of the run."""

    def __str__(self) -> str:
        rules, files = (
            ", ".join(f"{lag:.1f}" for lag in lags) for lags in (self.rules, self.files)
        )
        return (
            f"{self.cores:.2f} cores, {self.megabytes:.0f} MB; rules lag {rules} s, files {files} s"
        )


def measure(folder: Path) -> Iterator[Row]:
    for world, rate in ((100, 1), (256, 5), (1024, 1)):
        measured = load(folder / str(world), world, rate)
        yield Row(f"{world:,} ranks of {TENSORS} tensors at {rate} a second", str(measured))
    yield report_row(folder / "256", f"256 ranks and {5 * SECONDS} steps")


def load(out: Path, world: int, rate: int) -> Load:
    with served(out) as (bus, link):
        members, steps = family(bus), SECONDS * rate
        ranks, judged = Ranks(link, world).join(), dict[int, float]()
        metrics = Subscription(link, [Kind.METRIC], (), None, 60, position=0)
        listener = threading.Thread(
            target=lambda: judged.update((item.step, time.monotonic()) for item in metrics)
        )
        listener.start()
        began, used, peak = time.monotonic(), cpu_seconds(members), 0.0
        for step in range(steps):
            ranks.wait_until(began + step / rate)
            ranks.step(step, 1 / rate)
            peak = max(peak, memory(members)) if step % (5 * rate) == 4 else peak
        ranks.wait_until(began + SECONDS)
        cores = (cpu_seconds(members) - used) / (time.monotonic() - began)
        ranks.close()
    listener.join()
    run = ss.open_run(out)
    alarms = [alert.message for alert in run.alerts() if alert.severity != "info"]
    if alarms or len(run.table("stats", ["rank"])) != world * steps * TENSORS:
        raise RuntimeError(f"the run is not whole and healthy: {alarms}")

    def worst(times: dict[int, float]) -> list[float]:
        lags = [at - began - step / rate for step, at in sorted(times.items())]
        return [float(third.max()) for third in np.array_split(lags, 3)]

    return Load(cores, peak / 1e6, worst(judged), worst(ranks.stored))
