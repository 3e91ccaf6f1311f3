"""Writes a run of format 2, and its writer's account of it. From the repository's root, as root:

    export PYTHONPATH=.:tests
    unshare --uts sh -c 'hostname host; python tests/released/record_shards.py NEW_FOLDER'

The run has enough ranks for digests. Its first step is sealed, and its bus is abandoned while the
second, with a NaN, is still in the shards' pieces. data/shards stays as it is.
"""

import json
import shutil
import sys
from pathlib import Path

import contents
import numpy as np
from support import Bus, wait_until

import smdebug_stream as ss
from benchmarks.simulation import Faults, Ranks
from smdebug_stream.store.write import writer

SCRATCH = Path("/tmp/release")
WORLD, NAN_ON = 1032, 600
COLLECTIONS = {"weights": 1, "outputs": 2, "losses": 1, "local_gradients": 1, "gradients": 1}


class FewValues:
    """In place of a random generator, so that the files are small."""

    def __init__(self):
        self._generator = np.random.default_rng(0)
        self.integers = self._generator.integers

    def uniform(self, low, high, shape):
        return self._generator.choice([low, high], shape)


def record(out):
    running = Bus(out)
    ranks = Ranks(running.link, WORLD, COLLECTIONS)
    ranks._random = FewValues()
    ranks.join().step(0, 1.0)
    wait_until(lambda: list(out.glob("stats/*2of2*")))
    writer.MIN_FLUSH_SECONDS = writer.MAX_FLUSH_SECONDS
    ranks.step(1, 1.0, Faults(nan=NAN_ON))
    wait_until(lambda: ss.open_run(out).alerts())
    running.host.abandon()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    record(SCRATCH / "shards")
    run = ss.open_run(shutil.copytree(SCRATCH / "shards", folder / "shards"))
    account = contents.of_run(run) | {"steps": contents.digest(contents.of_steps(run))}
    account["tables"] |= {name: contents.of_table(run, name) for name in ("merged", "signals")}
    (folder / "shards.json").write_text(json.dumps(account, indent=1) + "\n")
