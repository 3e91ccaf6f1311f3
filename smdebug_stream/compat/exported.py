"""smdebug's names that every framework's package, such as `smdebug_stream.pytorch`, exports."""

from __future__ import annotations

from typing import Any

from .config.collection import Collection, CollectionKeys
from .config.reductions import ReductionConfig
from .config.save_config import SaveConfig, SaveConfigMode
from .modes import ModeKeys as modes

__all__ = [
    "Collection",
    "CollectionKeys",
    "ReductionConfig",
    "SaveConfig",
    "SaveConfigMode",
    "create_trial",
    "modes",
]


def create_trial(path: Any, *args: Any, **kwargs: Any) -> Any:
    """See `smdebug_stream.trials.create_trial`."""
    from .stored_trial import create_trial  # here, so that a rank does without the store

    return create_trial(path, *args, **kwargs)
