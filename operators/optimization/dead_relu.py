from __future__ import annotations

from dataclasses import dataclass

from .._built_in import BuiltIn, SharedName
from ..sagemaker._dead_units import DeadUnits
from ._dead_layers import DeadLayers


@dataclass(kw_only=True)
class DeadRelu(SharedName):
    """A ReLU layer whose output is all zeros, or nearly, on every rank and for many steps.

    Layers are chosen by type, whatever their names. A ReLU that is called as a function has no
    output to see. With `tensor_regex` or either threshold it is SageMaker Debugger's rule instead,
    which asks the ranks for the outputs and judges them unit by unit.

    Example:
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> relu = {"outputs/act": {"module_type": "ReLU"}}
        >>> steps = [make_step(i, {"outputs/act": [[0.0, 0.0]]}, info=relu) for i in range(20)]
        >>> [alert] = run_rules(DeadRelu(), steps)
        >>> alert.message.splitlines()[0]
        'the ReLU outputs/act is dead, as of step 19'
    """

    on_by_default = True
    takes_digests = True
    explains = ("vanishing_gradient", "unchanged_tensor", "no_signal")

    zero_share: float = 0.999
    """The share of zeros from which a layer counts as dead. Healthy wide layers can reach 0.99."""
    layer_types: tuple[str, ...] = ("ReLU", "ReLU6")
    """Class names of the layers to check."""
    tensor_regex: str = ""
    """Further layers to check."""
    threshold_inactivity: float | None = None
    """A unit is dead if it is active for less than this percentage of the samples. AWS's is 1."""
    threshold_layer: float | None = None
    """The percentage of dead units above which a layer is reported. AWS's is 50."""
    fire_after: int = 20
    clear_after: int = 20

    def __post_init__(self) -> None:
        self.require(zero_share=(0, 1))

    def choose(self) -> BuiltIn:
        names = ("threshold_inactivity", "threshold_layer")
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if given or self.tensor_regex:
            return DeadUnits(layer_types=self.layer_types, tensor_regex=self.tensor_regex, **given)
        return DeadLayers(layer_types=self.layer_types, zero_share=self.zero_share)
