"""smdebug's `trials` module: `create_trial` opens the tensors that a hook saved."""

from .compat.stored_trial import create_trial
from .compat.trial import StepState, Tensor, Trial, no_refresh, refresh

__all__ = ["StepState", "Tensor", "Trial", "create_trial", "no_refresh", "refresh"]
