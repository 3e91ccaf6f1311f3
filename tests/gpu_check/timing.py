"""Times the kernel beside a copy, and two language models with the monitor and without.

Each model is timed with the default settings, and again without the replay, which shows what the
wait for the forward pass costs. Then it gets a NaN, to time the search for its line.
"""

import statistics
import sys
import time

import torch
from probing import make_probe

from benchmarks.language_models import GPT2_SMALL, LLAMA_1B, LanguageModel
from smdebug_stream.rank.step.block import StepBlock
from smdebug_stream.rank.step.budget import TIMED_STEPS

from .device import DEVICE, IS_REHEARSAL, cuda, show_speed, stall
from .monitor import monitored

TENSORS, TENSOR_BYTES, REPEATS = (2, 8192, 1) if IS_REHEARSAL else (64, 16 << 20, 20)
MODELS = {"gpt2": ("GPT-2 small", GPT2_SMALL, 128), "llama": ("Llama 1.1B", LLAMA_1B, 32)}
"""Each has a title, a shape, and the steps to time."""
FULL_BATCH, BAD_SAMPLE = 8, 0
BYTES_A_LLAMA_SAMPLE, BYTES_OF_LLAMA = 7e9, 12e9
"""Rough and generous, to choose a batch that fits."""
WARM_UP_STEPS = 2 if IS_REHEARSAL else 20
"""In which torch and Triton build their kernels, and the budget settles."""


def device_seconds(action):
    action()
    times = []
    for _ in range(REPEATS):
        first, last = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        stall(0 if IS_REHEARSAL else 0.01)  # so that all is queued before any of it runs
        first.record()
        action()
        last.record()
        cuda.synchronize()
        times.append(first.elapsed_time(last) / 1000)
    return statistics.median(times)


def kernel(dtype):
    whole = torch.randn(TENSORS, TENSOR_BYTES // dtype.itemsize, dtype=dtype, device=DEVICE)
    tensors = list(whole)
    target = torch.empty_like(whole)
    probe, recorder = make_probe("device")

    def speed(action):
        return whole.nbytes / device_seconds(action) / 1e9

    def read(hashed):
        block = StepBlock("train", 0, 0, frozenset())
        probe.measure_many(block, range(len(tensors)), tensors, hashed)
        recorder.before_publish[0](block)

    copy = 2 * speed(lambda: target.copy_(whole))  # it reads and writes each byte
    norm = speed(lambda: torch._foreach_norm(tensors))
    plain, hashed = speed(lambda: read(False)), speed(lambda: read(True))
    assert not recorder.notes, recorder.notes
    show_speed(
        f"The kernel, {dtype}",
        f"{plain:,.0f} GB/s, and {hashed:,.0f} with the fingerprint;"
        f" a copy {copy:,.0f}, `_foreach_norm` {norm:,.0f}",
    )


def batch_that_fits(shape):
    if IS_REHEARSAL or not shape.is_llama:
        return FULL_BATCH
    free, _ = cuda.mem_get_info()
    return max(1, min(FULL_BATCH, int((free - BYTES_OF_LLAMA) / BYTES_A_LLAMA_SAMPLE)))


class Trap(torch.nn.Module):
    """Wraps a layer, and makes a NaN of each sample whose factor is negative."""

    def __init__(self, layer, samples):
        super().__init__()
        self.layer = layer
        self.factors = torch.ones(samples, 1, 1, dtype=torch.bfloat16, device=DEVICE)

    def forward(self, *arguments):
        return self.layer(*arguments) * self.factors.sqrt()


def training(name, mode):
    """Weights are bf16. Compiling is by layer, which takes a fraction of the time."""
    title, shape, steps = MODELS[name]
    if IS_REHEARSAL:
        shape = shape._replace(layers=1, width=24, hidden=8, vocabulary=16, length=4)
        shape, steps = shape._replace(heads=2, key_heads=1 if shape.is_llama else 2), 1
    with torch.device(DEVICE):
        model = LanguageModel(shape).bfloat16()
        tokens = torch.randint(shape.vocabulary, (batch_that_fits(shape), shape.length))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if mode == "compiled":
        for layer in model.layers:
            layer.compile(backend="aot_eager" if IS_REHEARSAL else "inductor")

    model.layers[-1] = trap = Trap(model.layers[-1], len(tokens))

    def seconds_a_step(count):
        cuda.synchronize()
        began = time.perf_counter()
        for _ in range(count):
            optimizer.zero_grad()
            model(tokens)["loss"].backward()
            optimizer.step()
        cuda.synchronize()
        return (time.perf_counter() - began) / count

    seconds_a_step(WARM_UP_STEPS)
    halves = [seconds_a_step(max(steps // 2, 1)) for _ in range(2)]
    with monitored("capture.trace_origin = false"):
        seconds_a_step(1 if IS_REHEARSAL else WARM_UP_STEPS)
        without_replay = seconds_a_step(steps)
    with monitored() as seen:
        seconds_a_step(WARM_UP_STEPS)
        watched = seconds_a_step(steps)
        trap.factors[BAD_SAMPLE] = -1
        with_nan = seconds_a_step(1)
    assert len(seen.run.table("steps")) == WARM_UP_STEPS + steps + 1
    [origin] = [event.data for event in seen.run.events("origin")]
    found = origin["operator"], origin["module"], origin["samples"]
    assert found == ("sqrt", f"layers.{len(model.layers) - 1}", [BAD_SAMPLE]), origin
    assert "self.factors.sqrt()" in origin["code"], origin
    assert not [note for note in seen.notes if "Triton" in note], seen.notes
    plain = statistics.mean(halves)
    show_speed(
        f"{title}, {mode}, {len(tokens)} × {shape.length:,}",
        f"{watched / plain:.3f}x of {plain * 1000:.1f} ms,"
        f" and {without_replay / plain:.3f}x without the replay;"
        f" the plain run's halves differ by {abs(halves[0] - halves[1]) / plain:.1%}",
    )
    show_speed("Finding a NaN's line", f"{(with_nan - watched) * 1000:,.0f} ms more than a step")
    show_speed("By its own measure", own_measure(seen.run))


def own_measure(run):
    reports = [step._record.reports[0] for step in run.steps() if step.step >= WARM_UP_STEPS]
    del reports[-1]  # the one with the NaN
    duration = statistics.median(report.duration for report in reports)
    host = statistics.median(report.cost for report in reports)
    # The latest that were timed, since the first round reads every output.
    device = run.table("budget")["device_cost"].drop_null().to_pylist()[-TIMED_STEPS:]
    return (
        f"host {host / duration:.1%}, GPU {statistics.mean(device) / duration:.1%};"
        f" outputs every {reports[-1].outputs_every} steps,"
        f" and weights every {reports[-1].signals.weights_every}"
    )


if __name__ == "__main__":
    if sys.argv[1] == "kernel":
        kernel(torch.float32)
        kernel(torch.bfloat16)
    else:
        training(*sys.argv[1:])
