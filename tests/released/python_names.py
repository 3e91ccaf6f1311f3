"""Describes the public Python names of the installed package, one to a line.

    python python_names.py           # all but MXNet's and JAX's
    python python_names.py mxnet     # in an environment that has MXNet; and likewise jax

It is a program because it imports every framework. It uses public names alone, so a release can
run it too.
"""

import dataclasses
import enum
import importlib
import inspect
import os
import sys
from pathlib import Path

import smdebug_stream as ss

PACKAGE = "smdebug_stream"
MODULES = "exceptions testing trials rules rules.rule rules.rule_invoker pytorch tensorflow xgboost"
PROTOCOLS = ("__iter__", "__next__", "__getitem__", "__contains__", "__enter__", "__exit__")
NOT_CONSTRUCTED = ("Digest", "Step", "Stats", "Trial", "Tensor")
"""Users are given these. How the package makes them is private."""
PRIVATE_MEMBERS = (
    "Collection.modules",
    "Hook.dialect",
    "KerasHook.dialect",
    "Rule.as_operator",
    "Stats.info().from_json",
    "subscribe().connect_if_up",
)
"""Undocumented, and for the package's own use, though their names have no underscore."""
STORED_RUN = Path(__file__).parent / "data" / "finished"


class Text(str):
    """Stands for a default in a signature."""

    __repr__ = str.__str__


def signature(function, bound=False):
    """As it would be written, with no annotations and no `self`."""
    parameters = list(inspect.signature(function).parameters.values())
    if bound:
        del parameters[0]
    return str(inspect.Signature([_plain(parameter) for parameter in parameters]))


def _plain(parameter):
    default = parameter.default
    if isinstance(default, enum.Enum):
        default = Text(f"modes.{default.name}")
    elif repr(default) == "<factory>":
        default = Text("...")
    name = parameter.name
    if parameter.kind == parameter.VAR_POSITIONAL:
        name = "args"
    elif parameter.kind == parameter.VAR_KEYWORD:
        name = "kwargs"
    return parameter.replace(name=name, default=default, annotation=parameter.empty)


def _member_names(cls, instance):
    ours = [base for base in cls.__mro__ if base.__module__.startswith(PACKAGE)]
    names = {name for base in ours for name in vars(base)}
    names |= set(getattr(instance, "__dict__", ()))
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    return sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)


def members(path, cls, instance):
    for name in _member_names(cls, instance):
        if any(f"{path}.{name}".endswith(f".{private}") for private in PRIVATE_MEMBERS):
            continue
        member = inspect.getattr_static(cls, name, None)
        if name in PROTOCOLS:
            yield f"protocol {path}.{name}"
        elif isinstance(member, classmethod | staticmethod):
            yield f"function {path}.{name}{signature(getattr(cls, name))}"
        elif callable(member):
            yield f"method {path}.{name}{signature(member, bound=True)}"
        elif name.isupper():
            yield f"constant {path}.{name} = {getattr(member, 'value', member)!r}"
        else:
            yield f"attribute {path}.{name}"


def _class(path, cls, instance, paths):
    if issubclass(cls, enum.Enum):
        yield f"enum {path}"
        yield from (f"constant {path}.{member.name} = {member.value}" for member in cls)
        return
    constructed = inspect.isfunction(cls.__init__) and cls.__name__ not in NOT_CONSTRUCTED
    yield f"class {path}{signature(cls) if constructed else ''}"
    if dataclasses.is_dataclass(cls):
        yield f"dataclass {path}"
    for base in cls.__mro__[1:]:
        if base in paths:
            yield f"subclass {path} of {paths[base]}"
        elif base.__module__ == "builtins" and base not in (object, BaseException):
            yield f"subclass {path} of {base.__name__}"
    yield from members(path, cls, instance)


def _instance(cls, samples):
    """An instance shows the attributes that `__init__` sets."""
    for sample in samples:
        if isinstance(sample, cls):
            return sample
    if issubclass(cls, enum.Enum) or not inspect.isfunction(cls.__init__):
        return None
    if dataclasses.is_dataclass(cls) or cls is ss.Digest:
        return None
    parameters = inspect.signature(cls).parameters.values()
    required = [each.name for each in parameters if each.default is each.empty]
    return cls(*(ss.modes.TRAIN if name == "mode" else "1" for name in required))


def describe(modules, samples=()):
    """A name that several modules offer is described under the first."""
    paths = {}
    aliases = []
    for module in map(importlib.import_module, modules):
        for name in sorted(module.__all__):
            path = f"{module.__name__}.{name}"
            value = getattr(module, name)
            if name == "create_trial" and not path.endswith(".trials.create_trial"):
                aliases.append(f"function {path}")  # it takes the arguments of the one in `trials`
                continue
            first = paths.setdefault(value, path)
            if first != path:
                aliases.append(f"alias {path} = {first}")
    for value, path in paths.items():
        if inspect.isclass(value):
            yield from _class(path, value, _instance(value, samples), paths)
        else:
            yield f"function {path}{signature(value)}"
    yield from aliases


def of_all_but_mxnet():
    from smdebug_stream.rules import Rule
    from smdebug_stream.trials import create_trial

    run = ss.open_run(STORED_RUN)
    step = next(run.steps())
    trial = create_trial(STORED_RUN)
    samples = [run, step, step.stats, trial, trial.tensor(trial.tensor_names()[0])]
    if hasattr(ss, "__version__"):
        yield f"attribute {PACKAGE}.__version__"
    yield from describe([PACKAGE, *(f"{PACKAGE}.{name}" for name in MODULES.split())], samples)
    with ss.subscribe(STORED_RUN) as subscription:
        given_by_calls = {
            "subscribe()": subscription,
            "Stats.info()": step.stats.info("losses/loss"),
            "Stats.spread()": step.stats.spread(),
            "rules.Rule.req_tensors": Rule(trial).req_tensors,
        }
        for call, value in given_by_calls.items():
            yield from members(f"{PACKAGE}.{call}", type(value), value)


if __name__ == "__main__":
    os.environ["SMDEBUG_STREAM_DISABLE"] = "1"  # so that a hook can be made with no run
    lines = describe([f"{PACKAGE}.{sys.argv[1]}"]) if sys.argv[1:] else of_all_but_mxnet()
    print(*lines, sep="\n")
