"""SageMaker Debugger's profiler rules that check a host's GPUs, from its system samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from math import inf
from typing import Any

import numpy as np

from smdebug_stream import Alert, Event

from .._built_in import BuiltIn, Severity, parameter
from .._wording import and_more

Histograms = dict[str, np.ndarray]
"""By name, how many samples had each whole percentage."""
Problem = tuple[str, dict[str, Any]]
"""An alert's message and evidence."""
PERCENTAGES = np.arange(101)
MICROSECONDS = 1e6


def percentile(histogram: np.ndarray, percent: float) -> int:
    return int(np.searchsorted(histogram.cumsum(), histogram.sum() * percent / 100))


def mean(histogram: np.ndarray) -> float:
    return float(histogram @ PERCENTAGES / histogram.sum())


@dataclass(kw_only=True)
class _GpuRule(BuiltIn):
    """The base class that collects each host's samples in histograms, and judges them periodically.

    A GPU that has never been busy is taken to belong to another job, and is ignored.
    """

    on_by_default = True

    patience: int = parameter(1000, at_least=1)
    """Samples of a host before its first verdict."""
    scan_interval_us: int = parameter(60_000_000, at_least=0)
    """The least time between a host's verdicts."""
    severity: Severity = "info"
    """The severity of its alerts."""

    hosts: dict[str, dict[str, Any]] = field(default_factory=dict, init=False)
    """By name: samples `seen` in all, those `taken` `since` the last verdict, their `counts`, and
    the `gpus` that have worked."""
    ranks: dict[str, list[int]] = field(default_factory=dict, init=False)
    failing: list[str] = field(default_factory=list, init=False)

    def measure(self, samples: Mapping[str, float], gpus: list[str]) -> Mapping[str, float | None]:
        """The percentages to count from one sample of a host. By default, each GPU's use."""
        return {gpu: samples.get(f"gpu_percent/{gpu}") for gpu in gpus}

    def judge(self, counts: Histograms, host: dict[str, Any]) -> Problem | None:
        """Check the samples since the last verdict. The rule may keep its own state in `host`."""
        raise NotImplementedError

    def on_event(self, event: Event) -> Iterator[Alert]:
        if event.kind == "join" and event.rank is not None:
            self.ranks.setdefault(event.data["host"], []).append(event.rank)
        if event.kind != "system":
            self.abstain("")
            return
        host = self._take_sample(event)
        if host is None:
            return
        has_waited = (event.time - host["since"]) * MICROSECONDS >= self.scan_interval_us
        if host["taken"] < getattr(self, "window", self.patience) or not has_waited:
            self.abstain("too few samples")
            return
        counts = host["counts"]
        host.update(counts={}, taken=0, since=event.time)
        problem = self.judge(counts, host) if counts else None
        if host["seen"] < self.patience:
            self.abstain("too few samples")
        else:
            yield from self._report(event, problem)

    def _take_sample(self, event: Event) -> dict[str, Any] | None:
        """Count one sample, and return its host's state, or None if it has no GPU in use."""
        samples = event.data["samples"]
        use = {
            key.removeprefix("gpu_percent/"): value
            for key, value in samples.items()
            if key.startswith("gpu_percent/")
        }
        if not use:
            self.abstain("" if self.hosts else "no GPU seen")
            return None
        fresh = {"seen": 0, "taken": 0, "since": event.time, "gpus": [], "counts": {}}
        host = self.hosts.setdefault(event.data["host"], fresh)
        host["gpus"] += [gpu for gpu, busy in use.items() if busy and gpu not in host["gpus"]]
        if not host["gpus"]:
            self.abstain("no GPU was in use")
            return None
        for key, value in self.measure(samples, host["gpus"]).items():
            if value is not None:
                histogram = host["counts"].setdefault(key, np.zeros(len(PERCENTAGES), np.int32))
                histogram[min(max(round(value), 0), 100)] += 1
        host["seen"] += 1
        host["taken"] += 1
        return host

    def _report(self, event: Event, problem: Problem | None) -> Iterator[Alert]:
        """Report one host's verdict. One alert covers all hosts, and lasts while any fails."""
        name = event.data["host"]
        self.failing = [other for other in self.failing if other != name]
        if problem:
            self.failing.insert(0, name)
            message, evidence = problem
            verdict, _, rest = message.partition("\n")
            yield self.alert(
                event,
                f"{verdict} on {and_more(self.failing, 'more hosts')}\n{rest}",
                key="hosts",
                severity=self.severity,
                ranks=self.ranks.get(name, ()),
                evidence=evidence | {"host": name},
            )
        elif not self.failing:
            yield self.resolve(event, "hosts")

    def on_end(self, event: Event) -> None:
        self.abstain("" if self.hosts else "no GPU seen")


@dataclass(kw_only=True)
class LowGPUUtilization(_GpuRule):
    """Finds a GPU that is under-used, or swings between busy and idle.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import run_rules
        >>> data = {"host": "a", "samples": {"gpu_percent/0": 30}}
        >>> events = [Event(kind="system", time=i, data=data) for i in range(1000)]
        >>> [alert] = run_rules(LowGPUUtilization(), events)
        >>> alert.message.splitlines()[0]
        'GPU 0 is under-used on a'
    """

    threshold_p95: float = parameter(70, at_least=0, at_most=100)
    """A GPU whose 95th percentile is below this percentage is under-used."""
    threshold_p5: float = parameter(10, at_least=0, at_most=100)
    """Any other whose 5th percentile is below this swings."""
    window: int = parameter(500, at_least=1)
    """Samples in a verdict."""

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


@dataclass(kw_only=True)
class LoadBalancing(_GpuRule):
    """Finds two GPUs of one host that are used very differently.

    Their histograms are compared by the earth mover's distance: 0.5 is 50 points of utilisation.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import run_rules
        >>> data = {"host": "a", "samples": {"gpu_percent/0": 95, "gpu_percent/1": 20}}
        >>> events = [Event(kind="system", time=i, data=data) for i in range(1000)]
        >>> [alert] = run_rules(LoadBalancing(), events)
        >>> alert.message.splitlines()[0]
        'GPU 0 does much more than GPU 1 on a'
    """

    threshold: float = parameter(0.5, at_least=0, at_most=1)
    """The largest distance that is fine, from 0 to 1."""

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


@dataclass(kw_only=True)
class BatchSize(_GpuRule):
    """Suggests a larger batch if a host's processors, GPUs and GPU memory all have room to spare.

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

    cpu_threshold_p95: float = parameter(70, at_least=0, at_most=100)
    """The processors have room if their 95th percentile is below this percentage."""
    gpu_threshold_p95: float = parameter(70, at_least=0, at_most=100)
    """The same for the busiest GPU."""
    gpu_memory_threshold_p95: float = parameter(70, at_least=0, at_most=100)
    """The same for the fullest GPU's memory."""
    window: int = parameter(500, at_least=1)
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


@dataclass(kw_only=True)
class GPUMemoryIncrease(_GpuRule):
    """Finds a sharp rise in a GPU's memory use.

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

    increase: float = parameter(5, at_least=0, at_most=100)
    """The rise of its mean from one verdict to the next, in percent of the GPU's memory."""
    window: int = parameter(10, at_least=1)
    """The fewest samples in a verdict."""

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


@dataclass(kw_only=True)
class _BottleneckRule(_GpuRule):
    """The base class of rules that count how often a GPU idles while something else is busy."""

    threshold: float = parameter(50, at_least=0, at_most=100)
    """The percentage of the time from which the bottleneck is reported."""
    gpu_threshold: float = parameter(10, at_least=0, at_most=100)
    """A GPU below this percentage is idle."""

    def busy(self, samples: Mapping[str, float]) -> bool:
        raise NotImplementedError

    def describe(self, share: float) -> str:
        raise NotImplementedError

    def measure(self, samples: Mapping[str, float], gpus: list[str]) -> Mapping[str, float | None]:
        idle = any(samples.get(f"gpu_percent/{gpu}", inf) < self.gpu_threshold for gpu in gpus)
        return {"stalled": 100 if idle and self.busy(samples) else 0}

    def judge(self, counts: Histograms, host: dict[str, Any]) -> Problem | None:
        share = mean(counts["stalled"])
        if share <= self.threshold:
            return None
        return self.describe(share), {"percent_of_time": share}


@dataclass(kw_only=True)
class CPUBottleneck(_BottleneckRule):
    """Finds a GPU that idles while its host's processors are busy.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import run_rules
        >>> data = {"host": "a", "samples": {"cpu_percent": 99, "gpu_percent/0": 2}}
        >>> events = [Event(kind="system", time=i, data=data) for i in range(1000)]
        >>> [alert] = run_rules(CPUBottleneck(), events)
        >>> alert.message.splitlines()[0]
        'a GPU waits for the CPU on a'
    """

    cpu_threshold: float = parameter(90, at_least=0, at_most=100)
    """Processors above this percentage are busy."""

    def busy(self, samples: Mapping[str, float]) -> bool:
        return samples.get("cpu_percent", 0) > self.cpu_threshold

    def describe(self, share: float) -> str:
        return (
            f"a GPU waits for the CPU\nCPU use is over {self.cpu_threshold:g}% with a GPU under "
            f"{self.gpu_threshold:g}% for {share:.0f}% of the time\n"
            "Prepare the data beforehand, or move its decoding and augmentation to the GPU."
        )


@dataclass(kw_only=True)
class IOBottleneck(_BottleneckRule):
    """Finds a GPU that idles while its host waits for storage.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import run_rules
        >>> data = {"host": "a", "samples": {"io_wait_percent": 80, "gpu_percent/0": 2}}
        >>> events = [Event(kind="system", time=i, data=data) for i in range(1000)]
        >>> [alert] = run_rules(IOBottleneck(), events)
        >>> alert.message.splitlines()[0]
        'a GPU waits for storage on a'
    """

    io_threshold: float = parameter(50, at_least=0, at_most=100)
    """I/O wait above this percentage of the processors' time is high."""

    def busy(self, samples: Mapping[str, float]) -> bool:
        return samples.get("io_wait_percent", 0) > self.io_threshold

    def describe(self, share: float) -> str:
        return (
            f"a GPU waits for storage\nI/O wait is over {self.io_threshold:g}% with a GPU under "
            f"{self.gpu_threshold:g}% for {share:.0f}% of the time\n"
            "Prefetch more, read larger files, or copy the data to a local disk."
        )
