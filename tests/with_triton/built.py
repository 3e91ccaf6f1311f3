"""The Triton kernel, built for GPUs that aren't here, by the call that builds it in a job.

`adapters/test_triton.py` runs this in a process of its own.
"""

import re
from types import SimpleNamespace

import pytest
import triton
from triton.backends.compiler import GPUTarget

from smdebug_stream.rank.kernels import load_triton, reducer
from smdebug_stream.rank.kernels.triton_kernels import merge, scan_many, scan_one
from smdebug_stream.rank.kernels.triton_reducer import ALIGNED, STRIDED, UNALIGNED, build, launcher

SCANS = {
    80: [
        (scan_one, reducer.FLOAT32, False, ALIGNED),
        (scan_many, reducer.FLOAT8_E4M3, True, ALIGNED),
        (scan_one, reducer.INT64, True, UNALIGNED),
    ],
    90: [
        (scan_one, reducer.BFLOAT16, False, ALIGNED),
        (scan_many, reducer.FLOAT32, True, ALIGNED),
        (scan_many, reducer.UINT8, True, STRIDED),
    ],
    100: [
        (scan_many, reducer.BFLOAT16, True, ALIGNED),
        (scan_one, reducer.FLOAT16, False, ALIGNED),
    ],
}
"""A build takes a second or more, so the kinds of cell are shared out among the architectures."""
LOAD_OF_16_BYTES = re.compile(r"ld\.global\S*\.(v4\.b32|v2\.b64)")


@pytest.fixture(params=SCANS, ids="sm_{}".format)
def architecture(request):
    """Triton is told that such a device is the current one."""
    number = request.param
    if number == 100 and triton.__version__.startswith("3.2."):
        pytest.skip("this Triton is older than such GPUs")
    driver = SimpleNamespace(
        get_current_device=lambda: number,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", number, 32),
    )
    triton.runtime.driver.set_active(driver)
    return number


def ptx_of(kernel, integers, constants, architecture):
    built = build(kernel, integers, constants)
    ptx = built.asm["ptx"]
    assert built.asm["cubin"] and f".target sm_{architecture}" in ptx
    assert not re.search(r"\b(atom|red)\.", ptx), "a result would depend on scheduling"
    # One build serves all launches, so no integer may be narrowed, or taken for a constant.
    assert list(built.src.signature.values())[: len(integers)] == ["i64"] * len(integers)
    arguments = re.search(r"tt\.func public .*", built.asm["ttir"])[0]
    assert "divisibility" not in arguments
    return ptx


def test_scans_build_and_load_16_bytes_at_a_time(architecture):
    for kernel, *constants in SCANS[architecture]:
        ptx = ptx_of(kernel, (16, 16, 16, 1, 8, 0, 0), constants, architecture)
        if constants[-1] == ALIGNED:
            assert loads_cells_by_vector(ptx), constants
        else:
            assert not LOAD_OF_16_BYTES.search(ptx), "it would fault on such an address"


def loads_cells_by_vector(ptx):
    """In a loop, and so not just the fingerprint's keys."""
    loops = re.finditer(r"^(\$L__BB\w+):(?=(.*?)bra(?:\.uni)?\s+\1;)", ptx, re.M | re.S)
    bodies = [loop[2] for loop in loops if "Loop Header" in loop[2].partition("\n\t")[0]]
    return any(LOAD_OF_16_BYTES.search(body) for body in bodies)


def test_the_merge_builds(architecture):
    ptx_of(merge, (16, 1), (), architecture)


def test_a_launch_passes_what_tritons_own_call_passes(architecture):
    kernel, *constants = SCANS[architecture][0]
    integers = 16, 16, 16, 1, 8, 0, 0
    built = build(kernel, integers, constants)
    calls = []
    built.module = object()  # as if it were loaded on the device
    own = "_run" if isinstance(getattr(type(built), "run", None), property) else "run"
    setattr(built, own, lambda *arguments: calls.append(arguments))
    kernel[(3,)](*integers, *constants)
    launcher(architecture, 0)(kernel, 3, integers, tuple(constants))
    tritons, ours = (call[:4] + call[9:] for call in calls)  # grid, stream, and the arguments
    assert ours == tritons and ours[4:11] == integers


def test_a_built_kernel_is_never_given_host_memory():
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        load_triton(for_host_memory=True)
