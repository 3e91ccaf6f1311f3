"""Describes all that is public but Python names: rules, commands, configuration and tables.

Run as a program, it prints those lines.
"""

import argparse
import ast
import dataclasses
import inspect
import json
import os
import re
import tempfile
from importlib.metadata import distribution
from pathlib import Path

import smdebug_stream as ss
from smdebug_stream import cli, operators
from smdebug_stream.rules import config
from smdebug_stream.store.arrow.schemas import SCHEMAS

EVERY_TABLE = """
[capture]
tensors = [{ pattern = "weights/*" }]

[profile]
windows = [{}]
"""
"""A configuration with one table of each kind, whose other keys keep their defaults."""
LEAST_ACTIONS = {
    "stop": {},
    "webhook": {"url": "http://127.0.0.1/"},
    "call": {"function": "builtins:repr"},
    "sns": {"phone": "+15550100"},
    "stop_training_job": {"job_name": "job"},
}
"""For each type of action, the keys that it can't do without. Loading these contacts nothing."""
OUR_VARIABLE = re.compile(r"SMDEBUG_\w+|SMPROFILER_\w+|USE_SMDEBUG|TENSORBOARD_CONFIG_FILE_PATH")
PRIVATE_VARIABLES = {"SMDEBUG_STREAM_LINK"}
"""`run` sets this one for its ranks."""


def to_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {to_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value).replace("Infinity", "inf")


def load(text):
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
        file.write(text)
        file.flush()
        return config.load(file.name)


def _setting(name, default):
    return name if default is None else f"{name} = {to_toml(default)}"


def rules():
    for class_name in operators.__all__:
        rule = getattr(operators, class_name)
        state = "on" if rule.on_by_default else "off"
        yield f"rule {rule.name} is operators.{class_name}, {state} by default"
        for field in sorted(dataclasses.fields(rule), key=lambda field: field.name):
            if field.init:
                has_factory = field.default_factory is not dataclasses.MISSING
                default = field.default_factory() if has_factory else field.default
                yield _setting(f"key rules.{rule.name}.{field.name}", default)


def _argument(action):
    name = action.option_strings[-1] if action.option_strings else action.dest.upper()
    if action.option_strings and action.nargs != 0:
        name += " VALUE"
    if isinstance(action, argparse._AppendAction) or action.nargs in ("*", "+", "..."):
        name += " ..."
    if action.option_strings and action.required:
        name += " (required)"
    if action.default and action.default != argparse.SUPPRESS:
        name += f" = {action.default}"
    return name


def commands():
    parser = cli._parser()
    [chooser] = [action for action in parser._actions if action.choices]
    for action in parser._actions:
        if action is not chooser:
            yield f"command {_argument(action)}"
    for name, command in chooser.choices.items():
        for action in command._actions:
            if action.dest != "help":
                yield f"command {name} {_argument(action)}"
            for choice in action.choices or ():
                yield f"command {name} {action.option_strings[-1]} {choice}"


def _keys(path, table, given=()):
    for name in inspect.signature(type(table)).parameters:
        yield _setting(f"key {path}.{name}", None if name in given else getattr(table, name))


def configuration():
    from smdebug_stream.protocol.capture import COLLECTIONS
    from smdebug_stream.rules.actions import ACTIONS

    capture = load(EVERY_TABLE).capture
    yield "key rule_files = []"
    for line in _keys("capture", capture, given=("tensors", "every", "profile")):
        if line != "key capture.profile":  # it holds the table [profile]
            yield line
    yield from (f"key capture.every.{collection}" for collection in COLLECTIONS)
    yield from _keys("capture.tensors[]", capture.tensors[0], given=("pattern",))
    yield from _keys("profile", capture.profile, given=("windows",))
    yield from _keys("profile.windows[]", capture.profile.windows[0])
    for kind in ACTIONS:
        least = LEAST_ACTIONS[kind]
        [action] = load(f"actions = [{to_toml({'type': kind, **least})}]").actions
        yield from _keys(f"actions[{kind}]", action, given=least)


def variables():
    """Those that the source names. test_released_variables.py checks what each does."""
    texts = {
        node.value
        for file in Path(ss.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    for name in sorted(set(filter(OUR_VARIABLE.fullmatch, texts)) - PRIVATE_VARIABLES):
        yield f"variable {name}"


def tables():
    for name, schema in SCHEMAS.items():
        yield from (f"column {name}.{column.name}: {column.type}" for column in schema)
    alert = ss.Alert(rule="", time=0.0, message="")
    yield from (f"alert-json {field}" for field in alert.to_dict())


def packaging():
    package = distribution("smdebug-stream")
    for entry in package.entry_points:
        entry.load()
        yield f"entry-point {entry.group} {entry.name}"
    for extra in sorted(set(package.metadata.get_all("Provides-Extra")) - {"dev", "bench"}):
        yield f"extra {extra}"


def describe():
    return [*rules(), *commands(), *configuration(), *variables(), *tables(), *packaging()]


if __name__ == "__main__":
    os.environ.pop("SMDEBUG_STREAM_CONFIG", None)
    print(*describe(), sep="\n")
