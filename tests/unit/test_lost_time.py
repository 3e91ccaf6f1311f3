"""The breakdown of a job's wall time, on runs whose times are made up and so known."""

import pytest
from made_runs import store

import smdebug_stream as ss
from smdebug_stream.store.inspection import Inspection
from smdebug_stream.testing import make_step
from smdebug_stream.views.analysis import lost_time
from smdebug_stream.views.analysis.facts import Facts
from smdebug_stream.views.export import report
from smdebug_stream.views.terminal import summary


class Job:
    """Two ranks. A usual step has 1 s of input and 4 s of training, of which the exchange is 1."""

    def __init__(self):
        self.now, self.attempt, self.items = 1000.0, -1, []

    def start(self, seconds):
        self.attempt += 1
        self.now += seconds
        self.tell("join", world=2, host="here", age=seconds)

    def tell(self, kind, **data):
        place = {"time": self.now, "attempt": self.attempt}
        self.items += [ss.Event(kind=kind, rank=rank, data=data, **place) for rank in (0, 1)]

    def step(self, number, late=0, saving=0, evaluating=0, forward=3, ours=(0, 0), cost=None):
        """`ours` is the monitor's time on each rank. Rank 1 waits out the difference."""
        self.now += 2 + forward + late + saving + evaluating + ours[0]
        # Rank 0 saves and evaluates while rank 1 waits at a barrier. Rank 1 may be late.
        waits = [1 + saving, 1 + saving + evaluating + late]
        phases = {
            "input": waits,
            "forward": [forward] * 2,
            "sync": [1 + late, 1 + ours[0] - ours[1]],
        }
        signals = [ss.Signals(save_seconds=saving), ss.Signals()]
        place = {"attempt": self.attempt, "time": self.now}
        step = make_step(
            number, {"weights/w": [number] * 2}, phases=phases, signals=signals, **place
        )
        length = step.duration[1] + ours[1]
        reports = [
            own._replace(start=self.now - length, duration=length, cost=cost or ours[own.rank])
            for own in step._record.reports
        ]
        self.items.append((step, {"reports": reports}))

    def leave(self, seconds):
        self.now += seconds
        self.tell("exit", how="finished")

    def parts(self, folder):
        self.run = Inspection(store(folder, self.items))
        return lost_time.breakdown(self.run, Facts.of(self.run, 0))


def test_each_second_is_in_one_part(tmp_path):
    job = Job()
    job.start(30)
    job.step(0, forward=13)
    for number in range(1, 20):
        job.step(
            number, late=70 * (number == 3), saving=6 * (number == 5), evaluating=9 * (number == 7)
        )
    job.leave(2)
    assert job.parts(tmp_path) == pytest.approx(
        {
            "training": 81,  # the first step's wait for input can't be told from its start-up
            "waiting for stragglers": 70,
            "start-up": 40,
            "waiting for input": 19,
            "evaluation": 9,
            "checkpoints": 6,
            "shutting down": 2,
        }
    )
    assert [line for line in summary.describe(job.run) if line.startswith("time")] == [
        "time: 3.8 min, of which training 36%, waiting for stragglers 31%, start-up 18%, "
        "waiting for input 8%, evaluation 4%, checkpoints 3%, shutting down 1%",
        "time: waiting for stragglers took 70 s: give the ranks equal work, or move off a slow "
        "host; `ui` compares the ranks",
    ]
    page = report.page(job.run)
    assert "<td>waiting for stragglers</td><td>70 s</td><td>31%</td>" in page
    assert "Waiting for stragglers took 70 s: give the ranks equal work" in page


@pytest.mark.parametrize(
    ("parts", "advice"),
    [
        ({"training": 50, "start-up": 40, "shutting down": 10}, ""),
        ({"training": 97, "waiting for input": 3}, ""),
        (
            {"start-up": 50, "training": 30, "checkpoints": 12, "evaluation": 8},
            "checkpoints took 12 s: save less often, or in the background",
        ),
    ],
    ids=["nothing to do about it", "too small", "the largest that can be helped"],
)
def test_advice_is_only_on_time_that_the_user_can_save(parts, advice):
    assert lost_time.advice(parts) == advice


@pytest.mark.parametrize(
    ("times", "monitoring"),
    [
        ({"ours": (2, 2)}, {"monitoring": 20}),
        ({"ours": (3, 1)}, {"monitoring": 30}),
        ({"cost": 2}, {}),
    ],
    ids=["on all ranks", "most on one", "inside the phases, as release 0.1 stored it"],
)
def test_the_monitors_time_is_its_own_part(tmp_path, times, monitoring):
    job = Job()
    job.start(0)
    for number in range(10):
        job.step(number, **times)
    assert job.parts(tmp_path) == pytest.approx(
        {"training": 40, "waiting for input": 10} | monitoring
    )


@pytest.mark.parametrize(("resumed_at", "repeated"), [(6, 20), (0, 50), (10, 0)])
@pytest.mark.parametrize("is_new_launch", [False, True])
def test_a_restart_costs_its_start_up_and_its_repeated_steps(
    tmp_path, resumed_at, repeated, is_new_launch
):
    job = Job()
    job.start(10)
    for number in range(10):
        job.step(number)
    job.leave(0)
    if is_new_launch:
        job.items.append(ss.Event(kind="end", time=job.now + 1))
    job.now += 100
    job.start(10)
    for number in range(resumed_at, 15):
        job.step(number)
    parts = job.parts(tmp_path)
    assert parts.get("steps repeated after a restart", 0) == pytest.approx(repeated)
    assert parts["training"] == pytest.approx(15 * 4)
    assert parts["start-up"] == pytest.approx(20 if is_new_launch else 120)


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_hang_is_its_own_part(tmp_path, goes_on):
    job = Job()
    job.start(0)
    for number in range(10):
        job.step(number)
    beat = {"phase": "forward", "cpu": 0}
    job.items += [
        ss.Event(kind="heartbeat", time=job.now, rank=r, step=10, data=beat) for r in (0, 1)
    ]
    job.items.append(ss.Event(kind="tick", time=job.now + 40, data={"idle": 40}))
    if goes_on:
        job.step(10, forward=303)
    job.leave(0 if goes_on else 300)
    assert job.parts(tmp_path)["hangs"] == pytest.approx(300)


def test_loading_the_monitors_kernel_is_start_up(tmp_path):
    job = Job()
    job.start(30)
    for number in range(10):
        job.step(number, ours=(9, 9) if number == 0 else (1, 1))
    assert job.parts(tmp_path) == pytest.approx(
        {"training": 40, "start-up": 38, "waiting for input": 10, "monitoring": 10}
    )
