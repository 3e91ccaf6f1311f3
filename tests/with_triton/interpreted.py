"""The Triton kernel under its interpreter, against an independent calculation.

`adapters/test_triton.py` runs this in a process of its own.
"""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from probing import assert_row, make_probe, rows_of, samples

from smdebug_stream.pytorch.tensors import device_statistics, torch_reader
from smdebug_stream.pytorch.tensors.triton_reader import KINDS
from smdebug_stream.rank.kernels import best_reducer, triton_reducer
from smdebug_stream.rank.kernels.fingerprint import BLOCK
from smdebug_stream.rank.step.block import StepBlock


@pytest.fixture
def launches(monkeypatch):
    """The kernel of each launch that has programs. One whose name is in `failing` raises."""

    class Launches(list):
        failing = ()

    seen = Launches()
    interpret = triton_reducer._interpret

    def launch(kernel, programs, *arguments):
        name = kernel.fn.__name__
        if name in seen.failing:
            raise RuntimeError("out of resources")
        if programs:
            seen.append(name)
        interpret(kernel, programs, *arguments)

    monkeypatch.setattr(triton_reducer, "_interpret", launch)
    return seen


def check(tensors, hashed=True):
    """The kernel must have read them all."""
    notes = []
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch_reader.TorchReader, "read")
        rows = rows_of("device", tensors, hashed=hashed, notes=notes)
    assert notes == []
    for number, (tensor, row) in enumerate(zip(tensors, rows, strict=True)):
        assert_row(row, tensor, hashed, f"{number} {tensor.dtype}")


def test_the_hard_samples():
    check(list(samples().values()))


def test_every_bit_pattern_of_the_narrow_types():
    bytes_ = torch.arange(256).repeat(BLOCK // 256 + 1).to(torch.uint8)
    halves = torch.arange(0, 1 << 16, 7).to(torch.int16)
    for dtype in (dtype for dtype in KINDS if dtype.itemsize <= 2 and dtype != torch.bool):
        cells = (bytes_ if dtype.itemsize == 1 else halves).view(dtype)
        finite = cells.view(bytes_.dtype if dtype.itemsize == 1 else halves.dtype)
        check([cells, finite[cells.float().isfinite()].view(dtype)])


@st.composite
def tensors(draw):
    """Of any type, with sizes about a block's edge, at any alignment and in any order."""
    dtype = draw(st.sampled_from(list(KINDS)))
    count = draw(st.sampled_from([1, 2, 30, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK + 600]))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    offset = draw(st.sampled_from([0, 0, 1, 3]))
    values = random.normal(draw(st.sampled_from([0, 1, -50])), 1, count + offset)
    if dtype.is_floating_point:
        values *= draw(st.sampled_from([1, 1e-3, 1e-25, 1e25]))
        special = st.sampled_from([np.nan, np.inf, -np.inf, 0.0, -0.0])
        for value in draw(st.lists(special, max_size=3)):
            values[random.integers(len(values))] = value
        cells = torch.from_numpy(values).to(dtype)
    else:
        cells = torch.from_numpy(values * draw(st.sampled_from([1, 1e4, 1e12]))).long().to(dtype)
    cells = cells[offset:]
    if count % 2 == 0:
        cells = draw(st.sampled_from([cells, cells.view(2, -1).T, cells[::2], cells.expand(2, -1)]))
    return cells


@settings(max_examples=40)
@given(st.lists(tensors(), min_size=1, max_size=3), st.booleans())
def test_any_tensors(tensors, hashed):
    check(tensors, hashed)


def test_strided_tensors_are_read_where_they_lie():
    cube = torch.randn(6, 10, 12, 14)
    channels_last = cube.contiguous(memory_format=torch.channels_last)
    views = [channels_last, cube.permute(3, 1, 0, 2), cube[1:, ::2, :5, 3:].bfloat16()[..., ::3]]
    check(views)
    check(views, hashed=False)


def test_what_is_beyond_the_kernel_goes_to_torch():
    five_ways = torch.randn(3, 3, 3, 3, 3).permute(4, 3, 2, 1, 0)
    odd = [five_ways, torch.arange(9).to(torch.uint16), torch._neg_view(torch.randn(9))]
    for tensor, row in zip(odd, rows_of("device", odd), strict=True):
        assert_row(row, tensor.resolve_neg())


def test_many_tensors_take_one_launch(launches):
    check([torch.randn(size) for size in range(1, 13)])
    assert launches == ["scan_many", "merge"]


def test_a_full_workspace_is_merged_and_used_again(launches, monkeypatch):
    monkeypatch.setattr(triton_reducer, "MAX_TENSORS", 3)
    monkeypatch.setattr(triton_reducer, "MAX_PARTS", 4)
    monkeypatch.setattr(triton_reducer, "MIN_BLOCKS", 1)
    tensors = [torch.randn(2 * BLOCK + 5 + extra) for extra in range(4)]
    for tensor, row in zip(tensors, one_by_one(tensors)[0], strict=True):
        assert_row(row, tensor)
    assert launches == ["scan_one", "merge"] * 4


def test_the_parts_of_any_launch_fit_the_workspace():
    for total in (10**6, 10**8, 10**10, 10**12):
        for tensors in (1, 300, triton_reducer.MAX_TENSORS):
            count = total // tensors + 1
            blocks = triton_reducer._blocks_per_chunk(count * tensors)
            assert tensors * triton_reducer._chunks(count, blocks) <= triton_reducer.MAX_PARTS


def one_by_one(tensors, before=lambda number: None):
    """The rows and the notes. `before` is called ahead of each tensor, and of the block's end."""
    probe, recorder = make_probe("device")
    block = StepBlock("train", 0, 0, frozenset())
    for number, tensor in enumerate(tensors):
        before(number)
        probe.measure(block, number, tensor, hashed=True)
    before(len(tensors))
    recorder.before_publish[0](block)
    return block.finish()[0], recorder.notes


@pytest.mark.parametrize(("kernel", "at"), [("merge", 0), ("scan_one", 0), ("scan_one", 2)])
def test_torch_takes_over_from_a_kernel_that_fails(launches, kernel, at):
    def fail(number):
        launches.failing = [kernel] if number >= at else []

    tensors = [torch.randn(50) for _ in range(4)]
    rows, notes = one_by_one(tensors, fail)
    for tensor, row in zip(tensors, rows, strict=True):
        assert_row(row, tensor)
    assert notes == [device_statistics.NO_TRITON.format("RuntimeError: out of resources")]
    assert launches.count("scan_one") == at


def test_rows_that_could_not_be_merged_are_left_out_and_told_of(launches):
    def fail(number):
        launches.failing = ["merge"] if number else []

    rows, notes = one_by_one([torch.randn(50)], fail)
    assert len(rows) == 0
    assert device_statistics.ROWS_LOST in notes


def test_it_meets_the_contract_for_any_framework():
    assert best_reducer() is triton_reducer.measure
    values = torch.randn(3000)
    block = StepBlock("train", 0, 0, frozenset())
    block.add_array(0, values.numpy(), hashed=True)
    assert_row(block.finish()[0][0], values)
