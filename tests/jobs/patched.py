"""Wraps the targets that it is given, and prints those that are missing or behave differently."""

import copy
import importlib
import inspect
import json
import pickle
import sys
import types
import warnings

from smdebug_stream.rank import patching
from smdebug_stream.rank.patching.table import PATCHES


def passing_through(original):
    return lambda *args, **kwargs: original(*args, **kwargs)


def is_picklable(function):
    return all(pickle.loads(pickle.dumps(function, way)) == function for way in (2, 5))


def scripted(function):
    """What TorchScript makes of a call: an operator's name, or the function that it compiles."""
    import torch

    compiled = getattr(function, "__prepare_scriptable__", lambda: function)()
    return torch.jit._builtins._find_builtin(function), getattr(compiled, "__code__", None)


LOOKS = {
    "name": lambda function: function.__name__,
    "doc": inspect.getdoc,
    "source": inspect.getsource,
    "signature": lambda function: list(inspect.signature(function).parameters),
    "arguments": lambda function: inspect.getfullargspec(function).args[
        inspect.ismethod(function) :
    ],
    "generator": inspect.isgeneratorfunction,
    "coroutine": inspect.iscoroutinefunction,
    "pickle": is_picklable,
    "copy": lambda function: copy.deepcopy(function) == function,
    "script": scripted,
}


def looks_of(function):
    """Without those that raise."""
    found = {}
    for name, look in LOOKS.items():
        try:
            found[name] = look(function)
        except Exception:
            continue
    return found


def main(targets):
    warnings.simplefilter("ignore")
    if not any(target.startswith("torch") for target in targets):
        del LOOKS["script"]
    places = {}
    for target in targets:
        module, path = target.split(":")
        places[target] = patching.find(importlib.import_module(module), path)
    problems = [f"{target} is missing" for target, place in places.items() if place is None]
    originals = {target: getattr(*place) for target, place in places.items() if place}
    before = {target: looks_of(function) for target, function in originals.items()}
    for name, row in PATCHES.items():
        PATCHES[name] = row._replace(targets=tuple(set(row.targets) & set(originals)))
        patching.apply(name, passing_through)
    for target, original in originals.items():
        assert getattr(*places[target]) is not original, target
        after = looks_of(getattr(*places[target]))
        changed = [name for name, was in before[target].items() if after.get(name) != was]
        if isinstance(places[target][0], types.ModuleType) and before[target].get("pickle"):
            if not looks_of(original).get("pickle"):  # a script may have imported it by name
                changed.append("the original's pickle")
        problems += [f"{target} differs in {name}" for name in changed]
    print(json.dumps(problems))


main(sys.argv[1:])
