"""Counts what the monitor would ask of a GPU in one step of Llama 1.1B, at 8 × 2,048 in bf16.

    python -m benchmarks.launches [counts]     # needs Triton, and prints one JSON object

The tensors are fake: they have their true shapes, and addresses at which nothing is ever read or
written. The adapter runs as it does on a GPU, with every default collection, up to the call that
would launch a kernel. So the host's time leaves out Triton's launcher and the CUDA driver.

The host's time is taken twice: with every tensor at every step, and under a budget of 5 ms, as on a
GPU whose step takes 250 ms. Faking runs much Python between two hooks, which leaves the processor's
caches cold. So both are also taken on real tensors, with the same layers made narrow. There, the
quickest whole step is timed with the monitor and without, which takes in torch's calling of the
hooks. With `counts`, all of that is left out.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from smdebug_stream.events import rows as R
from smdebug_stream.protocol.capture import ROTATING_COLLECTIONS, Capture
from smdebug_stream.protocol.link import Link
from smdebug_stream.pytorch.adapter import TorchAdapter
from smdebug_stream.pytorch.tensors import streams, triton_reader
from smdebug_stream.rank.kernels import SWITCH, load_triton
from smdebug_stream.rank.lifecycle.identity import who_am_i
from smdebug_stream.rank.recorder import Recorder
from smdebug_stream.rank.step.block import DISCARD, StepBlock
from smdebug_stream.rank.step.budget import FIRST_ROUND, GPU_BUDGET

from .language_models import LLAMA_1B, LanguageModel

VARIABLES = {SWITCH: "triton", "TRITON_INTERPRET": "1"}
BATCH = 8
WARM_UP_STEPS = 2
TIMED_STEPS = 32
GPU_STEP_SECONDS = 0.25
EVERYTHING = Capture(every=dict.fromkeys(ROTATING_COLLECTIONS, 1))
BUDGETED = Capture(budget=GPU_BUDGET)
PERIODS = "outputs_every", "weights_every"
SPACE_BYTES = 3 << 30
"""Room for the largest result, the logits in float32."""
ROW_BYTES = 8 * R.WIDTH
CELL_BYTES = {kind: dtype.itemsize for dtype, kind in triton_reader.KINDS.items()}


class Fake(TorchDispatchMode):
    """Works out each result's shape, and nothing else. The monitor's hooks run outside it.

    All results lie in one piece of address space, as a GPU's allocator asks the system for nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Any, Any] = {}
        self._space = torch.UntypedStorage(SPACE_BYTES)
        self._places = itertools.cycle(range(0, 1 << 20, 512))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return args[0] if func._schema.returns else None
        key = func, _outline(args), _outline(tuple(kwargs.items()))
        if key not in self._known:
            if not any(isinstance(each, torch.Tensor) for each in tree_leaves((args, kwargs))):
                return func(*args, **kwargs)
            args, kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
            if "device" in kwargs:
                kwargs["device"] = "meta"
            self._known[key] = func(*args, **kwargs)
        return self._placed(self._known[key])

    def _placed(self, like: Any) -> Any:
        if isinstance(like, tuple | list):
            return type(like)(map(self._placed, like))
        if not isinstance(like, torch.Tensor):
            return like
        tensor = torch.empty(0, dtype=like.dtype)
        return tensor.set_(self._space, next(self._places), like.shape, like.stride())


def _outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_outline, value)) if isinstance(value, tuple | list) else value


def _on_meta(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")


class Tally:
    """Takes the place of launches, and notes copies. They are added up after the step."""

    def __init__(self, kernels: Any) -> None:
        self._kernels = kernels
        self._launches: list[Any] = []
        self._copies: list[int] = []
        kernels.launcher = lambda device, stream: self._launch
        upload, download = streams.DeviceStream.upload, streams.Download.__init__

        def uploading(stream: Any, values: Any) -> Any:
            self._copies.append(values.nbytes)
            return upload(stream, values)

        def downloading(own: Any, tensor: Any, stream: Any) -> None:
            self._copies.append(tensor.nbytes)
            download(own, tensor, stream)
            own.result().zero_()  # no kernel has written it, and it must not seem to hold a NaN

        streams.DeviceStream.upload = uploading
        streams.Download.__init__ = downloading

    def _launch(self, *arguments: Any) -> None:
        self._launches.append(arguments)

    def take(self) -> Counter[str]:
        """A scan reads its cells, and writes a part for each program, which the merge reads."""
        counts = Counter(launches=len(self._launches) + len(self._copies))
        counts["bytes_moved"] = sum(self._copies)
        for kernel, programs, integers, constants in self._launches:
            if kernel is self._kernels.merge:
                counts["bytes_moved"] += programs * ROW_BYTES
                continue
            kind, hashed, _ = constants
            keys = self._kernels.KEYS.nbytes * hashed
            counts["bytes_moved"] += programs * (2 * ROW_BYTES + keys)
            counts["bytes_moved"] += self._cells(kernel, *integers[2:4]) * CELL_BYTES[kind]
        self._launches.clear()
        self._copies.clear()
        return counts

    def _cells(self, kernel: Any, address: int, count: int) -> int:
        if kernel is self._kernels.scan_one:
            return count
        columns = self._kernels.triton_kernels
        width = columns.TABLE_WIDTH.value
        table = np.frombuffer(ctypes.string_at(address, 8 * width * count), np.int64)
        return int(table[columns.CELLS.value :: width].sum())


def distinct_bytes(model: LanguageModel, tokens: torch.Tensor) -> int:
    """What a step has to measure, found without the monitor. A tensor counts once."""
    outputs: dict[int, torch.Tensor] = {}

    def keep(module: Any, args: Any, output: Any) -> None:
        outputs.update((id(tensor), tensor) for tensor in tree_leaves(output))

    handles = [module.register_forward_hook(keep) for module in model.modules()]
    with torch.no_grad():
        model(tokens)
    for handle in handles:
        handle.remove()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return 2 * weights + tokens.nbytes + sum(tensor.nbytes for tensor in outputs.values())


class Job(NamedTuple):
    model: LanguageModel
    tokens: torch.Tensor
    mode: contextlib.AbstractContextManager[Any]
    capture: Capture = EVERYTHING


def fake_job() -> Job:
    with torch.device("meta"):
        model = LanguageModel(LLAMA_1B).bfloat16()
    model.to_empty(device="cpu")
    return Job(model, torch.zeros(BATCH, LLAMA_1B.length, dtype=torch.int64), Fake())


def narrow_job() -> Job:
    """The same layers, so small that the host does little but dispatch, as a GPU's host does."""
    shape = LLAMA_1B._replace(width=16, hidden=16, heads=2, key_heads=1, vocabulary=16, length=4)
    tokens = torch.zeros(BATCH, shape.length, dtype=torch.int64)
    return Job(LanguageModel(shape).bfloat16(), tokens, contextlib.nullcontext())


def timed_steps(job: Job) -> Iterator[float]:
    """Milliseconds."""
    model, tokens, mode, _ = job
    optimizer = torch.optim.SGD(model.parameters(), foreach=True)
    while True:
        began = time.perf_counter()
        with mode:
            optimizer.zero_grad()
            model(tokens)["loss"].backward()
            optimizer.step()
        yield (time.perf_counter() - began) * 1000


def steps(job: Job, tally: Tally, folder: str) -> Iterator[dict[str, float]]:
    spool = str(Path(folder, "spool"))
    link = Link(address="127.0.0.1:9", token="none", spool=spool, capture=job.capture)
    recorder = Recorder(link)
    recorder.adapter(TorchAdapter)
    ended: list[tuple[StepBlock, float]] = []

    def publish(block: StepBlock, timeline: Any, *_: Any) -> None:
        cost = timeline.cost()
        for action in recorder.before_publish:
            action(block)
        block.account.settle(cost, duration=GPU_STEP_SECONDS)
        ended.append((block, cost))

    recorder.publisher.publish = publish
    recorder.who = who_am_i()  # as if it had joined: there is no bus
    for step_ms in timed_steps(job):
        block, cost = ended.pop()
        _check_work(recorder, block, job.model)
        counts = {
            "tensors": len(block.entries),
            "outputs_every": block.account.outputs.every,
            "weights_every": block.account.weights.every,
        }
        yield {**counts, **tally.take(), "host_ms": cost * 1000, "step_ms": step_ms}


def _check_work(recorder: Recorder, block: StepBlock, model: LanguageModel) -> None:
    """Raise unless the step has read every local gradient, and its share of all else."""
    names = (recorder.names.catalog[entry].name for entry in block.entries if entry != DISCARD)
    read = Counter(name.partition("/")[0] for name in names)
    parameters = len(list(model.parameters()))
    layers = sum(not list(module.children()) for module in model.modules())
    least = {"inputs": 1, "losses": 1, "local_gradients": parameters}
    least |= dict.fromkeys(("weights", "gradients"), parameters // block.account.weights.every)
    least["outputs"] = max(layers // block.account.outputs.every - 1, 1)
    if Counter(least) - read:
        raise RuntimeError(f"step {block.step} has read {dict(read)}, and not {least}")


def medians(job: Job, tally: Tally, wanted: int) -> dict[str, float]:
    gc.collect()  # or the last job's model would be watched too
    with tempfile.TemporaryDirectory() as folder:
        stream = steps(job, tally, folder)
        first = 3 * FIRST_ROUND if job.capture.budget else WARM_UP_STEPS
        counted = list(itertools.islice(stream, first, first + wanted))
    found = {name: statistics.median(each[name] for each in counted) for name in counted[0]}
    return found | {"step_ms": min(each["step_ms"] for each in counted)}


def main() -> None:
    if not VARIABLES.items() <= os.environ.items():  # torch has loaded Triton already
        os.execve(sys.executable, sys.orig_argv, os.environ | VARIABLES)
    only_counts = sys.argv[1:] == ["counts"]
    wanted = 1 if only_counts else TIMED_STEPS
    torch.set_num_threads(1)
    plain_steps = itertools.islice(timed_steps(narrow_job()), WARM_UP_STEPS, WARM_UP_STEPS + wanted)
    plain_ms = min(plain_steps)
    del plain_steps
    tally = Tally(load_triton(for_host_memory=True))
    job = fake_job()
    with job.mode:
        figures = {"bytes_measured": distinct_bytes(job.model, job.tokens)}
    figures |= medians(job, tally, wanted)
    del job, figures["step_ms"]
    if not only_counts:
        figures |= further_times(tally, plain_ms)
    print(json.dumps(figures))


def further_times(tally: Tally, plain_ms: float) -> dict[str, float]:
    budgeted = medians(fake_job()._replace(capture=BUDGETED), tally, TIMED_STEPS)
    figures = {f"budgeted_{name}": budgeted[name] for name in ("host_ms", *PERIODS)}
    for label, capture in ("narrow", EVERYTHING), ("narrow_budgeted", BUDGETED):
        narrow = medians(narrow_job()._replace(capture=capture), tally, TIMED_STEPS)
        narrow["added_ms"] = narrow["step_ms"] - plain_ms
        wanted_figures = "host_ms", *PERIODS, "added_ms"
        figures |= {f"{label}_{name}": narrow[name] for name in wanted_figures}
    return figures


if __name__ == "__main__":
    main()
