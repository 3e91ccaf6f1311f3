"""The evidence about a process that failed: the data of its `exit` or `crash` event.

A rank's end is an `exit` event. A process that fails without being a rank, such as a launcher or a
script that has not begun to train, gives a `crash` event. Every field may be absent: the process
could not tell, or an earlier release stored the run.
"""

from __future__ import annotations

from typing import TypedDict


class RaisedError(TypedDict, total=False):
    """One exception of a chain."""

    types: list[str]
    """The names of its class and of that class's bases, the most specific first."""
    text: str
    errno: str
    """As in "ENOSPC"."""
    filename: str


class InputShape(TypedDict):
    """The shape of a model's input in the failed step, beside its shape in most steps before."""

    name: str
    shape: list[int]
    usual: list[int] | None


class BadSample(TypedDict, total=False):
    """A label or token that is out of range."""

    tensor: str
    """What it is to the user, as in "target" or "inputs/input_ids"."""
    sample: int
    value: int
    """Only if the error quotes it, or the user lets batches be stored."""
    limit: int
    """The number of classes, or of rows in the embedding."""
    item: int
    """The sample's index in the dataset."""


class DiskSpace(TypedDict, total=False):
    """A file that was being written, and the room on its file system."""

    path: str
    free: int
    total: int
    free_inodes: int


class GpuErrors(TypedDict, total=False):
    """What NVML reported of a card while the process ran."""

    device: str
    xids: list[int]
    uncorrected_ecc: int


class ChildExit(TypedDict, total=False):
    """How a launcher says that one of its workers ended."""

    rank: int
    pid: int
    status: int
    """Negative for a signal."""


class Failure(TypedDict, total=False):
    """Why a process ended, and what it was doing."""

    how: str
    host: str
    pid: int
    phase: str
    error: str
    """The exception's type and text, as a traceback ends."""
    errors: list[RaisedError]
    """That exception, and then those that led to it."""
    stack: list[str]
    """The outermost frame first."""
    line: str
    """The innermost frame that is the user's own code."""
    layer: str
    """The module that was running, or whose weight the optimizer was updating."""
    last_gradient: str
    """In a backward pass, where no layer is known to be running: the last weight to get one."""
    mode: str
    """Such as "eval", if the model was not training."""
    inputs: list[InputShape]
    sample: BadSample
    disk: DiskSpace
    shared_memory: DiskSpace
    signal: str
    """The signal that killed it, as in "SIGSEGV"."""
    status: int
    """Its exit status, where no exception or exit event of its own says more."""
    native_thread: bool
    """The thread that crashed is not Python's. `stack` is then that of the training thread."""
    helper: bool
    """It is a subprocess with no rank of its own, or it only passed on its worker's status."""
    actor: str
    """Its role, if it is a Ray actor that is no rank. Its driver may have ended it on purpose."""
    oom_killed: bool
    """Whether the kernel's OOM killer ended a process of the job just then. Absent if unknown."""
    gpus: list[GpuErrors]
    children: list[ChildExit]
    """Only a launcher has these."""
