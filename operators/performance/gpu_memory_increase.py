"""The `gpu_memory_increase` rule: finds a sharp rise in a GPU's memory use."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._gpu_rule import GpuRule, Histograms, Problem, mean


@dataclass(kw_only=True)
class GPUMemoryIncrease(GpuRule):
    """A GPU's memory use has risen sharply.

    It is SageMaker Debugger's profiler rule of this name.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import run_rules
        >>> def sample(time, memory):
        ...     samples = {"gpu_percent/0": 90, "gpu_memory_percent/0": memory}
        ...     return Event(kind="system", time=time, data={"host": "a", "samples": samples})
        >>> events = [sample(i, 40 if i <= 1020 else 60) for i in range(1100)]
        >>> [alert] = run_rules(GPUMemoryIncrease(), events)
        >>> alert.message.splitlines()[:2]
        ['the memory use of GPU 0 is rising on a', 'its mean went from 40% to 60%']
    """

    increase: float = 5
    """The rise of its mean from one verdict to the next, in percent of the GPU's memory."""
    window: int = 10
    """The fewest samples in a verdict."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(increase=(0, 100))

    def measure(self, samples: Mapping[str, float], gpus: list[str]) -> Mapping[str, float | None]:
        return {gpu: samples.get(f"gpu_memory_percent/{gpu}") for gpu in gpus}

    def judge(self, counts: Histograms, host: dict[str, Any]) -> Problem | None:
        before = host.get("means", {})
        now = {gpu: mean(histogram) for gpu, histogram in counts.items()}
        host["means"] = now
        rise, gpu = max((value - before.get(gpu, value), gpu) for gpu, value in now.items())
        if rise <= self.increase:
            return None
        message = (
            f"the memory use of GPU {gpu} is rising\n"
            f"its mean went from {before[gpu]:.0f}% to {now[gpu]:.0f}%\n"
            "Look for tensors that are kept with their graph, such as a list of losses, "
            "and for longer inputs."
        )
        return message, {"gpu": gpu, "before_percent": before[gpu], "percent": now[gpu]}
