"""The `low_gpu_utilization` rule: finds GPUs that are often idle."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._gpu_rule import GpuRule, Histograms, Problem, percentile


@dataclass(kw_only=True)
class LowGPUUtilization(GpuRule):
    """A GPU is under-used, or swings between busy and idle.

    It is SageMaker Debugger's profiler rule of this name.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import run_rules
        >>> data = {"host": "a", "samples": {"gpu_percent/0": 30}}
        >>> events = [Event(kind="system", time=i, data=data) for i in range(1000)]
        >>> [alert] = run_rules(LowGPUUtilization(), events)
        >>> alert.message.splitlines()[0]
        'GPU 0 is under-used on a'
    """

    threshold_p95: float = 70
    """A GPU whose 95th percentile is below this percentage is under-used."""
    threshold_p5: float = 10
    """Any other whose 5th percentile is below this swings."""
    window: int = 500
    """Samples in a verdict."""

    def measure(self, samples: Mapping[str, float], gpus: list[str]) -> Mapping[str, float | None]:
        return {gpu: samples.get(f"gpu_percent/{gpu}") for gpu in gpus}

    def judge(self, counts: Histograms, host: dict[str, Any]) -> Problem | None:
        ranges = [(percentile(own, 95), percentile(own, 5), gpu) for gpu, own in counts.items()]
        for p95, p5, gpu in sorted(ranges):
            if p95 < self.threshold_p95:
                verdict = "is under-used"
            elif p5 < self.threshold_p5:
                verdict = "swings between busy and idle"
            else:
                continue
            message = (
                f"GPU {gpu} {verdict}\n"
                f"its 5th percentile is {p5}% and its 95th is {p95}%\n"
                "Look at the input and sync phases, at calls that wait for the GPU, "
                "and at the batch size."
            )
            return message, {"gpu": gpu, "p5": p5, "p95": p95}
        return None
