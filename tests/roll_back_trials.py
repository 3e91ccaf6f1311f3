"""Kills a rank or the bus in the middle of a return, and checks that the weights stay equal.

python tests/roll_back_trials.py 0 30      # seeds 0 to 29; the test suite runs one

The job must be mended if the bus was killed, and must end if a rank was.
"""

import itertools
import random
import sys
import tempfile
from pathlib import Path

from support import free_port, python, run_job

MOMENTS = (
    ("asked", "lost"),
    ("asked", "kept"),
    ("told", "lost"),
    ("told", "kept"),
    ("restoring", "-"),
)
KILLS = [*itertools.product(["ray::MergeActor", "rank"], MOMENTS), ("gcs_server", ("told", "lost"))]


def trial(seed, folder):
    rng = random.Random(seed)
    victim, (moment, fate) = KILLS[seed % len(KILLS)]
    world = rng.choice([2, 3])
    kill = f"{victim} {moment} {rng.randrange(world)} {fate}"
    job = python("killed_in_return.py", "ddp", folder, rng.choice(["nan", "spike"]))
    variables = {"KILL": kill, "RANKS": str(world), "PORT": str(free_port())}
    on_ray = victim != "rank"
    result = run_job(folder / "run", job, "--roll-back", ray=on_ray, env=variables, status=None)
    output = result.stdout + result.stderr
    assert f"killing {victim}" in output, output
    trained = [(folder / f"{rank}.log").read_text().split() for rank in range(world)]
    for step, weights in enumerate(zip(*trained, strict=False)):
        assert len(set(weights)) == 1, f"{kill}: the weights differ at step {step}\n{output}"
    lengths = sorted(map(len, trained))
    assert lengths[-1] - lengths[0] <= 1, lengths  # and no rank went on alone
    if victim == "rank":
        assert result.returncode != 0, output
    else:
        assert result.returncode == 0 and "rolled back to step" in output, output
    return f"{kill} of {world}: status {result.returncode} after {lengths[0]} steps"


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        with tempfile.TemporaryDirectory() as scratch:
            print(f"seed {seed} holds: {trial(seed, Path(scratch))}", flush=True)
