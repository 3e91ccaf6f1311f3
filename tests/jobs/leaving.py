"""A rank with no framework that takes some steps, and then leaves in the way that is named."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import smdebug_stream as ss
from smdebug_stream.rank import process


def train(steps=3):
    recorder = process.recorder()
    for _ in range(steps):
        recorder.begin_train()
        recorder.end_step()
        recorder.stop_if_due()
    return recorder


def train_until_stopped():
    train().gate.commit(4, "a test")
    train()


def stopped_in_a_fork():
    worker = multiprocessing.get_context("fork").Process(target=train_until_stopped)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)


def stopped_and_then(action):
    try:
        train_until_stopped()
    except ss.TrainingStopped:
        action()


def next_trial():
    process.close(process.recorder())
    train()


def warned(name):
    """As a scheduler does, it signals the process that it started."""
    got = []
    signal.signal(getattr(signal, name), lambda *_: got.append(name))
    train()
    os.kill(os.getppid(), getattr(signal, name))
    while not got:
        time.sleep(0.02)
    sys.exit(99)


def at_once(status):
    train()
    os._exit(status)


WAYS = {
    "stopped in a fork": stopped_in_a_fork,
    "stopped, own status": lambda: stopped_and_then(lambda: sys.exit(3)),
    "stopped, can't save": lambda: stopped_and_then(Path("/no/such/folder").touch),
    "stopped, os._exit": lambda: stopped_and_then(lambda: os._exit(0)),
    "stopped, next trial": lambda: stopped_and_then(next_trial),
    "SIGURG": lambda: warned("SIGURG"),
    "SIGWINCH": lambda: warned("SIGWINCH"),
    "os._exit(0)": lambda: at_once(0),
    "os._exit(3)": lambda: at_once(3),
}
if __name__ == "__main__":
    WAYS[sys.argv[1]]()
