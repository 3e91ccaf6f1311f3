"""Runs each job of `jobs/` under the monitor, and fails if any raises an alert above `info`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import smdebug_stream as ss

FOLDER = Path(__file__).with_name("jobs")
LONGEST_SECONDS = 1800
FEWEST_STEPS = 20_000


class Job(NamedTuple):
    ranks: int = 1
    launches: int = 1
    """Later ones resume the run, and the job's own checkpoint."""


JOBS = {
    "epochs": Job(ranks=2, launches=2),
    "folds": Job(),
    "ppo": Job(),
    "dqn": Job(),
    "gan": Job(ranks=2),
    "vae": Job(),
    "keras_digits": Job(),
    "curriculum": Job(ranks=2),
    "sharded_llama": Job(ranks=2),
    "resnet": Job(ranks=2),
    "gpt2": Job(launches=2),
}


def launch(name, job, out, share):
    """Returns the first exit status that is not 0, or 0."""
    command = [sys.executable, str(FOLDER / f"{name}.py")]
    if job.ranks > 1:
        workers = ["--master-addr", "127.0.0.1", "--nproc-per-node", str(job.ranks)]
        command = ["torchrun", *workers, command[1]]
    with tempfile.TemporaryDirectory() as scratch, open(f"{out}.log", "w") as log:
        variables = {"SOAK_SHARE": str(share), "SOAK_SCRATCH": scratch, "OMP_NUM_THREADS": "1"}
        for number in range(job.launches):
            resume = ["--resume"] if number else []
            status = subprocess.run(
                ["smdebug-stream", "run", "--out", out, *resume, "--", *command],
                env=os.environ | variables | {"SOAK_LAUNCH": str(number)},
                stdout=log,
                stderr=log,
                timeout=LONGEST_SECONDS,
            ).returncode
            if status:
                return status
    return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--out", default=f"runs/soak-{time.strftime('%Y%m%d-%H%M%S')}")
    parser.add_argument("--share", type=float, default=1, help="of each job's length, for a trial")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job called {min(unknown)}")
    Path(options.out).mkdir(parents=True, exist_ok=True)

    total, failed = 0, []
    for name in options.jobs or JOBS:
        out, began = f"{options.out}/{name}", time.monotonic()
        status = launch(name, JOBS[name], out, options.share)
        run = ss.open_run(out)
        rows = run.table("steps", ["attempt", "mode", "step"]).to_pylist()
        steps = len({(row["attempt"], row["step"]) for row in rows if row["mode"] == "train"})
        alerts = [alert for alert in run.alerts() if alert.state == "firing"]
        print(f"{name}: {steps:,} steps in {time.monotonic() - began:.0f} s, exit status {status}")
        for alert in alerts:
            print(f"  {alert.severity} {alert.rule}: {' / '.join(alert.message.splitlines()[:2])}")
        sys.stdout.flush()
        total += steps
        if status or not steps or any(alert.severity != "info" for alert in alerts):
            failed.append(name)
    print(f"{total:,} steps; " + (f"FAILED: {', '.join(failed)}" if failed else "no alarm"))
    is_whole = not options.jobs and options.share >= 1
    return 1 if failed or (is_whole and total < FEWEST_STEPS) else 0


if __name__ == "__main__":
    sys.exit(main())
