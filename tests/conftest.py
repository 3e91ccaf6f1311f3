import http.server
import json
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure():
    for name in [name for name in os.environ if name.startswith(("SMDEBUG_STREAM", "AWS_"))]:
        del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of many processes compiles it all
    os.environ.update(
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        SMDEBUG_STREAM_HOME=tempfile.mkdtemp(prefix="ss-tests-"),
        # With credentials and a region, boto3 and Arrow ask no metadata service for them.
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing-secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
        HF_HUB_OFFLINE="1",
    )


def pytest_unconfigure():
    shutil.rmtree(os.environ["SMDEBUG_STREAM_HOME"], ignore_errors=True)


@pytest.fixture
def bus(tmp_path):
    """Starts buses whose actors are threads, for tests of other things than Ray."""
    from support import Bus

    started = []

    def start(out=None, **options):
        started.append(Bus(out or tmp_path / "run", **options))
        return started[-1]

    yield start
    for each in started:
        each.host.abandon()


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """The address of a Ray cluster, which has no credentials of its own."""
    from support import free_port, started, stock_ray_settings, wait_until

    variables = stock_ray_settings(tmp_path / "home") | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    for name in variables.keys() - {"HOME"}:
        monkeypatch.setenv(name, variables[name])
    port = free_port()
    command = [
        "env",
        "-u",
        "AWS_ACCESS_KEY_ID",
        "-u",
        "AWS_SECRET_ACCESS_KEY",
        "PYTHONUNBUFFERED=1",
    ]
    command += ["ray", "start", "--block", "--head", "--include-dashboard", "false"]
    command += ["--num-cpus", 0, "--object-store-memory", 200_000_000, "--port", port]
    command += ["--temp-dir", f"{os.environ['SMDEBUG_STREAM_HOME']}/ray"]
    with started(command, variables) as head:
        wait_until(lambda: "Ray runtime started" in head.log() or head.poll() is not None, 200)
        assert head.poll() is None, head.log()
        yield f"127.0.0.1:{port}"


@pytest.fixture
def server(monkeypatch):
    """An HTTP server for webhooks, which keeps what it gets in `seen`."""
    monkeypatch.setattr("smdebug_stream.rules.dispatch.FIRST_PAUSE", 0.01)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            is_json = "json" in self.headers.get("Content-Type", "")
            server.seen.append((self.headers, json.loads(body) if is_json else body))
            server.paths.append(self.path)
            server.may_answer.wait()
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.send_header("Location", "/another-secret")
            self.end_headers()
            self.wfile.write(server.answer)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.seen = []
    server.paths = []
    server.statuses = []
    server.answer = b""
    server.may_answer = threading.Event()
    server.may_answer.set()
    server.root = f"http://127.0.0.1:{server.server_port}"
    server.url = f"{server.root}/secret-path"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield server
    server.may_answer.set()
    server.shutdown()


@pytest.fixture(scope="session")
def moto():
    """The address of a stand-in for AWS's APIs."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def trained(bus):
    """Runs a loop under a hook, and gives the stored run and what the loop returned."""
    import torch

    from smdebug_stream.pytorch import Hook

    def train(loop, *arguments, config=None):
        running = bus(config=config)
        torch.manual_seed(0)
        with running.as_rank(), Hook():
            result = loop(*arguments)
        run = running.finish()
        assert run.events("fault") == []
        return run, result

    return train
