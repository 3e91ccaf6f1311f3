"""The `batch_size` rule: suggests a larger batch when a host is under-used."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._gpu_rule import GpuRule, Histograms, Problem, percentile


@dataclass(kw_only=True)
class BatchSize(GpuRule):
    """A host's processors, its GPUs and their memory all have room to spare.

    It is SageMaker Debugger's profiler rule of this name.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import run_rules
        >>> samples = {"cpu_percent": 20, "gpu_percent/0": 30, "gpu_memory_percent/0": 10}
        >>> data = {"host": "a", "samples": samples}
        >>> events = [Event(kind="system", time=i, data=data) for i in range(1000)]
        >>> [alert] = run_rules(BatchSize(), events)
        >>> alert.message.splitlines()[0]
        'the batch may be too small on a'
    """

    cpu_threshold_p95: float = 70
    """The processors have room if their 95th percentile is below this percentage."""
    gpu_threshold_p95: float = 70
    """The same for the busiest GPU."""
    gpu_memory_threshold_p95: float = 70
    """The same for the fullest GPU's memory."""
    window: int = 500
    """Samples in a verdict."""

    def measure(self, samples: Mapping[str, float], gpus: list[str]) -> Mapping[str, float | None]:
        highest = {
            name: max(samples.get(f"{name}_percent/{gpu}", 100) for gpu in gpus)
            for name in ("gpu", "gpu_memory")
        }
        return highest | {"cpu": samples.get("cpu_percent", 100)}

    def judge(self, counts: Histograms, host: dict[str, Any]) -> Problem | None:
        p95 = {name: percentile(histogram, 95) for name, histogram in counts.items()}
        if any(value >= getattr(self, f"{name}_threshold_p95") for name, value in p95.items()):
            return None
        message = (
            "the batch may be too small\n"
            f"the 95th percentiles are {p95['cpu']}% of the CPU, {p95['gpu']}% of a GPU "
            f"and {p95['gpu_memory']}% of its memory\n"
            "Try a larger batch, or a smaller machine."
        )
        return message, {f"{name}_p95": value for name, value in p95.items()}
