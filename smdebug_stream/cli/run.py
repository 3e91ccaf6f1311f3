"""Run a training command, unchanged, and watch it.

examples:
  smdebug-stream run --out runs/a -- torchrun --nproc-per-node 2 train.py
  smdebug-stream run --stop-on critical --rule my_rule.py -- python train.py
  srun smdebug-stream run --out runs/a -- torchrun --nnodes 4 ... train.py

For a job of several hosts, give the same command on each. They make one run.
The exit status is the job's, or 86 if an alert stopped it, or 2 if it was not started.
"""

from __future__ import annotations

import argparse
import shutil

from ..errors import Error
from . import options as shared

FLAGS_OF_THE_BUS = """out config rule stop_on reference skip_non_finite resume ray_address
shards verbose""".split()


def arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_hosting(parser)
    parser.add_argument(
        "--skip-non-finite",
        action="store_true",
        help="keep a step with non-finite gradients from the weights, and go on training",
    )
    parser.add_argument(
        "--bus",
        metavar="ADDRESS",
        help="join the bus that `serve` runs; needs SMDEBUG_STREAM_TOKEN",
    )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="any launch command"
    )


def main(options: argparse.Namespace) -> int:
    from ..protocol.link import disabled

    command = _checked(options.command)
    if disabled():
        from ..launcher.job.process import exec_job

        exec_job(command)

    from ..launcher import task

    if options.bus:
        for name in FLAGS_OF_THE_BUS:
            if getattr(options, name):
                flag = "--" + name.replace("_", "-")
                raise Error(f"{flag} belongs to the bus: give it to `serve`, not with --bus")
        return task.run_with_bus(options.bus, command)

    from ..rules import config

    settings = config.load(
        options.config,
        options.rule,
        options.stop_on,
        reference=options.reference,
        skip_non_finite=options.skip_non_finite,
        shards=options.shards,
    )
    return task.run(
        command,
        options.out,
        settings,
        resume=options.resume,
        ray_address=options.ray_address,
        verbose=options.verbose,
    )


def _checked(words: list[str]) -> list[str]:
    command = words[1:] if words[:1] == ["--"] else words
    if not command:
        example = "smdebug-stream run -- python train.py"
        raise Error(f"give the command to run after --, as in: {example}")
    program = command[0]
    if shutil.which(program) is None:
        hint = f"; did you mean: python {program}" if program.endswith(".py") else ""
        raise Error(f"can't run {program!r}: it is not on PATH, or not executable{hint}")
    return command
