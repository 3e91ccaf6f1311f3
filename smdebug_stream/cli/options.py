"""Flags that several commands share, and the safe way to write the file that `--out` names."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import TextIO

from ..errors import Error

MAX_SHARDS = 256


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder or s3:// prefix")


def add_live_run(
    parser: argparse.ArgumentParser, seconds: int = 60, what: str = "the run to begin"
) -> None:
    parser.add_argument(
        "run", metavar="RUN", help="the run's folder, its s3:// prefix, or its bus's address"
    )
    text = f"how long to wait for {what} (default: {seconds})"
    parser.add_argument("--timeout", type=float, default=seconds, metavar="SECONDS", help=text)


@contextlib.contextmanager
def writing(path: str, opening: str) -> Iterator[TextIO]:
    """Open the file that `--out` names. `opening` is the text that the command begins it with.

    A file that is there already is replaced only if the command wrote it, and once the new one is
    whole.
    """
    special = os.path.exists(path) and not os.path.isfile(path)  # such as a pipe or a terminal
    target = path if special else os.path.realpath(path)
    draft = path if special else f"{target}.{os.urandom(4).hex()}.draft"
    try:
        if not special:
            _refuse_another_file(path, opening)
        file = open(draft, "w", encoding="utf-8")
    except OSError as error:
        raise Error(f"can't write {path}: {error.strerror}") from None
    try:
        with file:
            yield file
        if not special:
            _refuse_another_file(path, opening)
            os.replace(draft, target)
    finally:
        if not special and os.path.exists(draft):
            os.unlink(draft)


def _refuse_another_file(path: str, opening: str) -> None:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read(len(opening)) not in (b"", opening.encode()):
            raise Error(
                f"{path} exists, and this command didn't write it; give another --out, or delete it"
            )


def add_rules(
    parser: argparse.ArgumentParser, help: str = "a rule to add to the default ones"
) -> None:
    parser.add_argument(
        "--config", metavar="FILE", help="a TOML file of rules, actions and what is captured"
    )
    parser.add_argument(
        "--rule",
        action="append",
        default=[],
        metavar="NAME|FILE.py",
        help=f"{help}; may be repeated",
    )


def add_hosting(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="DIR|s3://…", help="where to store the run (default: runs/<date and time>)"
    )
    add_rules(parser)
    parser.add_argument(
        "--stop-on",
        action="append",
        default=[],
        metavar="RULE|SEVERITY",
        help="stop all ranks at one step on this rule's alert, or on any of this severity or above;"
        " may be repeated",
    )
    parser.add_argument(
        "--reference", metavar="RUN", help="raise an alert where the job parts from this run"
    )
    parser.add_argument(
        "--resume", action="store_true", help="continue the run in --out, as its next attempt"
    )
    parser.add_argument(
        "--ray-address",
        type=_ray_address,
        metavar="ADDRESS",
        help="use this Ray cluster, of which this host is a node",
    )
    parser.add_argument(
        "--shards",
        type=_shard_count,
        metavar="N",
        help="how many actors read the ranks (default: one for each 1,024)",
    )
    add_verbose(parser)


def _shard_count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 1 <= int(text) <= MAX_SHARDS):
        raise argparse.ArgumentTypeError(f"give a number from 1 to {MAX_SHARDS}, not {text!r:.40}")
    return int(text)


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


def add_verbose(parser: argparse.ArgumentParser) -> None:
    text = "in the summary, also name the rules that don't apply to this job"
    parser.add_argument("--verbose", action="store_true", help=text)
