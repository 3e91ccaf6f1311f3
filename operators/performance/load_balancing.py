"""The `load_balancing` rule: finds uneven use of one host's GPUs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from ._gpu_rule import GpuRule, Histograms, Problem, mean


@dataclass(kw_only=True)
class LoadBalancing(GpuRule):
    """Two GPUs of one host are used very differently.

    Their histograms are compared by the earth mover's distance: 0.5 is 50 points of utilisation.
    It is SageMaker Debugger's profiler rule of this name.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import run_rules
        >>> data = {"host": "a", "samples": {"gpu_percent/0": 95, "gpu_percent/1": 20}}
        >>> events = [Event(kind="system", time=i, data=data) for i in range(1000)]
        >>> [alert] = run_rules(LoadBalancing(), events)
        >>> alert.message.splitlines()[0]
        'GPU 0 does much more than GPU 1 on a'
    """

    threshold: float = 0.5
    """The largest distance that is fine, from 0 to 1."""

    def __post_init__(self) -> None:
        self.require(threshold=(0, 1))
        super().__post_init__()

    def measure(self, samples: Mapping[str, float], gpus: list[str]) -> Mapping[str, float | None]:
        return {gpu: samples.get(f"gpu_percent/{gpu}") for gpu in gpus}

    def judge(self, counts: Histograms, host: dict[str, Any]) -> Problem | None:
        if len(counts) < 2:
            self.abstain("one GPU on each host")
            return None
        below = {gpu: histogram.cumsum() / histogram.sum() for gpu, histogram in counts.items()}
        distance, *pair = max(
            (abs(below[a] - below[b]).sum() / 100, a, b) for a, b in combinations(below, 2)
        )
        if distance <= self.threshold:
            return None
        low, high = sorted(pair, key=lambda gpu: mean(counts[gpu]))
        message = (
            f"GPU {high} does much more than GPU {low}\n"
            f"their mean use is {mean(counts[high]):.0f}% and {mean(counts[low]):.0f}%\n"
            "Share the layers or the batch more evenly, and prefer one process for each GPU."
        )
        return message, {"gpus": [high, low], "distance": distance}
