"""The `stale_gradients` rule: finds a training loop that never calls `zero_grad`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from smdebug_stream import Alert, Step

from .._built_in import BuiltIn
from .._rotation import period_of
from .._steps import NOT_SHOWN, sampled_view, unless_all
from .._wording import on_ranks


@dataclass(kw_only=True)
class StaleGradients(BuiltIn):
    """Finds gradients that are never zeroed, so that each update repeats all the earlier ones.

    It goes by one gradient of the optimizer that counts the steps. Accumulation stays quiet, since
    its first backward pass finds that gradient gone or zero.

    Example:
        >>> from smdebug_stream import Signals
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> steps = [make_step(i, signals=[Signals(kept_gradients=True)]) for i in range(15)]
        >>> [alert] = run_rules(StaleGradients(), steps)
        >>> alert.message.splitlines()[0]
        'gradients are not zeroed between steps, as of step 14'
    """

    on_by_default = True
    takes_digests = True
    explains = ("loss_spike", "roll_back")

    fire_after: int = 15
    clear_after: int = 20

    marks: dict[str, int] = field(default_factory=dict, init=False)
    """One rank's fingerprints of the trained weights, read since gradients were last zeroed."""
    marks_rank: int = field(default=0, init=False)

    def on_step(self, step: Step) -> Iterator[Alert]:
        kept = [signals.kept_gradients for signals in step.signals]
        if all(each is None for each in kept):
            self.abstain(NOT_SHOWN)
        elif not any(kept):
            self.marks = {}
        elif (have_moved := self._weights_have_moved(step)) is None:
            self.abstain("")
        elif have_moved:
            ranks = unless_all(step, [each is not False for each in kept])
            where = on_ranks(ranks)
            yield self.alert(
                step,
                f"gradients are not zeroed between steps{where}, as of step {step.step}\n"
                f"for {self.fire_after} steps, each backward pass has added to older ones\n"
                "Call optimizer.zero_grad() after each optimizer.step().",
                key="gradients",
                ranks=ranks,
                phase="backward",
            )
        else:
            self.keep_open("gradients")

    def _weights_have_moved(self, step: Step) -> bool | None:
        """Whether an update came since the last reading. An optimizer that accumulates has few.

        It is None if the weights were read in rotation, and none of them for the second time.
        """
        seen = sampled_view(step)
        if seen.ranks[0] != self.marks_rank:
            self.marks, self.marks_rank = {}, int(seen.ranks[0])
        weights = seen.select("weights/*")
        is_marked = weights.has("requires_grad", True)[0] & (weights.fingerprint[0] != 0)
        read = dict(
            zip(weights.names[is_marked], weights.fingerprint[0, is_marked].tolist(), strict=True)
        )
        changed = [read[name] != self.marks[name] for name in read.keys() & self.marks.keys()]
        self.marks |= read
        if changed:
            return any(changed)
        return None if self.marks and period_of(step, "weights") > 1 else True
