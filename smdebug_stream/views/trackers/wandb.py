"""Sends to Weights & Biases, as a run beside the script's: two writers would disturb its steps."""

from __future__ import annotations

import html
import os
from collections.abc import Mapping, Sequence

import wandb

from .summary import name_of
from .tracker import PREFIX, Notice, Outcome, Point

STEP = f"{PREFIX}/step"
MAX_TITLE = 63
_OF_THE_SCRIPT = (
    *("RUN_ID", "RESUME", "RESUME_FROM", "FORK_FROM", "NAME", "NOTES", "JOB_TYPE", "CONFIG"),
    *("CONFIG_PATHS", "SERVICE", "SWEEP_ID", "SWEEP_PARAM_PATH", "LAUNCH", "LAUNCH_CONFIG_PATH"),
)
"""The `WANDB_` variables that would make ours the script's run, or a trial of its sweep."""


class WandbTracker:
    """A W&B run of the job type `smdebug-stream`, in the project and group of the script's."""

    def __init__(self, run: str, scripts_run: Mapping[str, str]) -> None:
        named = {"id": os.environ["WANDB_RUN_ID"]} if "WANDB_RUN_ID" in os.environ else {}
        for name in _OF_THE_SCRIPT:
            os.environ.pop(f"WANDB_{name}", None)
        settings = wandb.Settings(
            silent=True,
            console="off",
            disable_git=True,
            save_code=False,
            symlink=False,  # `latest-run` stays the script's
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            entity=scripts_run.get("entity"),
            project=scripts_run.get("project"),
            group=scripts_run.get("group"),
            name=f"{scripts_run.get('name') or name_of(run)}-{PREFIX}",
            job_type="smdebug-stream",
            config={f"{PREFIX}_run": run},
            settings=settings,
        )
        self._run.define_metric(f"{PREFIX}/*", step_metric=STEP)  # a restart repeats steps
        self._incidents = wandb.Table(columns=["step", "severity", "state", "rule", "message"])
        if scripts_run or named:
            self.link(scripts_run or named)

    def link(self, scripts_run: Mapping[str, str]) -> None:
        path = "/".join(filter(None, map(scripts_run.get, ("entity", "project", "id"))))
        self._run.config.update({"training_run": path}, allow_val_change=True)
        self._run.notes = f"What smdebug-stream saw of the training run {path}"

    def log(self, points: Sequence[Point]) -> None:
        for point in points:
            values = {f"{PREFIX}/{name}": value for name, value in point.values.items()}
            self._run.log(values | {STEP: point.step})

    def notify(self, notice: Notice) -> None:
        alert = notice.alert
        self._incidents.add_data(alert.step, alert.severity, alert.state, alert.rule, notice.text)
        self._alert(notice.title, notice.text, alert.severity if alert.state == "firing" else "")
        self._tag(alert.rule)

    def finish(self, outcome: Outcome) -> None:
        if self._incidents.data:
            self._run.log({f"{PREFIX}/incident_table": self._incidents})
        if "cause" in outcome.fields:
            self._alert(f"the job ended: {outcome.fields['cause']}", outcome.text, outcome.level)
        summary = {**outcome.fields, **outcome.totals}
        self._run.summary.update({f"{PREFIX}/{name}": own for name, own in summary.items()})
        self._tag(str(outcome.fields["verdict"]))
        self._run.finish()

    def _alert(self, title: str, text: str, level: str) -> None:
        """W&B passes it on to Slack, where `<!channel>` in a layer's name must stay text."""
        severity = {"critical": "ERROR", "warning": "WARN"}.get(level, "INFO")
        self._run.alert(title[:MAX_TITLE], html.escape(text, quote=False)[:4096], severity, 0)

    def _tag(self, word: str) -> None:
        self._run.tags = (
            *dict.fromkeys([*(self._run.tags or ()), f"{PREFIX}:{word}"[:MAX_TITLE]]),
        )
