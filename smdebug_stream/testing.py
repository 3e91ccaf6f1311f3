"""Helpers to unit-test a rule on synthetic steps, with no training job and no Ray.

Example:
    steps = [make_step(i, {"losses/loss": [0.5, 0.5 + i]}) for i in range(3)]
    [alert] = run_rules(LossGap(limit=1.5), steps)
    assert (alert.step, alert.ranks) == (2, (1,))
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .events import rows as R
from .events.catalog import Catalog, TensorInfo
from .events.ranks import to_label
from .events.records import MODES, PHASES, Alert, Event, Metric, Report, StepKey, StepRecord
from .events.signals import NO_SIGNALS, Signals
from .events.step import Step
from .rank.kernels import numpy_reducer, reducer
from .rules.operator import Operator
from .rules.pipeline import Pipeline

__all__ = ["make_step", "run_rules"]

_REPLICATED = ("weights", "gradients")
_FINGERPRINTED = ("weights", "inputs")


def make_step(
    step: int,
    tensors: Mapping[str, Sequence[Any]] | None = None,
    *,
    world_size: int | None = None,
    mode: str = "train",
    batch: int = 0,
    attempt: int = 0,
    role: str = "",
    phases: Mapping[str, Sequence[float]] | None = None,
    descheduled: Sequence[float] | None = None,
    outputs_every: Sequence[int] | None = None,
    signals: Sequence[Signals] | None = None,
    missing: Iterable[int] = (),
    skipped: bool = False,
    data_parallel: bool = True,
    samples: int = 0,
    info: Mapping[str, Mapping[str, Any]] | None = None,
    time: float | None = None,
) -> Step:
    """A step whose statistics are computed from the values given.

    tensors: by name and in the order of execution, one value for each rank: a number, an array, or
        None where a rank lacks it. The values are also there in full, in `step.tensors()`.
    phases: by name, the seconds of each rank.
    descheduled: the seconds for which each rank waited for a processor. By default unknown.
    outputs_every: for each rank, the steps that a rotation of its layers takes. By default 1.
    signals: for each rank, what it knows of its training loop. By default nothing.
    data_parallel: whether all ranks are one group, with replicas of `weights/*` and `gradients/*`.
    info: by name, what else is known of a tensor, such as `{"module_type": "ReLU"}`.
    time: by default the step's number.
    """
    tensors = tensors or {}
    phases = phases or {}
    info = info or {}
    if mode not in MODES or not set(phases) <= set(PHASES):
        raise ValueError(
            f"the modes are {', '.join(MODES)}, and the phases are {', '.join(PHASES)}"
        )
    per_rank = {**tensors, **phases}
    if descheduled is not None:
        per_rank["descheduled"] = descheduled
    if outputs_every is not None:
        per_rank["outputs_every"] = outputs_every
    if signals is not None:
        per_rank["signals"] = signals
    world = _world_size(world_size, per_rank)
    group = to_label(range(world)) if data_parallel else ""
    end = float(step if time is None else time)

    catalog = Catalog()
    full: dict[tuple[str, int], R.Array] = {}
    rows, counts, reports = [R.no_rows()], [], []
    for rank in sorted(set(range(world)) - set(missing)):
        names = [name for name in tensors if tensors[name][rank] is not None]
        for name in names:
            value = full[name, rank] = np.asarray(tensors[name][rank])
            rows.append(_row(name, value, group, {"role": role, **info.get(name, {})}, catalog))
        counts.append(len(names))
        seconds = tuple(float(phases[phase][rank]) if phase in phases else 0.0 for phase in PHASES)
        report = Report(
            rank=rank,
            start=end - sum(seconds),
            duration=sum(seconds),
            phases=seconds,
            skipped=skipped,
            data_group=group,
            samples=samples,
            descheduled=None if descheduled is None else float(descheduled[rank]),
            outputs_every=1 if outputs_every is None else outputs_every[rank],
            signals=NO_SIGNALS if signals is None else signals[rank],
        )
        reports.append(report)
    record = StepRecord(
        key=StepKey(attempt, mode, step, batch, role),
        time=end,
        world=world,
        reports=reports,
        counts=np.array(counts, dtype=np.int64),
        rows=np.concatenate(rows),
    )
    return Step(record, catalog, full)


def _world_size(given: int | None, per_rank: Mapping[str, Sequence[Any]]) -> int:
    world = given or max(map(len, per_rank.values()), default=1)
    for name, values in per_rank.items():
        if len(values) != world:
            raise ValueError(
                f"{name} needs one value for each of the {world} ranks, not {len(values)}"
            )
    return world


def _row(
    name: str, value: R.Array, group: str, known: Mapping[str, Any], catalog: Catalog
) -> R.Array:
    collection = name.partition("/")[0]
    fields: dict[str, Any] = {
        "shape": value.shape,
        "dtype": value.dtype.name,
        "requires_grad": collection == "weights",
        "replicas": group if collection in _REPLICATED else "",
        **known,
    }
    row = np.array([R.ABSENT])
    row[0, R.L1 : R.L2 + 1] = 0
    cells, kind = reducer.widen(value)
    if cells.size:
        fingerprinted = collection in _FINGERPRINTED
        numpy_reducer.measure(cells.ctypes.data, cells.size, kind, fingerprinted, row, 0)
    row[0, R.ENTRY] = catalog.intern(TensorInfo(name=name, **fields))
    return row


def run_rules(
    rules: Operator | Sequence[Operator], stream: Iterable[Step | Event], *, metrics: bool = False
) -> list[Any]:
    """The alerts that a run of these steps and events would have. `metrics` adds its metrics.

    The rules that are given are copied, and an error in one is raised.
    """
    listed = [rules] if isinstance(rules, Operator) else list(rules)
    pipeline = Pipeline({"test": lambda: copy.deepcopy(listed)}, strict=True)
    outputs = []
    end = Event(kind="end", time=0.0)
    for item in stream:
        outputs += pipeline.feed(item)
        end = Event(kind="end", time=item.time, attempt=item.attempt)
    outputs += pipeline.feed(end)
    wanted = (Alert, Metric) if metrics else (Alert,)
    return [output for output in outputs if isinstance(output, wanted)]
