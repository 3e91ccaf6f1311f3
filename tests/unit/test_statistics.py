"""The kernel, its fallback and the device path, each against an independent calculation."""

import hypothesis.extra.numpy as hnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from probing import make_probe, named, rows_of, samples
from support import assert_statistics, expected_statistics
from torch.utils._python_dispatch import TorchDispatchMode

from smdebug_stream.events import rows as R
from smdebug_stream.pytorch.tensors import torch_reader
from smdebug_stream.rank.kernels import best_reducer, numpy_reducer
from smdebug_stream.rank.step.block import StepBlock

PATHS = ("kernel", "numpy", "device")


@pytest.mark.parametrize("path", PATHS)
def test_statistics_agree_with_extended_precision(path):
    cases = samples()
    if path != "device":
        cases["large"] = torch.randn(2_109_497, generator=torch.Generator().manual_seed(0))
    rows = rows_of(path, list(cases.values()))
    for (label, tensor), row in zip(cases.items(), rows, strict=True):
        assert_statistics(named(row), tensor.detach().double().numpy(), label)


def test_the_kernel_is_the_one_in_use():
    assert best_reducer() is not numpy_reducer.measure


def test_all_paths_give_the_same_fingerprints():
    tensors = [tensor for label, tensor in samples().items() if label != "broken bf16"]
    kernel, fallback, on_device = (
        R.fingerprints(rows_of(path, tensors)).tolist() for path in PATHS
    )
    assert kernel == fallback == on_device


@given(st.integers(0, 9999), st.integers(0, 31), st.integers(0, 9999))
def test_a_fingerprint_notices_any_bit_and_any_swap(index, bit, other):
    original = torch.arange(1.0, 10001.0)
    flipped, swapped = original.clone(), original.clone()
    flipped.numpy().view(np.uint32)[index] ^= 1 << bit
    swapped[[index, other]] = swapped[[other, index]]
    same, *changed = R.fingerprints(rows_of("kernel", [original, flipped, swapped]))
    assert changed[0] != same
    assert (changed[1] != same) == (index != other)


@given(st.lists(hnp.arrays(np.float32, st.integers(0, 70)), min_size=1, max_size=5))
def test_calls_of_one_module_merge_like_one_tensor(arrays):
    tensors = [torch.from_numpy(array) for array in arrays]
    [row] = rows_of("kernel", tensors, entries=[7] * len(tensors))
    assert row[R.ENTRY] == 7
    assert_statistics(named(row), np.concatenate(arrays))


@pytest.mark.parametrize("path", PATHS)
def test_sparse_statistics_equal_the_dense_ones(path):
    sparse = torch.sparse_coo_tensor(
        [[1, 1, 4]],
        torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]),
        (9, 2),
        check_invariants=True,
    )
    assert_statistics(named(rows_of(path, [sparse])[0]), sparse.to_dense().numpy())
    assert not sparse.is_coalesced()


def test_tensors_without_memory_are_left_alone():
    freed = torch.ones(100)[10:]
    freed.untyped_storage().resize_(0)
    probe, recorder = make_probe("kernel")
    block = StepBlock("train", 0, 0, frozenset())
    slots = [probe.measure(block, 0, tensor) for tensor in (freed, torch.ones(3, device="meta"))]
    torch.func.vmap(lambda x: slots.append(probe.measure(block, 0, x)) or x)(torch.ones(2, 3))
    assert slots == [None, None, None]
    assert len(recorder.notes) == 2


def test_a_tensor_that_was_read_can_still_be_resized():
    tensor = torch.ones(10)
    rows_of("kernel", [tensor])
    assert tensor.untyped_storage().resizable()


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def device_operations(tensors):
    """Those of a second step, when the buckets and their views exist."""
    probe, recorder = make_probe("device")
    for _ in range(2):
        with Operations() as seen:
            block = StepBlock("train", 0, 0, frozenset())
            probe.measure_many(block, range(len(tensors)), tensors, True)
            recorder.before_publish[0](block)
    return seen.names


def test_the_device_path_reads_nothing_back_before_its_one_copy():
    names = device_operations([torch.randn(300, 300), torch.randn(5).half(), torch.arange(9)])
    reading_back = ("_local_scalar_dense", "nonzero", "masked_select", "equal")
    assert [name for name in names if name.startswith(reading_back)] == []
    assert names[-2:] == ["cat.default", "_to_copy.default"]


def test_device_calls_grow_neither_with_small_tensors_nor_with_a_large_ones_size():
    few = len(device_operations([torch.randn(64) for _ in range(4)]))
    many = len(device_operations([torch.randn(64) for _ in range(100)]))
    assert few == many
    large = torch_reader.LARGEST_SMALL + 1
    assert device_operations([torch.ones(large)]) == device_operations([torch.ones(30 * large)])
    assert len(device_operations([torch.ones(large)])) < few / 2


def test_without_triton_a_large_tensor_gets_less_and_the_run_says_so(monkeypatch):
    monkeypatch.setattr(torch_reader, "WIDENED_CELLS", 100_000)
    monkeypatch.setattr(torch_reader, "MAX_RESULTS", 2)
    values = torch.randn(600, 500, generator=torch.Generator().manual_seed(0)).relu()
    tensors = [values, values.bfloat16().T, values.double(), (values * 50).byte(), values > 0]
    notes = []
    rows = rows_of("device", tensors, notes=notes)
    for tensor, row in zip(tensors, rows, strict=True):
        want = expected_statistics(tensor.double().numpy())
        assert_statistics(named(row), want, tensor.dtype, rel=1e-3)
        exact = ("count", "zero_count", "min", "max")
        assert [named(row)[name] for name in exact] == [want[name] for name in exact]
    assert not R.fingerprints(rows).any()
    assert torch_reader.LEFT_OUT in notes

    for poison, column in [(torch.nan, R.NANS), (torch.inf, R.INFS), (-torch.inf, R.INFS)]:
        values[7, 7] = poison
        [row] = rows_of("device", [values])
        assert row[column] == row[R.NANS] + row[R.INFS] == 1
        assert np.isnan(row[R.MIN : R.L2 + 1]).all()


def test_a_row_that_no_device_filled_is_not_passed_off_as_zeros():
    block = StepBlock("train", 0, 0, frozenset())
    scale, lost = block.awaited_slot(-1), block.awaited_slot(0)
    block.add_same(1, lost)
    block.scaled[scale] = [block.add_array(2, np.ones(3))]
    block.loss = [block.add_array(3, np.ones(1)), block.awaited_slot(3)]
    block.add_array(4, np.ones(3))
    assert block.finish()[0][:, R.ENTRY].tolist() == [4]
