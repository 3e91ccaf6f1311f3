"""The `non_finite` rule: finds the rank, tensor and line where NaN or infinity first appeared."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smdebug_stream import Alert, Event, Scope, Stats, Step

from .._built_in import BuiltIn, parameter
from .._steps import sampled_view, unless_all, unoptimized_weights, with_similar_ranks
from .._wording import on_ranks
from ._non_finite_source import (
    PHASE,
    Source,
    can_blame_rank,
    enclosing_source,
    find_source,
    has_unread_layers,
)
from ._non_finite_wording import BEFORE_A_LAYER, describe_origin, place_and_advice

NEAR_OVERFLOW = 1e4
"""An infinity next to finite values this large is an overflow, even in a tensor that had a mask."""
MAX_ORIGINS = 64
MANY_SKIPS = 22
FAR = 2**16
"""After MANY_SKIPS, the loss scale is ruled out if it is 1, or this many times below a good one."""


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
        tensor = f"buffers/{next(filter(None, names))}"
        ranks = unless_all(step, list(map(bool, names)))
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
        source = find_source(step, self._not_known_harmless)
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

    def _as_replayed(self, step: Step, source: Source) -> Source:
        """Take the ranks and the layer from the ranks' replays, if some outputs were not read."""
        if (
            step.mode != "train"
            or PHASE[source.collection] != "forward"
            or not has_unread_layers(step)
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

    def _origin_of(self, step: Step, source: Source, phase: str) -> dict[str, Any] | None:
        found = [
            origin
            for origin in self.origins
            if (origin["step"], origin["phase"], step.mode) == (step.step, phase, "train")
            and origin["rank"] in source.ranks
        ]
        return min(found, key=lambda each: ("operator" not in each, each["rank"]), default=None)

    def _report(self, step: Step, source: Source, of_all: Step) -> Alert:
        blamed = source.ranks.tolist() if can_blame_rank(step, source) else []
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
        place, advice = place_and_advice(step, source)
        tensor = source.layer or source.tensor
        if source.layer:
            place = f"in {tensor}"
        elif enclosing := enclosing_source(step, source.tensor, source.ranks[0]):
            tensor, place = (
                enclosing,
                f"in {enclosing}, before its layer {source.tensor.partition('/')[2]}",
            )
            advice = BEFORE_A_LAYER
        evidence: dict[str, Any] = {}
        if origin := self._origin_of(step, source, phase):
            found = describe_origin(origin, origin["rank"])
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
