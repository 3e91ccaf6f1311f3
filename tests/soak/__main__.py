"""Runs each job of `jobs/` under the monitor, and fails if any raises an alert above `info`.

With `--faults` it runs the jobs that have a fault to plant, and fails unless each is named.
"""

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
    fault: str = ""
    """The rule that must name the fault which SOAK_FAULTY plants."""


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
    "grpo": Job(fault="reward_collapse"),
    "dpo": Job(fault="model_copy"),
    "mixtral": Job(fault="expert_collapse"),
}


def launch(name, job, out, options):
    """Returns the first exit status that is not 0, or 0."""
    command = [sys.executable, str(FOLDER / f"{name}.py")]
    if job.ranks > 1:
        workers = ["--master-addr", "127.0.0.1", "--nproc-per-node", str(job.ranks)]
        command = ["torchrun", *workers, command[1]]
    with tempfile.TemporaryDirectory() as scratch, open(f"{out}.log", "w") as log:
        variables = {
            "SOAK_SHARE": str(options.share),
            "SOAK_SCRATCH": scratch,
            "OMP_NUM_THREADS": "1",
        }
        variables |= {"SOAK_FAULTY": "1" * options.faults, "SOAK_BF16": "1" * options.bf16}
        for number in range(job.launches):
            flags = ["--recheck", options.recheck] + ["--resume"] * bool(number)
            status = subprocess.run(
                ["smdebug-stream", "run", "--out", out, *flags, "--", *command],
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
    parser.add_argument("--faults", action="store_true", help="plant the jobs' faults")
    parser.add_argument("--recheck", default="0", metavar="SHARE", help="as for `run`")
    parser.add_argument("--bf16", action="store_true", help="the jobs of two ranks, in bfloat16")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job called {min(unknown)}")
    Path(options.out).mkdir(parents=True, exist_ok=True)

    total, failed = 0, []
    usual = [name for name in JOBS if JOBS[name].fault or not options.faults]
    for name in options.jobs or [
        name for name in usual if JOBS[name].ranks > 1 or not options.bf16
    ]:
        out, began = f"{options.out}/{name}", time.monotonic()
        status = launch(name, JOBS[name], out, options)
        run = ss.open_run(out)
        rows = run.table("steps", ["attempt", "mode", "step"]).to_pylist()
        steps = len({(row["attempt"], row["step"]) for row in rows if row["mode"] == "train"})
        alerts = [alert for alert in run.alerts() if alert.state == "firing"]
        print(f"{name}: {steps:,} steps in {time.monotonic() - began:.0f} s, exit status {status}")
        for alert in alerts:
            print(f"  {alert.severity} {alert.rule}: {' / '.join(alert.message.splitlines()[:2])}")
        sys.stdout.flush()
        total += steps
        rules = {alert.rule for alert in alerts if alert.severity != "info"}
        if status or not steps or (JOBS[name].fault not in rules if options.faults else rules):
            failed.append(name)
    print(f"{total:,} steps; " + (f"FAILED: {', '.join(failed)}" if failed else "all as expected"))
    is_whole = not (options.jobs or options.faults or options.bf16) and options.share >= 1
    return 1 if failed or (is_whole and total < FEWEST_STEPS) else 0


if __name__ == "__main__":
    sys.exit(main())
