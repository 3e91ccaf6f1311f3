"""The bus on a Ray cluster that it did not start."""

import os

import boto3
import pytest
from support import (
    alarms,
    assert_stored_once,
    cli,
)

from smdebug_stream.bus.runtime.driver_engine import apply_environment

NOSY_RULE = """
import os, sys
import ray
import smdebug_stream as ss

class Nosy(ss.Operator):
    def on_step(self, step):
        found = {"path": sys.path, "namespace": ray.get_runtime_context().namespace}
        yield self.alert(step, "seen", evidence=dict(os.environ) | found)
"""


def test_aws_secrets_reach_the_actors_that_use_s3_and_no_users_rule(
    cluster, moto, bus, tmp_path, monkeypatch
):
    def one_step(running, weight):
        rank = running.rank(0, 1)
        rank.step(0, {"losses/loss": 1.0, "weights/w": [weight, 0.0]})
        rank.close()
        return running.finish()

    monkeypatch.setenv("AWS_ENDPOINT_URL", moto)
    monkeypatch.setenv("RAY_NAMESPACE", "the job's")
    monkeypatch.setenv("RAY_RUNTIME_ENV_HOOK", "no_such.hook")
    boto3.client("s3").create_bucket(Bucket="shared")
    one_step(bus("s3://shared/earlier"), weight=1.0)
    (tmp_path / "nosy.py").write_text(NOSY_RULE)
    running = bus(
        "s3://shared/run",
        config="[rules.similar_across_runs]\nother_trials = 's3://shared/earlier'",
        rules=[tmp_path / "nosy.py"],
        threads=False,
        ray_address=cluster,
    )
    run = one_step(running, weight=2.0)
    assert_stored_once(run, 1, 1)
    found = {alert.rule: alert for alert in alarms(run)}
    assert found.keys() == {"nosy", "similar_across_runs"}
    seen = found["nosy"].evidence
    assert seen["HOME"] == str(tmp_path / "home") and seen["PWD"] == os.getcwd()
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in seen.values()
    assert "AWS_ACCESS_KEY_ID" not in seen
    assert seen["namespace"] != "the job's" and running.said == []
    # On another node, anyone could make a folder of that name.
    assert not [folder for folder in seen["path"] if folder.startswith("/tmp/ss-ray-")]


def test_the_users_keys_are_not_mixed_with_the_clusters(monkeypatch):
    monkeypatch.setattr(os, "environ", {"AWS_SESSION_TOKEN": "the cluster's", "PATH": "/bin"})
    given = {"AWS_ACCESS_KEY_ID": "the user's", "PWD": os.getcwd()}
    apply_environment(given)
    assert os.environ == given | {"PATH": "/bin"}


@pytest.mark.parametrize(
    ("command", "address", "variables"),
    [
        (["serve"], "ray://127.0.0.1:10001", {}),
        (["run", "--", "true"], "auto", {"RAY_ADDRESS": "ray://127.0.0.1:10001"}),
    ],
)
def test_ray_client_is_refused_before_anything_starts(tmp_path, command, address, variables):
    flags = ["--out", tmp_path / "run", "--ray-address", address]
    result = cli(command[0], *flags, *command[1:], env=variables)
    assert result.returncode == 2 and not (tmp_path / "run").exists()
    assert "ray://127.0.0.1:10001 reaches a cluster from outside" in result.stderr
