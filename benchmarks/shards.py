"""16,384 simulated ranks through the shards: what each role costs, and whether faults are named.

Two cores can't carry that in real time. So a step is sent once the last but one is stored, and the
figures are processor time, idling between the steps included. What they would be at a step a
second, with less idling, is derived from a measured pause.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow.compute as pc

import smdebug_stream as ss
from smdebug_stream.bus.merge.machine import Merge
from smdebug_stream.protocol.messages import Identity

from .common import COMMAND, Row, family, peak_megabytes, served
from .page import browse
from .simulation import TENSORS, Faults, Ranks

WORLDS = 4096, 16_384
WARM_UP, MEASURED = 6, 15
"""Steps. Until a shard has flushed once, it is still importing modules."""
FLIPPED_AT, NAN_AT, STEPS = 22, 23, 24
HANG_SECONDS = 3
ROLES = {
    "ray::ShardActor": "shards",
    "ray::MergeActor": "sequencer",
    "ray::OperatorActor": "rules",
    "ray::WriterActor": "commit",
}
UNSHARDED = "sequencer", "rules", "commit"
QUIET_CORES = 0.6
"""Twenty idle actors can take a third of a core."""
IDLE_SECONDS = 4


class Costs(NamedTuple):
    world: int
    shards: int
    joining: Counter[str]
    a_step: dict[str, float]
    """Processor seconds, by role."""
    step_seconds: float
    idle: dict[str, float]
    """Cores, by role, while nothing is sent."""
    megabytes: Counter[str]
    """The sum of its processes' peaks."""
    yardstick: list[float]
    """Before each measured step. A shared machine's speed comes and goes."""

    @property
    def records_a_second(self) -> float:
        return self.world * TENSORS / self.a_step["shards"]

    def at_full_pace(self, *roles: str) -> float:
        """Processor seconds a step, less the idling beyond one second."""
        pause = max(self.step_seconds - 1, 0)
        return sum(self.a_step[role] - pause * self.idle.get(role, 0) for role in roles)


def planted(world: int) -> dict[str, int]:
    """By the rule that should name it, the rank that has each fault."""
    rules = "straggler", "replica_divergence", "non_finite", "hang"
    return {rule: world * place // 5 + 3 for place, rule in enumerate(rules, 1)}


def measure(folder: Path) -> Iterator[Row]:
    few = run(folder / "few", WORLDS[0])
    shutil.rmtree(folder / "few")
    many = run(folder / "many", WORLDS[1])
    yield from _what_was_seen(folder / "many", many.world)

    seconds = sum(many.a_step[role] for role in UNSHARDED)
    megabytes = sum(many.megabytes[role] for role in UNSHARDED)
    parts = [
        f"{role} {many.a_step[role]:.2f} s, {many.megabytes[role]:.0f} MB" for role in UNSHARDED
    ]
    beside = f"{'; '.join(parts)}; Ray itself {many.a_step['other']:.2f} s"
    beside += f"; derived for a step a second: {many.at_full_pace(*UNSHARDED):.2f} s"
    yield Row(
        f"The part that isn't sharded, with a step every {many.step_seconds:.1f} s",
        f"{seconds:.2f} CPU s a step, {megabytes:.0f} MB",
        beside,
    )
    rates = many.records_a_second, few.records_a_second
    derived = [one.world * TENSORS / one.at_full_pace("shards") / 1e6 for one in (many, few)]
    each = many.megabytes["shards"] / many.shards
    yield Row(
        f"One of {many.shards} shards",
        f"{rates[0] / 1e6:.2f} million records a CPU s, {each:.0f} MB",
        f"at {few.world:,} ranks {rates[1] / 1e6:.2f} million; "
        f"derived for a step a second: {derived[0]:.2f} and {derived[1]:.2f} million; "
        f"yardstick {np.mean(many.yardstick):.0f} and {np.mean(few.yardstick):.0f} ns",
    )
    joining = many.joining.total(), few.joining.total()
    parts = [f"{role} {seconds:.1f} s" for role, seconds in many.joining.most_common()]
    in_the_merge = _merges_part_of_joining(many.world)
    yield Row(
        "All ranks joining",
        f"{joining[0]:.1f} CPU s ({', '.join(parts)})",
        f"{few.world:,} ranks {joining[1]:.1f} s; the merge alone {in_the_merge:.2f} s",
    )
    for view in (["alerts"], ["report", "--out", folder / "many.html"], ["watch"]):
        yield _view(folder / "many", *view)
    yield browse(folder / "many", f"{many.world:,} ranks", STEPS)


def run(out: Path, world: int, steps: int = STEPS) -> Costs:
    with served(out) as (bus, link):
        ranks = Ranks(link, world).join(every=1024)  # so that the shards' start is not counted
        before = _once_quiet(bus)
        ranks.join()
        joining = _once_quiet(bus) - before

        at = planted(world)
        marks, yardstick = [], []
        for step in range(steps):
            if step in (WARM_UP, min(WARM_UP + MEASURED, steps - 1)):
                ranks.wait_until_stored(step)
                marks.append((step, time.monotonic(), cpu_by_role(bus)))
                if len(marks) == 2:
                    idle = _idle_cores(bus)
            if len(marks) == 1:
                yardstick.append(_yardstick())
            if step == FLIPPED_AT:
                ranks.wait_until_stored(step)
                ranks.hang(at["hang"], seconds=31)
                _once_quiet(bus)
                time.sleep(HANG_SECONDS)
            flipped = at["replica_divergence"] if step >= FLIPPED_AT else None
            nan = at["non_finite"] if step >= NAN_AT else None
            ranks.step(step, 1.0, Faults(at["straggler"], flipped, nan))
            ranks.wait_until_stored(step)
        ranks.wait_until_stored(steps)
        peaks = _peaks(bus)
        shards = sum(_role(member) == "shards" for member in family(bus))
        ranks.close()
    (first, began, used), (last, ended, total) = marks
    a_step = {role: seconds / (last - first) for role, seconds in (total - used).items()}
    step_seconds = (ended - began) / (last - first)
    return Costs(world, shards, joining, a_step, step_seconds, idle, peaks, yardstick)


def _yardstick() -> float:
    """Nanoseconds for each term of a sum in Python."""
    terms, began = 200_000, time.thread_time_ns()
    sum(term * term for term in range(terms))
    return (time.thread_time_ns() - began) / terms


def _merges_part_of_joining(world: int) -> float:
    """Processor seconds, with no sockets and no other actor."""
    merge, began = Merge(), time.thread_time()
    for rank in range(world):
        merge.join(Identity(incarnation=str(rank), rank=rank, world=world, host=str(rank // 8)))
    return time.thread_time() - began


def _what_was_seen(out: Path, world: int) -> Iterator[Row]:
    run = ss.open_run(out)
    seen = {
        len(item.ranks) for item in ss.subscribe(out, digests=True) if isinstance(item, ss.Step)
    }
    late = pc.sum(run.table("steps", ["late"])["late"]).as_py()
    rows = sum(len(run.table("stats", ["late"], steps=step)) for step in range(STEPS))
    is_whole = seen == {world} and rows == world * TENSORS * STEPS
    counts = ", ".join(f"{count:,}" for count in seen)
    stored = f"{rows:,} rows stored, {late} reports late"
    yield Row("Ranks in each step that rules see", _checked(is_whole, counts), stored)
    fired = [each for each in run.alerts() if each.severity != "info" and each.state == "firing"]
    named = {alert.rule: alert.ranks for alert in fired}
    is_right = named == {rule: (rank,) for rule, rank in planted(world).items()}
    blamed = "; ".join(f"{rule} {list(ranks[:3])}" for rule, ranks in named.items())
    yield Row("A straggler, a flipped bit, a NaN and a hung rank", _checked(is_right, blamed))


def _checked(has_passed: bool, result: str) -> str:
    return f"{'passed' if has_passed else 'FAILED'}: {result}"


def _view(out: Path, name: str, *flags: object) -> Row:
    began = time.monotonic()
    process = subprocess.Popen([*COMMAND, name, out, *map(str, flags)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, megabytes = time.monotonic() - began, usage.ru_maxrss / 1000
    result = f"{seconds:.1f} s, {megabytes:.0f} MB"
    return Row(f"`{name}` on that run", _checked(not status, result))


def _role(member: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error, IndexError):
        return ROLES.get(member.cmdline()[0].partition(".")[0].strip(), "other")
    return "other"


def cpu_by_role(bus: subprocess.Popen[bytes]) -> Counter[str]:
    used: Counter[str] = Counter()
    for member in family(bus):
        with contextlib.suppress(psutil.Error):
            used[_role(member)] += sum(member.cpu_times()[:2])
    return used


def _once_quiet(bus: subprocess.Popen[bytes]) -> Counter[str]:
    earlier = cpu_by_role(bus)
    while True:
        time.sleep(1)
        now = cpu_by_role(bus)
        if (now - earlier).total() < QUIET_CORES:
            return now
        earlier = now


def _idle_cores(bus: subprocess.Popen[bytes]) -> dict[str, float]:
    before = _once_quiet(bus)
    time.sleep(IDLE_SECONDS)
    return {role: seconds / IDLE_SECONDS for role, seconds in (cpu_by_role(bus) - before).items()}


def _peaks(bus: subprocess.Popen[bytes]) -> Counter[str]:
    peaks: Counter[str] = Counter()
    for member in family(bus):
        with contextlib.suppress(OSError, IndexError):
            peaks[_role(member)] += peak_megabytes(member.pid)
    return peaks
