"""`wrecked.py` under DDP, with a kill in the middle of its return. `roll_back_trials.py` runs it.

KILL is "VICTIM MOMENT RANK FATE". As RANK comes to that moment, it kills itself, or the process of
its own `run` with that title. With the fate "lost", the command that it had just got is dropped.
The ranks are forked, so that many trials don't each import torch several times.
"""

import contextlib
import os
import runpy
import signal
import time
from pathlib import Path

import psutil
import torch

from smdebug_stream.protocol.link import Link
from smdebug_stream.protocol.messages import DecideReturn, PrepareReturn
from smdebug_stream.pytorch.roll_back.snapshot import Snapshot
from smdebug_stream.rank.lifecycle.returning import ReturnAgent

VICTIM, MOMENT, RANK, FATE = os.environ["KILL"].split()
COMMANDS = {"asked": PrepareReturn, "told": DecideReturn}
on_command, overwrite = ReturnAgent.on_command, Snapshot._overwrite
kills = []


def kill_once():
    if kills or os.environ["RANK"] != RANK:
        return False
    kills.append(VICTIM)
    print(f"killing {VICTIM}", flush=True)
    time.sleep(0.05)  # so that the other ranks get their command
    if VICTIM == "rank":
        os.kill(os.getpid(), signal.SIGKILL)
    for child in psutil.Process(Link.from_environment().owner).children(recursive=True):
        with contextlib.suppress(psutil.Error, IndexError):
            if VICTIM in child.cmdline()[0]:
                child.kill()
    return True


def on_command_with_kill(self, command):
    if not (type(command) is COMMANDS.get(MOMENT) and kill_once() and FATE == "lost"):
        on_command(self, command)


def overwrite_with_kill(self, *arguments):
    result = overwrite(self, *arguments)
    if MOMENT == "restoring":
        kill_once()
    return result


def train(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE=os.environ["RANKS"])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=os.environ["PORT"])
    runpy.run_path(str(Path(__file__).with_name("wrecked.py")), run_name="__main__")


ReturnAgent.on_command, Snapshot._overwrite = on_command_with_kill, overwrite_with_kill
torch.multiprocessing.start_processes(train, nprocs=int(os.environ["RANKS"]), start_method="fork")
