"""smdebug's way to read what a hook saved."""

from .compat.trial.base import StepState, Trial, no_refresh, refresh
from .compat.trial.stored import create_trial
from .compat.trial.tensor import Tensor

__all__ = ["StepState", "Tensor", "Trial", "create_trial", "no_refresh", "refresh"]
