"""The table of errors that libraries raise, with the cause that each shows and what to try.

The first row that matches any exception of a chain decides, so a wrapped error is still found, and
a cause comes before the errors that it leads to. A row matches a library's whole phrase, never a
word that a user's own message might hold. Each has real messages in tests/unit/test_signatures.py.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

Role = Literal["own", "device", "peer", "timeout", "launcher"]
"""What an error says of where the fault is:

    own        in this process
    device     in this process's use of its GPU, unless NVML reports that the card has failed
    peer       perhaps in another rank, whose connection has closed
    timeout    perhaps in another rank, which has not answered
    launcher   in a worker of this process
"""
_SCRIPTS_OWN = re.compile(r"(Assertion|Attribute|Index|Key|Type|Value)Error: (?![A-Z_]+: )")
"""The text of these may quote any data. XLA raises a ValueError that begins with its status."""


@dataclass(frozen=True, kw_only=True)
class Signature:
    """One kind of error. An exception matches by one of its classes, or by its text."""

    cause: str
    finding: str
    """It follows the rank's name, as in "rank 1 ran out of GPU memory"."""
    advice: str
    source: str
    """Where the error is raised."""
    types: str = ""
    """Names of classes, with spaces between them."""
    text: str = ""
    """A regular expression, searched for in "Type: message"."""
    role: Role = "own"

    def matches(self, types: tuple[str, ...], text: str) -> bool:
        is_of_type = not set(self.types.split()).isdisjoint(types)
        may_match = self.text and not _SCRIPTS_OWN.match(text)
        return is_of_type or bool(may_match and re.search(self.text, text))


GPU_FAULT = Signature(
    cause="gpu_fault",
    finding="had a GPU hardware error",
    advice="Run on other hosts, and have this one's GPUs checked (nvidia-smi -q, dmesg).",
    source="The CUDA runtime's and driver's error strings, through torch, TensorFlow and XLA",
    text=r"(?i:cuda|hip)[^\n]{0,200}uncorrectable (ECC error encountered|NVLink error detected)"
    r"|CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE|cudaError(ECC|Nvlink)Uncorrectable"
    r"|Xid [^\n]*GPU has fallen off the bus|NVMLError_GpuIsLost",
)
SHARED_MEMORY = Signature(
    cause="host_memory",
    finding="ran out of shared memory",
    advice="Enlarge /dev/shm (docker --shm-size), or lower num_workers or prefetch_factor.",
    source="torch: aten/src/ATen/MapAllocator.cpp, torch/csrc/DataLoader.cpp; NCCL: shmutils.cc",
    text=r"unable to (write to file|resize file|allocate shared memory\(shm\) for file) </torch_"
    r"|DataLoader worker \(pid \d+\) is killed by signal: Bus error"
    r"|Error while (creating|attaching to) shared memory segment /dev/shm/nccl"
    r"|No space left on device: '/dev/shm/",
)
HOST_MEMORY = Signature(
    cause="host_memory",
    finding="ran out of host memory",
    advice="Ask for more memory, or use smaller batches or fewer loader workers.",
    source="torch: c10/core/impl/alloc_cpu.cpp; NumPy; TensorFlow's op_kernel.cc; Ray; ENOMEM",
    types="MemoryError _ArrayMemoryError ArrowMemoryError ObjectStoreFullError",
    text=r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    r"|(\] |: |\()Cannot allocate memory|OOM when allocating tensor [^\n]*device:CPU"
    r"|device:CPU:\d+}} failed to allocate memory"
    r"|killed due to the node running low on memory|ray\.exceptions\.OutOfMemoryError"
    r"|(RESOURCE_EXHAUSTED|INTERNAL): [^\n]*Out of memory allocating \d+ bytes",
)
DISK_FULL = Signature(
    cause="disk_full",
    finding="found the disk full",
    advice="Free some space or raise the quota, keep fewer checkpoints, or write elsewhere.",
    source="ENOSPC and EDQUOT, as Python, Rust, Arrow and TensorFlow word them",
    types="OutOfDiskError",
    text=r"No space left on device|Disk quota exceeded|\[Errno (28|122)\]",
)
WRITE_FAILED = Signature(
    cause="storage",
    finding="could not write a file",
    advice="Check the file system, its free space and your quota, and start the job again.",
    source="torch: caffe2/serialize/inline_container.cc, which hides the errno; NumPy's tofile",
    text=r"\] \. unexpected pos \d+ vs \d+|PytorchStreamWriter failed writing"
    r"|basic_ios::clear: iostream error|OSError: \d+ requested and \d+ written",
)
WORKER_DIED = Signature(
    cause="loader",
    finding="lost a data loader's worker",
    advice="Start the job again. If it recurs, check the workers' memory, or try num_workers=0.",
    source="torch: utils/data/dataloader.py, csrc/DataLoader.cpp; concurrent.futures",
    types="BrokenProcessPool",
    text=r"DataLoader worker \(pid[^\n]*\) (is killed by signal|exited unexpectedly)"
    r"|Pin memory thread exited unexpectedly",
)
MISSING_MODULE = Signature(
    cause="launch",
    finding="could not load the code",
    advice="Install what is missing in the job's environment, on every host, or mend that file.",
    source="Python's import system; the dynamic loader",
    types="ImportError SyntaxError",
    text=r"cannot open shared object file|: undefined symbol: |No module named |can't open file '",
)
LAUNCHER = Signature(
    cause="unknown",
    finding="reported that a process of the job failed",
    advice="See that process's own output.",
    source="torch: distributed/elastic, multiprocessing/spawn.py; horovod/runner; Ray Train",
    types="ChildFailedError ProcessRaisedException ProcessExitedException TrainingFailedError",
    text=r"Horovod detected that one or more processes exited|mpirun failed with exit code",
    role="launcher",
)
SCRIPT = Signature(
    cause="script",
    finding="raised an exception",
    advice="Fix the script or its data: starting it again would fail in the same way.",
    source="Any exception that no row matches",
)

SIGNATURES = (
    GPU_FAULT,
    SHARED_MEMORY,
    DISK_FULL,
    Signature(
        cause="disk_full",
        finding="reached the limit on a file's size",
        advice="Raise the limit (ulimit -f), or write smaller files.",
        source="EFBIG",
        text=r"\[Errno 27\] |File too large \(os error 27\)",
    ),
    HOST_MEMORY,
    Signature(
        cause="gpu_memory",
        finding="ran out of GPU memory",
        advice="Use smaller batches, activation checkpointing, or sharding.",
        source="torch: c10/cuda/CUDACachingAllocator.cpp; cuBLAS; cuDNN; NCCL; TensorFlow; XLA",
        types="OutOfMemoryError",
        text=r"(CUDA|HIP|XPU|MPS backend) out of memory\b[. ]|(CUDA|HIP) error: out of memory"
        r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY"
        r"|Cuda failure (2 )?'out of memory'|cudaErrorMemoryAllocation|\[CUDA\]: out of memory"
        r"|OOM when allocating tensor|RESOURCE_EXHAUSTED: [^\n]*([Oo]ut of memory|allocate)"
        r"|ResourceExhaustedError: (?s:.*)(failed to allocate memory|Out of memory while trying)",
    ),
    Signature(
        cause="preempted",
        finding="was ended by a signal",
        advice="Start the job again from its last checkpoint.",
        source="torch: distributed/elastic/multiprocessing/api.py, csrc/DataLoader.cpp; Lightning",
        types="SignalException SIGTERMException",
        text=r"^SystemExit: (143|-15)$|DataLoader worker \(pid \d+\) is killed by signal: Termin",
    ),
    Signature(
        cause="script",
        finding="had too many open files",
        advice="Close the files that it opens, or raise the limit with `ulimit -n`.",
        source="EMFILE; torch: utils/data/dataloader.py; multiprocessing/reduction.py",
        text=r"Too many open files|received 0 items of ancdata",
    ),
    WORKER_DIED,
    Signature(
        cause="loader",
        finding="waited too long for a batch",
        advice="Check the data's storage, or raise the loader's timeout, and start the job again.",
        source="torch: utils/data/dataloader.py",
        text=r"DataLoader timed out after",
    ),
    Signature(
        cause="script",
        finding="ran a GPU kernel that failed",
        advice="Look for an index out of range. CUDA_LAUNCH_BLOCKING=1 gives the exact line.",
        source="The CUDA runtime's and driver's error strings",
        text=r"device-side assert triggered|an illegal (memory access|instruction) was encountered"
        r"|CUDA error: (misaligned address|invalid configuration argument)"
        r"|CUDA_ERROR_(ILLEGAL_ADDRESS|ASSERT|MISALIGNED_ADDRESS)",
        role="device",
    ),
    Signature(
        cause="launch",
        finding="could not use the GPU",
        advice="Check the driver, the framework's build, and the number of ranks for each host.",
        source="torch: cuda/__init__.py, c10/cuda/CUDAFunctions.cpp; the CUDA runtime; NCCL",
        text=r"No CUDA GPUs are available|Found no NVIDIA driver|Torch not compiled with CUDA"
        r"|NVIDIA driver on your system is too old|CUDA driver version is insufficient"
        r"|CUDA error: (invalid device ordinal|no kernel image)|Duplicate GPU detected"
        r"|Distributed package doesn't have \w+ built in",
    ),
    Signature(
        cause="launch",
        finding="found the port in use",
        advice="End the process that has the port, or choose another (--master-port).",
        source="EADDRINUSE; torch: csrc/distributed/c10d/socket.cpp, TCPStoreLibUvBackend.cpp",
        text=r"\] Address already in use|EADDRINUSE|The server socket has failed to (listen|bind)",
    ),
    Signature(
        cause="script",
        finding="called a collective that did not match",
        advice="All ranks must make the same collectives, in the same order, with the same shapes.",
        source="torch: ProcessGroupWrapper.cpp, reducer.cpp; Gloo: tcp/pair.cc; Horovod",
        text=r"Detected mismatch between collectives|op\.preamble\.length <= op\.nbytes"
        r"|Expected to have finished reduction in the prior|Mismatched \w+ tensor shapes",
    ),
    Signature(
        cause="training",
        finding="stopped because training had diverged",
        advice="Go back to a sound checkpoint, and lower the learning rate or use bfloat16.",
        source="DeepSpeed: runtime/fp16/loss_scaler.py; torch: clip_grad.py, anomaly mode",
        text=r"Current loss scale already at minimum|for gradients from `parameters` is non-finite"
        r"|Function '\w+' returned nan values",
    ),
    Signature(
        cause="script",
        finding="was refused access",
        advice="Check the credentials, the certificates and the permissions.",
        source="botocore; requests; huggingface_hub; ssl",
        types="NoCredentialsError GatedRepoError SSLCertVerificationError",
        text=r"An error occurred \((40[13]|AccessDenied|ExpiredToken|InvalidAccessKeyId)\)"
        r"|\b40[13] Client Error|Client error '40[13] |CERTIFICATE_VERIFY_FAILED",
    ),
    Signature(
        cause="storage",
        finding="had a storage error",
        advice="Start the job again. If it recurs, have the file system or the service checked.",
        source="ESTALE, EIO, and Lustre's and FUSE's errnos; botocore; requests; httpx; Arrow",
        text=r"Stale (NFS )?file handle|(Input/output|Remote I/O) error|\[Errno (5|116)\]"
        r"|Cannot send after transport endpoint shutdown|\] Transport endpoint is not connected"
        r"|\[Errno 11[02]\] [\w ]+: '|Please reduce your request rate"
        r"|An error occurred \((50\d|SlowDown|InternalError|ServiceUnavailable|RequestTimeout"
        r"|Throttling\w*)\)|\b(50[0234] Server|429 Client) Error|HTTP Error (50[0234]|429)"
        r"|(Server|Client) error '(50[0234]|429) |AWS Error (SLOW_DOWN|INTERNAL_FAILURE)",
    ),
    WRITE_FAILED,
    Signature(
        cause="launch",
        finding="waited in vain for the other ranks to join",
        advice="Check that every rank starts, the world size, and the rendezvous address and port.",
        source="torch: TCPStore.cpp, socket.cpp, elastic/rendezvous/api.py; JAX's coordinator",
        types="RendezvousTimeoutError",
        text=r"Timed out after \d+ seconds waiting for clients|The client socket has timed out"
        r"|Timed out initializing process group in store based barrier"
        r"|DEADLINE_EXCEEDED: Barrier timed out",
        role="timeout",
    ),
    Signature(
        cause="hang",
        finding="timed out waiting for another rank",
        advice="Start the job again. If it recurs, see what the other ranks were doing.",
        source="torch: ProcessGroupNCCL.cpp, ProcessGroupGloo.cpp, TCPStore.cpp; Gloo's buffers",
        text=r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for"
        r"|failed to pass monitoredBarrier|wait timeout after \d+ms|Wait timeout$"
        r"|(DistStore|Runtime)Error: Socket Timeout",
        role="timeout",
    ),
    Signature(
        cause="script",
        finding="called NCCL wrongly",
        advice="NCCL_DEBUG=WARN says what was wrong with the call.",
        source="torch: csrc/distributed/c10d/NCCLUtils.cpp",
        text=r"ncclInvalid(Usage|Argument)",
    ),
    Signature(
        cause="network",
        finding="lost the connection to another rank",
        advice="Start the job again. If it recurs, check the network between the hosts.",
        source="Gloo: tcp/pair.cc; torch: NCCLUtils.cpp, TCPStore; Horovod; TensorFlow; JAX; Ray",
        types="DistBackendError DistNetworkError DistStoreError HorovodInternalError"
        " RendezvousConnectionError RendezvousClosedError RayActorError WorkerCrashedError"
        " NodeDiedError",
        text=r"Connection closed by (remote )?peer|gloo/transport/|Gloo connectFullMesh failed"
        r"|nccl(Remote|System|Internal)Error|NCCL [Ee]rror( in: | \d+: |: )"
        r"|NCCL communicator was aborted|Horovod has been shut down|Failed to (recv|send), \w+ 0 by"
        r"|^RuntimeError: (Connection reset by peer|Broken pipe)$|Collective ops is aborted by"
        r"|UnavailableError: |Error: UNAVAILABLE: |Gloo [\w-]+ failed",
        role="peer",
    ),
    Signature(
        cause="network",
        finding="lost a network connection",
        advice="Start the job again. If it recurs, check the network and that service.",
        source="The socket errnos; http.client; urllib3; requests; httpx; botocore; aiohttp",
        types="ConnectionResetError ConnectionRefusedError ConnectionAbortedError gaierror"
        " IncompleteRead IncompleteReadError RemoteDisconnected ChunkedEncodingError ReadTimeout"
        " ReadTimeoutError ConnectTimeout ConnectTimeoutError ConnectError RemoteProtocolError"
        " NewConnectionError EndpointConnectionError ConnectionClosedError ResponseStreamingError"
        " ServerDisconnectedError ClientConnectorError ClientPayloadError FSTimeoutError",
        text=r"^([\w.]+\.)?ConnectionError: |\[Errno (10[0-4]|11[0-3]|-3)\] "
        r"|^TimeoutError: (The read operation )?timed out|AWS Error NETWORK_CONNECTION",
    ),
    MISSING_MODULE,
    Signature(
        cause="unknown",
        finding="had a CUDA error",
        advice="The program or the card may be at fault: look for Xid lines in that host's dmesg.",
        source="The CUDA runtime's, cuBLAS's and cuDNN's other error strings",
        text=r"(CUDA|HIP|cuDNN) error: |CU(BLAS|DNN)_STATUS_[A-Z_]+|CUDA_ERROR_[A-Z_]+"
        r"|CUDA unknown error",
        role="device",
    ),
    LAUNCHER,
    Signature(
        cause="unknown",
        finding="exited with a status other than 0",
        advice="See the job's own output.",
        source="sys.exit and os._exit, with no exception in flight",
        text=r"\ASystemExit\b",
    ),
)

CARD_XIDS = {
    48: "double-bit ECC error",
    62: "micro-controller halt",
    64: "failure to retire a page of memory",
    74: "NVLink error",
    79: "fallen off the bus",
    94: "contained ECC error",
    95: "uncontained ECC error",
    119: "GSP timeout",
    120: "GSP error",
    140: "unrecovered ECC error",
    143: "initialization error",
    158: "fatal timeout",
}
"""The codes of NVIDIA's Xid catalogue that show a fault of the card. Those that a program can
cause, such as 13, 31, 43 and 45, and those that only inform, such as 63 and 92, are left out."""

_WRAPPERS = frozenset(("RuntimeError", "OSError", "OpError", "SystemExit"))
"""The classes that a library raises its own communication errors from."""
_PASSING_ON = re.compile(
    r"SystemExit\b|(Unknown|Internal|InvalidArgument)Error$"
    r"|[\w.()]+: .?(Caught \w+ in |-- Process \d+ terminated with|ray::)"
)
"""An exception that says no more than that the one before it was raised."""
_HEADING = re.compile(r"Exception encountered when calling|Graph execution error|\d+ root error")


class Recognized(NamedTuple):
    """The row that a failure's exceptions match."""

    signature: Signature
    error: str
    """The exception that matched, on one line."""
    story: tuple[str, ...]
    """That one, with the first or the last of its chain, in the order in which they were raised."""


def recognize(failure: Mapping[str, Any]) -> Recognized:
    """Look up the exceptions of a `Failure`. A run of an earlier release has only the last one."""
    chain = [
        (tuple(each.get("types", ())), _with_its_type(each)) for each in failure.get("errors", ())
    ]
    error = str(failure.get("error", ""))
    return _recognize(tuple(chain) or (((error.partition(":")[0].rpartition(".")[2],), error),))


def card_faults(failure: Mapping[str, Any]) -> list[str]:
    """What NVML reported that shows a fault of one of the process's GPUs, in words."""
    found = []
    for gpu in failure.get("gpus", ()):
        xids = dict.fromkeys(xid for xid in gpu.get("xids", ()) if xid in CARD_XIDS)
        faults = [f"Xid {xid} ({CARD_XIDS[xid]})" for xid in xids]
        if errors := gpu.get("uncorrected_ecc"):
            faults.append(f"{errors} uncorrected ECC error{'s' * (errors > 1)}")
        if faults:
            found.append(f"GPU {gpu.get('device', '?')} reported {', '.join(faults)}")
    return found


def _with_its_type(error: Mapping[str, Any]) -> str:
    name, text = next(iter(error.get("types", ())), ""), str(error.get("text", ""))
    has_it = text.partition(":")[0].rpartition(".")[2] == name
    return text if has_it or not name else f"{name}: {text}".removesuffix(": ")


@lru_cache(maxsize=256)
def _recognize(chain: tuple[tuple[tuple[str, ...], str], ...]) -> Recognized:
    """`chain` holds each exception's classes and text, the last to be raised first."""
    while len(chain) > 1 and _PASSING_ON.match(chain[0][1]):
        chain = chain[1:]
    root_types, root = chain[-1]
    last = _key_line(chain[0][1])
    for signature in SIGNATURES:
        for types, text in reversed(chain):
            if not signature.matches(types, text):
                continue
            # A collective in a `finally` or an `except` fails after the script's own error.
            is_later = text is not root and _WRAPPERS.isdisjoint(root_types)
            if signature.role in ("peer", "timeout") and is_later:
                return _recognize(chain[-1:])
            error = _key_line(text, signature.text)
            return Recognized(signature, error, (error,) if text is chain[0][1] else (error, last))
    return Recognized(SCRIPT, last, tuple(dict.fromkeys([_key_line(root), last])))


def _key_line(text: str, pattern: str = "") -> str:
    """An error's type, with the line of its message that matches, or else the first that tells."""
    name, _, message = text.partition(": ")
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    matching = (line for line in lines if pattern and re.search(pattern, line))
    telling = (line for line in lines if not _HEADING.match(line))
    line = next(matching, None) or next(telling, None) or "".join(lines[:1])
    return f"{name}: {line}" if line else name.partition("\n")[0]
