"""Flags that several commands share."""

from __future__ import annotations

import argparse
import os
import time


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder or s3:// prefix")


def add_rules(parser: argparse.ArgumentParser, help: str = "a rule to add to the default ones") -> None:
    parser.add_argument("--config", metavar="FILE", help="a TOML file of rules, actions and what is captured")
    parser.add_argument("--rule", action="append", default=[], metavar="NAME|FILE.py", help=f"{help}; may be repeated")


def add_hosting(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR|s3://…", help="where to store the run (default: runs/<date and time>)")
    add_rules(parser)
    parser.add_argument(
        "--stop-on",
        action="append",
        default=[],
        metavar="RULE|SEVERITY",
        help="stop all ranks at one step on this rule's alert, or on any of this severity or above; may be repeated",
    )
    parser.add_argument("--resume", action="store_true", help="continue the run in --out, as its next attempt")
    parser.add_argument("--ray-address", metavar="ADDRESS", help="use this Ray cluster, of which this host is a node")


def default_out() -> str:
    stem = time.strftime("runs/%Y%m%d-%H%M%S")
    return stem if not os.path.exists(stem) else f"{stem}-{os.getpid()}"
