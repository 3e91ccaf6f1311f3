"""smdebug's `trials` module: `create_trial` opens the tensors that a hook saved."""

from .compat.trial.base import StepState, Tensor, Trial, no_refresh, refresh
from .compat.trial.stored import create_trial

__all__ = ["StepState", "Tensor", "Trial", "create_trial", "no_refresh", "refresh"]
