"""Finds rules: those that packages install under an entry point, and those in users' files."""

from __future__ import annotations

import hashlib
import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import Error
from ..masking import masked
from . import binding
from .operator import Operator, overrides

GROUP = "smdebug_stream.rules"
OURS = "smdebug_stream."
BUILT_IN, BUILT_IN_ON_ROWS = "built-in", "built-in, on all rows"
"""The rule workers of the built-in rules: of those that accept digests, and of the others."""


@dataclass(frozen=True)
class RuleSpec:
    """A rule's name, parameters and source, from which another process can build the same rule."""

    name: str
    parameters: dict[str, Any] = field(default_factory=dict)
    path: str = ""
    """The user's file that defines it. Empty for an installed rule."""
    source: str = field(default="", repr=False)

    @property
    def rule_class(self) -> type[Operator]:
        known = rules_in(run_source(self.path, self.source)) if self.path else installed()
        return known[binding.choose(self.name, known, "rule", self.path)]

    @property
    def rule_worker(self) -> str:
        """The name of the actor that runs this rule.

        Each user's file and each other package gets its own, so that none can delay the default
        rules. So do the built-in rules that need every row, as a worker's rules read one stream.
        """
        if self.path:
            return self.path
        rule = self.rule_class
        if not rule.__module__.startswith(OURS):
            return rule.__module__.partition(".")[0]
        return BUILT_IN if _accepts_digests(rule) else BUILT_IN_ON_ROWS

    def make(self) -> Operator:
        where = f"rules.{self.name}"
        rule = binding.bind(self.rule_class, self.parameters, where)
        if rule.fire_after < 1 or rule.clear_after < 1:
            raise Error(f"{where}: fire_after and clear_after must be 1 or more")
        return rule

    def to_stored(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "parameters": masked(self.parameters),
            "path": self.path,
            "sha256": digest(self.source),
        }


def digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest() if source else ""


def rule_workers(specs: Iterable[RuleSpec]) -> dict[str, list[RuleSpec]]:
    grouped: dict[str, list[RuleSpec]] = {}
    for spec in specs:
        grouped.setdefault(spec.rule_worker, []).append(spec)
    return grouped


def make_all(specs: Iterable[RuleSpec]) -> list[Operator]:
    return [spec.make() for spec in specs]


def take_digests(rules: Iterable[Operator]) -> bool:
    """Whether all these rules accept digests in place of whole steps, or read no steps."""
    return all(map(_accepts_digests, rules))


def _accepts_digests(rule: Operator | type[Operator]) -> bool:
    reads_steps = overrides(rule, "on_step") or overrides(rule, "on_unfinished_step")
    return rule.takes_digests or not reads_steps


def is_built_in(rule_worker: str) -> bool:
    return rule_worker in (BUILT_IN, BUILT_IN_ON_ROWS)


def effects_of(rules: Iterable[Operator]) -> dict[str, list[str]]:
    """Each rule's name, with the names in its `explains`."""
    effects = {}
    for rule in rules:
        listed: Any = rule.explains
        if isinstance(listed, str):  # ("loss_spike") lacks its comma
            listed = re.findall(r"\w+", listed)
        effects[rule.name] = [str(name) for name in listed]
    return effects


def rules_in(module: ModuleType) -> dict[str, type[Operator]]:
    """The rules that a module or package defines, but for those whose names start with "_"."""
    rules = {}
    for name, value in vars(module).items():
        if not inspect.isclass(value) or name.startswith("_"):
            continue
        if not f"{value.__module__}.".startswith(f"{module.__name__}."):  # it was only imported
            continue
        # smdebug's `Rule` makes an operator of its subclasses.
        rule: Any = value.as_operator() if hasattr(value, "as_operator") else value
        if issubclass(rule, Operator):
            rules[rule.name] = rule
    return rules


@cache
def installed() -> dict[str, type[Operator]]:
    """All rules that packages install, by name. Another package can't replace a built-in rule.

    An entry point names a rule's class, or a module of rules.
    """
    ours_first = sorted(entry_points(group=GROUP), key=lambda entry: not _is_ours(entry))
    found: dict[str, type[Operator]] = {}
    for entry in ours_first:
        found = _rules_at(entry) | found
    return dict(sorted(found.items()))


def _is_ours(entry: EntryPoint) -> bool:
    return entry.value.startswith(OURS)


def _rules_at(entry: EntryPoint) -> dict[str, type[Operator]]:
    try:
        target = entry.load()
    except Exception as error:
        if _is_ours(entry):
            raise
        message = f"smdebug_stream: the rules in {entry.value} can't be loaded: {error!r}"
        print(message, file=sys.stderr)
        return {}
    return rules_in(target) if isinstance(target, ModuleType) else {target.name: target}


def read_source(path: str | Path) -> tuple[str, str]:
    """A file's full path and its text."""
    try:
        file = Path(path).expanduser().resolve()
        return str(file), decode_source(file.read_bytes())
    except (OSError, SyntaxError, UnicodeError) as error:
        raise Error(f"can't read {path}: {getattr(error, 'strerror', None) or error}") from None


@cache
def run_source(path: str, source: str) -> ModuleType:
    """Run a user's file as a module. Tracebacks quote `source`, even if the file has changed."""
    module = ModuleType(f"_rules_{digest(path + source)[:12]}")
    module.__file__ = path
    sys.modules[module.__name__] = module
    linecache.cache[path] = (len(source), None, source.splitlines(True), path)
    sys.path.append(str(Path(path).parent))  # for the modules beside it
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == path]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise Error(f"{path}, line {line}: {type(error).__name__}: {error}") from None
    return module


def specs_in_file(path: str | Path) -> list[RuleSpec]:
    file, source = read_source(path)
    rules = rules_in(run_source(file, source))
    if not rules:
        raise Error(f"{path} defines no subclass of smdebug_stream.Operator, or of Rule")
    return [RuleSpec(name, {}, file, source) for name in rules]
