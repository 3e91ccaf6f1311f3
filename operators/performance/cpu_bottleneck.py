"""The `cpu_bottleneck` rule: finds GPUs that wait for the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ._gpu_rule import Bottleneck


@dataclass(kw_only=True)
class CPUBottleneck(Bottleneck):
    """A GPU idles while its host's processors are busy.

    It is SageMaker Debugger's profiler rule of this name.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import run_rules
        >>> data = {"host": "a", "samples": {"cpu_percent": 99, "gpu_percent/0": 2}}
        >>> events = [Event(kind="system", time=i, data=data) for i in range(1000)]
        >>> [alert] = run_rules(CPUBottleneck(), events)
        >>> alert.message.splitlines()[0]
        'a GPU waits for the CPU on a'
    """

    cpu_threshold: float = 90
    """Processors above this percentage are busy."""

    def busy(self, samples: Mapping[str, float]) -> bool:
        return samples.get("cpu_percent", 0) > self.cpu_threshold

    def describe(self, share: float) -> str:
        return (
            f"a GPU waits for the CPU\nCPU use is over {self.cpu_threshold:g}% with a GPU under "
            f"{self.gpu_threshold:g}% for {share:.0f}% of the time\n"
            "Prepare the data beforehand, or move its decoding and augmentation to the GPU."
        )
