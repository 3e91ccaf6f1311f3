"""The `non_finite` rule: finds the rank, tensor and line where NaN or infinity first appeared."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from smdebug_stream import Alert, Event, Scope, Stats, Step

from .._built_in import BuiltIn, parameter
from .._rotation import period_of
from .._steps import sampled_view, unless_all, unoptimized_weights, with_similar_ranks
from .._wording import on_ranks

ADVICE = {
    "weights": "The last update or the loaded checkpoint wrote them. "
    "Check the learning rate and the optimizer's eps.",
    "inputs": "Check that batch, and the code that loads and normalises it.",
    "outputs": "Look in that layer for a log, a division, a square root or an overflow.",
    "losses": "The model's outputs were finite. "
    "Check the labels, and the loss for a log of 0 or an empty mean.",
    "local_gradients": "The loss was finite. "
    "Look just after that layer for a sqrt, a norm or a power at 0.",
    "gradients": "No rank's own values show the source. "
    "Check for overflow in the backward pass or the exchange.",
}
READ_ALL = "To read every layer at every step, set every.outputs = 1 under [capture]."
BEFORE_A_LAYER = (
    "That layer's input had them already. Look in the code that leads up to it, "
    "for a log, a division, a square root or an overflow."
)
NO_OUTPUTS = "No layer's output was read then. Check that batch, the forward pass and the loss."
NEAR_OVERFLOW = 1e4
"""An infinity next to finite values this large is an overflow, even in a tensor that had a mask."""
MAX_ORIGINS = 64
MANY_SKIPS = 22
FAR = 2**16
"""After MANY_SKIPS, the loss scale is ruled out if it is 1, or this many times below a good one."""

PHASE = {
    "weights": "optimizer",
    "inputs": "input",
    "outputs": "forward",
    "losses": "forward",
    "local_gradients": "backward",
    "gradients": "sync",
}
"""The phase that writes each collection, in the order in which a step computes them."""
NEVER = np.iinfo(np.int64).max

MAX_SAMPLES_NAMED = 5


@dataclass(kw_only=True)
class NonFinite(BuiltIn):
    """Finds where a NaN or infinity began that reaches the loss, gradients, weights or buffers.

    The source is the first tensor, in the order of execution, that is not finite. A rank that is
    clean before the gradient exchange is a victim. Two things are not faults: overflow on a step
    that the loss scaler skips, and values such as a mask's -inf that never reach the loss.

    Example:
        >>> from math import nan
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> step = make_step(7, {"outputs/gate": [0.5, nan], "gradients/w": [nan, nan]})
        >>> [alert] = run_rules(NonFinite(), [step])
        >>> alert.message.splitlines()[0]
        'non-finite values began on rank 1, step 7, in outputs/gate (forward)'
    """

    on_by_default = True
    takes_digests = True
    explains = (
        "replica_divergence",
        "loss_spike",
        "vanishing_gradient",
        "dead_relu",
        "unchanged_tensor",
        "no_signal",
        "duplicate_data",
        "instability",
        "skip_limit",
        "roll_back",
        "step_mismatch",
        "rank_lost",
        "hang",
    )

    max_skips: int = parameter(40, at_least=1)
    """Skipped steps in a row after which overflow is a fault after all, whatever the scale."""
    clear_after: int = 20

    skips: int = field(default=0, init=False)
    good_scale: float = field(default=0.0, init=False)
    """The loss scale of the last step that was not skipped."""
    broken: bool = field(default=False, init=False)
    """Whether the last training step had a fault, which an evaluation would only repeat."""
    harmless_nan: list[str] = field(default_factory=list, init=False)
    harmless_inf: list[str] = field(default_factory=list, init=False)
    """Tensors that have held such values on steps that came out finite."""
    spoilt_since: int | None = field(default=None, init=False)
    """The first step of those in a row that ended with a buffer that is not finite."""

    origins: list[dict[str, Any]] = field(default_factory=list, init=False)
    """The results of ranks' replays of a step, each with its `rank` and `step`."""

    def on_event(self, event: Event) -> None:
        if event.kind == "origin" and len(self.origins) < MAX_ORIGINS:
            self.origins.append({**event.data, "rank": event.rank, "step": event.step or 0})

    def on_step(self, step: Step) -> Iterator[Alert]:
        yield from self._check_tensors(step)
        if step.mode == "train":
            yield from self._check_buffers(step)

    def _check_buffers(self, step: Step) -> Iterator[Alert]:
        """A buffer must stay spoilt for a second step, since DDP replaces most ranks' at once."""
        names = [signals.non_finite_buffer for signals in step.signals]
        if self.broken or not any(names):
            self.spoilt_since = None
            return
        if self.spoilt_since is None:
            self.spoilt_since = step.step
            return
        tensor, ranks = (
            f"buffers/{next(filter(None, names))}",
            unless_all(step, list(map(bool, names))),
        )
        yield self.alert(
            step,
            f"non-finite values have been in {tensor}{on_ranks(ranks)} since step "
            f"{self.spoilt_since}\n"
            "the loss is finite, but evaluation and any checkpoint will have them\n"
            "A forward pass in train() mode had NaN or overflowed, in a step that was skipped.",
            key="buffers",
            ranks=ranks,
            tensor=tensor,
            step=self.spoilt_since,
            scope=Scope(
                spared_ranks=step.ranks.tolist(), spared_tensors=[*sampled_view(step).names]
            ),
        )

    def _check_tensors(self, step: Step) -> Iterator[Alert]:
        of_all, step = step, sampled_view(step)
        if step.mode == "train":
            self.origins = [each for each in self.origins if each["step"] >= step.step]
            self.skips = self.skips + 1 if step.skipped and not _was_withheld(step) else 0
            self.broken = False
            if not step.skipped:
                self.good_scale = _loss_scale(step) or 0.0
        if self.broken or not step.names.size:
            self.abstain("no tensors seen")
            return
        if not step.stats.non_finite.any():
            return
        if not _does_harm(step) and not self._has_made_a_rank_raise(step):
            if not step.skipped:
                self._mark_harmless(step.select("weights/*", "inputs/*", "outputs/*"))
            return
        if step.mode == "train" and self._not_known_harmless(step.select("weights/*")).any():
            self.report_harm(step, "the weights are not finite", began=step.step - 1)
        source = _find_source(step, self._not_known_harmless)
        if (
            self.skips
            and source.may_be_overflow
            and step.skipped
            and self._scale_may_be_the_cause(step)
        ):
            return
        self.broken = step.mode == "train"
        source = self._as_replayed(step, source)
        source = source._replace(ranks=with_similar_ranks(of_all, source.ranks))
        yield self._report(step, source, of_all)

    def on_unfinished_step(self, step: Step) -> Iterator[Alert]:
        if not self.broken:
            yield from self._check_tensors(step)

    def _has_made_a_rank_raise(self, step: Step) -> bool:
        has_raised = [signals.unfinished for signals in step.signals]
        if not any(has_raised):
            return False
        return bool(
            self._not_known_harmless(step.select("inputs/*", "outputs/*"))[has_raised].any()
        )

    def _scale_may_be_the_cause(self, step: Step) -> bool:
        scale = _loss_scale(step)
        if self.skips >= self.max_skips:
            return False
        return scale is None or self.skips < MANY_SKIPS or scale > max(1, self.good_scale / FAR)

    def _not_known_harmless(self, stats: Stats) -> np.ndarray:
        bad = (stats.nan_count > 0) & ~np.isin(stats.names, self.harmless_nan)
        is_a_mask = np.isin(stats.names, self.harmless_inf) & ~(stats.max >= NEAR_OVERFLOW)
        return np.asarray(bad | (stats.inf_count > 0) & ~is_a_mask)

    def _mark_harmless(self, stats: Stats) -> None:
        self.harmless_nan = sorted({*self.harmless_nan, *stats.names[stats.nan_count.any(axis=0)]})
        self.harmless_inf = sorted({*self.harmless_inf, *stats.names[stats.inf_count.any(axis=0)]})

    def _as_replayed(self, step: Step, source: _Source) -> _Source:
        """Take the ranks and the layer from the ranks' replays, if some outputs were not read."""
        if (
            step.mode != "train"
            or PHASE[source.collection] != "forward"
            or not _has_unread_layers(step)
        ):
            return source
        made = {
            origin["rank"]: origin
            for origin in self.origins
            if (origin["step"], origin["phase"]) == (step.step, "forward") and "operator" in origin
        }
        ranks = step.ranks[np.isin(step.ranks, list(made))]
        if not len(ranks):
            return source
        origin = made[ranks[0]]
        layer = origin.get("module") or origin.get("module_type")
        if len(self.origins) == MAX_ORIGINS:  # the others' replays were not kept
            ranks = np.union1d(ranks, source.ranks)
        return source._replace(
            ranks=ranks,
            is_replayed=True,
            layer=f"outputs/{layer}" if layer and source.collection == "outputs" else "",
        )

    def _origin_of(self, step: Step, source: _Source, phase: str) -> dict[str, Any] | None:
        found = [
            origin
            for origin in self.origins
            if (origin["step"], origin["phase"], step.mode) == (step.step, phase, "train")
            and origin["rank"] in source.ranks
        ]
        return min(found, key=lambda each: ("operator" not in each, each["rank"]), default=None)

    def _report(self, step: Step, source: _Source, of_all: Step) -> Alert:
        blamed = source.ranks.tolist() if _can_blame_rank(step, source) else []
        clean = np.setdiff1d(of_all.ranks, source.ranks)
        phase = PHASE[source.collection]
        if source.collection == "gradients" and f"local_{source.tensor}" not in step:
            phase = "backward"
        update_was_skipped = self.skips > 0 and self._scale_may_be_the_cause(step)
        spoils_weights = step.mode == "train" and not (update_was_skipped or _was_withheld(step))

        where = self.name_ranks(blamed) if blamed else "a rank that can't be told"
        when = f"step {step.step}"
        if step.mode != "train":
            when = f"{step.mode} batch {step.batch} before {when}"
        numbers = f"{source.nans:,} NaN and {source.infs:,} infinite of its {source.size:,} values"
        if source.layer not in ("", source.tensor):
            numbers = numbers.replace(" of its ", " of the ") + f" of {source.tensor}, further on"
        if len(clean):
            numbers += f"; {self.name_ranks(clean)} had none at that point"
        if self.skips > 1:
            numbers += f"; the loss scaler has skipped {self.skips} steps in a row"
            if scale := _loss_scale(step):
                numbers += f", and its scale is down to {scale:.3g}"
        if _was_withheld(step):
            numbers += "; no rank's weights were updated"
        place, advice = _place_and_advice(step, source)
        tensor = source.layer or source.tensor
        if source.layer:
            place = f"in {tensor}"
        elif enclosing := _enclosing_source(step, source.tensor, source.ranks[0]):
            tensor, place = (
                enclosing,
                f"in {enclosing}, before its layer {source.tensor.partition('/')[2]}",
            )
            advice = BEFORE_A_LAYER
        evidence: dict[str, Any] = {}
        if origin := self._origin_of(step, source, phase):
            found = _describe_origin(origin, origin["rank"])
            if "operator" in origin:
                advice, evidence["origin"] = found, origin
            else:
                advice, evidence["replay"] = f"{advice} {found}", origin
        return self.alert(
            step,
            f"non-finite values began on {where}, {when}, {place} ({phase})\n{numbers}\n{advice}",
            key=step.mode,
            severity="critical" if spoils_weights else "warning",
            ranks=blamed,
            tensor=tensor,
            phase=phase,
            evidence={
                "nan_count": source.nans,
                "inf_count": source.infs,
                "clean_ranks": clean,
                "skipped": step.skipped,
                **evidence,
            },
            save_batch_of=blamed or ([origin["rank"]] if origin else []),
            scope=_scope(of_all),
        )


def _place_and_advice(step: Step, source: _Source) -> tuple[str, str]:
    """Word the source's place and the advice. If layers went unread, it is "in or before"."""
    outputs = step.select("outputs/*")
    row = np.searchsorted(step.ranks, source.ranks[0])
    if source.collection == "losses" and not outputs.present[row].any():
        return f"in or before {source.tensor}", NO_OUTPUTS
    if source.collection != "outputs" or step.outputs_every[row] == 1:
        return f"in {source.tensor}", ADVICE[source.collection]
    order = outputs.order[row]
    is_earlier = outputs.present[row] & (order < step[source.tensor].order[row])
    since = ""
    if is_earlier.any():
        last_clean = outputs.names[np.where(is_earlier, order, -1).argmax()]
        since = f", and the last that showed no fault was {last_clean}"
    return f"in or before {source.tensor}", f"Outputs are read in rotation{since}. {READ_ALL}"


def _was_withheld(step: Step) -> bool:
    return any(signals.update_withheld for signals in step.signals)


def _loss_scale(step: Step) -> float | None:
    return max((each.loss_scale for each in step.signals if each.loss_scale), default=None)


def _does_harm(step: Step) -> bool:
    if step.select("losses/*", "local_gradients/*", "gradients/*").non_finite.any():
        return True
    if step.mode == "train" or "losses/loss" in step:
        return bool(step.select("weights/*").nan_count.any())
    outputs = step.select("outputs/*")  # with no loss, the model's last output has to tell
    if not outputs.names.size:
        return False
    last = outputs.order.argmax(axis=1)
    return bool(np.take_along_axis(outputs.nan_count, last[:, None], axis=1).any())


def _scope(step: Step) -> Scope:
    """What the fault can't have affected: clean ranks and inputs, and weights in no optimizer."""
    seen = sampled_view(step)
    inputs = seen.select("inputs/*")
    clean_inputs = inputs.names[~inputs.non_finite.any(axis=0)]
    return Scope(
        spared_ranks=with_similar_ranks(
            step, seen.ranks[~seen.stats.non_finite.any(axis=1)]
        ).tolist(),
        spared_tensors=[*clean_inputs, *unoptimized_weights(step)],
    )


class _Source(NamedTuple):
    """The first tensor of a step that is not finite, and the ranks on which it began."""

    collection: str
    tensor: str
    ranks: np.ndarray
    """The counts below are those of the first of these ranks."""
    nans: int
    infs: int
    size: int
    is_replayed: bool = False
    """Whether those ranks have made the values again, each by itself."""
    layer: str = ""
    """The output in which a replay made them. It may not have been read."""

    @property
    def may_be_overflow(self) -> bool:
        if self.collection in ("outputs", "losses"):
            return self.infs > 0
        return self.collection in ("local_gradients", "gradients")


def _find_source(step: Step, suspects: Callable[[Stats], np.ndarray]) -> _Source:
    """Search the step's tensors in the order in which they were computed.

    `suspects` gives a mask of the non-finite tensors that are not known to be harmless.
    """
    downstream = np.zeros(len(step.ranks), bool)
    for collection in PHASE:
        stats = step.select(f"{collection}/*")
        bad = suspects(stats)
        if collection == "inputs" and (not step.data_groups or len(step.data_groups) > 1):
            downstream = _later_pipeline_stages(step, stats, bad)
        bad &= ~downstream[:, None]
        if collection == "local_gradients" and bad.any():
            bad &= ~_earlier_pipeline_stages(step, stats, bad)[:, None]
        if bad.any():
            return _earliest(step, collection, stats, bad)
    stats = step.select("outputs/*", "weights/*")
    return _earliest(step, "outputs", stats, stats.non_finite)


def _later_pipeline_stages(step: Step, inputs: Stats, bad: np.ndarray) -> np.ndarray:
    """A mask of the ranks whose bad input came from another stage: it requires a gradient."""
    received = (bad & inputs.has("requires_grad", True)).any(axis=1)
    has_sender = (step.select("outputs/*").non_finite.any(axis=1) & ~received).any()
    return np.asarray(received & has_sender)


def _earlier_pipeline_stages(step: Step, gradients: Stats, bad: np.ndarray) -> np.ndarray:
    """A mask of the ranks whose bad gradient came from a later stage.

    Such a rank has no loss, and its very first gradient is already bad.
    """
    has_loss = step.select("losses/*").present.any(axis=1)
    first = np.where(gradients.present, gradients.order, NEVER).argmin(axis=1)
    received = ~has_loss & bad[np.arange(len(first)), first]
    has_sender = (bad.any(axis=1) & ~received).any()
    return np.asarray(received & has_sender & has_loss.any())


def _run_the_same_layers(step: Step) -> bool:
    weights = step.select("weights/*")
    return bool(step.data_groups) or not weights.has("shards", "")[weights.present].all()


def _earliest(step: Step, collection: str, stats: Stats, bad: np.ndarray) -> _Source:
    order = np.where(bad, stats.order, NEVER)
    rows = np.flatnonzero(bad.any(axis=1))
    is_read_alike = collection != "outputs" or len(set(step.outputs_every[rows])) == 1
    if (
        collection in ("outputs", "local_gradients")
        and is_read_alike
        and _run_the_same_layers(step)
    ):
        # Layers such as SyncBatchNorm pass it on, so ranks that have it later are victims.
        rows = rows[order[rows].min(axis=1) == order.min()]
    cell = rows[0], order[rows[0]].argmin()
    return _Source(
        collection=collection,
        tensor=stats.names[cell[1]],
        ranks=step.ranks[rows],
        nans=int(stats.nan_count[cell]),
        infs=int(stats.inf_count[cell]),
        size=int(stats.count[cell]),
    )


def _can_blame_rank(step: Step, source: _Source) -> bool:
    """False if the values may have spread from another rank before they were recorded."""
    everyone = step.world_size > 1 and len(source.ranks) == step.world_size
    if source.collection == "inputs" or source.is_replayed:
        return True
    if source.collection == "gradients":
        return step.world_size == 1
    if source.collection == "weights":
        return not everyone and not step.stats.info(source.tensor).shards
    if source.collection in ("outputs", "losses") and _has_unread_layers(step):
        return not everyone
    return not everyone or bool(step.data_groups)


def _has_unread_layers(step: Step) -> bool:
    return period_of(step, "outputs") > 1 or not step.select("outputs/*").names.size


def _enclosing_source(step: Step, output: str, rank: int) -> str | None:
    """If a layer's input was already bad, the nearest enclosing module whose input was not."""
    row = int(np.searchsorted(step.ranks, rank))
    collection, _, name = output.partition("/")
    path = name.partition(":")[0]
    if (
        collection != "outputs"
        or step.outputs_every[row] > 1
        or not _has_bad_input(step, path, row)
    ):
        return None
    outputs = step.select("outputs/*")
    is_later = outputs.order[row] > step[output].order[row]
    later = outputs.names[is_later][np.argsort(outputs.order[row][is_later])]
    for candidate in later:
        outer = candidate.partition("/")[2].partition(":")[0]
        if path.startswith(f"{outer}.") and not _has_bad_input(step, outer, row):
            return str(candidate)
    return str(later[-1]) if len(later) else None  # the model itself returns last


def _has_bad_input(step: Step, path: str, row: int) -> bool:
    name = f"layer_inputs/{path}"
    return name in step and bool(step[name].non_finite[row])


def _describe_origin(origin: Mapping[str, Any], rank: int) -> str:
    """One sentence on what a rank's replay found, from the data of its "origin" event."""
    if "operator" not in origin:
        return _why_unknown(origin)
    at = "at" if origin.get("line_is_exact", True) else "before"
    text = f"`{origin['operator']}` {at} {PurePath(origin['file']).name}:{origin['line']}"
    if origin["phase"] == "backward":
        text = f"The derivative of {text} made them"
    elif operands := origin.get("operands"):
        text += " got " + " and ".join(f"{float(each):.4g}" for each in operands)
    else:
        text += " made them"
    if samples := origin["samples"]:
        named = ", ".join(map(str, samples[:MAX_SAMPLES_NAMED]))
        more = " and more" if len(samples) > MAX_SAMPLES_NAMED else ""
        text += f", in sample{'s' * (len(samples) > 1)} {named}{more} of rank {rank}'s batch"
    return f"{text}: {origin['code']}" if origin.get("code") else f"{text}."


def _why_unknown(origin: Mapping[str, Any]) -> str:
    if "problem" in origin:
        return f"The operator is unknown, since the replay {origin['problem']}."
    if origin["phase"] == "backward":
        return (
            "A replay of the model was clean: look at the loss, for overflow, or at the hardware."
        )
    if origin.get("random"):
        return "A replay was clean, but the model draws random numbers, which may have differed."
    if origin.get("altered"):
        return "A plain replay was clean: look at hooks, the compiler or the hardware."
    return "A replay was clean. If the model is deterministic, that points to the hardware."
