"""Tensors that are hard to measure, and a probe that needs no run."""

import contextlib
import operator

import numpy as np
import torch
from support import assert_statistics, expected_statistics

from smdebug_stream.events import rows as R
from smdebug_stream.pytorch.tensors.reader import TensorReader
from smdebug_stream.rank.kernels import fingerprint as F
from smdebug_stream.rank.kernels import numpy_reducer
from smdebug_stream.rank.step.block import StepBlock


class Notes:
    """As much of a recorder as a probe needs."""

    def __init__(self):
        self.notes = []
        self.before_publish = []

    def note(self, text, kind="unseen"):
        self.notes.append(text)

    def error_guard(self, where):
        return contextlib.nullcontext()


def make_probe(path):
    """The "device" path is the Triton kernel if that can be used, and else torch's operations."""

    class ForcedProbe(TensorReader):
        on_host = () if path == "device" else ("cpu",)

    recorder = Notes()
    return ForcedProbe(recorder), recorder


def rows_of(path, tensors, entries=None, hashed=True, notes=None):
    """What the probe has said is added to `notes`."""
    probe, recorder = make_probe(path)
    block = StepBlock("train", 0, 0, frozenset())
    if path == "numpy":
        block._measure = numpy_reducer.measure
    probe.measure_many(block, entries or range(len(tensors)), tensors, hashed)
    recorder.before_publish[0](block)
    rows, _ = block.finish()
    if notes is not None:
        notes += recorder.notes
    return rows


def defined_fingerprint(tensor):
    """From the definition, in Python's own integers."""
    cells = tensor.detach().cpu().flatten()
    if cells.is_floating_point() and cells.dtype != torch.float64:
        # torch keeps the bits of a float16 NaN, except in the few cells that fill no vector.
        padded = torch.cat([cells, cells.new_zeros(64)])
        words = padded.float().numpy().view("u4")[: len(cells)].tolist()
    else:
        wide = cells if cells.is_floating_point() else cells.long()
        words = [word ^ word >> 32 for word in wide.contiguous().numpy().view("u8").tolist()]
    keys = F.KEYS.tolist()
    total = F.SEED * (len(words) + 1) if words else 0
    for block, start in enumerate(range(0, len(words), F.BLOCK)):
        products = map(operator.mul, words[start : start + F.BLOCK], keys)
        total += sum(products) * pow(F.STRIDE, block, 2**64)
    return total % 2**64


def named(row):
    return {name: row[column] for name, column in {**R.COUNTS, **R.MEASURES}.items()}


def assert_row(row, tensor, hashed=True, label=""):
    want = expected_statistics(tensor.detach().cpu().double().numpy())
    got = named(row)
    for name in (*R.COUNTS, "min", "max"):
        np.testing.assert_equal(got[name], want[name], f"{label} {name}")
    if tensor.element_size() <= 2:  # summed as float32, so a mean near 0 has the error of the rest
        scale = want["l1"] / max(want["count"], 1)
        np.testing.assert_allclose(got["mean"], want.pop("mean"), rtol=1e-5, atol=1e-7 * scale)
    assert_statistics(got, want, label)
    assert R.fingerprints(row) == (defined_fingerprint(tensor) if hashed else 0), label


def samples():
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(*shape, generator=generator)

    broken = normal(9000)
    broken[[0, 5000]] = torch.nan
    broken[7:10] = torch.tensor([torch.inf, -torch.inf, 0])
    return {
        "plain": normal(33, 300),
        "huge": normal(5000) * 1e30,
        "tiny": normal(5000) * 1e-30,
        "large mean": 1e6 + normal(100_000),
        "outlier first": torch.cat([torch.tensor([1e9]), normal(50_000)]),
        "negative": -normal(70).abs() - 1,
        "constant": torch.full((5000,), 0.1),
        "signed zeros": torch.tensor([0.0, -0.0, 1.0]),
        "bf16": normal(5000).bfloat16(),
        "bf16 negative": -normal(5003).abs().bfloat16() - 1e-3,
        "bf16 positive with zeros": normal(5003).relu().bfloat16(),
        "bf16 huge": (normal(5000) * 1e30).bfloat16(),
        "bf16 tiny": (normal(5000) * 1e-30).bfloat16(),
        "bf16 large mean": (100 + normal(50_000)).bfloat16(),
        "bf16 middling mean": (7 + normal(50_000)).bfloat16(),
        "middling mean": 900 + normal(250_000),
        "centred": (centred := normal(50_000)) - centred.mean(),
        "near the largest float": torch.full((5000,), 3e38) * normal(5000).sign(),
        "broken bf16": broken.bfloat16(),
        "fp16": (normal(5000) * 1000).half(),
        "fp8": normal(100).to(torch.float8_e4m3fn),
        "float64 huge": normal(5000).double() * 1e200,
        "float64 tiny": normal(5000).double() * 1e-200,
        "float64 large mean": 1e9 + normal(5000).double() * 1e-1,
        "int64": torch.randint(-(2**40), 2**40, (5000,), generator=generator),
        "uint8": torch.randint(0, 255, (100,), dtype=torch.uint8, generator=generator),
        "bool": normal(100) > 0,
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 4),
        "transposed": normal(70, 90).T,
        "strided": normal(70, 90)[::3, 1::2],
        "expanded": normal(1, 9).expand(50, 9),
        "broken": broken,
        "all nan": torch.full((10,), torch.nan),
        "parameter": torch.nn.Parameter(normal(10)),
    }
