"""What the monitor adds to a training step, and what it stores."""

from __future__ import annotations

import json
import socket
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import smdebug_stream as ss
from smdebug_stream.protocol.capture import OUTPUT_PERIODS

from .common import JOBS, Row, monitored, smdebug_python, spread
from .confidence import interval
from .turns import WARM_UP, take_turns

TORCH = JOBS / "torch_steps.py"
LAUNCHES = 5


def one_rank(folder: Path) -> Iterator[Row]:
    figure = "Step time, one rank, the bus on the other core"
    yield _precisely(folder, figure, "transformer", rounds=30, steps_a_turn=1)


def small_model(folder: Path) -> Iterator[Row]:
    figure = "The same for a model of 50 layers"
    yield _precisely(folder, figure, "small", rounds=40, steps_a_turn=10)


def compiled(folder: Path) -> Iterator[Row]:
    figure = "The reference job under `torch.compile`"
    yield _precisely(folder, figure, "compiled", rounds=15, steps_a_turn=1)


def peers(folder: Path) -> Iterator[Row]:
    job, rounds = [sys.executable, TORCH, "transformer"], 40
    labels = {
        "reductions": "smdebug with reductions",
        "full": "with full tensors",
        "wandb": "`wandb.watch`",
    }
    commands = {"plain": job, "ours": monitored(folder / "ours", job)}
    commands |= {peer: _peer(folder, "transformer", peer) for peer in labels}
    times = take_turns(folder, commands, rounds)
    ratio = {name: taken / times["plain"] for name, taken in times.items()}
    yield Row(
        "Step time beside other tools",
        spread(ratio["ours"], digits=2),
        "; ".join(f"{label} {spread(ratio[peer], digits=2)}" for peer, label in labels.items()),
    )

    ours = _size(folder / "ours") / _rows(folder / "ours", rounds)
    theirs = _size(folder / "reductions") / _smdebug_rows(folder / "reductions")
    beside = f"smdebug with reductions {theirs:.0f}"
    yield Row("Stored bytes per tensor and step", f"{ours:.1f}", beside)


def two_ranks(folder: Path) -> Iterator[Row]:
    def job() -> list[Any]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            place = [
                "--master-addr",
                "127.0.0.1",
                "--master-port",
                probe.getsockname()[1],
                "--nproc-per-node",
                2,
            ]
        return [sys.executable, "-m", "torch.distributed.run", *place, TORCH, "transformer"]

    yield _against_plain(folder, "Step time, 2 ranks and the bus all on 2 cores", job(), job(), 2)


def keras(folder: Path) -> Iterator[Row]:
    job = [sys.executable, JOBS / "keras_steps.py"]
    yield _against_plain(folder, "The same model in Keras, under `tf.function`", job, job, 1)


def tiny_tensors(folder: Path) -> Iterator[Row]:
    job, rounds = [sys.executable, TORCH, "tiny"], 12
    commands = {
        "plain": job,
        "ours": monitored(folder / "ours", job),
        "reductions": _peer(folder, "tiny", "reductions"),
    }
    times = take_turns(folder, commands, rounds)
    _rows(folder / "ours", rounds)
    ours, theirs = ((times[name] - times["plain"]) * 1e3 for name in ("ours", "reductions"))
    beside = f"smdebug with reductions {spread(theirs, ' ms', 0)}"
    yield Row("Added time, 1,000 tiny tensors", spread(ours, " ms", 1), beside)


def _precisely(folder: Path, figure: str, model: str, rounds: int, steps_a_turn: int) -> Row:
    """Launch the jobs several times, since memory layout makes a process fast or slow for life."""
    job = ["env", f"STEPS_A_TURN={steps_a_turn}", sys.executable, TORCH, model]
    launches = []
    for number in range(LAUNCHES):
        own = folder / str(number)
        own.mkdir()
        commands = {"plain": job, "twin": job, "ours": monitored(own / "ours", job)}
        launches.append(take_turns(own, commands, rounds))
        _rows(own / "ours", rounds * steps_a_turn)
    plain, twin, ours = (
        np.array([times[name] for times in launches]) for name in ("plain", "twin", "ours")
    )
    ratio = interval(ours / np.sqrt(plain * twin))
    return Row(
        f"{figure} ({np.median(plain) / steps_a_turn * 1e3:.0f} ms)",
        str(ratio),
        f"a second plain job {interval(twin / plain)}",
    )


def _against_plain(
    folder: Path, figure: str, plain: list[Any], watched: list[Any], ranks: int
) -> Row:
    times = take_turns(
        folder, {"plain": plain, "ours": monitored(folder / "ours", watched)}, 50, ranks
    )
    _rows(folder / "ours", 50)
    ratios = times["ours"] / times["plain"]
    titled = f"{figure} ({np.median(times['plain']) * 1e3:.0f} ms)"
    return Row(titled, spread(ratios))


def _peer(folder: Path, model: str, peer: str) -> list[Any]:
    return [
        sys.executable if peer == "wandb" else smdebug_python(),
        TORCH,
        model,
        peer,
        folder / peer,
    ]


def _rows(out: Path, rounds: int) -> int:
    """The rows of statistics, after a check that the monitor did all its work.

    Every step has every collection and every local gradient. Any other tensor has its turns, and
    may miss one as the period changes.
    """
    run = ss.open_run(out)
    if faults := run.events("fault"):
        raise RuntimeError(f"the monitor has had an error: {faults[0].data}")
    rows = run.table("stats", ["step", "tensor"]).to_pylist()
    stored = {(row["step"], row["tensor"].partition("/")[0]) for row in rows}
    collections = ("weights", "gradients", "local_gradients", "outputs", "inputs", "losses")
    if (
        lacking := {
            (step, name) for step in range(WARM_UP, WARM_UP + rounds) for name in collections
        }
        - stored
    ):
        raise RuntimeError(f"the run lacks {sorted(lacking)[:5]}")
    steps_of = defaultdict(set)
    for row in rows:
        steps_of[row["tensor"]].add(row["step"])
    last = max(steps_of["losses/loss"])
    for name, steps in steps_of.items():
        allowed = 1 if name.startswith("local_gradients/") else OUTPUT_PERIODS[-1] + 1
        if (gap := np.diff([*sorted(steps), last]).max()) > 2 * allowed - 1:
            raise RuntimeError(f"{name} went unread for {gap} steps")
    return len(rows)


def _smdebug_rows(out: Path) -> int:
    """Each reduction is stored as a tensor named `smdebug/reductions/<reduction>/<tensor>`."""
    indexes = (
        json.loads(path.read_text())["tensor_payload"] for path in out.glob("index/*/*.json")
    )
    return sum(len({entry["tensorname"].split("/", 3)[-1] for entry in index}) for index in indexes)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
