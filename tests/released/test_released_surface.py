"""Today's package offers all that a release offered, and nothing that is not on the list.

The list is the files in surface/. A release's file never changes. To make something public, add
the line that this test asks for to surface/added.txt, and document it.
"""

import ast
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

import interfaces
import pytest
from support import ROOT, other_python, with_packages_of

from smdebug_stream import __version__, cli

HERE = Path(__file__).parent
RELEASE_DIGESTS = {"0.1.0.txt": "8d7aec95ed9f6873"}
CALLABLE = re.compile(r"((?:class|function|method) [\w.()]*?\w)(\((?!\)\.).*\))?")


def read_list(pattern):
    files = HERE.glob(f"surface/{pattern}.txt")
    lines = [line for file in files for line in file.read_text().splitlines()]
    return [line for line in lines if line and not line.startswith("#")]


WITHDRAWN = read_list("withdrawn")
LISTED = [line for line in read_list("*") if line not in WITHDRAWN]


@pytest.fixture(scope="module")
def offered(tmp_path_factory):
    def python_names(python, *arguments, **variables):
        command = [python, HERE / "python_names.py", *arguments]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    site = tmp_path_factory.mktemp("site")
    (site / "smdebug_stream").symlink_to(ROOT / "smdebug_stream")
    of_mxnet = python_names(other_python("mxnet"), "mxnet", PYTHONPATH=str(site))
    of_jax = python_names(sys.executable, "jax", **with_packages_of("jax"))
    return [*python_names(sys.executable), *of_mxnet, *of_jax, *interfaces.describe()]


def parse_signature(text):
    """By name: an argument's place or None, whether it may be named, and its default or None."""
    arguments = ast.parse(f"def _{text}: pass").body[0].args
    placed = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(placed) - len(arguments.defaults)) + arguments.defaults
    found = {}
    for place, (argument, default) in enumerate(zip(placed, defaults, strict=True)):
        named = argument not in arguments.posonlyargs
        found[argument.arg] = (place, named, default and ast.unparse(default))
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found[argument.arg] = (None, True, default and ast.unparse(default))
    for stars, argument in {"*": arguments.vararg, "**": arguments.kwarg}.items():
        if argument:
            found[stars] = (None, False, "()")
    return found


def accepts_every_call(old_signature, new_signature):
    old, new = parse_signature(old_signature), parse_signature(new_signature)
    for name, (place, named, default) in old.items():
        if name not in new:
            return False
        new_place, new_named, new_default = new[name]
        moved = place is not None and place != new_place
        if moved or (named and not new_named) or default not in (None, new_default):
            return False
    return all(default is not None for name, (_, _, default) in new.items() if name not in old)


def broken_promises(listed, offered):
    signatures = dict(found.groups() for found in map(CALLABLE.fullmatch, offered) if found)

    def is_kept(line):
        found = CALLABLE.fullmatch(line)
        if not found or found[1] not in signatures:
            return False
        old, new = found[2], signatures[found[1]]
        return old is None or (new is not None and accepts_every_call(old, new))

    return [line for line in listed if line not in offered and not is_kept(line)]


def test_all_that_is_listed_is_still_offered(offered):
    broken = broken_promises(LISTED, offered)
    assert not broken, "users rely on these:\n" + "\n".join(broken)


def test_all_that_is_offered_is_listed(offered):
    new = [line for line in offered if line not in LISTED]
    assert not new, "make these private, or add them to surface/added.txt:\n" + "\n".join(new)


def test_the_changelog_has_this_version_and_all_that_is_withdrawn():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert f"## {__version__}\n" in changelog
    for line in WITHDRAWN:
        assert re.match(r"\w+ ([\w.-]+)", line)[1].rpartition(".")[2] in changelog


def test_a_releases_list_never_changes():
    for name, digest in RELEASE_DIGESTS.items():
        assert hashlib.sha256((HERE / "surface" / name).read_bytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize(
    ("today", "kept"),
    [
        ("(a, b=1, d=3, *, c=2, e=4)", True),
        ("(a=0, b=1, c=2)", True),
        ("(a, d=3, b=1, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, /, b=1, *, c=2)", False),
        ("(a, b=5, *, c=2)", False),
        ("(a, b=1, *, c)", False),
        ("(a, b=1, *, c=2, e)", False),
        ("(z, b=1, *, c=2)", False),
        ("(a, b=1)", False),
    ],
)
def test_the_guard_tells_a_signature_that_grew_from_one_that_broke(today, kept):
    listed = ["method x.f().g(a, b=1, *, c=2)"]
    assert broken_promises(listed, [f"method x.f().g{today}"]) == ([] if kept else listed)


def listed_keys():
    """Each key's dotted path, and its default as TOML if it has one."""
    for line in LISTED:
        if line.startswith("key "):
            path, _, default = line.removeprefix("key ").partition(" = ")
            yield path, default


def test_every_listed_key_loads_with_its_default():
    tables = {}
    for path, default in listed_keys():
        if default:
            table, _, key = path.rpartition(".")
            tables.setdefault(table, []).append(f"{key} = {default}")
    text = tables.pop("")
    for table, settings in tables.items():
        name, is_listed, kind = table.rstrip("]").partition("[")
        required = {"pattern": "*"} if name == "capture.tensors" else {}
        if kind:
            required = {"type": kind, **interfaces.LEAST_ACTIONS[kind]}
        text.append(f"[[{name}]]" if is_listed else f"[{name}]")
        text += [f"{key} = {interfaces.to_toml(value)}" for key, value in required.items()]
        text += settings
    loaded = interfaces.load("\n".join(text))
    configured = {table.removeprefix("rules.") for table in tables if table.startswith("rules.")}
    assert configured == {spec.name for spec in loaded.rules}
    assert {action.type for action in loaded.actions} == set(interfaces.LEAST_ACTIONS)


def test_every_listed_collection_takes_a_cadence():
    prefix = "capture.every."
    every = {path.removeprefix(prefix): 3 for path, _ in listed_keys() if path.startswith(prefix)}
    assert interfaces.load(f"capture.every = {interfaces.to_toml(every)}").capture.every == every


def test_every_listed_flag_parses():
    needed = {
        "diff": ["a", "b"],
        "serve": [],
        "run": [],
        "rules": [],
        "import": ["spools", "--out", "run"],
    }
    samples = {("trace", "--steps"): "1:2", ("profile", "--kind"): "python"}
    samples |= {(command, "--keep-size"): "7GB" for command in ("run", "serve", "prune")}
    samples |= {(command, "--to"): "wandb" for command in ("run", "serve", "export")}
    samples |= {(command, "--recheck"): "0.5" for command in ("run", "serve")}
    flags = [line.split()[1:] for line in LISTED if re.match(r"command \w+ --", line)]
    assert len(flags) > 40
    for command, flag, *rest in flags:
        given = [flag, *rest[:1]]
        if "VALUE" in given:
            given = [flag, samples.get((command, flag), "7")]
        if command == "export" and flag not in ("--tensorboard", "--prometheus", "--to"):
            given += ["--tensorboard", "folder"]
        options = cli._parser().parse_args([command, *needed.get(command, ["run"]), *given])
        assert getattr(options, flag.removeprefix("--").replace("-", "_"))
