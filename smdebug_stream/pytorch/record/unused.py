"""Tells the run when DDP's exchange can't end, since a parameter of this rank got no gradient."""

from __future__ import annotations

from ...rank import patching
from ...rank.recorder import Recorder
from ..model.layers import Parameter
from ..model.models import Models

MAX_NAMED = 20


class UnusedParameters:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder = recorder
        self._models = models
        self.arrived: list[Parameter] = []
        """Those whose gradients the latest backward pass has finished."""
        self._is_told = False

    def check(self) -> None:
        """As an optimizer begins. A script may use several backward passes for one exchange."""
        ddps = [ddp for known in self._models.ddps if (ddp := known()) is not None]
        unfinished = [ddp for ddp in ddps if _is_unfinished(ddp)]
        was_told, self._is_told = self._is_told, bool(unfinished)
        if was_told or not unfinished:
            return
        awaited = {
            id(each) for ddp in unfinished for each in ddp.parameters() if each.requires_grad
        }
        arrived = set(self.arrived)
        names = [
            parameter.path
            for parameter in self._models.parameters
            if parameter not in arrived and id(parameter.get()) in awaited
        ]
        self._recorder.emit("unused", {"parameters": names[:MAX_NAMED], "count": len(names)})


def _is_unfinished(ddp: object) -> bool:
    reducer = getattr(ddp, "reducer", None)
    check = patching.function("torch.ddp_finalized") if reducer else None
    try:
        if check:
            check(reducer)
    except RuntimeError:
        return True
    except TypeError:  # another library's wrapper
        return False
    return False
