"""The columns of the public tables.

Every table also has `position`: its record's place in the run's stream, which orders rows across
tables. Prefer a new table to a new column. `open_run` gives nulls where a file lacks a column, but
Polars wants all files of a table alike, and a run may be resumed by a later version. That is why
a run that began before `role` was added goes on without it, unless it has roles.
"""

from __future__ import annotations

import pyarrow as pa

from ...events import rows as R
from ...events.records import PHASES

_INT = pa.int64()
_SMALL = pa.int32()
_FLOAT = pa.float64()
_TEXT = pa.string()
_FLAG = pa.bool_()
_KEY = {"attempt": _SMALL, "mode": _TEXT, "step": _INT, "batch": _INT, "role": _TEXT}
_COPY = {
    "name": _TEXT,
    **dict.fromkeys(("ran", "was_written", "in_16_bits"), _FLAG),
    **dict.fromkeys(("moved", "behind", "stuck", "norm", "model_norm"), _FLOAT),
}

_COLUMNS = {
    "stats": {
        **_KEY,
        "rank": _SMALL,
        "tensor": _TEXT,
        **dict.fromkeys(R.COUNTS, _INT),
        **dict.fromkeys(R.MEASURES, _FLOAT),
        "fingerprint": pa.uint64(),
        "late": _FLAG,
        "order": _SMALL,
        "entry": _SMALL,
    },
    "merged": {
        **_KEY,
        "tensor": _TEXT,
        **dict.fromkeys(R.COUNTS, _INT),
        **dict.fromkeys(R.MEASURES, _FLOAT),
        "order": _SMALL,
        "entry": _SMALL,
    },
    "digests": {**_KEY, "time": _FLOAT, "world": _SMALL, "data": pa.large_binary()},
    "steps": {
        **_KEY,
        "rank": _SMALL,
        "time": _FLOAT,
        "start": _FLOAT,
        "duration": _FLOAT,
        **dict.fromkeys(PHASES, _FLOAT),
        "skipped": _FLAG,
        "clock": _TEXT,
        "data_group": _TEXT,
        "samples": _INT,
        "cost": _FLOAT,
        "world": _SMALL,
        "missing": _TEXT,
        "late": _FLAG,
    },
    "scheduling": {**_KEY, "rank": _SMALL, "descheduled": _FLOAT},
    "budget": {**_KEY, "rank": _SMALL, "outputs_every": _SMALL, "device_cost": _FLOAT},
    "signals": {
        **_KEY,
        "rank": _SMALL,
        "learning_rates": pa.list_(_FLOAT),
        **dict.fromkeys(("kept_gradients", "optimizer_had_gradients", "updates_in_16_bits"), _FLAG),
        **dict.fromkeys(("in_train_mode", "in_eval_mode"), pa.list_(_TEXT)),
        **dict.fromkeys(("memory", "memory_left"), _INT),
        **dict.fromkeys(("device_memory", "device_memory_left", "optimizer_steps"), _INT),
        **dict.fromkeys(("batches", "batches_left", "forward_passes", "backward_passes"), _INT),
        "other_weights": _INT,
        **dict.fromkeys(("optimizer_had_state", "update_withheld", "unfinished"), _FLAG),
        **dict.fromkeys(("gradient_over_moment", "loss_scale"), _FLOAT),
        **dict.fromkeys(("save_seconds", "load_seconds"), _FLOAT),
    },
    "more_signals": {
        **_KEY,
        "rank": _SMALL,
        **dict.fromkeys(("weights_every", "lost_passes", "repeating_workers"), _INT),
        **dict.fromkeys(("weights_mark", "steps_left", "rechecked"), _INT),
        **dict.fromkeys(("non_finite_buffer", "exchange"), _TEXT),
        "generation_seconds": _FLOAT,
        **dict.fromkeys(("scaled_clip_norm", "copied_inputs"), _FLOAT),
        "copies": pa.list_(pa.struct(_COPY)),
    },
    "catalog": {
        "entry": _SMALL,
        "name": _TEXT,
        "shape": pa.list_(_INT),
        "dtype": _TEXT,
        "module_type": _TEXT,
        "replicas": _TEXT,
        "shards": _TEXT,
        "requires_grad": _FLAG,
        "optimized": _FLAG,
        "role": _TEXT,
    },
    "events": {
        "kind": _TEXT,
        "time": _FLOAT,
        "attempt": _SMALL,
        "role": _TEXT,
        "rank": _SMALL,
        "step": _INT,
        "data": _TEXT,
    },
    "alerts": {
        **dict.fromkeys(("id", "incident", "state", "rule", "severity"), _TEXT),
        "time": _FLOAT,
        **_KEY,
        "ranks": pa.list_(_SMALL),
        **dict.fromkeys(("tensor", "phase", "message", "evidence", "key", "saves"), _TEXT),
    },
    "metrics": {
        "name": _TEXT,
        "value": _FLOAT,
        "time": _FLOAT,
        "attempt": _SMALL,
        "mode": _TEXT,
        "step": _INT,
        "role": _TEXT,
        "rank": _SMALL,
    },
    "tensors": {
        **_KEY,
        "rank": _SMALL,
        **dict.fromkeys(("tensor", "dtype", "stored_as"), _TEXT),
        "shape": pa.list_(_INT),
        "offset": _INT,
        "alert": _TEXT,
        "data": pa.large_binary(),
    },
    "spans": {
        "attempt": _SMALL,
        "role": _TEXT,
        "rank": _SMALL,
        "step": _INT,
        **dict.fromkeys(("name", "category", "track"), _TEXT),
        "start": _FLOAT,
        "duration": _FLOAT,
        "args": _TEXT,
    },
    "system": {"attempt": _SMALL, "time": _FLOAT, "host": _TEXT, "name": _TEXT, "value": _FLOAT},
}

SCHEMAS = {name: pa.schema({**columns, "position": _INT}) for name, columns in _COLUMNS.items()}
REPORT_TABLES = ("steps", "scheduling", "budget", "signals", "more_signals")
"""The tables that have a row for each rank and step."""
STEP_TABLES = (*REPORT_TABLES, "stats")
JSON_COLUMNS = {"events": ("data",), "alerts": ("evidence", "saves"), "spans": ("args",)}
"""Text columns that hold JSON."""
