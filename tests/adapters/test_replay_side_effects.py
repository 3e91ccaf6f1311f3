"""What a `forward` does outside its module happens once a step, though a step is replayed."""

import collections
import contextlib
import cProfile
import csv
import functools
import logging
import os
import pickle
import queue
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from support import alarms
from torch import nn

from smdebug_stream.pytorch import Hook
from smdebug_stream.pytorch.replay import side_effects
from smdebug_stream.pytorch.replay.rerun import CallContext, ModuleCall, deadline_from_now, replay

FILE, NETWORK = "was given up before it wrote a file", "was given up before it used the network"
PROCESS = "was given up before it started or signalled a process"
THREAD = "was given up before it gave work to another thread"


class Net(nn.Linear):
    def __init__(self, act):
        super().__init__(2, 2)
        self.act = act

    def forward(self, x):
        self.act()
        return super().forward(x).mul(0).log()


def replayed(act):
    model = Net(act)
    call = ModuleCall(
        module=lambda: model,
        path="",
        args=(torch.ones(2, 2),),
        context=CallContext.now(None, False),
        caller=("", 0),
        batch=2,
        first_sample=0,
    )
    return replay(call, False, deadline_from_now() + 600)


def append_to(path):
    with open(path, "a") as file:
        file.write("x")


def test_a_file_gets_one_line_a_step_and_the_alert_names_the_layer(bus, tmp_path):
    running = bus()
    with running.as_rank(), Hook():
        model = nn.Sequential(nn.Identity(), Net(functools.partial(append_to, tmp_path / "log")))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(10):
            model(torch.ones(2, 2)).sum().backward()
            optimizer.step()
    [alert] = alarms(running.finish())
    assert (tmp_path / "log").read_text() == "x" * 10
    assert alert.tensor == "outputs/1" and f"the replay {FILE}" in alert.message


def test_no_file_is_written_or_removed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logger = logging.Logger("job")
    with open("text", "w") as text, open("bytes", "wb") as binary:
        logger.addHandler(logging.StreamHandler(text))
        rows, database = csv.writer(text), sqlite3.connect("rows")

        def persistently():
            with contextlib.suppress(BaseException):
                text.write("x")
            text.write("x")

        def quietly():
            with contextlib.suppress(BaseException):
                text.write("x")

        ways = [
            lambda: text.write("x"),
            lambda: print("x", file=text),
            lambda: logger.error("x"),
            lambda: rows.writerow("x"),
            lambda: pickle.dump(1, binary),
            lambda: np.ones(1).tofile(binary),
            lambda: os.write(binary.fileno(), b"x"),
            lambda: database.execute("create table made (x)"),
            lambda: torch.save(torch.ones(1), "new"),
            lambda: np.save("new", 1),
            lambda: os.mkdir("new"),
            lambda: os.remove("text"),
            persistently,
            quietly,
        ]
        assert [replayed(way).problem for way in ways] == [FILE] * len(ways)
        database.close()
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes == {"text": 0, "bytes": 0, "rows": 0}


def test_nothing_is_sent_and_no_process_or_thread_gets_work(tmp_path):
    jobs = queue.Queue()
    near, far = socket.socketpair()
    with near, far, socket.create_server(("127.0.0.1", 0)) as server:
        assert replayed(lambda: near.sendall(b"x")).problem == NETWORK
        assert replayed(lambda: socket.create_connection(server.getsockname())).problem == NETWORK
        near.sendall(b"y")
        assert far.recv(2) == b"y"
    assert replayed(lambda: subprocess.run(["touch", tmp_path / "new"])).problem == PROCESS
    assert replayed(lambda: os.system(f"touch {tmp_path}/new")).problem == PROCESS
    assert replayed(lambda: jobs.put(1)).problem == THREAD
    assert replayed(threading.Thread(target=jobs.put, args=[1]).start).problem == THREAD
    assert jobs.empty() and not list(tmp_path.iterdir())


def test_reading_importing_and_printing_go_on_and_nothing_is_printed(tmp_path, monkeypatch, capfd):
    (tmp_path / "imported_late.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)

    def harmless():
        __import__("imported_late")
        print((tmp_path / "imported_late.py").read_text(), "seen")

    assert replayed(harmless).origin.place.operator == "log"
    assert capfd.readouterr().out == ""


def test_other_threads_and_signal_handlers_are_left_alone(tmp_path, capfd):
    replaying = threading.Event()

    def other_thread():
        replaying.wait()
        append_to(tmp_path / "log")
        print("other")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def wait_for_both():
        replaying.set()
        thread.join()
        while (tmp_path / "log").read_text() != "xx":
            time.sleep(0.01)

    thread = threading.Thread(target=other_thread)
    thread.start()
    earlier = signal.signal(signal.SIGUSR1, lambda *_: append_to(tmp_path / "log"))
    try:
        assert replayed(wait_for_both).origin.place.operator == "log"
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert capfd.readouterr().out == "other\n"


def test_an_interrupt_that_lands_in_the_profile_function_reaches_the_script(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(side_effects, "_check", interrupted)
    with pytest.raises(KeyboardInterrupt):
        replayed(lambda: queue.Queue().put(1))


def test_the_scripts_profiler_goes_on_afterwards(tmp_path):
    with cProfile.Profile() as profile:
        assert replayed(functools.partial(append_to, tmp_path / "log")).problem == FILE
        append_to(tmp_path / "log")
    assert append_to.__code__ in [each.code for each in profile.getstats()]
    assert sys.getprofile() is None and (tmp_path / "log").read_text() == "x"


@pytest.mark.parametrize("error", [ValueError, KeyError])
def test_an_errors_text_may_hold_data_and_is_left_out(error):
    def fail():
        raise error("a patient's name")

    assert replayed(fail).problem == f"failed with {error.__name__}"


def test_a_models_history_gets_one_entry_a_step(bus):
    class Noting(nn.Linear):
        def forward(self, x):
            self.history["sizes"].append(len(x))
            return super().forward(x).sqrt()

    running = bus()
    with running.as_rank(), Hook():
        model = Noting(4, 16)
        model.history = collections.defaultdict(list)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.randn(8, 4)).sum().backward()
        optimizer.step()
    assert running.finish().events("origin")[0].data["operator"] == "sqrt"
    assert model.history == {"sizes": [8]}
