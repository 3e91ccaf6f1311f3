import os
import shutil
import sys
import tempfile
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


@pytest.fixture(scope="session")
def moto():
    """The address of a stand-in for AWS's APIs."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()
