"""smdebug's `Rule`, its actions, and the loop that runs one over a trial."""

from __future__ import annotations

import itertools
import json
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from .. import aws
from ..events.records import Alert
from ..rules.actions import Action, Sns, StopTrainingJob
from ..rules.operator import Operator
from . import live_rule
from .exceptions import NOT_SAVED, RuleEvaluationConditionMet, SMDebugValueError
from .trial import Tensor, Trial, no_refresh

log = logging.getLogger("smdebug_stream")
AWS_TIMEOUT_SECONDS = 10


class RequiredTensors:
    """The tensors and steps that a rule is about to read, so that it can wait for them."""

    def __init__(self, base_trial: Trial, other_trials: Iterable[Trial] = ()) -> None:
        self.base_trial = base_trial
        self.trials = [base_trial, *other_trials]
        self._steps: dict[Trial, dict[str, list[int]]] = {}
        """By trial and tensor name."""

    def add(
        self,
        name: str,
        steps: Iterable[int],
        trial: Trial | None = None,
        should_match_regex: bool = False,
    ) -> None:
        trial = trial or self.base_trial
        added = set(steps)
        names = trial.tensor_names(regex=name) if should_match_regex else [name]
        for each in names:
            known = self._steps.setdefault(trial, {})
            known[each] = sorted(added.union(known.get(each, ())))

    def get(self, trial: Trial | None = None) -> list[Tensor]:
        trial = trial or self.base_trial
        return [trial.tensor(name) for name in self.get_names(trial)]

    def get_names(self, trial: Trial | None = None) -> list[str]:
        return list(self._steps.get(trial or self.base_trial, {}))

    def get_tensor_steps(self, name: str, trial: Trial | None = None) -> list[int]:
        return self._steps[trial or self.base_trial][name]

    def fetch(self) -> None:
        for trial, tensors in self._steps.items():
            trial.wait_for_steps(sorted({step for steps in tensors.values() for step in steps}))

    def clear(self) -> None:
        self._steps.clear()


class Rule:
    """smdebug's base class for a check that reads a trial's tensors, one saved step at a time.

    Implement `invoke_at_step`, which returns whether the condition is met at a global step.
    """

    def __init__(
        self, base_trial: Trial, action_str: str = "", other_trials: Iterable[Trial] | None = None
    ) -> None:
        self.base_trial = base_trial
        self.other_trials = other_trials and list(other_trials)
        self.trials = [base_trial, *(self.other_trials or ())]
        self.req_tensors = RequiredTensors(base_trial, self.other_trials or ())
        self.logger = log
        self.rule_name = type(self).__name__
        self.report = {
            "RuleTriggered": 0,
            "Violations": 0,
            "Details": {},
            "Datapoints": 0,
            "RuleParameters": "",
        }
        self._actions = parse_actions(action_str)

    def set_required_tensors(self, step: int) -> None:
        """Optionally, add to `req_tensors` what `invoke_at_step` will read."""

    def invoke_at_step(self, step: int) -> bool:
        raise NotImplementedError

    def invoke(self, step: int) -> None:
        """Evaluate a step. If the condition is met, act, and raise `RuleEvaluationConditionMet`."""
        if self.evaluate(step):
            self._act_once(step)
            raise RuleEvaluationConditionMet(self.rule_name, step)

    def evaluate(self, step: int) -> bool:
        """Wait for a step and for the required tensors, and say whether the condition is met."""
        self.base_trial.wait_for_steps([step])
        self.req_tensors.clear()
        with no_refresh(self.trials):
            self.set_required_tensors(step)
            self.req_tensors.fetch()
            return bool(self.invoke_at_step(step))

    @classmethod
    def as_operator(cls) -> type[Operator]:
        """Wrap this class as an `Operator`, so that `--rule` can run it live."""
        return live_rule.operator_for(cls)  # type: ignore[arg-type]

    def _act_once(self, step: int) -> None:
        actions = self._actions
        self._actions = []
        message = f"the condition of {self.rule_name} is met at step {step}"
        alert = Alert(rule=self.rule_name, time=time.time(), step=step, message=message)
        for action in actions:
            try:
                action.run(alert, self.base_trial.path)
            except Exception as error:
                cause = action.describe(error)
                log.warning("smdebug_stream: the %s action failed: %s", action.type, cause)


def invoke_rule(
    rule_obj: Rule, start_step: int = 0, end_step: int | None = None, raise_eval_cond: bool = False
) -> None:
    """Evaluate at each saved step before `end_step`. Raises `NoMoreData` if the job ends first."""
    first = start_step or 0
    steps = itertools.count(first) if end_step is None else range(first, end_step)
    for step in steps:
        try:
            rule_obj.invoke(step)
        except NOT_SAVED as error:
            log.debug("smdebug_stream: %s", error)
        except RuleEvaluationConditionMet as met:
            if raise_eval_cond:
                raise
            log.warning("smdebug_stream: %s", met)


def _stop_training(given: dict[str, Any]) -> Action:
    prefix = given.get("training_job_prefix")
    return StopTrainingJob(job_name=_running_job(prefix)) if prefix else StopTrainingJob()


def _running_job(prefix: str) -> str:
    """The name of the one SageMaker job that is running and begins with `prefix`."""
    found = aws.client("sagemaker", AWS_TIMEOUT_SECONDS).list_training_jobs(
        NameContains=prefix, StatusEquals="InProgress", MaxResults=100
    )
    running = [job["TrainingJobName"] for job in found["TrainingJobSummaries"]]
    names = [name for name in running if name.startswith(prefix)]
    if len(names) != 1:
        raise SMDebugValueError(
            f"{len(names)} running training jobs begin with {prefix!r}, and one must"
        )
    return str(names[0])


_ACTIONS: dict[str, Callable[[dict[str, Any]], Action]] = {
    "stoptraining": _stop_training,
    "email": lambda given: Sns(topic="SMDebugRules", email=given["endpoint"]),
    "sms": lambda given: Sns(phone=given["endpoint"]),
}


def parse_actions(text: str) -> list[Action]:
    """Parse a rule's `action_str`: JSON with one action, a list of them, or nothing.

        [{"name": "stoptraining"}, {"name": "email", "endpoint": "me@example.com"}]

    Letter case makes no difference.
    """
    if not text or not text.strip():
        return []
    try:
        content = json.loads(text)
        entries = content if isinstance(content, list) else [content]
        actions = [_action(entry) for entry in entries]
    except (json.JSONDecodeError, KeyError, AttributeError) as error:
        known = ", ".join(_ACTIONS)
        raise SMDebugValueError(
            f"action_str must be JSON that names actions among {known}: {error!r}"
        ) from None
    for action in actions:
        action.check("action_str")
    return actions


def _action(entry: Any) -> Action:
    given = {key.lower(): value for key, value in entry.items()}
    make = _ACTIONS[given["name"].lower()]
    return make(given)
