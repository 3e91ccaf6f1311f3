"""smdebug's exceptions, under its names."""

from __future__ import annotations

from ..errors import Error
from .modes import ModeKeys


class SMDebugError(Error):
    """The base of smdebug's exceptions."""


class SMDebugCustomerError(SMDebugError):
    """smdebug's class for a mistake in the user's script or configuration."""


class SMDebugTypeError(SMDebugError, TypeError):
    """An argument has the wrong type."""


class SMDebugValueError(SMDebugError, ValueError):
    """An argument or a configuration file has a bad value."""


class SMDebugRuntimeError(SMDebugError, RuntimeError):
    """smdebug's class for a failure at run time."""


class SMDebugNotImplementedError(SMDebugError, NotImplementedError):
    """A feature of smdebug that is not supported."""


class MissingCollectionFiles(SMDebugError):
    """No hook has saved anything in the folder that a trial was asked to open."""


class IndexReaderException(SMDebugError):
    """smdebug's error for an index file that can't be read."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class InvalidCollectionConfiguration(SMDebugError):
    """A collection can match no tensor."""

    def __init__(self, c_name: str) -> None:
        super().__init__(
            f"the collection {c_name!r} has neither a pattern nor a tensor's name,"
            " so it saves nothing"
        )
        self.c_name = c_name


class StepNotYetAvailable(SMDebugError):
    """The job has not reached the step, and may still save it."""

    def __init__(self, step: int, mode: ModeKeys) -> None:
        super().__init__(f"the job has not yet saved {mode.name} step {step}")
        self.step = step
        self.mode = mode


class StepUnavailable(SMDebugError):
    """The job went past the step, or ended, without saving it."""

    def __init__(self, step: int, mode: ModeKeys) -> None:
        super().__init__(f"nothing was saved at {mode.name} step {step}")
        self.step = step
        self.mode = mode


class TensorUnavailable(SMDebugError):
    """No tensor of this name was saved at any step."""

    def __init__(self, tname: str, hint: str = "") -> None:
        super().__init__(f"no tensor called {tname!r} was saved{hint}")
        self.tname = tname


class TensorUnavailableForStep(SMDebugError):
    """The tensor's values were not saved at this step."""

    def __init__(
        self, tname: str, step: int, mode: ModeKeys = ModeKeys.GLOBAL, has_reductions: bool = False
    ) -> None:
        hint = "; its reductions were, and reduction_values gives them" if has_reductions else ""
        super().__init__(f"{tname} was not saved at {mode.name} step {step}{hint}")
        self.tname = tname
        self.step = step
        self.mode = mode
        self.has_reductions = has_reductions


class ShapeUnavailableForStep(SMDebugError):
    """The tensor's shape was not saved at this step."""

    def __init__(self, tname: str, step: int, mode: ModeKeys = ModeKeys.GLOBAL) -> None:
        super().__init__(f"the shape of {tname} was not saved at {mode.name} step {step}")
        self.tname = tname
        self.step = step
        self.mode = mode


class InvalidWorker(SMDebugError):
    """The named worker did not save this tensor."""

    def __init__(self, worker: str) -> None:
        super().__init__(f"no worker called {worker!r} saved this; workers() lists those that did")
        self.worker = worker


class NoMoreData(SMDebugError):
    """The job ended before the step that was waited for."""

    def __init__(self, step: int, mode: ModeKeys, last_step: int) -> None:
        super().__init__(
            f"the job ended before {mode.name} step {step}; the last that it saved is {last_step}"
        )
        self.step = step
        self.mode = mode
        self.last_step = last_step


class NoMoreProfilerData(SMDebugError):
    """smdebug's error for a time that is past the end of the profiler's data."""

    def __init__(self, timestamp: float) -> None:
        super().__init__(f"the job ended before the time {timestamp}")
        self.timestamp = timestamp


class RuleEvaluationConditionMet(SMDebugError):
    """A `Rule` found what it looks for."""

    def __init__(self, rule_name: str, step: int, end_of_rule: bool = False) -> None:
        super().__init__(f"the condition of the rule {rule_name} is met at step {step}")
        self.rule_name = rule_name
        self.step = step
        self.end_of_rule = end_of_rule


class InsufficientInformationForRuleInvocation(SMDebugError):
    """A `Rule` lacks the tensors or the settings that it needs."""

    def __init__(self, rule_name: str, message: str) -> None:
        super().__init__(f"the rule {rule_name} can't run: {message}")
        self.rule_name = rule_name
        self.message = message


NOT_SAVED = (StepUnavailable, TensorUnavailable, TensorUnavailableForStep)
"""A rule that meets one of these skips the step."""
