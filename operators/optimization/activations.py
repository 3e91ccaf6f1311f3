"""Rules about layers that pass no gradient: `dead_relu` and `saturated_activation`."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Alert, Event, Need, Scope, Step

from .._built_in import MAX_LISTED, BuiltIn, RuleWithVariants, parameter
from .._choosing_tensors import IMAGE_DIMENSIONS, by_regex, is_chosen
from .._rotation import MIN_READINGS, TOO_FEW_READINGS, Symptom, period_of
from .._steps import merged_view, unoptimized_weights
from .._wording import and_more

DEAD_ADVICE = "Check the bias before it, and lower the learning rate or use a leaky activation."
LAST_PART = re.compile(r"[./_][^./_]*$")
"""What a weight's name adds to its layer's: `.weight`, `/kernel` or `_bias`."""
EVERY = 10
"""Steps between the batches that SageMaker's variant of `dead_relu` looks at."""

MIN_SAMPLES = 200
"""Values of each unit in one verdict. With fewer, a share of 1% can't be told from none."""


@dataclass(kw_only=True)
class DeadRelu(RuleWithVariants):
    """Finds a ReLU layer whose output is all zeros, or nearly, on every rank and for many steps.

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

    zero_share: float = parameter(0.999, at_least=0, at_most=1)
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

    def choose(self) -> BuiltIn:
        names = ("threshold_inactivity", "threshold_layer")
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if given or self.tensor_regex:
            return _DeadUnits(layer_types=self.layer_types, tensor_regex=self.tensor_regex, **given)
        return _DeadLayers(
            layer_types=self.layer_types, zero_share=self.zero_share, fire_after=self.fire_after
        )


@dataclass(kw_only=True)
class _DeadLayers(BuiltIn):
    """The default variant, which judges a whole layer by the share of zeros in its statistics."""

    layer_types: tuple[str, ...]
    zero_share: float

    holders: dict[str, int] = field(default_factory=dict, init=False)
    """For each ReLU layer, in the order of execution, how many ranks have it."""
    alive_at: dict[str, int] = field(default_factory=dict, init=False)
    dead: dict[str, Symptom] = field(default_factory=dict, init=False)
    """The layers that were dead when last read."""
    shares: dict[str, float] = field(default_factory=dict, init=False)
    spared: list[str] = field(default_factory=list, init=False)
    """The tensors that those can't have affected, as of the last step that had all tensors."""

    def on_step(self, step: Step) -> Iterator[Alert]:
        period = period_of(step, "outputs")
        is_whole, step = period == period_of(step, "weights") == 1, merged_view(step)
        if step.mode != "train" or not (self._read(step, period) or (period > 1 and self.holders)):
            self.abstain("no ReLU layers seen")
            return
        if not self.dead:
            self.spared = []
            return
        self.keep_open("layers")
        if period > 1 and all(each.readings < MIN_READINGS for each in self.dead.values()):
            self.read_everything()
        known = [self.dead[name] for name in self.holders if name in self.dead]
        due = [each for each in known if each.is_due(step.step, period, self.fire_after)]
        if due:
            # An earlier layer that died at the same step may be one reading behind.
            least = min(each.readings for each in due) - 1 if period > 1 else 0
            names = [name for name in self.holders if name in self.dead]
            names = [name for name in names if self.dead[name].readings >= least]
            if is_whole:
                self.spared = _unaffected_tensors(step, names, self.zero_share)
            yield self._report(step, names)

    def on_end(self, event: Event) -> None:
        if self.dead:
            self.abstain(TOO_FEW_READINGS)

    def _read(self, step: Step, period: int) -> bool:
        """Take in the step's ReLU layers, and return whether it has any."""
        outputs = step.select("outputs/*")
        is_relu = outputs.has("module_type", *self.layer_types).any(axis=0)
        is_relu &= ~outputs.non_finite.any(axis=0)
        names = outputs.names[is_relu].tolist()
        shares = outputs.zero_count.sum(axis=0) / np.maximum(outputs.count.sum(axis=0), 1)
        holders = outputs.present.sum(axis=0)[is_relu].tolist()
        if period == 1 and names:
            self.holders = dict(zip(names, holders, strict=True))
        for name, share, ranks in zip(names, shares[is_relu].tolist(), holders, strict=True):
            self.holders[name] = max(self.holders.get(name, 0), ranks)
            if share < self.zero_share:
                self.alive_at[name] = step.step
                self.dead.pop(name, None)
            elif ranks == self.holders[name]:
                began = self.alive_at.get(name, step.step - 1) + 1
                self.dead.setdefault(name, Symptom(began)).add_reading(step.step)
                self.shares[name] = share
        return bool(names)

    def _report(self, step: Step, names: list[str]) -> Alert:
        zero_shares = [self.shares[name] for name in names]
        return self.alert(
            step,
            f"the ReLU {and_more(names)} is dead, as of step {step.step}\n"
            f"{zero_shares[0]:.2%} of its outputs are zero, so next to no gradient passes it\n"
            f"{DEAD_ADVICE}",
            key="layers",
            tensor=names[0],
            phase="forward",
            evidence={"zero_share": dict(zip(names[:MAX_LISTED], zero_shares, strict=False))},
            scope=Scope(
                began=min(self.dead[name].began for name in names),
                tensors=names,
                spared_tensors=unoptimized_weights(step) + self.spared,
            ),
        )


def _unaffected_tensors(step: Step, dead: Sequence[str], zero_share: float) -> list[str]:
    """The weights and gradients that the dead layers can't have affected.

    A dead layer cuts off the gradients of all layers before it, and the inputs of those after it.
    The latter ends at the first layer with weights whose output is not zero, as with a bias.
    """
    outputs = step.select("outputs/*")
    is_dead = np.isin(outputs.names, dead)
    holders = np.flatnonzero(outputs.present[:, is_dead].all(axis=1))
    if not is_dead.any() or not len(holders):  # in a pipeline, no one rank may know their order
        return []
    row = holders[0]
    layers = [name.removeprefix("outputs/").partition(":")[0] for name in outputs.names]
    known = set(layers)
    owners = {
        name: _layer_of(name, known) for name in step.select("weights/*", "gradients/*").names
    }
    has_weights = set(owners.values())

    order = outputs.order[row]
    is_alive = outputs.zero_count[row] < zero_share * outputs.count[row]
    recovers = (order > order[is_dead].max()) & is_alive
    recovers &= np.array([layer in has_weights for layer in layers])
    if not recovers.any():
        return []
    spared = {layers[column] for column in np.flatnonzero(order > order[recovers].min())}
    return [name for name, layer in owners.items() if layer in spared]


def _layer_of(tensor: str, layers: Container[str]) -> str | None:
    """The innermost layer whose name begins the tensor's."""
    path = tensor.partition("/")[2]
    while last := LAST_PART.search(path):
        path = path[: last.start()]
        if path in layers:
            return path
    return None


@dataclass(kw_only=True)
class _UnitActivityRule(BuiltIn):
    """The base class of rules that measure the share of a layer's units that are rarely active."""

    threshold_inactivity: float = 1.0
    """A unit is inactive if it passes a gradient for less than this percentage of its samples."""
    threshold_layer: float = 50.0
    """The percentage of inactive units above which a layer is reported."""

    counts: dict[str, np.ndarray] = field(default_factory=dict, init=False)
    """By layer: how many samples each unit was active for, and last how many there were."""
    shares: dict[str, float] = field(default_factory=dict, init=False)
    """By layer: the percentage of inactive units in its latest verdict."""

    def is_active(self, step: Step, name: str, value: np.ndarray) -> np.ndarray | None:
        """A mask of the output's values that pass a gradient. None for a layer to leave out."""
        raise NotImplementedError

    def inactive_layers(self, step: Step, kind: str) -> list[str]:
        """Count this step's outputs, and return the layers that have too many inactive units."""
        if step.mode == "train":
            self._count(step)
        if step.mode != "train" or not self.shares:
            self.abstain(f"no {kind} layers seen")
            return []
        return [name for name, share in self.shares.items() if share > self.threshold_layer]

    def _count(self, step: Step) -> None:
        for name, by_rank in step.tensors("outputs/*").items():
            for value in by_rank.values():
                has_units = value.ndim > 1 and value.size
                active = self.is_active(step, name, value) if has_units else None
                if active is not None:
                    self._add(name, _by_unit(active, merged_view(step)))
            if name in self.counts and self.counts[name][-1] >= MIN_SAMPLES:
                seen = self.counts.pop(name)
                percent_active = 100 * seen[:-1] / seen[-1]
                self.shares[name] = float(100 * np.mean(percent_active < self.threshold_inactivity))

    def _add(self, name: str, units: np.ndarray) -> None:
        seen = np.append(units.sum(axis=0), len(units))
        if name in self.counts and self.counts[name].shape == seen.shape:
            seen += self.counts[name]
        self.counts[name] = seen


def _by_unit(active: np.ndarray, step: Step) -> np.ndarray:
    """[sample, unit]. An image's units are its channels: last in Keras, and otherwise first."""
    if active.ndim >= IMAGE_DIMENSIONS and not any(n.endswith("/kernel") for n in step.names):
        active = np.moveaxis(active, 1, -1)
    return active.reshape(-1, active.shape[-1])


@dataclass(kw_only=True)
class _DeadUnits(_UnitActivityRule):
    """SageMaker Debugger's variant, which judges each unit of a layer from its full outputs."""

    layer_types: tuple[str, ...]
    tensor_regex: str

    @property
    def needs(self) -> Sequence[Need]:
        return [
            by_regex(
                "outputs/*",
                self.tensor_regex,
                every=EVERY,
                mode="train",
                layer_types=self.layer_types,
            )
        ]

    def is_active(self, step: Step, name: str, value: np.ndarray) -> np.ndarray | None:
        return value > 0 if is_chosen(step, name, self.needs[0]) else None

    def on_step(self, step: Step) -> Iterator[Alert]:
        if names := self.inactive_layers(step, "ReLU"):
            yield self.alert(
                step,
                f"{self.shares[names[0]]:.0f}% of the units of {and_more(names)} are dead, "
                f"as of step {step.step}\n{DEAD_ADVICE}",
                key="layers",
                tensor=names[0],
                phase="forward",
                # A verdict takes many steps' samples, so the units may have died at any time.
                scope=Scope(began=0, tensors=names, spared_tensors=unoptimized_weights(step)),
            )


@dataclass(kw_only=True)
class SaturatedActivation(_UnitActivityRule):
    """Finds a tanh or sigmoid layer in which many units are nearly always saturated.

    Layers are chosen by type. The bounds are on a layer's input, and are checked on its output,
    which they determine.
    """

    collection_names: str = ""
    """Has no effect."""
    tensor_regex: str = ""
    """Further layers, whose names must hold "tanh" or "sigmoid"."""
    threshold_tanh_min: float = -9.4999
    threshold_tanh_max: float = 9.4999
    threshold_sigmoid_min: float = -23
    threshold_sigmoid_max: float = 16.99999
    every: int = 10
    """Steps between the batches that are looked at."""

    @property
    def needs(self) -> Sequence[Need]:
        regex = self.tensor_regex.replace("_input", "_output")
        kinds = ("Tanh", "Sigmoid")
        return [by_regex("outputs/*", regex, every=self.every, mode="train", layer_types=kinds)]

    def is_active(self, step: Step, name: str, value: np.ndarray) -> np.ndarray | None:
        kind = step.stats.info(name).module_type if name in step else ""
        if not self.needs[0].covers(name, kind):
            return None
        if "tanh" in f"{kind} {name}".lower():
            low, high = np.tanh([self.threshold_tanh_min, self.threshold_tanh_max])
        else:
            bounds = np.array([self.threshold_sigmoid_min, self.threshold_sigmoid_max])
            low, high = 1 / (1 + np.exp(-bounds))
        return np.asarray((value > value.dtype.type(low)) & (value < value.dtype.type(high)))

    def on_step(self, step: Step) -> Iterator[Alert]:
        if names := self.inactive_layers(step, "tanh or sigmoid"):
            yield self.alert(
                step,
                f"{and_more(names)} is saturated, as of step {step.step}\n"
                f"{self.shares[names[0]]:.0f}% of its units pass no gradient\n"
                "Normalise its input, or start from smaller weights.",
                key="layers",
                tensor=names[0],
                phase="forward",
            )
