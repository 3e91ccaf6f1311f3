"""smdebug's modes, which label a step as training, evaluation or prediction."""

from __future__ import annotations

from enum import Enum


class ModeKeys(Enum):
    """A step's mode. GLOBAL stands for all steps together, or for those with no mode set."""

    TRAIN = 1
    EVAL = 2
    PREDICT = 3
    GLOBAL = 4


def as_mode(mode: object) -> ModeKeys:
    """Convert a mode or its name, in any letter case."""
    name = mode.name if isinstance(mode, Enum) else str(mode).upper()
    if name not in ModeKeys.__members__:
        raise ValueError(
            f"mode must be one of train, eval, predict and global, or of smd.modes, not {mode!r}"
        )
    return ModeKeys[name]
