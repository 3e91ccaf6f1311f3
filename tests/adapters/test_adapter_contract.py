"""What every adapter must do. To hold a new one to it, give it a job in `jobs/contract.py`.

Each framework's job runs twice, and all the tests share those two runs.
"""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from jobs import contract
from support import (
    JOBS,
    THREADS,
    Bus,
    alarms,
    assert_statistics,
    other_python,
    package_alone,
    run_job,
)

import smdebug_stream as ss
from smdebug_stream.autoattach import FRAMEWORKS
from smdebug_stream.errors import STOPPED_STATUS
from smdebug_stream.trials import create_trial

ON_RAY = ("pytorch", "tensorflow")
"""The others' buses are threads, which start sooner."""
STOPPING_RULE = f"""
from smdebug_stream import Operator

class Enough(Operator):
    def on_step(self, step):
        if step.step >= {contract.COMPARED_STEP}:
            yield self.alert(step, "that will do")
"""


def account_in(output):
    return json.loads(output.splitlines()[-1])


def run_unchanged(command, folder, variables, ray):
    (folder / "enough.py").write_text(STOPPING_RULE)
    flags = ["--rule", folder / "enough.py", "--stop-on", "enough"]
    out = folder / "unchanged"
    job = [*command, "unchanged"]
    result = run_job(out, job, *flags, ray=ray, env=variables, status=STOPPED_STATUS)
    return SimpleNamespace(run=ss.open_run(out), summary=result.stderr, **account_in(result.stdout))


def run_hooked(command, folder, variables):
    bus = Bus(folder / "hooked")
    try:
        with bus.as_rank(), pytest.MonkeyPatch.context() as patch:
            for name, value in (variables | THREADS).items():
                patch.setenv(name, value)
            patch.chdir(folder)
            output = subprocess.check_output([*command, "hooked"], text=True, timeout=200)
        return SimpleNamespace(run=bus.finish(), folder=folder, **account_in(output))
    finally:
        bus.host.abandon()


@pytest.fixture(scope="module", params=FRAMEWORKS)
def jobs(request, tmp_path_factory):
    framework = request.param
    folder = tmp_path_factory.mktemp(framework)
    python, variables = sys.executable, {}
    if framework == "mxnet":
        python, variables = other_python("mxnet"), package_alone(folder)
    command = [python, JOBS / "contract.py", framework]
    unchanged = run_unchanged(command, folder, variables, ray=framework in ON_RAY)
    return unchanged, run_hooked(command, folder, variables)


@pytest.fixture
def unchanged(jobs):
    """A script with no hook under `run`. The monitor fails for two steps, and later stops it."""
    return jobs[0]


@pytest.fixture
def hooked(jobs):
    """A script whose hook is closed halfway, and which then trains with copies, and sweeps."""
    return jobs[1]


def stored_steps(run):
    return [tuple(row.values()) for row in run.table("steps", ["mode", "step"]).to_pylist()]


def test_steps_are_numbered_from_zero_and_stored_once(unchanged):
    steps = range(unchanged.last_step + 1)
    assert stored_steps(unchanged.run) == [("train", step) for step in steps]
    losses = unchanged.run.table("stats", ["step"], tensors="losses/loss")["step"].to_pylist()
    assert losses == [step for step in steps if step not in contract.BROKEN_STEPS]


def test_statistics_equal_an_independent_calculation(unchanged):
    step = list(unchanged.run.steps())[contract.CHECKED_STEP]
    for pattern, values in unchanged.expected.items():
        assert len(step.select(pattern).names) == 1, (pattern, step.names)
        assert_statistics(step.select(pattern), values, pattern, rel=1e-4)


def test_the_results_are_those_of_a_job_with_no_monitor(unchanged, hooked):
    assert unchanged.digest == hooked.hooked_digest == hooked.plain_digest


def test_an_error_of_ours_is_reported_and_never_reaches_the_job(unchanged):
    faults = unchanged.run.events("fault")
    assert faults and all("ZeroDivisionError" in fault.data["error"] for fault in faults)
    assert {fault.step for fault in faults} == {contract.BROKEN_STEPS[0]}
    assert {alert.rule for alert in alarms(unchanged.run)} == {"monitor", "enough"}
    assert unchanged.last_step >= contract.COMPARED_STEP


def test_an_alert_stops_the_job_as_a_step_ends(unchanged):
    assert unchanged.stop == ["TrainingStopped", unchanged.last_step, True]


def test_a_missing_target_of_a_patch_is_named_as_not_seen(unchanged):
    assert contract.MISSING_TARGET in unchanged.summary.partition("not seen")[2]


def test_a_script_with_no_hook_imports_neither_compat_nor_ray(unchanged, hooked):
    assert not {"smdebug_stream.compat", "ray"} & set(unchanged.modules)
    assert not hooked.compat_on_import


def test_closing_stores_every_step_so_far_and_none_after(hooked):
    assert stored_steps(hooked.run) == [("train", step) for step in range(contract.HOOKED_STEPS)]
    assert [event.data["how"] for event in hooked.run.events("exit")] == ["finished"]
    assert hooked.run.finished and alarms(hooked.run) == []


def test_a_hook_saves_the_loss_from_the_tap(hooked):
    trial = create_trial(hooked.run.location)
    [name] = trial.tensor_names(collection="losses")
    assert trial.tensor(name).steps() == [0, 2]
    loss = list(hooked.run.steps())[2].loss[0]
    assert trial.tensor(name).value(2).mean() == pytest.approx(loss)


@pytest.mark.parametrize(("folder", "steps"), [("first", 2), ("second", 5)])
def test_each_folder_of_a_sweep_has_its_own_steps_though_no_hook_is_closed(hooked, folder, steps):
    run = ss.open_run(hooked.folder / folder)
    assert stored_steps(run) == [("train", step) for step in range(steps)]
    assert run.finished and alarms(run) == [] and run.events("fault") == []
    trial = create_trial(run.location)
    names = trial.tensor_names(collection="losses")  # Gluon numbers each new loss block
    saved = [value.mean() for name in names for value in trial.tensor(name).values().values()]
    assert saved == pytest.approx([step.loss[0] for step in run.steps()])


def test_the_public_names_are_all_offered(hooked):
    assert hooked.unoffered == []


def test_a_pickled_hook_loads_and_leaves_training_alone(hooked):
    assert hooked.copied_digest == hooked.plain_digest
