from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf

from smdebug_stream import Alert, Event, Metric

from .._built_in import BuiltIn, SharedName
from .._choosing_tensors import Selecting
from ..sagemaker._unchanged_values import UnchangedValues
from ._still_weights import ALL_WEIGHTS, StillWeights

OUR_STEPS = 20
AWS_STEPS = 3


@dataclass(kw_only=True)
class UnchangedTensor(SharedName, Selecting):
    """Weights that get gradients and never change.

    A weight that no optimizer holds is a warning, and so is a model in which nothing moves. One
    that an optimizer does hold is `info`: its learning rate may be 0 on purpose, or its updates may
    round away. Frozen weights, and steps that a loss scaler skips, don't count. An optimizer that
    holds none of the weights with gradients is reported after 8 steps. One of several optimizers
    that never steps is a warning after 120, or as the job ends.

    With `collection_names` or `tensor_regex` it is SageMaker Debugger's rule instead: any chosen
    tensor of which a fixed sample stays within the tolerances for `num_steps` steps.

    Example:
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> tensors = {"weights/head": [0.5], "gradients/head": [0.1]}
        >>> forgotten = {"weights/head": {"optimized": False}}
        >>> steps = [make_step(i, tensors, info=forgotten) for i in range(21)]
        >>> [alert] = run_rules(UnchangedTensor(), steps)
        >>> alert.message.splitlines()[0]
        'no update reaches weights/head, as of step 20'
    """

    on_by_default = True
    takes_digests = True

    tensors: tuple[str, ...] = ALL_WEIGHTS
    """Patterns of the weights to check."""
    num_steps: int | None = None
    """Steps without change: 20 if no optimizer holds it, else ten times that; 3 in AWS's rule."""
    rtol: float = 1e-5
    """The relative tolerance in AWS's rule."""
    atol: float = 1e-8
    """The absolute one."""
    equal_nan: bool = False
    """Whether NaN equals NaN there."""
    clear_after: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_steps is not None:
            self.require(num_steps=(1, inf))

    @property
    def patterns(self) -> Sequence[str]:
        return () if self.tensors == ALL_WEIGHTS else self.tensors

    def on_event(self, event: Event) -> None:
        self._chosen.on_event(event)

    def on_end(self, event: Event) -> Iterable[Alert | Metric] | None:
        return self._chosen.on_end(event)

    def choose(self) -> BuiltIn:
        if not self._selectors:
            return StillWeights(tensors=self.tensors, num_steps=self.num_steps or OUR_STEPS)
        return UnchangedValues(
            collection_names=self.collection_names,
            tensor_regex=self.tensor_regex,
            num_steps=self.num_steps or AWS_STEPS,
            rtol=self.rtol,
            atol=self.atol,
            equal_nan=self.equal_nan,
        )
