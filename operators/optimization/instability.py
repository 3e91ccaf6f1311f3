"""The `instability` rule: warns of growing logits or gradients before the loss diverges."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf, nan
from typing import NamedTuple

import numpy as np

from smdebug_stream import Alert, Event, Stats, Step

from .._built_in import BuiltIn, parameter
from .._rotation import period_of
from .._steps import mean_loss, sampled_view

SMOOTHING = 0.25
"""The weight of a new reading in the moving average, which keeps one odd batch from counting."""
MAX_SMOOTHING = 0.5
"""The most that it weighs in a rotation, where it stands for several steps."""
SETTLED_AFTER = 100
"""Optimizer steps before Adam's moments are trusted. Until then gradients may outgrow them."""
SURGE_STEPS = 3
LOSS_SMOOTHING = 0.02
CONVERGED = 0.05
"""A share of the first loss. Below it, gradients are so small that any hard batch dwarfs them."""

SCORES = re.compile(r"score|logit|att(ention|n)_?weight|(^|[._/])qk$", re.IGNORECASE)
QUERY = re.compile(r"(?<=[._/])(q|wq|to_q|q_proj|q_lin|query|query_dense)$")
KEY_OF = {"q": "k", "wq": "wk", "to_q": "to_k", "q_proj": "k_proj", "q_lin": "k_lin"}
KEY_OF |= {"query": "key", "query_dense": "key_dense"}
FUSED = re.compile(r"[._/](w?qkv|to_qkv|qkv_proj|c_attn|query_key_value)$", re.IGNORECASE)
FUSED_WEIGHT = re.compile(r"[._/]in_proj_weight$")
NORMED = re.compile(r"[._/](q|query|qk)_?(layer_?)?norm$")
OVER_PRODUCT = 10
"""The largest logit over the product of the usual sizes of queries and keys. It is about 5 while
the two are unrelated, and grows as they line up."""
MIN_CLASSES = 4


@dataclass(kw_only=True)
class Instability(BuiltIn):
    """Finds signs that the loss is about to blow up. It is a forecast, and so only a warning.

    Logits, in attention or at the output, have grown manyfold and are very large (Wortsman et al.,
    arXiv 2309.14322). Or squared gradients stay far above Adam's second moment, so that its updates
    are far too large (Wortsman et al., arXiv 2304.13013).

    Example:
        >>> import numpy as np
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> scores = [np.full((1, 3, 3), 1.1**i) for i in range(90)]
        >>> steps = [make_step(i, {"outputs/scores": [each]}) for i, each in enumerate(scores)]
        >>> [alert] = run_rules(Instability(), steps)
        >>> alert.message.splitlines()[0]
        'attention logits keep growing in outputs/scores, as of step 76'
    """

    on_by_default = True
    takes_digests = True
    explains = ("loss_spike", "roll_back")

    logit_limit: float = parameter(1000.0, at_least=1)
    """The size of the largest logit from which growth counts."""
    growth: float = parameter(10.0, at_least=1)
    """The factor by which it must have grown, since a pretrained model's may start out large."""
    moment_limit: float = parameter(100.0, at_least=1)
    """The squared gradient over its second moment, on three steps in a row."""
    clear_after: int = 50

    gauges: list[_LogitGauge] = field(default_factory=list, init=False)
    levels: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)
    """For each gauge, the logarithm of its smoothed reading."""
    lowest: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)
    factors: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)
    """The latest size of each gauge's tensor and of its partner, which may take different turns."""
    has_looked: bool = field(default=False, init=False)
    surging: int = field(default=0, init=False)
    losses: list[float] = field(default_factory=list, init=False)
    """The first loss, and the smoothed latest one."""

    def on_event(self, event: Event) -> None:
        if event.kind == "new_optimizer":
            self.has_looked, self.losses = False, []

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train" or step.skipped or not len(step.ranks):
            self.abstain("")
            return
        if not self.has_looked and period_of(step, "outputs") == period_of(step, "weights") == 1:
            self._look_for_logits(step)
        ratios = [each.gradient_over_moment for each in step.signals if each.gradient_over_moment]
        if not self.gauges and not ratios:
            self.abstain("no logits or Adam seen")
            return
        yield from self._watch_logits(step)
        yield from self._watch_moments(step, ratios)

    def _look_for_logits(self, step: Step) -> None:
        """Find the tensors to watch, and reset their levels unless the same ones are unstable."""
        gauges = list(_find_gauges(sampled_view(step)))
        if gauges != self.gauges or not self._is_unstable().any():
            self.levels, self.lowest = np.full((2, len(gauges)), np.nan)
        self.gauges, self.has_looked = gauges, True
        self.factors = np.full((2, len(gauges)), np.nan)

    def _is_unstable(self) -> np.ndarray:
        has_grown = self.levels - self.lowest >= np.log(self.growth)
        return np.asarray(has_grown & (self.levels >= np.log(self.logit_limit)))

    def _watch_logits(self, step: Step) -> Iterator[Alert]:
        if not self.gauges:
            return
        read = _read_factors(sampled_view(step), self.gauges)
        self.factors = np.where(np.isnan(read), self.factors, read)
        with np.errstate(all="ignore"):
            readings = np.log(self.factors.prod(axis=0))
        known = np.where(np.isnan(self.levels), readings, self.levels)
        is_read = np.isfinite(readings) & ~np.isnan(read[0])
        weight = min(1 - (1 - SMOOTHING) ** period_of(step, "outputs"), MAX_SMOOTHING)
        self.levels[is_read] = known[is_read] + weight * (readings[is_read] - known[is_read])
        self.lowest = np.fmin(self.lowest, self.levels)
        is_unstable = self._is_unstable()
        if is_unstable.any():
            worst = int(np.where(is_unstable, self.levels, -inf).argmax())
            yield self._report_logits(step, worst)

    def _watch_moments(self, step: Step, ratios: list[float]) -> Iterator[Alert]:
        has_converged = bool(self.losses) and abs(self.losses[1]) < CONVERGED * abs(self.losses[0])
        if (loss := mean_loss(step)) is not None:
            first, smoothed = self.losses or (loss, loss)
            self.losses = [first, smoothed + LOSS_SMOOTHING * (loss - smoothed)]
        is_settled = (step.signals[0].optimizer_steps or 0) >= SETTLED_AFTER
        ratio = float(np.median(ratios)) if ratios and is_settled and not has_converged else 0.0
        self.surging = self.surging + 1 if ratio >= self.moment_limit else 0
        if self.surging >= SURGE_STEPS:
            yield self.alert(
                step,
                f"gradients have outgrown Adam's second moment, as of step {step.step}\n"
                f"their square is {ratio:,.0f} times that moment, where about 1 is usual, "
                f"for {self.surging} steps now\n"
                "A loss spike often follows. Clip gradients, or lower beta2 to 0.95.",
                key="moments",
                phase="optimizer",
                evidence={"gradient_over_moment": ratio},
            )

    def _report_logits(self, step: Step, worst: int) -> Alert:
        gauge = self.gauges[worst]
        size, lowest = np.exp(self.levels[worst]), np.exp(self.lowest[worst])
        numbers = f"the largest is {'roughly' if gauge.partner else 'about'} {size:,.0f}"
        numbers += f", up from {lowest:.3g}"
        alike = [place for place, each in enumerate(self.gauges) if each.what == gauge.what]
        if others := [self.levels[place] for place in alike if place != worst]:
            numbers += f"; in the calmest other layer it is {np.exp(np.fmin.reduce(others)):.3g}"
        remedy = "Normalise queries and keys" if gauge.what == "attention" else "Add a z-loss"
        return self.alert(
            step,
            f"{gauge.what} logits keep growing in {gauge.tensor}, as of step {step.step}\n"
            f"{numbers}\n{remedy}, or lower the learning rate, before the loss blows up.",
            key="logits",
            tensor=gauge.tensor,
            phase="forward",
            evidence={"size": size, "lowest": lowest},
        )


class _LogitGauge(NamedTuple):
    """A tensor whose statistics show how large the attention or output logits are."""

    tensor: str
    what: str
    partner: str = ""
    """If set, the logits are not recorded, and are estimated from `tensor` and this tensor."""
    factor: float = 1.0


def _find_gauges(step: Step) -> list[_LogitGauge]:
    """Find the tensors that hold or determine logits, by their names and shapes."""
    outputs, weights = step.select("outputs/*"), step.select("weights/*")
    shapes = [weights.info(name).shape for name in weights.names]
    widths = {shape[0] for shape in shapes if len(shape) == 1}
    has_pictures = any(len(shape) > 2 for shape in shapes)
    normed = {NORMED.sub("", name) for name in outputs.names if NORMED.search(name)}
    model_output = _model_output(step, outputs)
    gauges = []
    for name in outputs.names:
        shape = outputs.info(name).shape
        is_square = len(shape) > 2 and shape[-1] == shape[-2] > 1
        is_attention = is_square and not has_pictures and shape[-1] not in widths
        if name == model_output:
            gauges.append(_LogitGauge(name, "output"))
        elif is_attention or (is_square and SCORES.search(name)):
            gauges.append(_LogitGauge(name, "attention"))
        elif name.rpartition(".")[0] in normed:
            continue
        elif FUSED.search(name):
            gauges.append(_LogitGauge(name, "attention", name, OVER_PRODUCT))
        elif (query := QUERY.search(name)) and (
            key := QUERY.sub(KEY_OF[query[1]], name)
        ) in outputs:
            gauges.append(_LogitGauge(name, "attention", key, OVER_PRODUCT))
    for name, shape in zip(weights.names, shapes, strict=True):
        if FUSED_WEIGHT.search(name) and shape:  # its inputs are taken to be normalised
            gauges.append(_LogitGauge(name, "attention", name, OVER_PRODUCT * shape[-1]))
    seen = tuple(f"{gauge.tensor}." for gauge in gauges if not gauge.partner)
    return [gauge for gauge in gauges if not (gauge.partner and gauge.tensor.startswith(seen))]


def _model_output(step: Step, outputs: Stats) -> str | None:
    """The model's output, if it is a classifier's. A regression's may rightly grow to any size."""
    named = [name for name in outputs.names if name.endswith(":logits")]
    last = outputs.names[outputs.order[0].argmax()] if outputs.names.size else None
    name = named[-1] if named else last
    if name is None or outputs.info(name).shape[-1:] < (MIN_CLASSES,):
        return None
    inputs = step.select("inputs/*")
    has_labels = any("int" in inputs.info(each).dtype for each in inputs.names)
    target = inputs.info("inputs/target").dtype if "inputs/target" in inputs else "int"
    return name if named or (has_labels and "int" in target) else None


def _read_factors(step: Step, gauges: list[_LogitGauge]) -> np.ndarray:
    """For each gauge, two numbers whose product is its largest logit. NaN for one that is unread.

    Each is of the rank on which it is smallest.
    """
    stats = step.stats
    with np.errstate(all="ignore"):
        usual = dict(zip(stats.names, np.fmin.reduce(stats.l2 / np.sqrt(stats.count)), strict=True))
    # The smallest value may be a mask's.
    largest = dict(zip(stats.names, np.fmin.reduce(np.abs(stats.max)), strict=True))
    factors = [
        (gauge.factor * usual.get(gauge.tensor, nan), usual.get(gauge.partner, nan))
        if gauge.partner
        else (largest.get(gauge.tensor, nan), 1.0)
        for gauge in gauges
    ]
    return np.array(factors).T
