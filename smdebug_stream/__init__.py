"""Live debugging of distributed training: which rank, which step, which layer, and why."""

# Every Python process of a job imports this file, so the names are imported on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from .client.comparing import Difference
    from .client.diff import Comparison, diff
    from .client.inbox import Gap
    from .client.subscription import subscribe
    from .compat.exported import ReductionConfig, SaveConfig, SaveConfigMode, modes
    from .errors import Error, TrainingStopped
    from .events.changes import ChangeTracker
    from .events.records import Alert, Event, Metric
    from .events.signals import Signals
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
    "Difference",
    "Digest",
    "Error",
    "Event",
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
    "diff",
    "modes",
    "open_run",
    "subscribe",
]

_MODULES = {
    "client.diff": ("Comparison", "diff"),
    "client.comparing": ("Difference",),
    "client.inbox": ("Gap",),
    "client.subscription": ("subscribe",),
    "compat.exported": ("ReductionConfig", "SaveConfig", "SaveConfigMode", "modes"),
    "errors": ("Error", "TrainingStopped"),
    "events.changes": ("ChangeTracker",),
    "events.records": ("Alert", "Event", "Metric"),
    "events.signals": ("Signals",),
    "events.stats": ("Stats",),
    "events.step": ("Digest", "Step"),
    "events.tensors": ("Need",),
    "rules.operator": ("Operator", "Scope"),
    "store.run": ("Run", "open_run"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        import importlib

        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
