"""Applying rows of the table, to a small library of the test's own."""

import importlib
import inspect
import pickle
import sys

import pytest

from smdebug_stream.rank import patching
from smdebug_stream.rank.patching.table import PATCHES, Patch

LIBRARY = """
class Base:
    def scale(self, x, by=2):
        return x * by

class Child(Base):
    pass
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A function that applies a row with these targets, and then imports the library."""
    (tmp_path / "small_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(patching, "_applied", set())
    monkeypatch.setattr(patching, "_missing", {})
    monkeypatch.setattr(patching, "_report", None)

    def patched(*paths, apply=lambda name: patching.apply(name, plus_one)):
        targets = tuple(f"small_library:{path}" for path in paths)
        row = Patch(targets, why="A test.", lost="nothing is added")
        monkeypatch.setitem(PATCHES, "test", row)
        for _ in range(2):
            apply("test")
        assert "small_library" not in sys.modules
        return importlib.import_module("small_library")

    yield patched
    del sys.modules["small_library"]


def plus_one(original):
    return lambda *args, **kwargs: original(*args, **kwargs) + 1


def test_a_function_is_wrapped_once_however_it_is_reached(library):
    module = library("Base.gone|scale", "Child.scale")
    assert module.Base().scale(5) == module.Child().scale(5) == 11


@pytest.mark.parametrize("owner", ["Base", "Child"])
def test_a_wrapper_pickles_and_looks_like_the_original(library, owner):
    function = getattr(library(f"{owner}.scale"), owner).scale
    assert function(None, 5) == 11
    assert pickle.loads(pickle.dumps(function)) is function
    assert inspect.getfullargspec(function).args == ["self", "x", "by"]
    assert "return x * by" in inspect.getsource(function)


@pytest.mark.parametrize("path", ["Base.gone", "Gone.scale", "Base.__call__"])
def test_a_missing_target_is_reported_to_a_listener_that_comes_later(library, path):
    module = library(path, "Base.scale")
    said = []
    patching.report_missing(said.append)
    assert said == [
        f"This version of the library has no small_library.{path}, so nothing is added."
    ]
    assert module.Base().scale(5) == 11


def test_a_function_runs_though_the_action_before_it_raises(library):
    seen = []

    def action(_, x):
        seen.append(x)
        raise RuntimeError("planted")

    module = library("Base.scale", apply=lambda name: patching.call_before(name, action))
    assert (module.Base().scale(5, by=3), seen) == (15, [5])
