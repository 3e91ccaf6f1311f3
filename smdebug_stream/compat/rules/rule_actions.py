"""Reads the `action_str` of smdebug's `Rule`, which is JSON such as

[{"name": "stoptraining"}, {"name": "email", "endpoint": "me@example.com"}]
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from ... import aws
from ...rules.actions import Action, Sns, StopTrainingJob
from ..exceptions import SMDebugValueError

AWS_TIMEOUT_SECONDS = 10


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


def parse(text: str) -> list[Action]:
    """It holds one action, a list of them, or nothing. Letter case makes no difference."""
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
