from __future__ import annotations

from collections.abc import Iterator

import smdebug_stream as ss


class HighLoss(ss.Operator):
    """The loss is over 1,000."""

    def on_step(self, step: ss.Step) -> Iterator[ss.Alert]:
        if step.loss.max() > 1000:
            yield self.alert(step, "the loss is high", key=str(step.step))
