"""Loads the TOML configuration file and merges the command line's flags into it.

Everything is validated here, before the job starts.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import Error
from ..events.records import SEVERITIES
from ..events.tensors import Need
from ..protocol.capture import COLLECTIONS, DEFAULT_COLLECTIONS, ROTATING_COLLECTIONS, Capture
from ..protocol.disk import DiskLimits, parse_size
from ..protocol.profiling import Profiling
from . import binding, registry
from .actions import ACTIONS, TRIAGE, Action, CallAction, Stop, StopUnmended
from .registry import RuleSpec

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CONFIG = "SMDEBUG_STREAM_CONFIG"
TABLES = ("capture", "profile", "rules", "rule_files", "actions", "keep_size", "keep_free")
MAX_ERROR_LENGTH = 800

# Limits on the file, far above what any real configuration needs
MAX_MEGABYTES = 1
MAX_LEVELS = 50
MAX_DIGITS = 100
NOT_UTF_8 = "is not UTF-8 text; save it with the encoding UTF-8"
TOO_DEEP = f"keys, tables and lists may nest at most {MAX_LEVELS} deep"
TOO_LARGE = f"a whole number may have at most {MAX_DIGITS} digits"

_KEY_PART = r"""[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*(?:{_KEY_PART})[ \t]*){{{MAX_LEVELS}}}")
"""Finds an over-long dotted key before parsing, whose time and memory are quadratic in it."""


@dataclass(frozen=True)
class Config:
    """A validated configuration: the rules to run, what ranks record, and the actions on alerts."""

    rules: list[RuleSpec] = field(default_factory=list)
    capture: Capture = field(default_factory=Capture)
    """Includes the full tensors that the rules ask for."""
    actions: list[Action] = field(default_factory=list)
    shards: int | None = None
    disk: DiskLimits = field(default_factory=DiskLimits)
    trackers: Sequence[str] = ()


def load(
    path: str | None = None,
    rules: Sequence[str] = (),
    stop_on: Sequence[str] = (),
    defaults: bool = True,
    reference: str | None = None,
    skip_non_finite: bool = False,
    roll_back: bool = False,
    recheck: float | None = None,
    shards: int | None = None,
    keep_size: int | None = None,
) -> Config:
    """Read the configuration file, apply the flags, and raise `Error` for any mistake.

    `rules` are names or files to add. Without `defaults`, only the rules that are named run.
    """
    path = path or os.environ.get(CONFIG)
    folder = Path(path or ".").parent
    with _errors_in(path):
        top = binding.table(_read_toml(path) if path else {}, TABLES, "the top level")
        files = binding.convert(top.get("rule_files", []), list[str], "rule_files")
        profile = binding.bind(Profiling, top.get("profile", {}), "profile")
        capture = _capture(top.get("capture", {}), profile)
        disk = DiskLimits(_size(top, "keep_size", least=1), _size(top, "keep_free", least=0))
    if keep_size is not None:
        disk = disk._replace(keep_size=keep_size)
    if skip_non_finite or capture.skip_non_finite:
        capture = replace(capture, skip_non_finite=True)
        rules, stop_on = [*rules, "skip_limit"], [*stop_on, "skip_limit"]
    if roll_back or capture.roll_back:
        with _errors_in(path):
            capture = _for_roll_back(capture)
        rules = [*rules, "roll_back"]
    if recheck is not None:
        capture = replace(capture, recheck=recheck)
    if capture.recheck:
        rules = [*rules, "silent_corruption"]
    if reference is not None:
        rules = [*rules, "reference"]
    with _errors_in(None):
        known, chosen = _choose_rules([*(str(folder / file) for file in files), *rules], defaults)
    with _errors_in(path):
        forced = {_name(rule, known) for rule in rules}
        flagged = {} if reference is None else {"reference": {"run": _in_full(reference)}}
        specs = _configure(known, chosen, top.get("rules", {}), forced, flagged)
        listed = binding.convert(top.get("actions", []), list[dict[str, Any]], "actions")
        actions = [_action(table, f"actions[{i}]", specs, folder) for i, table in enumerate(listed)]
        needs = [need for spec in specs for need in _needs(spec)]
    tensors = tuple(dict.fromkeys([*capture.tensors, *needs]))
    if any(spec.name == "reference" for spec in specs):
        capture = replace(capture, every=dict.fromkeys(ROTATING_COLLECTIONS, 1) | capture.every)
    actions += _stop_by_flags(stop_on, specs, actions)
    if capture.roll_back:
        stop = StopUnmended(grace=_configured_stop(actions).grace)
        actions = [*(action.under_roll_back() for action in actions), stop]
    return Config(specs, replace(capture, tensors=tensors), actions, shards, disk)


def _size(top: dict[str, Any], key: str, least: int) -> int | None:
    return parse_size(top[key], key, least) if key in top else None


def _read_toml(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read((MAX_MEGABYTES << 20) + 1)
    except OSError as error:
        raise Error(f"can't be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise Error(f"{NOT_UTF_8} ({error})") from None
    if len(text) > MAX_MEGABYTES << 20:
        raise Error(f"a configuration may have at most {MAX_MEGABYTES} MB")
    if "\0" in text:
        raise Error(f"{NOT_UTF_8} (it has zero bytes, as UTF-16 does)")
    if deep := _DEEP_KEY.search(text):
        line = text.count("\n", 0, deep.start()) + 1
        raise Error(f"line {line}: {TOO_DEEP}")
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise Error(f"is not valid TOML: {error}") from None
    except RecursionError:
        raise Error(TOO_DEEP) from None
    except ValueError:  # Python has a limit of its own on a number's digits
        raise Error(TOO_LARGE) from None
    _check_limits(tables, ())
    return tables


def _check_limits(value: Any, keys: tuple[str, ...]) -> None:
    if len(keys) > MAX_LEVELS:
        raise Error(TOO_DEEP)
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            _check_limits(item, (*keys, str(key)))
    elif isinstance(value, int) and abs(value) >= 10**MAX_DIGITS:
        raise Error(f"{'.'.join(keys)}: {TOO_LARGE}")


@contextlib.contextmanager
def _errors_in(path: str | None) -> Iterator[None]:
    """Name the file in an error, and cut out the middle of one that quotes a long value."""
    try:
        yield
    except Error as error:
        text = str(error)
        if len(text) > MAX_ERROR_LENGTH:
            quarter = MAX_ERROR_LENGTH // 4
            text = f"{text[:quarter]} … {text[-quarter:]}"
        raise Error(f"{path}: {text}" if path else text) from None


def _needs(spec: RuleSpec) -> list[Need]:
    try:
        return list(spec.make().needs)
    except Exception as error:
        raise binding.refusal(error, f"rules.{spec.name}") from None


def _stop_by_flags(
    stop_on: Sequence[str], specs: list[RuleSpec], actions: list[Action]
) -> list[Action]:
    """The action that `--stop-on` asks for. It takes its other keys from a configured `stop`."""
    asking = [spec.name for spec in specs if getattr(spec.make(), "stop_training_on_fire", False)]
    triggers = tuple(_trigger(name, specs, "--stop-on") for name in [*stop_on, *asking])
    return [replace(_configured_stop(actions), on=triggers)] if triggers else []


def _configured_stop(actions: list[Action]) -> Stop:
    return next((action for action in actions if isinstance(action, Stop)), Stop())


def _for_roll_back(capture: Capture) -> Capture:
    for collection in ("weights", "losses"):
        if (steps := capture.every.get(collection, 1)) != 1:
            raise Error(
                f"--roll-back must see the {collection} to tell that a snapshot is sound,"
                f" so capture.every.{collection} can't be {steps}: leave it out, or set it to 1"
            )
    return replace(capture, roll_back=True)


def _capture(fields: Any, profile: Profiling) -> Capture:
    keys = [key for key in _keys(Capture) if key != "profile"]
    given = binding.table(fields, keys, "capture")
    if not isinstance(steps := given.get("every", {}), dict):
        steps = binding.convert(steps, int, "capture.every")
        if steps < 0:
            raise Error(f"capture.every must be 0 or more, not {steps}")
        given["every"] = dict.fromkeys(DEFAULT_COLLECTIONS, steps)
    capture = binding.bind(Capture, given, "capture")
    every = binding.table(capture.every, COLLECTIONS, "capture.every", "collection")
    return replace(capture, every=every, profile=profile)


def _keys(cls: type) -> list[str]:
    return [parameter.name for parameter in binding.parameters(cls)]


def _is_file(rule: str) -> bool:
    return rule.lower().endswith(".py") or os.sep in rule


def _name(rule: str, known: dict[str, RuleSpec]) -> str:
    return "" if _is_file(rule) else binding.choose(rule, known, "rule")


def _choose_rules(asked: Sequence[str], defaults: bool) -> tuple[dict[str, RuleSpec], set[str]]:
    """All rules that there are, and the names of those to run."""
    known = {name: RuleSpec(name) for name in registry.installed()}
    chosen = {
        name for name, rule in registry.installed().items() if defaults and rule.on_by_default
    }
    for file in filter(_is_file, asked):
        for spec in registry.specs_in_file(file):
            if known.setdefault(spec.name, spec) != spec:
                other = known[spec.name].path or "an installed package"
                raise Error(
                    f"{file}: {other} already has a rule called {spec.name}; rename the class"
                )
            chosen.add(spec.name)
    return known, chosen | {_name(rule, known) for rule in asked if not _is_file(rule)}


def _in_full(location: str) -> str:
    """Make a local path absolute, since rules run in a process with another working folder."""
    return location if "://" in location else os.path.abspath(os.path.expanduser(location))


def _configure(
    known: dict[str, RuleSpec],
    chosen: set[str],
    tables: Any,
    forced: set[str],
    flagged: dict[str, dict[str, Any]],
) -> list[RuleSpec]:
    """Apply the `[rules]` table. Flags win: rules in `forced` run, with the keys in `flagged`."""
    running = set(chosen)
    listed: dict[str, Any] = {name: {} for name in flagged}
    listed |= binding.table(tables, known, "rules", "rule")
    for name, given in listed.items():
        where = f"rules.{name}"
        table = {"enabled": given} if isinstance(given, bool) else given
        fields = binding.table(table, ["enabled", *_keys(known[name].rule_class)], where)
        enabled = binding.convert(fields.pop("enabled", True), bool, f"{where}.enabled")
        fields |= flagged.get(name, {})
        known[name] = replace(known[name], parameters=fields)
        if fields:
            known[name].make()  # a mistake is refused even in a rule that is off
        if enabled or name in forced:
            running.add(name)
        else:
            running.discard(name)
    return [spec for name, spec in known.items() if name in running]


def _trigger(name: str, specs: list[RuleSpec], where: str, others: Sequence[str] = ()) -> str:
    running = [*(spec.name for spec in specs), *others]
    chosen = binding.choose(
        name, [*SEVERITIES, *running, *registry.installed()], "rule or severity", where
    )
    if chosen not in (*SEVERITIES, *running):
        raise Error(f"{where}: the rule {chosen} is not turned on")
    return chosen


def _action(fields: dict[str, Any], where: str, specs: list[RuleSpec], folder: Path) -> Action:
    types = [value for key, value in fields.items() if key.lower() == "type"]
    if not types:
        raise Error(f"{where}: type must be set, to one of {', '.join(ACTIONS)}")
    kind = ACTIONS[binding.choose(str(types[0]), ACTIONS, "action type", where)]
    others = {key: value for key, value in fields.items() if key.lower() != "type"}
    action = binding.bind(kind, others, where)
    others_on = [TRIAGE] if kind.runs_on_resolve else []  # a job that has ended can't be stopped
    triggers = (_trigger(name, specs, f"{where}.on", others_on) for name in action.on)
    action = replace(action, on=tuple(triggers))
    if isinstance(action, CallAction):
        action = action.relative_to(folder)
    action.check(where)
    return action
