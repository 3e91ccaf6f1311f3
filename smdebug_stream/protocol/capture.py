"""What the ranks record: the `[capture]` table of the configuration."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..events.tensors import Need
from .profiling import Profiling

DEFAULT_COLLECTIONS = (
    "weights",
    "gradients",
    "local_gradients",
    "outputs",
    "inputs",
    "losses",
    "scalars",
    "routing",
)
_DEFAULT_SET = frozenset(DEFAULT_COLLECTIONS)
COLLECTIONS = (*DEFAULT_COLLECTIONS, "output_gradients", "optimizer")
OUTPUT_PERIODS = (1, 2, 4, 8, 16, 32, 64)
"""How many steps it may take to read every tensor of a collection once, in rotation.

Each divides the next, so ranks that choose differently still read some tensors at the same step.
"""
ROTATING_COLLECTIONS = ("weights", "gradients", "outputs")


@dataclass(frozen=True, kw_only=True)
class Capture:
    """The settings for which tensors the ranks record, and how often."""

    every: dict[str, int] = field(default_factory=dict)
    """Steps between a collection's records, which are then whole, whatever the budget.

    0 turns it off, and 1 turns an opt-in collection on.
    """
    budget: float | None = None
    """The share of a step that the monitor may take. By default 2% on a GPU, and 5% on a CPU."""
    exclude: tuple[str, ...] = ()
    """Patterns of tensors that are not recorded."""
    tensors: tuple[Need, ...] = ()
    """Tensors to save in full."""
    keep_batches: bool = False
    """Let an alert store the input batch that it blames, and quote values from it."""
    trace_origin: bool | None = None
    """Replay a step to find the operator that made a NaN.

    It is on by default, except for a GPU's backward pass, whose end the host would have to await.
    """
    skip_non_finite: bool = False
    """A step whose gradients are not finite changes nothing."""
    max_skips: int = 10
    """The job stops after so many of those in a row."""
    roll_back: bool = False
    """Keep snapshots of the training state, and go back to one when the job has been harmed."""
    recheck: float = 0.0
    """The share of the calls of stock layers to run again, to find a device that miscomputes."""
    data_parallel: bool = False
    """Declares that all ranks train replicas of one model on different data."""
    profile: Profiling = field(default_factory=Profiling)
    """The `[profile]` table."""

    def __post_init__(self) -> None:
        if self.budget is not None and not 0 < self.budget <= 1:
            raise ValueError(
                f"budget must be above 0 and at most 1, such as 0.02 for 2%, not {self.budget:g}"
            )
        if not 0 <= self.recheck <= 1:
            raise ValueError(f"recheck must be from 0 to 1, such as 0.01, not {self.recheck:g}")
        if self.max_skips < 1:
            raise ValueError(f"max_skips must be 1 or more, not {self.max_skips}")
        for collection, steps in self.every.items():
            if steps < 0:
                raise ValueError(f"every.{collection} must be 0 or more, not {steps}")

    def due(self, index: int) -> frozenset[str]:
        """The collections to record at this step, or at this batch of an evaluation."""
        if not self.every:
            return _DEFAULT_SET
        cadence = dict.fromkeys(DEFAULT_COLLECTIONS, 1) | self.every
        return frozenset(name for name, steps in cadence.items() if steps and index % steps == 0)
