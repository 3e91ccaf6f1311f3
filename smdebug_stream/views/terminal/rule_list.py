"""Formats a rule's description and parameters for `smdebug-stream rules`."""

from __future__ import annotations

import ast
import inspect
import json
import textwrap
from dataclasses import MISSING, Field
from itertools import pairwise
from typing import Any

from ...rules import binding
from ...rules.operator import Operator
from ...rules.registry import RuleSpec

SETTING_WIDTH = 30


def describe(spec: RuleSpec, on: bool, in_full: bool) -> str:
    """The rule's name, its docstring, and each parameter's value and doc.

    Unless `in_full`, it gives only the docstring's first paragraph, and leaves out the parameters
    common to all rules that are at their defaults.
    """
    rule = spec.rule_class
    lines = [f"{spec.name} ({'on' if on else 'off'})"]
    doc = inspect.cleandoc(rule.__doc__ or "")
    made_up = doc.startswith(f"{rule.__name__}(")  # by @dataclass, where there is none
    if doc and not made_up:
        lines.append(textwrap.indent(doc if in_full else doc.partition("\n\n")[0], "  "))
    if in_full:
        lines += ["", "  Parameters:"]

    docs = _field_docs(rule, spec.source)
    common = {field.name: _default(field) for field in binding.parameters(Operator)}
    for field in sorted(binding.parameters(rule), key=lambda field: field.name in common):
        value = spec.parameters.get(field.name, _default(field))
        if in_full or field.name not in common or value != common[field.name]:
            setting = f"{field.name} = {_shown(value)}"
            lines.append(f"    {setting:<{SETTING_WIDTH}}  {docs.get(field.name, '')}".rstrip())
    return "\n".join(lines)


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _shown(value: Any) -> str:
    if value is MISSING:
        return "(required)"
    if value is None:
        return "(not set)"
    return json.dumps(value, default=str)


def _field_docs(rule: type, source: str) -> dict[str, str]:
    """The text under each field. Python doesn't keep those, so they are read from the source."""
    docs = {}
    for cls in reversed(rule.__mro__[:-1]):
        for statement, following in pairwise(_body_of(cls, source)):
            match statement, following:
                case ast.AnnAssign(target=name), ast.Expr(value=ast.Constant(value=str(text))):
                    docs[ast.unparse(name)] = " ".join(text.split())
    return docs


def _body_of(cls: type, source: str) -> list[ast.stmt]:
    """A class's statements. `source` is the user's file, for classes that `inspect` can't find."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    except (OSError, TypeError):
        tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.name == cls.__name__:
            return node.body
    return []
