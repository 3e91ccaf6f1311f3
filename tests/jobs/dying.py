"""Processes that die in many ways, with no framework, so that they start quickly.

dying.py launch WAY...    runs one process for each way, one after another, as ranks 0, 1, ...
dying.py WAY              is one such process. With "rank:" before WAY, it first trains.
"""

import argparse
import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

from smdebug_stream.rank.crash import process_file


def wait_for(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def launch(ways):
    """Like torchrun, it doesn't reap at once, so that any kernel still has the exit status."""
    folder = Path(os.environ["SMDEBUG_STREAM_LINK"]).with_name("spool")
    for rank, way in enumerate(ways):
        place = {"RANK": str(rank), "WORLD_SIZE": str(len(ways))}
        worker = subprocess.Popen([sys.executable, __file__, way], env=os.environ | place)
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        wait_for(lambda pid=worker.pid: not any(folder.glob(f"{pid}-*.process")))
        print(f"{way} gave {worker.wait()}", flush=True)


def is_waited_for():
    inode = os.fstat(process_file.state["descriptor"]).st_ino
    locks = Path("/proc/locks").read_text().splitlines()
    return any("->" in lock and f":{inode} " in lock for lock in locks)


def train(out=None):
    from smdebug_stream.rank import process

    recorder = process.recorder(out)
    for _ in range(3):
        recorder.end_step()


def segfault():
    ctypes.string_at(0)  # the line


def abort_in_a_native_thread():
    libc = ctypes.CDLL(None)
    start = libc.pthread_create
    start(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None), time.sleep(100)  # the line


def bus_error():
    signal.raise_signal(signal.SIGBUS)  # the line


def own_faulthandler():
    if not faulthandler.is_enabled():
        faulthandler.enable()
    segfault()


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def terminated():
    os.kill(os.getpid(), signal.SIGTERM)


def forked_child_segfaults():
    if not (child := os.fork()):
        segfault()
    os.waitpid(child, 0)
    killed()


def raises_system_exit():
    raise SystemExit(3)


def missing_module():
    import flash_kernels  # noqa: F401  # the line


def own_excepthook():
    sys.excepthook = lambda *error: None
    raise KeyError("hidden")


def bad_arguments():
    argparse.ArgumentParser().parse_args(["--epochs"])  # the line


def exits_in_except():
    try:
        raise OSError("no such dataset")  # the line
    except OSError:
        os._exit(4)


def survives():
    with contextlib.suppress(SystemExit):
        sys.exit(5)
    try:
        raise KeyError("logged")
    except KeyError:
        sys.excepthook(*sys.exc_info())


def helper_fails():
    subprocess.run([sys.executable, "-c", "import optional_extra"], check=False)


def fail(text):
    raise ValueError(text)


def workers_fail():
    for method in ("fork", "spawn"):
        worker = multiprocessing.get_context(method).Process(target=fail, args=(method,))
        worker.start()
        worker.join()


def huge_error():
    error = None
    for _ in range(10):
        error, cause = RuntimeError("\N{SNOWMAN}" * 5000), error
        error.__cause__ = cause
    raise error


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.argv[1] == "launch":
        launch(sys.argv[2:])
    else:
        kind, _, way = sys.argv[1].rpartition(":")
        if kind:
            train(*sys.argv[2:])
        wait_for(is_waited_for)
        globals()[way]()
