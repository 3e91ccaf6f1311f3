"""How a subcommand is declared, and the flags that several of them share."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from operator import methodcaller
from typing import Any, NamedTuple

Flag = Callable[[Any], Any]
"""Adds an argument to the parser that it is called with."""
Main = Callable[[argparse.Namespace], int]


class Command(NamedTuple):
    """A subcommand: its flags, and the function that runs it and returns the exit status."""

    flags: tuple[Flag, ...]
    main: Main


def command(*flags: Flag) -> Callable[[Main], Command]:
    """Make a function a subcommand. Its docstring is its help: one line, and then examples."""
    return functools.partial(Command, flags)


def flag(name: str, **settings: Any) -> Flag:
    """Declare an argument, with the settings of argparse's `add_argument`."""
    return methodcaller("add_argument", name, **settings)


def switch(name: str, help: str) -> Flag:
    return flag(name, action="store_true", help=help)


def repeated(name: str, metavar: str, help: str) -> Flag:
    return flag(name, action="append", default=[], metavar=metavar, help=f"{help}; may be repeated")


def exactly_one(*flags: Flag) -> Flag:
    def add_to(parser: argparse.ArgumentParser) -> None:
        group = parser.add_mutually_exclusive_group(required=True)
        for add in flags:
            add(group)

    return add_to


def timeout(seconds: int = 60, what: str = "the run to begin") -> Flag:
    text = f"how long to wait for {what} (default: {seconds})"
    return flag("--timeout", type=float, default=seconds, metavar="SECONDS", help=text)


RUN = flag("run", metavar="RUN", help="the run's folder or s3:// prefix")
LIVE_RUN = flag(
    "run", metavar="RUN", help="the run's folder, its s3:// prefix, or its bus's address"
)
ROLE = flag("--role", metavar="NAME", help="in a job with roles: which (default: the main one)")
TO = flag(
    "--to",
    action="append",
    default=[],
    type=str.lower,
    choices=("wandb", "mlflow", "otlp"),
    help="send incidents, the spread across ranks and the verdict there; may be repeated",
)
CONFIG = flag("--config", metavar="FILE", help="a TOML file of rules, actions and what is captured")
RULE = repeated("--rule", "NAME|FILE.py", "a rule to add to the default ones")
