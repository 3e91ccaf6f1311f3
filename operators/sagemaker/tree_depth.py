"""The `tree_depth` rule: finds XGBoost trees that stay shallow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from smdebug_stream import Alert, Step

from .._built_in import BuiltIn


@dataclass(kw_only=True)
class TreeDepth(BuiltIn):
    """XGBoost's new trees stay shallower than `depth`.

    They find no split that helps, so further rounds add little.
    """

    depth: int = 4

    def on_step(self, step: Step) -> Iterator[Alert]:
        if "trees/depth" not in step:
            self.abstain("no trees seen")
            return
        deepest = np.nanmax(step["trees/depth"].max)
        if deepest < self.depth:
            yield self.alert(
                step,
                f"the trees of round {step.step} are only {deepest:.0f} deep\n"
                "Stop earlier, or lower gamma.",
                key="depth",
                tensor="trees/depth",
            )
