"""The adapter for XGBoost. One boosting round is a training step.

Its tap offers these, each with the source that is given here:

    parameters                    None; a mapping, as the script gave it
    metric                        its name, such as "train-logloss"
    predictions, labels           None; of the held-out data
    importance                    its kind and the feature's name; that feature's share
    average_shap, full_shap       the feature's name, or "bias"; its signed mean, and its column
    trees                         None; the latest round's nodes, each with its tree's number

All but the first two are costly. They are computed at any round at which the listener `wants`
"predictions", "importance", "shap" or "trees".
"""

from __future__ import annotations

import sys
from typing import Any

import xgboost

from ..rank import patching, process
from ..rank.adapter import Tap
from ..rank.recorder import Recorder
from .rounds import Extras, Log, Round

NEURAL_FRAMEWORKS = ("torch", "tensorflow", "mxnet")


class RecordingCallback(xgboost.callback.TrainingCallback):
    """The base of callbacks that call `record_round` themselves, so that our patch doesn't."""


def attach() -> None:
    """Watch every booster that this process trains with no hook, for the run that started it."""
    patching.apply("xgboost.round", _then_record)


def _then_record(original: patching.Function) -> patching.Function:
    def wrapper(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, model, *args, **kwargs)
        recorder = process.recorder() if _is_left_to_us(self) else None
        if recorder:
            recorder.adapter(XGBoostAdapter).record_round(model, self.history)
        return result

    return wrapper


def _is_left_to_us(callbacks: Any) -> bool:
    """Whether the patch should record these rounds.

    Beside a neural network a booster is a helper, whose rounds must not count as steps.
    """
    if callbacks.is_cv or any(name in sys.modules for name in NEURAL_FRAMEWORKS):
        return False
    return not any(isinstance(callback, RecordingCallback) for callback in callbacks.callbacks)


class XGBoostAdapter:
    """Records each boosting round as a training step."""

    framework = "xgboost"

    def __init__(self, recorder: Recorder) -> None:
        self.tap = Tap()
        self._recorder = recorder

    def attach(self) -> None:
        """There is nothing to install: a callback, or this module's `attach`, reports rounds."""

    def weights_finite(self) -> bool:
        """A booster has no weights that are measured."""
        return True

    def flush(self) -> None:
        """Each round is reported as it ends."""

    def close(self) -> None:
        """Nothing is put on a booster."""

    def record_round(self, model: Any, log: Log, extras: Extras | None = None) -> None:
        """Record a finished round. The tap is used only with `extras`, which a callback gives."""
        recorder = self._recorder
        if not recorder.active:
            return
        with recorder.timed("following XGBoost"):
            recorder.timeline.rename("optimizer")  # all the time since the last round went on this
            block = recorder.begin_train(self)
            if _is_first_round(log):
                recorder.counter.start_over()
            tap = self.tap if extras else Tap()
            Round(recorder, block, tap).record(model, log, extras or Extras())
        with recorder.timed("ending a round"):
            recorder.end_step()
        recorder.stop_if_due()


def _is_first_round(log: Log) -> bool:
    return any(len(history) == 1 for metrics in log.values() for history in metrics.values())
