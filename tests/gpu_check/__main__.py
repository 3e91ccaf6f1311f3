"""Checks and times the monitor on this machine's first GPU, in under 8 minutes.

It needs torch, Triton, NumPy, pyarrow, psutil, msgspec and wrapt, but not the installed package.
The exit status is 1 if a check fails or a part doesn't finish.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 460
PARTS = {
    "checks": ["checks"],
    "kernel": ["timing", "kernel"],
    "gpt2": ["timing", "gpt2", "eager"],
    "llama": ["timing", "llama", "eager"],
    "gpt2-compiled": ["timing", "gpt2", "compiled"],
    "llama-compiled": ["timing", "llama", "compiled"],
}
"""Each has a process of its own, so a crash in one costs no other."""
NOT_NEEDED = "ray boto3 botocore rich plotly numba pynvml tensorboardX prometheus_client".split()
"""A rehearsal hides these, to show that."""
ENTRY_POINTS = "[smdebug_stream.rules]\nbuilt-in = smdebug_stream.operators\n"


def lay_out(site, is_rehearsal):
    """The package, as an installation would have it."""
    package = site / "smdebug_stream"
    package.mkdir()
    for path in [*(ROOT / "smdebug_stream").iterdir(), ROOT / "operators"]:
        (package / path.name).symlink_to(path)
    (site / "benchmarks").symlink_to(ROOT / "benchmarks")
    metadata = site / "smdebug_stream-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: smdebug-stream\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    if is_rehearsal:
        hide = f"import sys; sys.modules.update(dict.fromkeys({NOT_NEEDED}))"
        (site / "sitecustomize.py").write_text(hide)


def variables_for(site, is_rehearsal):
    inherited = [Path(path).resolve() for path in os.getenv("PYTHONPATH", "").split(":") if path]
    ours = ("SMDEBUG_STREAM", "_SMDEBUG_STREAM")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {
        "PYTHONPATH": ":".join(map(str, [site, ROOT / "tests", *inherited])),
        "SMDEBUG_STREAM_HOME": str(site / "home"),
        "TRITON_INTERPRET": str(int(is_rehearsal)),
        "GPU_CHECK_IS_REHEARSAL": str(int(is_rehearsal)),
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # which makes its results repeatable
    }


def run(name, site, variables, deadline):
    """Whether it ended well."""
    module, *arguments = PARTS[name]
    command = [sys.executable, "-u", "-m", f"gpu_check.{module}", *arguments]
    process = subprocess.Popen(command, cwd=site, env=variables, start_new_session=True)
    try:
        status = process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        print(f"| {name} | FAILED: out of time. Run it alone, with ARGS={name} |", flush=True)
        return False
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if status:
        print(f"| {name} | FAILED: exit status {status} |", flush=True)
    return status == 0


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}")
    parser.add_argument(
        "--rehearse", action="store_true", help="on a CPU, with a stand-in and tiny models"
    )
    options = parser.parse_args()
    if unknown := sorted(set(options.parts) - set(PARTS)):
        parser.error(f"no part is called {unknown[0]!r}; choose from {', '.join(PARTS)}")
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        site = Path(folder)
        lay_out(site, options.rehearse)
        variables = variables_for(site, options.rehearse)
        hello = [sys.executable, "-m", "gpu_check.device"]
        if subprocess.run(hello, cwd=site, env=variables).returncode:
            return 2
        print("\n| What | Result |\n|---|---|", flush=True)
        results = [run(name, site, variables, began + SECONDS) for name in options.parts or PARTS]
    print(f"\nIt took {time.monotonic() - began:.0f} s.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
