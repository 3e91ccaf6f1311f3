"""The commands that write a run: `run`, `serve`, `import` and `prune`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import os
import re
import shutil
import signal
import threading
from typing import TYPE_CHECKING

from ..errors import Error
from .flags import CONFIG, RULE, RUN, TO, command, flag, repeated, switch

if TYPE_CHECKING:
    from ..rules.config import Config

MAX_SHARDS = 256
MAX_RETRIES = 10_000
POLL_SECONDS = 0.2
STILL_TOO_LARGE_STATUS = 1


def _count(least: int, most: int, text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,9}", text) and least <= int(text) <= most):
        raise argparse.ArgumentTypeError(f"give a number from {least} to {most}, not {text!r:.40}")
    return int(text)


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a share from 0 to 1, such as 0.01, not {text!r:.40}")


def _size(text: str) -> int:
    from ..protocol.disk import parse_size

    try:
        return parse_size(text, "SIZE")
    except Error as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("SIZE: ")) from None


def _ray_address(text: str) -> str:
    """Refuse a Ray Client address: the bus needs a node on this host, to listen and write."""
    meant = os.environ.get("RAY_ADDRESS", text) if text == "auto" else text  # as Ray reads it
    if "://" in meant:
        what = meant if meant == text else f"auto means RAY_ADDRESS, and {meant}"
        raise argparse.ArgumentTypeError(
            f"{what} reaches a cluster from outside, but the bus must run on this host."
            " Make it a node (ray start --address HEAD:6379), and give HEAD:6379"
        )
    return text


VERBOSE = switch("--verbose", "in the summary, also name the rules that don't apply to this job")
BUS_FLAGS = (
    flag(
        "--out", metavar="DIR|s3://…", help="where to store the run (default: runs/<date and time>)"
    ),
    CONFIG,
    RULE,
    repeated(
        "--stop-on",
        "RULE|SEVERITY",
        "stop all ranks at one step on this rule's alert, or on any of this severity or above",
    ),
    flag("--reference", metavar="RUN", help="raise an alert where the job parts from this run"),
    switch("--resume", "continue the run in --out, as its next attempt"),
    flag(
        "--ray-address",
        type=_ray_address,
        metavar="ADDRESS",
        help="use this Ray cluster, of which this host is a node",
    ),
    flag(
        "--shards",
        type=functools.partial(_count, 1, MAX_SHARDS),
        metavar="N",
        help="how many actors read the ranks (default: one for each 1,024)",
    ),
    flag(
        "--keep-size",
        type=_size,
        metavar="SIZE",
        help="keep the run under this size, such as 20GB, by thinning old healthy steps",
    ),
    TO,
    VERBOSE,
    switch(
        "--skip-non-finite",
        "keep a step with non-finite gradients from the weights, and go on training",
    ),
    switch(
        "--roll-back",
        "after a NaN, a lasting spike or diverged replicas, go back to a snapshot in memory",
    ),
    flag(
        "--recheck",
        type=_share,
        metavar="SHARE",
        help="run this share of layer calls again, such as 0.01, to find a device that miscomputes",
    ),
)
"""The flags of whichever command hosts the bus: `serve`, or `run` without `--bus`."""


def _settings(options: argparse.Namespace) -> Config:
    from ..rules import config
    from ..views.trackers import processes

    processes.check(options.to)
    settings = config.load(
        options.config,
        options.rule,
        options.stop_on,
        reference=options.reference,
        skip_non_finite=options.skip_non_finite,
        roll_back=options.roll_back,
        recheck=options.recheck,
        shards=options.shards,
        keep_size=options.keep_size,
    )
    return dataclasses.replace(settings, trackers=options.to)


@command(
    *BUS_FLAGS,
    flag(
        "--bus",
        metavar="ADDRESS",
        help="join the bus that `serve` runs; needs SMDEBUG_STREAM_TOKEN",
    ),
    flag(
        "--retries",
        type=functools.partial(_count, 0, MAX_RETRIES),
        default=0,
        metavar="N",
        help="start the command again up to N times, whenever `triage` says retry",
    ),
    flag("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="any launch command"),
)
def run(options: argparse.Namespace) -> int:
    """Run a training command, unchanged, and watch it.

    examples:
      smdebug-stream run --out runs/a -- torchrun --nproc-per-node 2 train.py
      smdebug-stream run --stop-on critical --rule my_rule.py -- python train.py
      smdebug-stream run --to wandb -- torchrun --nproc-per-node 2 train.py
      smdebug-stream run --retries 3 --stop-on hang -- torchrun train.py --resume
      srun smdebug-stream run --out runs/a -- torchrun --nnodes 4 ... train.py

    For a job of several hosts, give the same command on each. They make one run.
    The exit status is the job's, or 86 if an alert stopped it, or 2 if it was not started.
    """
    from ..protocol.link import DISABLE, disabled

    job = _checked_command(options.command)
    if disabled():
        from ..launcher.job.process import exec_job

        if options.retries:
            from ..views import console

            console.say(f"{DISABLE} turns off --retries too")
        exec_job(job)

    from ..launcher import task

    if options.bus:
        _refuse_bus_flags(options)
        return task.run_with_bus(options.bus, job, options.retries)
    return task.run(
        job,
        options.out,
        _settings(options),
        retries=options.retries,
        resume=options.resume,
        ray_address=options.ray_address,
        verbose=options.verbose,
    )


def _checked_command(words: list[str]) -> list[str]:
    job = words[1:] if words[:1] == ["--"] else words
    if not job:
        example = "smdebug-stream run -- python train.py"
        raise Error(f"give the command to run after --, as in: {example}")
    program = job[0]
    if shutil.which(program) is None:
        hint = f"; did you mean: python {program}" if program.endswith(".py") else ""
        raise Error(f"can't run {program!r}: it is not on PATH, or not executable{hint}")
    return job


def _refuse_bus_flags(options: argparse.Namespace) -> None:
    parser = argparse.ArgumentParser()
    for action in (add(parser) for add in BUS_FLAGS):
        if getattr(options, action.dest):
            name = action.option_strings[0]
            raise Error(f"{name} belongs to the bus: give it to `serve`, not with --bus")


@command(
    *BUS_FLAGS,
    flag("--listen", default="127.0.0.1", metavar="HOST[:PORT]", help="default: 127.0.0.1:7461"),
    flag("--tls-cert", default="", metavar="FILE", help="serve TLS with this PEM certificate"),
    flag(
        "--tls-key", default="", metavar="FILE", help="its private key, if it is in a separate file"
    ),
)
def serve(options: argparse.Namespace) -> int:
    """Run a bus that a job's hosts join with `run --bus`. Ctrl-C or SIGTERM finishes the run.

    examples:
      export SMDEBUG_STREAM_TOKEN=$(openssl rand -hex 16)     # the same on every host
      smdebug-stream serve --out s3://bucket/runs/a --listen 0.0.0.0:7461
      smdebug-stream serve --out runs/a --listen '[::]:7461' --ray-address auto
      smdebug-stream serve --out runs/a --listen node0:7461 --tls-cert bus.pem --tls-key bus.key
    """
    from ..launcher.discovery.listening import ListenSettings
    from ..launcher.host import BusHost
    from ..launcher.task import default_out
    from ..protocol.link import shared_token, split_address
    from ..store.run import Run
    from ..views import console
    from ..views.terminal import summary

    name, port, _ = split_address(options.listen)
    token = shared_token("serve")
    if options.tls_key and not options.tls_cert:
        raise Error("--tls-key needs --tls-cert")
    listen = ListenSettings(
        host=name, port=port, token=token, tls_cert=options.tls_cert, tls_key=options.tls_key
    )
    told_to_end = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: told_to_end.set())
    host = BusHost(
        options.out or default_out(),
        _settings(options),
        resume=options.resume,
        listen=listen,
        ray_address=options.ray_address,
        on_alert=console.show_alert,
        say=console.say,
    )
    try:
        host.verdicts.start()
        while not host.wait_until_ready(POLL_SECONDS) and not told_to_end.is_set():
            if host.supervisor.has_given_up:
                break
        else:
            console.say(f"serving {host.link.address}; the run is stored in {host.out}")
        while not host.supervisor.has_given_up and not told_to_end.wait(POLL_SECONDS):
            pass
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C leaves at once
        if not host.finish():
            return 1
    finally:
        host.abandon()
    console.show(summary.describe(Run(host.out), options.verbose))
    return 0


@command(
    flag(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="smdebug's folder, a folder of spools, or a spool",
    ),
    flag("--out", required=True, metavar="RUN", help="a new run or, for spools, the one to add to"),
    CONFIG,
    RULE,
    VERBOSE,
)
def import_(options: argparse.Namespace) -> int:
    """Turn a folder that smdebug wrote into a run, or add to a run the spools that ranks left.

    examples:
      smdebug-stream import s3://bucket/job/debug-output --out runs/old
      smdebug-stream import /tmp/smdebug-stream-1000/host-x1y2/spool --out runs/a

    Adding spools also finishes a run whose bus died.
    """
    from ..compat.importing import convert, old_folder
    from ..launcher.spool_import import add_spools
    from ..rules import config
    from ..store.files.storage import storage_at
    from ..store.run import Run
    from ..views import console
    from ..views.terminal import summary

    settings = None  # then spools are judged by the rules of the run that they are added to
    if options.config or options.rule:
        settings = config.load(options.config, options.rule)
    folders = [storage_at(source) for source in options.sources if not os.path.isfile(source)]
    if any(map(old_folder.is_smdebug_folder, folders)):
        if len(options.sources) > 1:
            raise Error("each of smdebug's folders becomes a run of its own; give one at a time")
        track = functools.partial(console.track, what="importing")
        convert.convert(folders[0], storage_at(options.out), settings or config.load(), track)
    elif not add_spools(options.sources, options.out, settings):
        return 1
    console.show(summary.describe(Run(options.out), options.verbose))
    return 0


@command(
    RUN,
    flag("--keep-size", type=_size, required=True, metavar="SIZE", help="such as 500MB or 2GiB"),
)
def prune(options: argparse.Namespace) -> int:
    """Shrink a stored run, by thinning its old healthy stretches to every n-th step.

    examples:
      smdebug-stream prune runs/a --keep-size 500MB
      smdebug-stream prune s3://bucket/runs/a --keep-size 2GiB

    Losses, scalars, timings, alerts and the steps around each incident stay whole. What is thinned
    is gone for good. The exit status is 1 if what must stay is larger than SIZE.
    """
    from ..protocol.disk import in_units
    from ..store import thinned
    from ..store.files.storage import storage_at
    from ..store.run import Run
    from ..store.write import pruning
    from ..views import console

    run = Run(options.run)
    before, after, problem = pruning.prune(storage_at(run.location), options.keep_size, console.say)
    sizes = f"went from {in_units(before)} to {in_units(after)}"
    if before <= options.keep_size:
        sizes = f"takes {in_units(before)}, so nothing was deleted"
    for line in f"{run.location} {sizes}", *thinned.describe(run.thinned()):
        print(console.printable_line(line), flush=True)
    if problem:
        console.say(problem)
    return STILL_TOO_LARGE_STATUS if problem else 0
