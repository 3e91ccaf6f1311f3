"""The exceptions that users meet."""

from __future__ import annotations

STOPPED_STATUS = 86
"""The exit status when an alert stopped the job: of `smdebug-stream run`, or else of each rank."""


class Error(Exception):
    """A problem that the user can fix, such as a bad setting. The message names the cause."""


class TrainingStopped(SystemExit):
    """Raised on every rank, as the same training step ends, when an alert stops the job.

    As a `SystemExit` it runs `finally` blocks and passes `except Exception`. Its code is 0, so that
    a launcher doesn't kill the rank's peers while they save a checkpoint. Once they have, the job
    exits with status 86.
    """

    def __init__(self, step: int, reason: str, weights_finite: bool) -> None:
        super().__init__(0)
        self.step = step
        """The last step that was trained."""
        self.reason = reason
        self.weights_finite = weights_finite
        """Whether all of this rank's weights are finite. If not, keep the last good checkpoint."""

    def __str__(self) -> str:
        weights = "finite" if self.weights_finite else "NOT finite"
        return f"training stopped after step {self.step} ({self.reason}); the weights are {weights}"
