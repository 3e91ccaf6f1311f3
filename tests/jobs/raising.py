"""Ranks with no framework, each of which meets an exception and then leaves in another way."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback

from leaving import train


def fail():
    train()
    raise KeyError("label")


def logged():
    try:
        fail()
    except KeyError:
        logging.exception("training has failed")


def exit_in_except():
    try:
        fail()
    except KeyError:
        sys.exit(1)


def exit_after_except():
    logged()
    sys.exit(1)


def status_from_main():
    sys.exit(logged() or 1)  # `sys.exit` is looked up before the process is a rank


def own_excepthook():
    train()
    sys.excepthook = traceback.print_exception
    fail()


def thread():
    trainer = threading.Thread(target=fail)
    trainer.start()
    trainer.join()


def forked():
    worker = multiprocessing.get_context("fork").Process(target=fail)
    worker.start()
    worker.join()


def survived():
    logged()
    train()


def survived_then_exit():
    survived()
    sys.exit(4)


def killed_in_exit():
    """Its exit hangs, on a thread that is no daemon, until the process is killed."""

    def hang():
        threading.main_thread().join()
        recorder.sender.flush(60)  # so that what was queued has left, however slow the machine is
        os.kill(os.getpid(), signal.SIGKILL)

    recorder = train()
    threading.Thread(target=hang).start()
    fail()


WAYS = [
    exit_in_except,
    exit_after_except,
    status_from_main,
    own_excepthook,
    thread,
    forked,
    survived,
    survived_then_exit,
    killed_in_exit,
]
if __name__ == "__main__":
    if "RANK" in os.environ:
        WAYS[int(os.environ["RANK"])]()
    else:
        places = [{"RANK": str(rank), "WORLD_SIZE": str(len(WAYS))} for rank in range(len(WAYS))]
        ranks = [
            subprocess.Popen([sys.executable, __file__], env=os.environ | each) for each in places
        ]
        print(*(rank.wait(200) for rank in ranks))
