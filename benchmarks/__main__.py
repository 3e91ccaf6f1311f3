"""Prints docs/performance.md's figures, on two quiet cores: `python -m benchmarks [FIGURE]…`."""

from __future__ import annotations

import argparse
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

from . import (
    bus_cpu,
    diff,
    kernel,
    latency,
    long_run,
    page,
    recheck,
    roll_back,
    scale,
    shards,
    signals,
    start,
    step_time,
)

FIGURES = {
    "one-rank": step_time.one_rank,
    "small-model": step_time.small_model,
    "compiled": step_time.compiled,
    "peers": step_time.peers,
    "two-ranks": step_time.two_ranks,
    "keras": step_time.keras,
    "kernel": kernel.measure,
    "signals": signals.measure,
    "tiny": step_time.tiny_tensors,
    "latency": latency.measure,
    "start": start.measure,
    "bus-cpu": bus_cpu.measure,
    "scale": scale.measure,
    "shards": shards.measure,
    "long-run": long_run.measure,
    "page": page.measure,
    "diff": diff.measure,
    "roll-back": roll_back.measure,
    "recheck-caught": recheck.caught,
    "recheck-cost": recheck.cost,
}


def hardware() -> str:
    names = (
        line.partition(":")[2].strip()
        for line in Path("/proc/cpuinfo").open()
        if line.startswith("model name")
    )
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "tensorflow-cpu", "numba", "ray")
    )
    processor = next(names, platform.machine())
    return f"{processor}, {os.cpu_count()} cores; Python {platform.python_version()}, {packages}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "figures", nargs="*", metavar="FIGURE", help=f"default: all of {', '.join(FIGURES)}"
    )
    chosen = parser.parse_args().figures or list(FIGURES)
    if unknown := sorted(set(chosen) - set(FIGURES)):
        parser.error(f"no figure is called {unknown[0]!r}; choose from {', '.join(FIGURES)}")
    os.environ.update(
        OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", AWS_EC2_METADATA_DISABLED="true"
    )
    print(f"{hardware()}\n\n| Figure | Measured | For comparison |\n|---|---|---|", flush=True)
    for name in chosen:
        with tempfile.TemporaryDirectory(prefix="ss-bench-") as folder:
            for row in FIGURES[name](Path(folder)):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
