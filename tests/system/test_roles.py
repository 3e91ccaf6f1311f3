"""Jobs of Ray actors in roles, on a Ray of their own and on a cluster that is already up."""

import json
import tempfile

import pytest
from support import (
    THREADS,
    alarms,
    cli,
    free_port,
    python,
    run_job,
    started,
    stock_ray_settings,
    wait_until,
)

import smdebug_stream as ss

STEPS = 70


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roles")
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # a socket's path has 107 bytes
        job, variables = python("roles.py", short, "faulty"), stock_ray_settings(folder / "home")
        result = run_job(folder / "run", job, ray=True, env=variables, status=1)
    run = ss.open_run(folder / "run")
    run.printed = result.stderr
    return run


def assert_all_stored(run):
    rows = run.table("stats", ["role", "rank", "step"], tensors="losses/loss").to_pylist()
    expected = [("Policy", 0, step) for step in range(STEPS)]
    expected += [("critic", rank, step) for rank in range(2) for step in range(2 * STEPS)]
    assert sorted((row["role"], row["rank"], row["step"]) for row in rows) == expected
    logged = run.table("stats", ["role", "step", "mean"], tensors="scalars/iteration").to_pylist()
    assert logged == [{"role": "Policy", "step": step, "mean": step} for step in range(STEPS)]


def test_each_role_has_its_own_ranks_and_steps_and_the_drivers_metrics_go_with_the_policys(faulty):
    assert_all_stored(faulty)
    assert faulty.roles() == ["Policy", "critic"]
    critic = faulty.of_role("critic")
    assert {(step.role, step.world_size, step.missing) for step in critic.steps()} == {
        ("critic", 2, ())
    }
    assert [step.step for step in faulty.history()] == list(range(STEPS))
    assert sorted(event.rank for event in critic.events("join")) == [0, 1]
    with pytest.raises(ss.Error, match="its roles are Policy, critic"):
        faulty.of_role("Generator")


def test_an_alert_names_the_role_and_the_rank_and_a_replay_gives_the_same(faulty):
    nan, stale = alarms(faulty)
    assert (nan.rule, nan.role, nan.ranks, nan.step) == ("non_finite", "critic", (1,), 20)
    assert nan.message.startswith("critic: non-finite values began on rank 1, step 20")
    assert (stale.rule, stale.role) == ("model_copy", "Generator")
    assert stale.message.startswith("Generator: the model has had no new weights since step 13")
    assert nan.incident != stale.incident
    replayed = map(json.loads, cli("replay", faulty.location, "--json").stdout.splitlines())
    assert {nan.id, stale.id} <= {alert["id"] for alert in replayed}


def test_the_age_of_a_generators_weights_is_known_though_it_rounds_them(faulty):
    ages = {
        each.step: each.value for each in faulty.metrics() if each.name == "weights_age/Generator"
    }
    assert max(ages[step] for step in range(4, 16)) == 1
    assert [ages[step] for step in (20, 60)] == [6, 46]


def test_a_generator_that_dies_is_named_and_the_policy_is_not_blamed(faulty):
    ending = json.loads(cli("triage", faulty.location, "--json").stdout)
    assert (ending["cause"], ending["role"], ending["ranks"]) == ("killed", "Generator", [])
    assert "an actor of Generator on host" in ending["message"]
    assert "70 steps on 1 rank of Policy and 140 steps on 2 ranks of critic" in faulty.printed
    assert "not seen" not in faulty.printed


def test_every_view_takes_a_run_with_roles(faulty, tmp_path):
    run = faulty.location
    explained = cli("explain", run).stdout
    assert "inputs/0 at step 20" in explained
    assert "step 20: not finite in inputs of rank 1" in explained
    assert "are the same over the 140 steps" in cli("diff", run, run, "--role", "critic").stdout
    assert "Policy: step 69" in cli("watch", run).stdout
    assert "critic: step 139" in cli("watch", run, "--role", "critic").stdout
    assert cli("export", run, "--tensorboard", tmp_path / "board").returncode == 0
    assert {"Policy", "critic"} <= {path.name for path in (tmp_path / "board").iterdir()}
    assert cli("trace", run, "--out", tmp_path / "trace.json").returncode == 0
    assert '"critic: rank 1"' in (tmp_path / "trace.json").read_text()
    assert cli("report", run, "--role", "critic", "--out", tmp_path / "a.html").returncode == 0


def test_on_a_cluster_that_is_up_one_runtime_env_is_enough(cluster, tmp_path):
    address, secret = f"127.0.0.1:{free_port()}", {"SMDEBUG_STREAM_TOKEN": "t" * 32}
    serve = ["smdebug-stream", "serve", "--out", tmp_path / "run", "--listen", address]
    with started(serve, secret | THREADS) as bus:
        wait_until(lambda: "serving" in bus.log())
        job = python("roles.py", tmp_path, "healthy", cluster)
        result = cli("run", "--bus", address, "--", *job, env=secret)
        assert result.returncode == 0, result.stderr
        bus.terminate()
        assert bus.wait(90) == 0
        summary = bus.log()
    assert "no fault found in 70 steps on 1 rank of Policy and 140 steps" in summary, summary
    assert_all_stored(ss.open_run(tmp_path / "run"))
