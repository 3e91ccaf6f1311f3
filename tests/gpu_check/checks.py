"""That the numbers are right, and that the job doesn't notice. A docstring names each check."""

import itertools
import sys
import time
import traceback
from unittest import mock

import torch
from probing import assert_row, named, rows_of, samples
from support import assert_statistics, sound_snapshot
from torch import nn

from smdebug_stream.pytorch import adapter
from smdebug_stream.pytorch.roll_back.host_memory import HostBuffer
from smdebug_stream.pytorch.roll_back.snapshot import Snapshot
from smdebug_stream.pytorch.tensors import device_statistics, streams, torch_reader
from smdebug_stream.pytorch.tensors.triton_reader import KINDS

from .device import DEVICE, IS_REHEARSAL, cuda, show, stall
from .monitor import monitored

WIDTH = 8 if IS_REHEARSAL else 1024
PAST_32_BITS = 9000 if IS_REHEARSAL else 2**31 + 9000
ALL_OUTPUTS = "[capture.every]\noutputs = 1\n"
NO_REPLAY = "capture.trace_origin = false\n"
"""Or the host would wait for each forward pass, before the optimizer steps."""
MAX_BYTES = 64 << 20
HANG_SECONDS = 3


class Job:
    def __init__(self, middle=None):
        torch.manual_seed(0)
        layers = [nn.Linear(WIDTH, WIDTH, bias=False), middle or nn.ReLU(inplace=True)]
        self.model = nn.Sequential(*layers).to(DEVICE)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.batch = torch.randn(2 * WIDTH, WIDTH, device=DEVICE)
        cuda.synchronize()

    def train(self, steps=1):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(self.batch).square().mean().backward()
            self.optimizer.step()
        return self

    def weights(self):
        cuda.synchronize()
        return self.model[0].weight.detach().cpu()


def without_triton():
    return mock.patch.object(device_statistics, "TritonReader", side_effect=ImportError("hidden"))


def assert_kernel_was_used(notes):
    assert not [note for note in notes if "Triton" in note], notes


def assert_the_host_runs_ahead(job):
    began = time.monotonic()
    job.train(2).weights()
    stall(1 + 3 * (time.monotonic() - began))
    stalled = cuda.Event()
    stalled.record()
    cuda.set_sync_debug_mode("error")
    try:
        job.train(2)
    finally:
        cuda.set_sync_debug_mode("default")
    assert not stalled.query(), "the training thread has waited"
    cuda.synchronize()


def identical():
    """Training is the same to the bit, with dropout and autocast"""

    def train():
        with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
            return Job(nn.Dropout()).train(3).weights()

    plain = train()  # before any hook is installed
    with monitored() as seen:
        assert torch.equal(train(), plain)
    assert_kernel_was_used(seen.notes)
    assert seen.run.table("steps")["clock"].to_pylist() == ["cuda"] * 3


def numbers():
    """The kernel agrees with extended precision, and gives the CPU's fingerprints"""
    values = 20 * torch.randn(70, 90, device=DEVICE)
    hard = [tensor.detach().to(DEVICE) for tensor in samples().values()]
    kinds = [(values if dtype.is_signed else values.abs()).to(dtype) for dtype in KINDS]
    views = [values.flatten()[1:], values[::3, 1::2], values.bfloat16().T]
    tensors = [*hard, *kinds, *views]
    notes = []
    for number, row in enumerate(rows_of("device", tensors, notes=notes)):
        assert_row(row, tensors[number], label=f"tensor {number}")
    long = torch.zeros(PAST_32_BITS, dtype=torch.int8, device=DEVICE)
    long[-3000:] = 3
    row = named(rows_of("device", [long], notes=notes)[0])
    assert (row["count"], row["zero_count"], row["l1"]) == (len(long), len(long) - 3000, 9000)
    assert_kernel_was_used(notes)


def numbers_by_torch():
    """So do torch's operations, but for what they say they leave out"""
    small = [tensor.detach().to(DEVICE) for tensor in samples().values()]
    large = torch.randn(torch_reader.LARGEST_SMALL + 1, device=DEVICE).relu().bfloat16()
    with without_triton():
        *rows, last = rows_of("device", [*small, large])
    for number, row in enumerate(rows):
        assert_statistics(named(row), small[number].cpu().double().numpy(), f"tensor {number}")
    assert_statistics(named(last), large.cpu().double().numpy(), rel=1e-3)


def no_wait():
    """Without the replay, the host runs whole steps while the device is stalled"""

    def run_ahead():
        with monitored(NO_REPLAY + ALL_OUTPUTS):
            assert_the_host_runs_ahead(Job().train())

    run_ahead()
    with without_triton():
        run_ahead()


def no_wait_for_backward():
    """By default, the host steps the optimizer while the backward pass is stalled"""
    with monitored():
        job = Job().train(3)
        job.weights()
        job.model[0].weight.register_hook(lambda _: stall(3))
        job.train()
        stalled = cuda.Event()
        stalled.record()
        assert not stalled.query(), "the training thread has waited"
        cuda.synchronize()


def graph_capture():
    """A step is captured as a CUDA graph while the sender awaits results"""

    def train():
        job = Job()
        graph = cuda.CUDAGraph()
        with cuda.stream(cuda.Stream()):
            job.train(2)
            stall(1)
            job.train()
            job.optimizer.zero_grad()
            graph.capture_begin()
            job.train()
            time.sleep(2)  # in which the stall ends, and its step is sent
            graph.capture_end()
            graph.replay()
            job.train()
        return job.weights()

    with monitored(NO_REPLAY + ALL_OUTPUTS) as seen:
        watched = train()
    assert torch.equal(watched, train())
    assert streams.IN_A_GRAPH in seen.notes
    assert len(list(seen.run.steps())) == 4


def side_streams():
    """On side streams, a tensor is read after it is written and before it is changed"""
    wanted = []
    with monitored(NO_REPLAY + ALL_OUTPUTS) as seen:
        job = Job()
        values = job.batch.clone()
        job.batch.zero_()
        previous = cuda.current_stream()
        for number in range(device_statistics.MAX_READERS_BY_STREAM + 2):
            stream = cuda.Stream()
            stream.wait_stream(previous)
            with cuda.stream(stream):
                stall(0.1)
                job.batch.copy_(values + number)
                output = job.batch @ job.model[0].weight.detach().T
                wanted.append({"inputs/0": job.batch.clone(), "outputs/0": output})
                job.train()
                job.batch.zero_()
            previous = stream
        cuda.synchronize()
    for step, tensors in zip(seen.run.steps(), wanted, strict=True):
        for name, tensor in tensors.items():
            assert_statistics(step[name], tensor.cpu().numpy(), name, rel=1e-4)


def memory():
    """It takes at most 64 MB of the device's memory"""

    def peak():
        job = Job().train()
        cuda.reset_peak_memory_stats()
        job.train(2 if IS_REHEARSAL else 20).weights()
        return cuda.max_memory_allocated()

    plain = peak()
    with monitored(ALL_OUTPUTS):
        by_kernel = peak() - plain
    with without_triton(), monitored(ALL_OUTPUTS):
        by_torch = peak() - plain
    assert max(by_kernel, by_torch) <= MAX_BYTES, (by_kernel, by_torch)
    return "" if IS_REHEARSAL else f"{by_kernel / 1e6:.1f} MB; {by_torch / 1e6:.1f} without Triton"


def nan_is_named():
    """A NaN is named by its step and layer, and its batch is saved"""

    class Root(nn.Module):
        shift = 1e3

        def forward(self, x):
            return (x + self.shift).sqrt()

    with monitored(f"capture.keep_batches = true\n{ALL_OUTPUTS}") as seen:
        job = Job(Root()).train(2)
        Root.shift = 0
        job.train().weights()
    [alert] = [alert for alert in seen.run.alerts() if alert.severity == "critical"]
    assert (alert.rule, alert.step, alert.tensor) == ("non_finite", 2, "outputs/1"), alert
    assert (seen.run.evidence(alert)[0]["inputs/0"] == job.batch.cpu().numpy()).all()


def hang():
    """A loop of graphs is no hang, and a stalled device is one although the host spins"""
    rule = f"[rules.hang]\nmin_seconds = {HANG_SECONDS}\nfactor = 1"
    with monitored(NO_REPLAY + rule) as seen:
        job = Job().train(2)
        graph = cuda.CUDAGraph()
        with cuda.stream(cuda.Stream()):
            graph.capture_begin()
            job.batch.neg_()
            graph.capture_end()
        for _ in range(20 * HANG_SECONDS):
            graph.replay()
            time.sleep(0.1)
        stalled_at = time.time()
        stall(3 * HANG_SECONDS)
        done = cuda.Event()
        job.train()
        done.record()
        while not done.query():
            pass
    hangs = [alert for alert in seen.run.alerts() if alert.rule == "hang"]
    assert hangs and all(alert.time > stalled_at and alert.step == 2 for alert in hangs), hangs


def snapshot_no_wait():
    """A snapshot is queued while the device is stalled, and holds the state of that moment"""
    with monitored(NO_REPLAY):
        job = Job().train(2)
        state = adapter._current.loop.keeper.state
        buffer = HostBuffer()
        Snapshot(state).copy_to(buffer)  # which pins its memory
        before = job.weights().clone()
        stall(3)
        stalled = cuda.Event()
        stalled.record()
        snapshot = Snapshot(state)
        snapshot.copy_to(buffer)
        job.model[0].weight.data.fill_(torch.nan)
        assert not stalled.query() and not snapshot.is_checked(), "the training thread has waited"
        cuda.synchronize()
        assert snapshot.non_finite() == []
        snapshot.restore()
        assert torch.equal(job.weights(), before)
        buffer.free()


def roll_back():
    """--roll-back mends a NaN, from a snapshot that the bus has asked for"""
    with monitored("capture.roll_back = true") as seen:
        job, weights = Job(), []
        while not sound_snapshot():
            weights.append(job.weights().clone())
            job.train()
            time.sleep(0.01)
        job.model[0].weight.data[0, 0] = torch.nan
        while not job.weights().isfinite().all():
            job.train()
            time.sleep(0.01)
        restored = job.weights().clone()
        job.train(2).weights()
    [alert] = [alert for alert in seen.run.alerts() if alert.rule == "roll_back"]
    assert alert.evidence["snapshot"] > 0
    assert torch.equal(restored, weights[alert.evidence["snapshot"]])
    first = seen.run.events("snapshot")[0].data
    return (
        "" if IS_REHEARSAL else f"{first['bytes'] / 1e6:.1f} MB in {first['seconds'] * 1e3:.1f} ms"
    )


def recheck():
    """`--recheck` finds a flipped bit, blames no kernel, and waits for no stalled device"""
    linear, calls = torch.nn.functional.linear, itertools.count()

    def flaky(*arguments):
        result = linear(*arguments)
        if next(calls) == 3 * 4:  # a step runs it three times
            result.data.view(torch.int32)[:1, :1].bitwise_xor_(1 << 22)
        return result

    config = f"{NO_REPLAY}capture.recheck = 1\n"
    with monitored(config) as seen, mock.patch.object(torch.nn.functional, "linear", flaky):
        assert_the_host_runs_ahead(Job(nn.GELU()).train(4))
    [found] = [event.data for event in seen.run.events("corruption")]
    assert (found["step"], found["layer"], found["wrong_run"]) == (4, "0", "first"), found
    assert not [note for note in seen.notes if "--recheck" in note], seen.notes


CHECKS = [
    identical,
    numbers,
    numbers_by_torch,
    no_wait,
    no_wait_for_backward,
    graph_capture,
    side_streams,
    memory,
    nan_is_named,
    hang,
    snapshot_no_wait,
    roll_back,
    recheck,
]


def main():
    failures = 0
    for check in CHECKS:
        try:
            detail = check()
            show(check.__doc__, f"passed: {detail}" if detail else "passed")
        except Exception as error:
            traceback.print_exc()
            show(check.__doc__, f"FAILED: {type(error).__name__}")
            failures += 1
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
