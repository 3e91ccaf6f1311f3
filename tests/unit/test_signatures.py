"""Each row of the table of errors, on messages as the libraries word them, and on near misses."""

import errno
import os

import pytest

from smdebug_stream.events.endings import signatures
from smdebug_stream.rank.crash.chain import raised_errors

GLOO = "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/"
NCCL = "torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1970, "
TF = "tensorflow.python.framework.errors_impl."
S3 = "botocore.exceptions.ClientError: An error occurred "
MESSAGES = {
    "gpu_fault": [
        "RuntimeError: CUDA error: uncorrectable ECC error encountered\nCompile with ...",
        "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution",
        f"{TF}InternalError: failed to synchronize: CUDA_ERROR_ECC_UNCORRECTABLE",
    ],
    "gpu_memory": [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has",
        "RuntimeError: CUDA error: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        f"{NCCL}unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'",
        f"{TF}ResourceExhaustedError: OOM when allocating tensor with shape[25088,4096] and type"
        " float on /job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc",
        f"{TF}ResourceExhaustedError: failed to allocate memory [Op:AddV2]",
        "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to"
        " allocate 7406166528 bytes.",
    ],
    "host_memory": [
        "RuntimeError: [enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't"
        " allocate memory: you tried to allocate 2880000000000 bytes.",
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 7.28 TiB for an array",
        "MemoryError",
        "OSError: [Errno 12] Cannot allocate memory",
        f"{TF}ResourceExhaustedError: OOM when allocating tensor with shape[1,512,647,3] and type"
        " float on /job:localhost/replica:0/task:0/device:CPU:0 by allocator cpu",
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
        "RuntimeError: unable to write to file </torch_18_2_0>: No space left on device (28)",
        "RuntimeError: DataLoader worker (pid 77) is killed by signal: Bus error. It is possible",
    ],
    "disk_full": [
        "OSError: [Errno 28] No space left on device",
        "OSError: [Errno 27] File too large",
        "OSError: [Errno 122] Disk quota exceeded: 'last.ckpt'",
        f"{TF}ResourceExhaustedError: ckpt/part-0.data.tempstate1; No space left on device",
        "safetensors_rust.SafetensorError: Error while serializing: I/O error: No space left on"
        " device (os error 28)",
    ],
    "loader": [
        "RuntimeError: DataLoader worker (pid 4161) is killed by signal: Segmentation fault. ",
        "RuntimeError: DataLoader worker (pid(s) 4161, 4162) exited unexpectedly",
        "RuntimeError: DataLoader timed out after 5 seconds",
    ],
    "storage": [
        "OSError: [Errno 116] Stale file handle: '/data/a.tar'",
        "OSError: [Errno 5] Input/output error",
        "BrokenPipeError: [Errno 108] Cannot send after transport endpoint shutdown",
        "OSError: [Errno 107] Transport endpoint is not connected: '/mnt/bucket/a'",
        "TimeoutError: [Errno 110] Connection timed out: '/nfs/a.tar'",
        f"{S3}(SlowDown) when calling the GetObject operation (reached max retries: 4): Please",
        "requests.exceptions.HTTPError: 503 Server Error: Service Unavailable for url: http://a/b",
        "huggingface_hub.errors.HfHubHTTPError: Server error '502 Bad Gateway' for url 'http://a'",
        "RuntimeError: [enforce fail at inline_container.cc:672] . unexpected pos 2048 vs 1952",
    ],
    "network": [
        f"{GLOO}pair.cc:534] Connection closed by peer [10.0.0.2]:4141",
        f"{GLOO}pair.cc:525] Read error [10.0.0.2]:4141: Connection reset by peer",
        f"{NCCL}remote process exited or there was a network error\nncclRemoteError: A call failed",
        "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely",
        f"{TF}UnknownError: Horovod has been shut down. This was caused by an exception on one of",
        "ray.exceptions.RayActorError: The actor died unexpectedly before finishing this task.",
        "ConnectionResetError: [Errno 104] Connection reset by peer",
        "requests.exceptions.ConnectionError: HTTPSConnectionPool(host='a', port=443): Max retries",
        'botocore.exceptions.ReadTimeoutError: Read timeout on endpoint URL: "http://a/b"',
    ],
    "hang": [
        f"{GLOO}unbound_buffer.cc:81] Timed out waiting 5000ms for recv operation to complete",
        "torch.distributed.DistBackendError: [Rank 3] Watchdog caught collective operation timeout:"
        " WorkNCCL(SeqNum=4, OpType=BROADCAST, Timeout(ms)=1800000) ran for 1800011 milliseconds",
    ],
    "launch": [
        "ModuleNotFoundError: No module named 'apex'",
        "OSError: libcudnn.so.9: cannot open shared object file: No such file or directory",
        "SyntaxError: invalid syntax",
        "torch.distributed.DistNetworkError: The server socket has failed to listen on any local"
        " network address. port: 29500, useIpv6: false, code: -98, name: EADDRINUSE",
        "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 1/2",
        "torch.AcceleratorError: CUDA error: invalid device ordinal",
    ],
    "preempted": [
        "torch.distributed.elastic.multiprocessing.api.SignalException: Process 7 got signal: 15",
        "SystemExit: 143",
    ],
    "training": [
        "Exception: Current loss scale already at minimum - cannot decrease scale anymore.",
    ],
    "unknown": [
        "RuntimeError: CUDA error: unspecified launch failure",
        "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        "torch.AcceleratorError: CUDA error: Invalid access of peer GPU memory over nvlink or a"
        " hardware error",
        "RuntimeError: Horovod detected that one or more processes exited with non-zero status",
        "SystemExit: 3",
    ],
    "script": [
        "RuntimeError: CUDA error: device-side assert triggered",
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        f"{NCCL}invalid usage\nncclInvalidUsage: This usually reflects invalid usage of NCCL",
        "RuntimeError: Detected mismatch between collectives on ranks. Rank 0 is running",
        "OSError: [Errno 24] Too many open files: 'a.jpg'",
        "RuntimeError: received 0 items of ancdata",
        f"{S3}(403) when calling the HeadObject operation: Forbidden",
        f"{S3}(NoSuchKey) when calling the GetObject operation: The specified key does not exist.",
        "requests.exceptions.HTTPError: 404 Client Error: Not Found for url: http://a/b",
        "FileNotFoundError: [Errno 2] No such file or directory: '/data/a.tar'",
        "PermissionError: [Errno 13] Permission denied: '/data/a.tar'",
        # A user's own words
        "ValueError: unknown class 'ECC': an uncorrectable error in the labels",
        "RuntimeError: this script needs NCCL, and gloo is not supported",
        "AssertionError: the replay buffer is out of memory slots",
        "KeyError: 'timeout'",
        "ValueError: Xid 79 is not a sample's id",
        "RuntimeError: the dataset's split is UNAVAILABLE: choose another",
        "ValueError: CUDA out of memory would follow from this batch size",
        "ValueError: NCCL error: handling must be 'on' or 'off'",
    ],
}
CASES = [(cause, message) for cause, messages in MESSAGES.items() for message in messages]


def of(error):
    return signatures.recognize({"errors": raised_errors(error)})


def chained(*errors):
    """The last error, raised while each one before it was being handled."""
    for earlier, later in zip(errors, errors[1:], strict=False):
        later.__context__ = earlier
    return errors[-1]


def os_error(name):
    return OSError(getattr(errno, name), os.strerror(getattr(errno, name)))


@pytest.mark.parametrize(("cause", "message"), CASES)
def test_a_message_has_its_cause(cause, message):
    assert signatures.recognize({"error": message}).signature.cause == cause


def test_every_row_is_reached_by_a_message():
    reached = {signatures.recognize({"error": message}).signature for _, message in CASES}
    assert reached == {*signatures.SIGNATURES, signatures.SCRIPT}


def test_a_wrapped_error_is_found_and_both_are_shown():
    found = of(chained(os_error("ESTALE"), ValueError("bad shard")))
    assert found.signature.cause == "storage"
    assert found.story == ("OSError: [Errno 116] Stale file handle", "ValueError: bad shard")


def test_a_workers_death_outranks_the_broken_connection_to_it():
    died = RuntimeError("DataLoader worker (pid(s) 7) exited unexpectedly")
    assert of(chained(os_error("ECONNRESET"), died)).signature.cause == "loader"


def test_a_collective_that_fails_in_a_finally_does_not_hide_the_scripts_error():
    found = of(chained(KeyError("label"), RuntimeError("Connection closed by peer [::1]:4")))
    assert (found.signature, found.error) == (signatures.SCRIPT, "KeyError: 'label'")


def test_the_line_that_tells_is_taken_from_a_long_message():
    keras = ValueError("Exception encountered when calling Dense.call().\n\nshapes differ\nmore")
    assert of(keras).error == "ValueError: shapes differ"
    nccl = RuntimeError("NCCL error in: a.cpp:1\nLast error:\nCuda failure 2 'out of memory'")
    assert of(nccl).error == "RuntimeError: Cuda failure 2 'out of memory'"


@pytest.mark.parametrize(
    ("xid", "is_the_cards"), [(79, True), (48, True), (13, False), (31, False)]
)
def test_only_some_xids_are_the_cards(xid, is_the_cards):
    assert bool(signatures.card_faults({"gpus": [{"device": "1", "xids": [xid]}]})) == is_the_cards
