"""The `io_bottleneck` rule: finds GPUs that wait for storage."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ._gpu_rule import Bottleneck


@dataclass(kw_only=True)
class IOBottleneck(Bottleneck):
    """A GPU idles while its host waits for storage.

    It is SageMaker Debugger's profiler rule of this name.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import run_rules
        >>> data = {"host": "a", "samples": {"io_wait_percent": 80, "gpu_percent/0": 2}}
        >>> events = [Event(kind="system", time=i, data=data) for i in range(1000)]
        >>> [alert] = run_rules(IOBottleneck(), events)
        >>> alert.message.splitlines()[0]
        'a GPU waits for storage on a'
    """

    io_threshold: float = 50
    """I/O wait above this percentage of the processors' time is high."""

    def busy(self, samples: Mapping[str, float]) -> bool:
        return samples.get("io_wait_percent", 0) > self.io_threshold

    def describe(self, share: float) -> str:
        return (
            f"a GPU waits for storage\nI/O wait is over {self.io_threshold:g}% with a GPU under "
            f"{self.gpu_threshold:g}% for {share:.0f}% of the time\n"
            "Prefetch more, read larger files, or copy the data to a local disk."
        )
