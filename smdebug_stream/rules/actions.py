"""The actions that an alert can trigger: stop the job, post a webhook, call a function, or use AWS.

Each class is one type of `[[actions]]` table in the configuration.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from .. import aws
from ..errors import Error
from ..events.records import SEVERITIES, Alert
from ..masking import masked
from . import registry, webhooks

TRIAGE = "triage"
"""The `rule` of the alert that holds the verdict on a failed launch. It is not stored."""
MENDED_RULES = ("non_finite", "replica_divergence", "loss_spike", "roll_back")
"""`--roll-back` sees to their alerts, and `StopUnmended` stops the job if that fails."""
MAX_ERROR_LENGTH = 500
MAX_SUBJECT_LENGTH = 99
MAX_SMS_LENGTH = 1500
MAX_MESSAGE_LENGTH = 60_000
"""In characters. The subject, SMS and message limits are all within SNS's own."""
MAX_TIMEOUT = 86_400.0
"""The longest timeout in seconds, since a socket does not accept an infinite one."""
_TOPIC_ARN = re.compile(r"arn:[^:]+:sns:(?P<region>[^:]+):[^:]+:[^:]+")


@dataclass(frozen=True, kw_only=True)
class Action:
    """The base class of actions: which alerts trigger one, and its timeout and retries."""

    type: ClassVar[str]
    runs_on_resolve: ClassVar[bool] = True
    """Whether it also runs when the incident is resolved."""
    notifies: ClassVar[bool] = False
    """Whether it tells people, and so gets the verdict on a failed launch by its severity."""

    on: tuple[str, ...] = ("warning",)
    """Names of rules and severities that trigger it. A severity includes those above it."""
    timeout: float = 10.0
    """Seconds for one try."""
    retries: int = 3
    mended: tuple[str, ...] = field(default=(), init=False, repr=False)
    """Rules that trigger it only by name, since `--roll-back` sees to what they find."""

    def __post_init__(self) -> None:
        if self.timeout <= 0 or self.retries < 0:
            raise ValueError("timeout must be above 0, and retries 0 or more")
        object.__setattr__(self, "timeout", min(self.timeout, MAX_TIMEOUT))

    def wants(self, alert: Alert) -> bool:
        if alert.rule in self.on:
            return True
        if alert.rule in self.mended or (alert.rule == TRIAGE and not self.notifies):
            return False
        stops_the_job = not self.runs_on_resolve
        if alert.rule == "monitor" and stops_the_job:  # a monitor error must not stop the job
            return False
        reached = SEVERITIES[: SEVERITIES.index(alert.severity) + 1]
        return any(severity in self.on for severity in reached)

    def under_roll_back(self) -> Action:
        """A copy that, if it stops the job on a severity, lets the job be mended first."""
        copy = replace(self)
        object.__setattr__(copy, "mended", () if self.runs_on_resolve else MENDED_RULES)
        return copy

    def check(self, where: str) -> None:
        """Validate the settings before the job starts. `where` names the table in an `Error`."""

    def run(self, alert: Alert, run: str) -> None:
        raise NotImplementedError

    def parts(self, alert: Alert, run: str) -> list[Callable[[], None]]:
        """The calls to make. Each is retried by itself, so one's failure doesn't repeat another."""
        return [functools.partial(self.run, alert, run)]

    def describe(self, error: BaseException) -> str:
        text: str = masked(f"{type(error).__name__}: {error}")
        return text[:MAX_ERROR_LENGTH]

    def is_worth_retrying(self, error: BaseException) -> bool:
        return True


def _headline(alert: Alert, run: str) -> str:
    label = "resolved" if alert.state == "resolved" else alert.severity
    return f"[{label}] {alert.rule} in {run}"


@dataclass(frozen=True, kw_only=True)
class Stop(Action):
    """Stops the training job. The launcher carries it out, so it has no `run`."""

    type = "stop"
    runs_on_resolve = False
    on: tuple[str, ...] = ("critical",)
    grace: float = 60.0
    """Seconds for the ranks to finish their step and their `finally` blocks, before SIGTERM."""

    def check(self, where: str) -> None:
        if self.grace < 0:
            raise Error(f"{where}.grace must be 0 or more")


@dataclass(frozen=True, kw_only=True)
class StopUnmended(Stop):
    """Stops a job that `--roll-back` can't protect or mend. It is no type of the configuration."""

    def wants(self, alert: Alert) -> bool:
        return (alert.rule, alert.severity) == ("roll_back", "critical")


@dataclass(frozen=True, kw_only=True)
class Webhook(Action):
    """Posts the alert to Slack, Discord, Teams or any HTTP server."""

    type = "webhook"
    notifies = True
    url: str = field(default="", repr=False)
    url_env: str = ""
    """The variable that holds the URL, to keep it out of the file."""
    format: str = ""
    """One of `webhooks.FORMATS`. By default the URL tells which."""

    def check(self, where: str) -> None:
        if "://" in self.url_env:
            raise Error(f"{where}.url_env takes a variable's name; give the address itself as url")
        if self.url_env and not os.environ.get(self.url_env):
            raise Error(f"{where}: the variable {self.url_env} is not set")
        try:
            webhooks.split_url(self._url)
        except Error as error:
            key = f"url_env: the address in {self.url_env}" if self.url_env else "url"
            raise Error(f"{where}.{key} {error}") from None
        if self.format and self.format.lower() not in webhooks.FORMATS:
            known = ", ".join(webhooks.FORMATS)
            raise Error(f"{where}.format must be one of {known}, not {self.format!r}")

    @property
    def _url(self) -> str:
        return os.environ[self.url_env] if self.url_env else self.url

    def run(self, alert: Alert, run: str) -> None:
        text = f"{_headline(alert, run)}\n{alert.message}"
        details = {"run": run, "alert": alert.to_dict()}
        webhooks.post(self._url, self.format.lower(), text, details, self.timeout)

    def describe(self, error: BaseException) -> str:
        """Give only the type of errors other than `OSError`: they may quote the secret URL."""
        return super().describe(error) if isinstance(error, OSError) else type(error).__name__

    def is_worth_retrying(self, error: BaseException) -> bool:
        """Don't retry a redirect, or a bare `TimeoutError`, which means the request was sent."""
        return not isinstance(error, webhooks.Redirected | TimeoutError)


@dataclass(frozen=True, kw_only=True)
class CallAction(Action):
    """Calls a Python function of the user's with the alert."""

    type = "call"
    function: str
    """`package.module:name` or `file.py:name`. It is given the `Alert`."""

    def relative_to(self, folder: Path) -> CallAction:
        """A copy whose `file.py` is resolved against the configuration's folder."""
        in_file = self.function.rpartition(":")[0].endswith(".py")
        return replace(self, function=str(folder.resolve() / self.function)) if in_file else self

    def check(self, where: str) -> None:
        try:
            self._function()
        except Exception as error:
            raise Error(
                f"{where}.function: can't load {self.function!r} "
                f"as module:name or file.py:name: {error}"
            ) from None

    def _function(self) -> Callable[[Alert], Any]:
        place, _, name = self.function.rpartition(":")
        if place.endswith(".py"):
            module = registry.run_source(*registry.read_source(place))
        else:
            module = importlib.import_module(place)
        function = getattr(module, name, None)
        if not callable(function):
            raise Error(f"it has no function called {name}")
        return function  # type: ignore[no-any-return]

    def run(self, alert: Alert, run: str) -> None:
        self._function()(alert)


@dataclass(frozen=True, kw_only=True)
class Sns(Action):
    """Sends the alert through Amazon SNS, to a topic or as an SMS.

    An `email` is subscribed to the topic first.
    """

    type = "sns"
    notifies = True
    topic: str = ""
    """An ARN, or the name of a topic to create."""
    email: str = ""
    phone: str = ""

    def check(self, where: str) -> None:
        if not (self.topic or self.email or self.phone):
            raise Error(f"{where}: set topic, email or phone")
        if self.topic.startswith("arn:") and not _TOPIC_ARN.fullmatch(self.topic):
            form = "arn:aws:sns:REGION:ACCOUNT:NAME"
            raise Error(f"{where}.topic: a topic's ARN reads {form}, and {self.topic!r} does not")
        if self.topic or self.email:
            try:  # now, so that the address can be confirmed before the first alert
                client = self._client()
                topic = self._topic(client)
                if self.email:
                    client.subscribe(TopicArn=topic, Protocol="email", Endpoint=self.email)
            except Exception as error:
                raise Error(f"{where}: SNS can't be set up: {error}") from None

    def _client(self) -> Any:
        """A client for the topic's own region, the only one in which it can be reached."""
        arn = _TOPIC_ARN.fullmatch(self.topic)
        return aws.client("sns", self.timeout, region=arn["region"] if arn else None)

    def _topic(self, client: Any) -> str:
        if self.topic.startswith("arn:"):
            return self.topic
        return str(client.create_topic(Name=self.topic or "smdebug-stream")["TopicArn"])

    def parts(self, alert: Alert, run: str) -> list[Callable[[], None]]:
        parts: list[Callable[[], None]] = []
        if self.topic or self.email:
            parts.append(functools.partial(self._publish, alert, run))
        if self.phone:
            parts.append(functools.partial(self._send_sms, alert))
        return parts

    def is_worth_retrying(self, error: BaseException) -> bool:
        """Don't retry after a read timeout, since SNS may already have the message."""
        from botocore.exceptions import ReadTimeoutError

        return not isinstance(error, ReadTimeoutError)

    def _publish(self, alert: Alert, run: str) -> None:
        client = self._client()
        headline = _headline(alert, run)
        client.publish(
            TopicArn=self._topic(client),
            Subject=ascii(headline)[1:-1][:MAX_SUBJECT_LENGTH],  # escaped, without the quotes
            Message=f"{headline}\n{alert.message}"[:MAX_MESSAGE_LENGTH],
        )

    def _send_sms(self, alert: Alert) -> None:
        first_line = f"{alert.rule}: {alert.message}".splitlines()[0]
        self._client().publish(PhoneNumber=self.phone, Message=first_line[:MAX_SMS_LENGTH])


@dataclass(frozen=True, kw_only=True)
class StopTrainingJob(Action):
    """Stops a SageMaker training job through the AWS API."""

    type = "stop_training_job"
    runs_on_resolve = False
    on: tuple[str, ...] = ("critical",)
    job_name: str = field(default_factory=lambda: os.environ.get("TRAINING_JOB_NAME", ""))

    def check(self, where: str) -> None:
        if not self.job_name:
            raise Error(f"{where}: set job_name, since TRAINING_JOB_NAME is not set")

    def run(self, alert: Alert, run: str) -> None:
        aws.client("sagemaker", self.timeout).stop_training_job(TrainingJobName=self.job_name)


ACTIONS: dict[str, type[Action]] = {
    kind.type: kind for kind in (Stop, Webhook, CallAction, Sns, StopTrainingJob)
}
