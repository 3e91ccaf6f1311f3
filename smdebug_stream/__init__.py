"""Live debugging of distributed training: which rank, which step, which layer, and why."""

# Every Python process of a job imports this file, so it imports nothing, not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .autoattach import attach
    from .client.diff import Comparison, Difference, diff
    from .client.subscription import Gap, subscribe
    from .compat.exported import ReductionConfig, SaveConfig, SaveConfigMode, modes
    from .errors import Error, TrainingStopped
    from .events.changes import ChangeTracker
    from .events.endings.exits import ExitTracker
    from .events.records import Alert, Event, Metric
    from .events.signals import CopyState, Signals
    from .events.stats import Stats
    from .events.step import Digest, Step
    from .events.tensors import Need
    from .rules.operator import Operator, Scope
    from .store.run import Run, open_run

__version__ = "0.2.0"
__all__ = [
    "Alert",
    "ChangeTracker",
    "Comparison",
    "CopyState",
    "Difference",
    "Digest",
    "Error",
    "Event",
    "ExitTracker",
    "Gap",
    "Metric",
    "Need",
    "Operator",
    "ReductionConfig",
    "Run",
    "SaveConfig",
    "SaveConfigMode",
    "Scope",
    "Signals",
    "Stats",
    "Step",
    "TrainingStopped",
    "attach",
    "diff",
    "modes",
    "open_run",
    "subscribe",
]

_MODULES = {
    ".autoattach": ("attach",),
    ".client.diff": ("Comparison", "Difference", "diff"),
    ".client.subscription": ("Gap", "subscribe"),
    ".compat.exported": ("ReductionConfig", "SaveConfig", "SaveConfigMode", "modes"),
    ".errors": ("Error", "TrainingStopped"),
    ".events.changes": ("ChangeTracker",),
    ".events.endings.exits": ("ExitTracker",),
    ".events.records": ("Alert", "Event", "Metric"),
    ".events.signals": ("CopyState", "Signals"),
    ".events.stats": ("Stats",),
    ".events.step": ("Digest", "Step"),
    ".events.tensors": ("Need",),
    ".rules.operator": ("Operator", "Scope"),
    ".store.run": ("Run", "open_run"),
}

PACKAGE_FOLDER = f"{__path__[0]}/"
"""Where this package is installed. With its slash, it is a prefix of our own files' paths only."""


def lazy_exports(
    package: "dict[str, Any]", modules: "dict[str, tuple[str, ...]]", default: str = ""
) -> "tuple[Callable[[str], object], Callable[[], list[str]]]":
    """Make a package's `__getattr__` and `__dir__`, so that its names are imported on first use.

    Args:
        package: The package's `globals()`, whose `__all__` lists the names.
        modules: For each module, by its relative name, the names that come from it.
        default: The module from which the rest of `__all__` comes.
    """
    sources = {name: module for module, names in modules.items() for name in names}

    def __getattr__(name: str) -> object:
        if name not in package["__all__"]:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        import importlib

        module = importlib.import_module(sources.get(name, default), package["__name__"])
        package[name] = getattr(module, name)
        return package[name]

    def __dir__() -> list[str]:
        return [*package["__all__"], *(name for name in package if name.startswith("__"))]

    return __getattr__, __dir__


if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(globals(), _MODULES)
