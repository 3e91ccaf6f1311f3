"""Computes a tensor's statistics into a step's block, for any dtype, layout and device.

The tensor is never changed.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ...events import rows as R
from ...rank.kernels import reducer, triton_is_forced
from ...rank.recorder import Recorder
from ...rank.step.block import DISCARD, Block, ImplicitZeros, TensorCopy, Unseen
from ...rank.step.budget import timed_by
from . import streams, triton_reader
from .addresses import PLAIN, TensorAddresses, address_of, columns_of
from .device_statistics import DeviceStatistics
from .dtypes import KNOWN
from .torch_reader import wide_type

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

DeviceItems = list[triton_reader.Item]
"""Tensors that are not in host memory."""


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a structure, each with a suffix such as ":0" or ":logits"."""
    if isinstance(value, torch.Tensor):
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


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor. Any other tensor is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def hold(tensor: torch.Tensor) -> TensorCopy:
    """Copy a whole tensor. A GPU's goes straight to the host, and takes no device memory."""
    if tensor.dtype not in KNOWN:
        raise Unseen(f"Tensors of dtype {dtype_name(tensor)} are not recorded.")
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


def _exporter(on_host: Callable[[], torch.Tensor]) -> Callable[[], R.Array]:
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
        self._device_block: Block | None = None
        """The block whose tensors the devices are reading."""
        self._last_output: tuple[Callable[[], Any], int, Block, int] | None = None
        """A weak reference to it, its version, and the block and slot with its statistics."""
        recorder.before_publish.append(self._start_download)

    def gpu(self) -> int | None:
        """The index of a GPU on which a tensor has been read, if any has."""
        return self._device.gpu

    def uses_a_device(self) -> bool:
        return self._device_block is not None

    def measure(
        self,
        block: Block,
        entry: int,
        tensor: torch.Tensor,
        hashed: bool = False,
        takes_turns: bool = False,
    ) -> int | None:
        """Record a tensor's statistics, and return their slot, or None if it can't be read.

        With `takes_turns`, the budget counts the device's time as that of the rotating outputs.
        """
        address = address_of(tensor)
        if address and self._direct and tensor.is_cpu:
            kind = _KINDS.get(tensor.dtype)
            if kind is not None:
                return block.add(entry, address, tensor.numel(), kind, hashed)
            address = 0
        account = block.account
        stopwatch = account.device_for_outputs if takes_turns else account.device_for_rest
        if address and block is self._device_block and not stopwatch:
            kind, count = _DEVICE_KINDS.get(tensor.dtype), tensor.numel()
            if kind is not None and count and (tensor.is_cuda or tensor.is_cpu):
                slot = block.awaited_slot(entry)
                self._device.add_one(tensor, slot, address, count, kind, hashed)
                return slot
        with timed_by(stopwatch):
            slots = self._measure_each(block, [(entry, tensor)], hashed)
        return slots[0] if slots else None

    def measure_output(
        self, block: Block, entry: int, tensor: torch.Tensor, takes_turns: bool
    ) -> None:
        """Like `measure`, but reuse the previous output's row if this is the same tensor.

        A container such as `nn.Sequential` returns the very tensor that its last layer did.
        """
        if type(tensor) is not torch.Tensor or tensor.is_inference():  # no version to go by
            self.measure(block, entry, tensor, takes_turns=takes_turns)
            return
        version = tensor._version
        if self._last_output is not None:
            last_tensor, last_version, last_block, last_slot = self._last_output
            if last_tensor() is tensor and last_version == version and last_block is block:
                block.add_same(entry, last_slot)
                return
        slot = self.measure(block, entry, tensor, takes_turns=takes_turns)
        if slot is not None and tensor.dim():  # a model may return its loss ahead of its logits
            self._last_output = weakref.ref(tensor), version, block, slot

    def forget_last_output(self) -> None:
        self._last_output = None

    def measure_all(
        self, block: Block, items: Sequence[tuple[int, torch.Tensor]], hashed: bool
    ) -> list[int]:
        """Record each (entry, tensor). Returns the slots of those that could be read."""
        with timed_by(block.account.device_for_rest):
            return self._measure_each(block, items, hashed)

    def measure_many(
        self, block: Block, entries: Sequence[int], tensors: Sequence[torch.Tensor], hashed: bool
    ) -> list[int]:
        """Like `measure_all`, and quicker for hundreds of ordinary tensors."""
        if not tensors:
            return []
        with timed_by(block.account.device_for_rest):
            columns = columns_of(tensors)
            slots = columns and self._measure_columns(block, entries, tensors, columns, hashed)
            if slots:
                return list(slots)
            return self._measure_each(block, list(zip(entries, tensors, strict=True)), hashed)

    def _measure_columns(
        self,
        block: Block,
        entries: Sequence[int],
        tensors: Sequence[torch.Tensor],
        columns: TensorAddresses,
        hashed: bool,
    ) -> range | None:
        """The quick way, if one kernel reads them all."""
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
        self._device.add_columns(tensors, slots, columns, hashed)
        return slots

    def _measure_each(
        self, block: Block, items: Sequence[tuple[int, torch.Tensor]], hashed: bool
    ) -> list[int]:
        slots = []
        device_items: DeviceItems = []
        for entry, tensor in items:
            address = address_of(tensor)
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

    def _switch_device_block(self, block: Block) -> None:
        if self._device_block is not block:
            self._start_download(self._device_block)
            self._device_block = block

    def measure_saved(self, block: Block, entry: int, tensor: torch.Tensor) -> None:
        """Record a value that the script has handed to us, which it may do anywhere."""
        streams.refuse_capture()
        self.measure(block, entry, tensor)

    def keep(self, block: Block, name: str, entry: int, tensor: torch.Tensor) -> None:
        """Copy the whole tensor into the block, if the configuration or an alert wants it."""
        if block.wanted and entry != DISCARD and tensor.dtype in KNOWN and block.wanted(name):
            block.full[name] = hold(tensor)

    def _is_for_kernel(self, ordinary: torch.Tensor) -> bool:
        is_on_device = ordinary.is_cuda or (not self._direct and ordinary.is_cpu)
        return is_on_device and ordinary.dtype in _DEVICE_KINDS and ordinary.numel() > 0

    def _measure_other(
        self, block: Block, entry: int, given: torch.Tensor, hashed: bool, device_items: DeviceItems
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

    def _start_download(self, block: Block | None) -> None:
        if block is not None and block is self._device_block:
            self._device_block = None
            error_guard = self._recorder.error_guard("fetching statistics from a device")
            with error_guard, timed_by(block.account.device_for_rest):
                block.pending[:0] = (
                    self._device.start_download()
                )  # before what builds on those rows


def _without_subclass(tensor: torch.Tensor) -> torch.Tensor:
    """View a subclass as a plain tensor, unless it overrides `__torch_dispatch__`."""
    kind = type(tensor)
    if kind in PLAIN or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach().as_subclass(torch.Tensor)


def _stored_values(sparse: torch.Tensor) -> torch.Tensor:
    detached = sparse.detach()
    return (detached.coalesce() if sparse.is_sparse else detached).values()


def _readable_cells(tensor: torch.Tensor, in_order: bool) -> torch.Tensor:
    """A contiguous tensor of a type that the kernel reads. It is a copy only if it must be."""
    cells = tensor.detach().resolve_neg()
    if not in_order and not cells.is_contiguous():  # a transposed tensor needs no copy
        cells = cells.permute(sorted(range(cells.dim()), key=cells.stride, reverse=True))
    dtype = tensor.dtype if tensor.dtype in _KINDS else wide_type(tensor.dtype)
    return cells.to(dtype).contiguous()


def _unreadable(tensor: torch.Tensor) -> str:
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
