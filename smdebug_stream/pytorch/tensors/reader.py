"""Computes a tensor's statistics into a step's block, for any dtype, layout and device.

The tensor is never changed. An ordinary one is read in place, through its address. That is quick,
and `.numpy()` would bar FSDP from ever resizing the storage.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from itertools import islice
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ...events import rows as R
from ...rank.kernels import reducer, triton_is_forced
from ...rank.recorder import Recorder
from ...rank.step.block import DISCARD, ImplicitZeros, NotRecordable, StepBlock, TensorCopy
from ...rank.step.budget import Turn, timed_by
from . import streams, triton_reader
from .device_statistics import DeviceStatistics
from .dtypes import KNOWN, PLAIN, dtype_name, dtype_of
from .torch_reader import wide_type
from .triton_reader import Item, TensorAddresses

MAX_LEAVES = 32
"""How many members are read of each list, mapping or dataclass in arguments or results."""
MAX_DEPTH = 4

_KINDS = {
    torch.float32: reducer.FLOAT32,
    torch.bfloat16: reducer.BFLOAT16,
    torch.float64: reducer.FLOAT64,
    torch.int64: reducer.INT64,
}
_DEVICE_KINDS = triton_reader.KINDS
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_WIDEST_CELL = 8
_PAST_ANY_OFFSET = 1 << 40
_is_nested = attrgetter("is_nested")


def leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """The tensors in a structure, each with a suffix such as ":0" or ":logits"."""
    if isinstance(value, Tensor):
        yield path, value
    elif depth < MAX_DEPTH:
        for key, item in islice(_members(value), MAX_LEAVES):
            yield from leaves(item, f"{path}:{key}", depth + 1)


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list):
        return enumerate(value)
    if is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name, None)) for field in fields(value))
    return ()


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor. Any other tensor is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def copy_tensor(tensor: Tensor) -> TensorCopy:
    """Copy a whole tensor. A GPU's goes straight to the host, and takes no device memory."""
    if tensor.dtype not in KNOWN:
        raise NotRecordable(f"Tensors of dtype {dtype_name(tensor)} are not recorded.")
    source = local(tensor).detach()
    is_dense = source.layout == torch.strided
    nbytes = source.numel() * source.element_size()
    if (gpu := streams.gpu_of(source)) is not None:
        streams.refuse_capture()
        stream = streams.current(gpu)
        download = streams.Download(source if is_dense else source.to_dense(), stream)
        return TensorCopy(_exporter(download.result), dtype_name(tensor), nbytes, download.ready)
    copy = source.clone() if is_dense else source.to_dense()
    return TensorCopy(_exporter(copy.cpu), dtype_name(tensor), nbytes)


def _exporter(on_host: Callable[[], Tensor]) -> Callable[[], R.Array]:
    def export() -> R.Array:
        host = on_host().resolve_conj()
        if host.dtype.is_floating_point and host.dtype not in _NUMPY_FLOATS:
            host = host.float()
        return host.numpy()

    return export


class TensorReader:
    """Picks the kernel for each tensor, and has it write one row of statistics to the block.

    A CPU tensor is read at once. A GPU tensor's row is filled in after the block has ended.
    """

    on_host: tuple[str, ...] = ("cpu",)
    """The device types whose memory is read directly."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        if triton_is_forced():
            self.on_host = ()
        self._direct = "cpu" in self.on_host
        self._device = DeviceStatistics(recorder.note)
        self._device_block: StepBlock | None = None
        """The block whose tensors the devices are reading."""
        recorder.before_publish.append(self._start_download)

    def gpu(self) -> int | None:
        """The index of a GPU on which a tensor has been read, if any has."""
        return self._device.gpu

    def uses_a_device(self) -> bool:
        return self._device_block is not None

    def measure(
        self,
        block: StepBlock,
        entry: int,
        tensor: Tensor,
        hashed: bool = False,
        turn: Turn | None = None,
    ) -> int | None:
        """Record a tensor's statistics, and return their slot, or None if it can't be read.

        If it is read in its `turn`, the budget counts the device's time as that rotation's.
        """
        address = _address_of(tensor)
        if address and self._direct and tensor.is_cpu:
            kind = _KINDS.get(tensor.dtype)
            if kind is not None:
                return block.add(entry, address, tensor.numel(), kind, hashed)
            address = 0
        stopwatch = turn.device if turn else block.account.device_for_rest
        if address and block is self._device_block and not stopwatch:
            kind, count = _DEVICE_KINDS.get(tensor.dtype), tensor.numel()
            if kind is not None and count and (tensor.is_cuda or tensor.is_cpu):
                slot = block.awaited_slot(entry)
                self._device.add_one(tensor, slot, address, count, kind, hashed)
                return slot
        with timed_by(stopwatch):
            slots = self._measure_each(block, [(entry, tensor)], hashed)
        return slots[0] if slots else None

    def measure_many(
        self,
        block: StepBlock,
        entries: Sequence[int],
        tensors: Sequence[Tensor],
        hashed: bool = False,
        turn: Turn | None = None,
    ) -> list[int]:
        """Record several tensors, in one launch if possible. Returns the slots of those read."""
        if not tensors:
            return []
        with timed_by(turn.device if turn else block.account.device_for_rest):
            columns = _columns_of(tensors)
            slots = columns and self._measure_columns(block, entries, tensors, columns, hashed)
            if slots:
                return list(slots)
            return self._measure_each(block, zip(entries, tensors, strict=True), hashed)

    def _measure_columns(
        self,
        block: StepBlock,
        entries: Sequence[int],
        tensors: Sequence[Tensor],
        columns: TensorAddresses,
        hashed: bool,
    ) -> range | None:
        """Record ordinary tensors with few Python calls. None unless one kernel reads them all."""
        first = tensors[0]
        dtypes = set(columns.dtypes)
        if first.is_cpu and self._direct:
            if not dtypes <= _KINDS.keys():
                return None
            kinds = map(_KINDS.__getitem__, columns.dtypes)
            cells = zip(columns.addresses, columns.counts, kinds, strict=True)
            return block.add_all(entries, cells, hashed)
        if not (first.is_cuda or first.is_cpu) or not dtypes <= _DEVICE_KINDS.keys():
            return None
        slots = block.slots(entries)
        block.awaited += slots
        self._switch_device_block(block)
        self._device.add_on_device(columns.device, tensors, slots, hashed, columns)
        return slots

    def _measure_each(
        self, block: StepBlock, items: Iterable[tuple[int, Tensor]], hashed: bool
    ) -> list[int]:
        slots = []
        device_items: list[Item] = []
        for entry, tensor in items:
            address = _address_of(tensor)
            if address and self._direct and tensor.is_cpu and tensor.dtype in _KINDS:
                kind = _KINDS[tensor.dtype]
                slots.append(block.add(entry, address, tensor.numel(), kind, hashed))
            elif address and self._is_for_kernel(tensor):
                slots.append(block.awaited_slot(entry))
                device_items.append((tensor, slots[-1]))
            else:
                slot = self._measure_other(block, entry, tensor, hashed, device_items)
                if slot is not None:
                    slots.append(slot)
        if device_items:
            self._switch_device_block(block)
            self._device.add(device_items, hashed)
        return slots

    def _switch_device_block(self, block: StepBlock) -> None:
        if self._device_block is not block:
            self._start_download(self._device_block)
            self._device_block = block

    def measure_saved(self, block: StepBlock, entry: int, tensor: Tensor) -> None:
        """Record a value that the script has handed to us, which it may do anywhere."""
        streams.refuse_capture()
        self.measure(block, entry, tensor)

    def is_wanted(self, block: StepBlock, entry: int) -> bool:
        """Whether the configuration or an alert wants the whole of this tensor."""
        if block.wanted is None or entry == DISCARD:
            return False
        return block.wanted(self._recorder.names.catalog[entry].name)

    def keep(self, block: StepBlock, entry: int, tensor: Tensor) -> None:
        """Copy the whole tensor into the block, if it is wanted."""
        if block.wanted and tensor.dtype in KNOWN and self.is_wanted(block, entry):
            block.full[self._recorder.names.catalog[entry].name] = copy_tensor(tensor)

    def _is_for_kernel(self, ordinary: Tensor) -> bool:
        is_on_device = ordinary.is_cuda or (not self._direct and ordinary.is_cpu)
        return is_on_device and ordinary.dtype in _DEVICE_KINDS and ordinary.numel() > 0

    def _measure_other(
        self, block: StepBlock, entry: int, given: Tensor, hashed: bool, device_items: list[Item]
    ) -> int | None:
        if is_lazy(given):
            return None
        tensor = local(given)
        if type(tensor).__name__ == "AsyncCollectiveTensor":
            in_flight: Any = tensor
            if not in_flight.completed:  # to wait for it would hold up what the script overlaps
                return None
            tensor = in_flight.elem
        tensor = _without_subclass(tensor)
        if what := _unreadable(tensor):
            self._recorder.note(f"{what} are not recorded.")
            return None
        unstored = 0
        if tensor.layout != torch.strided:
            stored = _stored_values(tensor)
            unstored = tensor.numel() - stored.numel()
            tensor = stored
            hashed = False
        elif tensor.numel() and not tensor.untyped_storage().nbytes():  # freed by FSDP
            return None
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.detach().resolve_conj())

        if not tensor.numel():
            slot = block.add(entry, 0, 0, reducer.FLOAT32)
        elif tensor.device.type in self.on_host:
            cells = _readable_cells(tensor, in_order=hashed)
            if not cells.data_ptr():
                return None
            slot = block.add(entry, cells.data_ptr(), cells.numel(), _KINDS[cells.dtype], hashed)
        else:
            slot = block.awaited_slot(entry)
            device_items.append((tensor, slot))
        if unstored:
            block.pending.append(ImplicitZeros(slot, unstored))
        return slot

    def download_early(self, block: StepBlock) -> None:
        """Begin to copy the rows so far to the host, for `StepBlock.take_early_rows`."""
        if block is self._device_block:
            with timed_by(block.account.device_for_rest):
                downloads = self._device.start_download()
            block.pending[:0] = downloads
            block.early += downloads

    def _start_download(self, block: StepBlock | None) -> None:
        if block is not None and block is self._device_block:
            self._device_block = None
            error_guard = self._recorder.error_guard("fetching statistics from a device")
            with error_guard, timed_by(block.account.device_for_rest):
                # These come first, since the block's other pending work builds on their rows.
                block.pending[:0] = self._device.start_download()


def _address_of(tensor: Tensor) -> int:
    """The address of a plain, contiguous tensor's data, on any device. It is 0 for any other."""
    try:
        if type(tensor) not in PLAIN or not tensor.is_contiguous():
            return 0
        address = tensor.data_ptr()
        is_freed = address <= tensor.storage_offset() * _WIDEST_CELL  # such storage starts at 0
        return 0 if is_freed or tensor.is_neg() or tensor.is_nested else address
    except RuntimeError:  # sparse, or a wrapper with no storage
        return 0


def _columns_of(tensors: Sequence[Tensor]) -> TensorAddresses | None:
    """Describe many tensors with no Python loop, for speed. None unless all are ordinary."""
    try:
        if not PLAIN.issuperset(map(type, tensors)) or not all(map(Tensor.is_contiguous, tensors)):
            return None
        addresses = list(map(Tensor.data_ptr, tensors))
        is_one_freed = min(addresses) < _PAST_ANY_OFFSET and not all(map(_address_of, tensors))
    except RuntimeError:
        return None
    if is_one_freed or any(map(Tensor.is_neg, tensors)) or any(map(_is_nested, tensors)):
        return None
    counts = tuple(map(Tensor.numel, tensors))
    device, *others = set(map(Tensor.get_device, tensors))
    if others or not all(counts):
        return None
    return TensorAddresses(device, addresses, counts, list(map(dtype_of, tensors)))


def _without_subclass(tensor: Tensor) -> Tensor:
    """View a subclass as a plain tensor, unless it overrides `__torch_dispatch__`."""
    kind = type(tensor)
    if kind in PLAIN or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach().as_subclass(Tensor)


def _stored_values(sparse: Tensor) -> Tensor:
    detached = sparse.detach()
    return (detached.coalesce() if sparse.is_sparse else detached).values()


def _readable_cells(tensor: Tensor, in_order: bool) -> Tensor:
    """A contiguous tensor of a type that the kernel reads. It is a copy only if it must be."""
    cells = tensor.detach().resolve_neg()
    if not in_order and not cells.is_contiguous():  # a transposed tensor needs no copy
        cells = cells.permute(sorted(range(cells.dim()), key=cells.stride, reverse=True))
    dtype = tensor.dtype if tensor.dtype in _KINDS else wide_type(tensor.dtype)
    return cells.to(dtype).contiguous()


def _unreadable(tensor: Tensor) -> str:
    """What kind of tensor this is, if it is one that can't be read."""
    if type(tensor) not in PLAIN:
        return f"Tensors of type {type(tensor).__name__}"
    if tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn:
        return "Nested, quantized and MKL-DNN tensors"
    if tensor.dtype not in KNOWN:
        return f"Tensors of dtype {dtype_name(tensor)}"
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "Tensors inside torch.func transforms"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"Tensors on {tensor.device.type} devices"
    if tensor.is_cuda and tensor.is_sparse and not tensor.is_coalesced():
        return "Sparse gradients on a GPU, which can't be read without waiting for it,"
    return ""
