"""Made-up steps of a deep model, and what is left of any steps when tensors take turns."""

import dataclasses

import msgspec
import numpy as np

import smdebug_stream as ss
from smdebug_stream.events import rows as R
from smdebug_stream.events.catalog import Catalog, TensorInfo
from smdebug_stream.events.records import Report, StepKey, StepRecord

WHOLE_STEPS = 12
SCHEDULES = {
    "every 2": lambda step, rank: 2,
    "every 8": lambda step, rank: 8,
    "every 64": lambda step, rank: 64,
    "changing": lambda step, rank: (4, 32, 1, 16)[step // 50 % 4],
    "uneven": lambda step, rank: (2, 16, 4)[rank % 3],
}
"""Each gives a rank's period at a step."""
LONGEST = {"every 2": 2, "every 8": 8, "every 64": 64, "changing": 32, "uneven": 16}
ALWAYS_READ = ("outputs/Net", "weights/head.bias", "gradients/head.bias")
SIZE = 4


def rotated(items, schedule, always=ALWAYS_READ):
    """The items as ranks would send them whose outputs, weights and gradients take turns."""
    turns, seen = {}, {}
    for item in items:
        if isinstance(item, ss.Step) and item.mode == "train":
            seen[item.attempt] = seen.get(item.attempt, 0) + 1
            if seen[item.attempt] > WHOLE_STEPS:
                item = _in_turn(item, SCHEDULES[schedule], turns, always)
        yield item


def _in_turn(step, period_of, turns, always):
    def is_read(name, period):
        collection, _, path = name.partition("/")
        if collection not in ("outputs", "weights", "gradients") or name in always:
            return True
        own = turns.setdefault(collection == "outputs", {})
        return (step.step - step.step // 64 - own.setdefault(path, len(own))) % period == 0

    record, reports, blocks = step._record, [], []
    names = [entry.name for entry in step._catalog.entries]
    by_rank = np.split(record.rows, np.cumsum(record.counts)[:-1])
    for report, rows in zip(record.reports, by_rank, strict=True):
        period = period_of(step.step, report.rank)
        signals = msgspec.structs.replace(report.signals, weights_every=period)
        reports.append(report._replace(outputs_every=period, signals=signals))
        entries = rows[:, R.ENTRY].astype(int).tolist()
        blocks.append(rows[np.array([is_read(names[each], period) for each in entries], bool)])
    counts = np.array([len(block) for block in blocks])
    record = dataclasses.replace(record, reports=reports, counts=counts, rows=np.vstack(blocks))
    return ss.Step(record, step._catalog, step._tensors)


@dataclasses.dataclass
class Plan:
    """One step before it is made. A fault changes it."""

    step: int
    values: dict
    """By name, a number for each rank. The tensor is that number, SIZE times."""
    info: dict
    signals: dict
    seconds: float = 0.1
    attempt: int = 0


def deep_model(steps, fault=lambda plan: None, layers=5, world=3):
    """A healthy job's steps, unless `fault` changes their plans. Its layers differ in scale."""
    catalog = Catalog()
    paths = [*(f"l{layer}.weight" for layer in range(layers)), "head.bias"]
    scales = dict(zip(paths, 10.0 ** -(np.arange(len(paths)) % 3), strict=True))
    for step in steps:
        same, rng = np.ones(world), np.random.default_rng(step)
        local = {path: scales[path] * rng.uniform(0.5, 1.5, world) for path in paths}
        values = {f"weights/{path}": same * scales[path] * (1 + step / 1e4) for path in paths}
        values["inputs/0"] = rng.uniform(1, 1.1, world)
        for name in "attention.q", "attention.k", *(f"act{n}" for n in range(layers)), "Net":
            values[f"outputs/{name}"] = rng.uniform(1, 1.1, world)
        values["losses/loss"] = 2 / (1 + step / 50) * rng.uniform(0.99, 1.01, world)
        values |= {f"local_gradients/{path}": local[path] for path in reversed(paths)}
        values |= {f"gradients/{path}": same * local[path].mean() for path in paths}
        info = {f"outputs/act{layer}": {"module_type": "ReLU"} for layer in range(layers)}
        signals = {"learning_rates": (0.1,), "kept_gradients": False, "optimizer_had_state": True}
        plan = Plan(step, values, info, signals)
        fault(plan)
        yield _make(plan, catalog, world)


def _make(plan, catalog, world):
    group, entries = f"0-{world - 1}", []
    for name in plan.values:
        collection = name.partition("/")[0]
        fields = {
            "shape": (SIZE,) if name.endswith("bias") else (2, 2),
            "dtype": "float32",
            "requires_grad": collection == "weights",
            "replicas": group if collection in ("weights", "gradients") else "",
        }
        entries.append(catalog.intern(TensorInfo(name=name, **fields | plan.info.get(name, {}))))
    values = np.array(list(plan.values.values()), float).T
    rows = np.zeros((*values.shape, R.WIDTH))
    rows[..., R.ENTRY], rows[..., R.COUNT] = entries, SIZE
    rows[..., R.NANS], rows[..., R.ZEROS] = SIZE * np.isnan(values), SIZE * (values == 0)
    rows[..., R.MIN] = rows[..., R.MAX] = rows[..., R.MEAN] = values
    rows[..., R.L1], rows[..., R.L2] = np.multiply.outer([SIZE, SIZE**0.5], np.nan_to_num(values))
    is_marked = [name.startswith(("weights/", "inputs/")) for name in plan.values]
    R.fingerprints(rows)[:] = values.copy().view(np.uint64) * np.array(is_marked, np.uint64)
    phases = 0.0, plan.seconds, 0.0, 0.001, 0.0
    shared = {"duration": sum(phases), "phases": phases, "data_group": group, "samples": 8}
    record = StepRecord(
        key=StepKey(plan.attempt, "train", plan.step, 0),
        time=float(plan.step),
        world=world,
        reports=[
            Report(rank, signals=ss.Signals(**plan.signals), **shared) for rank in range(world)
        ],
        counts=np.full(world, len(entries)),
        rows=rows.reshape(-1, R.WIDTH),
    )
    return ss.Step(record, catalog)
