"""`--to`, against W&B offline, an MLflow server on SQLite, and a receiver of OTLP over HTTP."""

import contextlib
import http.server
import json
import socket
import struct
import threading
import time
import urllib.request
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from made_runs import event, job, store
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from support import cli, free_port, other_python, python, run_job, started, torchrun, wait_until

import smdebug_stream as ss
from smdebug_stream.launcher.host import TRACKER_SECONDS

SECRET = "s3cr3t-t0ken-0123456789"
ALL = "--to", "wandb", "--to", "mlflow", "--to", "OTLP"
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


@pytest.fixture(scope="module")
def mlflow_server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [other_python("mlflow"), "-m", "mlflow", "server", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    address = f"http://127.0.0.1:{port}"

    def is_up():
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"{address}/health", timeout=5).status == 200

    variables = QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with started(command, variables, cwd=folder) as server:
        wait_until(lambda: is_up() or server.poll() is not None, 200)
        assert server.poll() is None, server.log()
        yield address


@contextlib.contextmanager
def receiver(status=200):
    """Decodes what it gets by OpenTelemetry's own schema."""
    got = SimpleNamespace(gauges=defaultdict(list), records=[], headers=[], status=status)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            got.headers.append(self.headers.get("x-token"))
            if got.status == 200 and self.path == "/v1/metrics":
                [resource] = ExportMetricsServiceRequest.FromString(body).resource_metrics
                for metric in resource.scope_metrics[0].metrics:
                    got.gauges[metric.name] += metric.gauge.data_points
            elif got.status == 200:
                [resource] = ExportLogsServiceRequest.FromString(body).resource_logs
                got.records += resource.scope_logs[0].log_records
            self.send_response(got.status)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        got.variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        yield got
        server.shutdown()


def attributes(record):
    return {each.key: each.value.string_value or each.value.int_value for each in record.attributes}


def wandb_runs(folder):
    """By name, the records of each offline run. Its file is a LevelDB log of protobuf messages."""
    from wandb.proto.wandb_internal_pb2 import Record

    runs = {}
    for path in folder.glob("wandb/offline-run-*/*.wandb"):
        data, at, message, records = path.read_bytes(), 7, b"", defaultdict(list)
        while at + 7 <= len(data):
            length, kind = struct.unpack_from("<HB", data, at + 4)
            message += data[at + 7 : at + 7 + length]
            at += 7 + length
            at += -at % 32768 * (-at % 32768 < 7)
            if kind in (1, 4):
                record, message = Record.FromString(message), b""
                name = record.WhichOneof("record_type")
                records[name].append(getattr(record, name))
        runs[records["run"][0].display_name] = records
    return runs


def as_dict(items):
    return {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in items}


@pytest.fixture(scope="module")
def tracked(tmp_path_factory, mlflow_server):
    folder = tmp_path_factory.mktemp("tracked")
    with receiver() as otlp:
        variables = QUIET | otlp.variables | {"MLFLOW_TRACKING_URI": mlflow_server}
        variables |= {"WANDB_MODE": "offline", "WANDB_DIR": str(folder), "WANDB_RUN_ID": "own123"}
        variables |= dict.fromkeys(("WANDB_API_KEY", "MLFLOW_TRACKING_TOKEN"), SECRET * 2)
        variables["OTEL_EXPORTER_OTLP_HEADERS"] = f"x-token={SECRET}"
        config = folder / "config.toml"  # rank 0 waits for MLflow's server at each step
        config.write_text("rules.straggler.min_seconds = 100")
        command = torchrun("tracked.py")
        result = run_job(folder / "run", command, *ALL, "--config", config, env=variables)
    run = ss.open_run(folder / "run")
    losses = np.array([step.loss for step in run.steps()])
    return SimpleNamespace(folder=folder, printed=result.stderr, otlp=otlp, run=run, losses=losses)


def test_wandb_gets_a_run_beside_the_scripts_whose_steps_are_as_they_were(tracked):
    runs = wandb_runs(tracked.folder)
    mine, ours = runs["mine"], runs["mine-smdebug"]
    own = [as_dict(each.item) for each in mine["history"]]
    assert [(row["_step"], row["own"]) for row in own] == [(step, step) for step in range(25)]
    assert not [key for row in own for key in row if "smdebug" in key]
    assert (tracked.folder / "wandb" / "latest-run").resolve().name.endswith("own123")

    last = ours["run"][-1]
    assert (last.project, last.run_group, last.job_type) == ("poems", "week-3", "smdebug-stream")
    assert last.run_id != "own123" and "poems/own123" in last.notes
    assert {"smdebug:non_finite", "smdebug:incidents"} <= set(last.tags)
    rows = [as_dict(each.item) for each in ours["history"]][:25]
    assert [row["smdebug/step"] for row in rows] == list(range(25))
    assert [row["smdebug/loss/max"] for row in rows[:20]] == list(tracked.losses[:20].max(axis=1))
    assert [row["smdebug/ranks/non_finite"] for row in rows[19:22]] == [0, 1, 2]
    assert len({key for row in rows for key in row}) < 36
    [alert] = ours["alert"]
    assert alert.level == "ERROR" and "began on rank 1, step 20" in alert.text
    summary = {key: own for each in ours["summary"] for key, own in as_dict(each.update).items()}
    assert summary["smdebug/verdict"] == "incidents"
    assert summary["smdebug/total_seconds/training"] > 0


def test_mlflow_gets_a_child_run_and_the_scripts_run_gets_only_tags(
    tracked, mlflow_server, monkeypatch
):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    client = MlflowClient(mlflow_server)
    found = client.search_runs([client.get_experiment_by_name("poems").experiment_id])
    runs = {each.info.run_name: each for each in found}
    mine, ours = runs["mine"], runs["run-smdebug"]
    assert list(mine.data.metrics) == ["own"] and ours.info.status == "FINISHED"
    assert ours.data.tags["mlflow.parentRunId"] == mine.info.run_id
    assert mine.data.tags["smdebug.verdict"] == ours.data.tags["smdebug.verdict"] == "incidents"
    incident = tracked.run.alerts()[0].incident
    assert "began on rank 1, step 20" in mine.data.tags[f"smdebug.incident.{incident}"]
    history = client.get_metric_history(ours.info.run_id, "smdebug/loss/min")
    lowest = {each.step: each.value for each in history}
    assert lowest == dict(enumerate(np.nanmin(tracked.losses[:21], axis=1)))


def test_otlp_gets_gauges_at_their_steps_times_and_log_records(tracked):
    steps, points = list(tracked.run.steps()), tracked.otlp.gauges["smdebug.step_seconds.max"]
    assert [each.as_double for each in points] == [step.duration.max() for step in steps]
    assert [each.time_unix_nano / 1e9 for each in points] == pytest.approx(
        [step.time for step in steps], abs=1e-3
    )
    norms = [np.sqrt((step.select("local_gradients/*").l2 ** 2).sum(axis=1)) for step in steps[:20]]
    points = tracked.otlp.gauges["smdebug.local_gradient_norm.max"][:20]
    assert [each.as_double for each in points] == pytest.approx(np.max(norms, axis=1))
    incident, verdict = tracked.otlp.records
    assert (incident.event_name, incident.severity_text) == ("smdebug.incident", "ERROR")
    assert attributes(incident).items() >= {"smdebug.ranks": "1", "smdebug.step": 20}.items()
    assert attributes(verdict)["smdebug.verdict"] == "incidents"


def test_no_token_is_stored_or_printed(tracked):
    assert set(tracked.otlp.headers) == {SECRET} and "has not got all" not in tracked.printed
    files = [path for path in Path(tracked.run.location).rglob("*") if path.is_file()]
    assert SECRET not in tracked.printed
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


def test_trackers_that_hang_or_refuse_change_neither_the_job_nor_the_run(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as deaf, receiver(status=403) as otlp:
        address = f"http://me:{SECRET}@127.0.0.1:{deaf.getsockname()[1]}"
        variables = QUIET | otlp.variables | {"MLFLOW_TRACKING_URI": address}
        flags = "--to", "mlflow", "--to", "otlp"
        result = run_job(tmp_path / "run", torchrun("ddp.py"), *flags, env=variables)
        run = ss.open_run(tmp_path / "run")
        assert time.time() - run.events("end")[0].time < TRACKER_SECONDS + 30
        assert run.finished and not run.alerts() and len(list(run.steps())) == 30
        assert "no fault found" in result.stderr and SECRET not in result.stderr
        assert result.stderr.count("--to otlp: the receiver can't be reached, or refuses") == 1
        assert (
            f"To send it again: smdebug-stream export {run.location} --to mlflow" in result.stderr
        )

        refused = cli("export", run.location, "--to", "otlp", env=variables)
        assert refused.returncode == 2 and "otlp did not get all of the run" in refused.stderr
        otlp.status = 200
        assert cli("export", run.location, "--to", "otlp", env=variables).returncode == 0
    assert len(otlp.gauges["smdebug.step"]) == 30
    assert attributes(otlp.records[-1])["smdebug.verdict"] == "no_fault"


def test_a_failed_jobs_verdict_has_its_cause_and_names_stay_text(tmp_path, mlflow_server):
    name = "outputs/<!channel>\x1b[2J"
    items = job(2, names=(name, "losses/loss", "gradients/w"), nan_in=name)[:-2]
    crash = event("exit", 1, how="exception", error="ValueError: no")
    run = store(tmp_path / "old", [*items, crash, event("job", status=1)])
    variables = QUIET | {"WANDB_MODE": "offline", "WANDB_DIR": str(tmp_path)}
    variables |= {"MLFLOW_TRACKING_URI": mlflow_server, "MLFLOW_EXPERIMENT_NAME": "new"}
    result = cli("export", run, *ALL[:4], env=variables)
    assert result.returncode == 0, result.stderr
    first, ending = wandb_runs(tmp_path)["old-smdebug"]["alert"]
    assert "&lt;!channel&gt;\\x1b" in first.text and "action: fix" in ending.text


@pytest.mark.parametrize(
    ("tracker", "variables", "message"),
    [
        ("mlflow", {"MLFLOW_TRACKING_URI": ""}, "needs MLFLOW_TRACKING_URI"),
        ("otlp", {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "sends over HTTP"),
        ("neptune", {}, "invalid choice"),
    ],
)
def test_a_tracker_that_cannot_work_is_refused_before_the_job(
    tmp_path, tracker, variables, message
):
    result = run_job(tmp_path / "run", python("ddp.py"), "--to", tracker, env=variables, status=2)
    assert message in result.stderr and not (tmp_path / "run").exists()
