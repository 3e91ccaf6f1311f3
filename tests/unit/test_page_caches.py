"""The page's server tells of a run as it is, whatever it has told of that folder before."""

import json
import shutil
import threading
import uuid
from urllib.parse import urlencode

import boto3
import pytest
from made_runs import job, store
from starlette.requests import Request
from support import wait_until

from smdebug_stream.store.files import fencing
from smdebug_stream.store.files.storage import storage_at
from smdebug_stream.store.manifest import read_manifest, write_manifest
from smdebug_stream.testing import make_step
from smdebug_stream.views.web import app, comparison, watched_run
from smdebug_stream.views.web.run_finder import RunFinder

pytestmark = pytest.mark.filterwarnings("ignore:.*is damaged")
HEALTHY, NAN = "No fault found", "Non-finite values began"


@pytest.fixture(autouse=True)
def no_rests(monkeypatch):
    for module in comparison, watched_run:
        monkeypatch.setattr(module, "IDLE_FACTOR", 0)
    monkeypatch.setattr(watched_run, "REREAD_SECONDS", 0.05)
    monkeypatch.setattr(watched_run, "FIRST_CHECK_SECONDS", 60)
    yield
    monkeypatch.setattr(watched_run, "UNWATCHED_SECONDS", 0)
    wait_until(lambda: not is_any_run_refreshing())


def is_any_run_refreshing():
    return any("_refresh_loop" in thread.name for thread in threading.enumerate())


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path, monkeypatch):
    if request.param == "disk":
        return str(tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue("moto"))
    bucket = f"b{uuid.uuid4().hex}"
    boto3.client("s3").create_bucket(Bucket=bucket)
    return f"s3://{bucket}/runs"


def remove(location):
    if not location.startswith("s3://"):
        return shutil.rmtree(location)
    bucket, _, prefix = location.removeprefix("s3://").partition("/")
    boto3.resource("s3").Bucket(bucket).objects.filter(Prefix=f"{prefix}/").delete()


class Server:
    def __init__(self, place):
        self._site = app._Routes(RunFinder([str(place)]), "token")

    def ask(self, what, run="a", **fields):
        query = urlencode({"run": run, **fields}).encode()
        scope = {"type": "http", "path": f"/{what}", "query_string": query, "headers": []}
        return json.loads(self._site.respond(Request(scope)).body)

    def title(self, what, run="a"):
        answer = self.ask(what, run)
        return answer.get("problem") or answer["heading"]["title"]

    def comparison(self):
        def settled():
            answer = self.ask("difference", run="b", other="a")
            return answer["level"] != "pending" and answer["title"]

        return wait_until(settled)


def test_another_run_in_the_same_folder_is_told_as_itself(place):
    for name in "ab":
        store(storage_at(f"{place}/{name}"), job())
    server = Server(place)
    assert server.title("summary").startswith(HEALTHY)
    assert server.comparison().startswith("The runs are the same")
    before, chart = server.ask("status"), server.ask("chart")
    storage_at(f"{place}/a").put("models/last.pt", b"a file of the user's")
    assert server.ask("status")["stored"] == before["stored"]

    remove(f"{place}/a")
    assert "is not a run" in server.title("status")
    store(storage_at(f"{place}/a"), job(nan_in="outputs/a"))
    assert server.title("summary").startswith(NAN)
    assert server.comparison().startswith("The runs part at step 5")
    after = server.ask("status")
    assert after["heading"]["title"].startswith(NAN) and server.ask("chart") != chart
    assert before["version"] != after["version"] and before["stored"] != after["stored"]


@pytest.mark.parametrize(
    ("place", "view"),
    [("disk", "summary"), ("disk", "status"), ("s3", "summary")],
    indirect=["place"],
)
def test_damage_shows_when_it_comes_and_goes_when_the_file_is_put_back(place, view):
    storage = storage_at(f"{place}/a")
    store(storage, job())
    server = Server(place)
    assert server.title(view).startswith(HEALTHY)
    name = f"stats/{storage.names('stats')[-1]}"
    whole = storage.get(name)
    storage.put(name, whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:])
    assert server.title(view).startswith("Damaged")
    if view == "status":
        with_a_hole = server.ask("chart")
    storage.put(name, whole)
    assert server.title(view).startswith(HEALTHY)
    if view == "status":
        assert with_a_hole != server.ask("chart") == Server(place).ask("chart")


def grow(run, items, **options):
    """As if the same launch had gone on to store these."""

    storage, later = storage_at(run), storage_at(store(run.with_name(".later"), items, **options))
    same = {key: read_manifest(storage)[key] for key in ("id", "created", "started")}
    version, _ = fencing.newest(later, fencing.MANIFESTS)
    write_manifest(later, version.token, read_manifest(later) | same)
    run.rename(run.with_name(f".{uuid.uuid4().hex}"))
    run.with_name(".later").rename(run)


@pytest.mark.parametrize("finish", [True, False])
def test_a_live_run_that_was_left_alone_is_read_again_before_it_is_told_of(
    tmp_path, monkeypatch, finish
):
    store(tmp_path / "a", job(steps=4)[:-1], finish=False)
    server = Server(tmp_path)
    assert server.title("status").startswith("No incident so far")
    with monkeypatch.context() as patch:
        patch.setattr(watched_run, "UNWATCHED_SECONDS", 0)
        wait_until(lambda: not is_any_run_refreshing())
    grow(tmp_path / "a", job(nan_in="outputs/a"), finish=finish)
    told = server.ask("summary")
    assert told["heading"]["title"].startswith(NAN)
    assert told["state"] == ("finished" if finish else "running")


def test_a_comparison_follows_a_run_that_grows(tmp_path):
    store(tmp_path / "a", job(steps=4)[:-1], finish=False)
    store(tmp_path / "b", job())
    server = Server(tmp_path)
    assert server.comparison() == "The runs are the same over the 4 steps that both have"
    grow(tmp_path / "a", job(nan_in="outputs/a"), finish=False)
    wait_until(lambda: server.comparison().startswith("The runs part at step 5"), 20)


def test_two_runs_units_of_throughput_are_in_the_order_of_the_runs(tmp_path):
    for name, samples in ("a", 4), ("b", 0):
        steps = [make_step(step, phases={"forward": [0.1]}, samples=samples) for step in range(4)]
        store(tmp_path / name, steps)
    server = Server(tmp_path)
    units = [
        server.ask("overlay", a, other=b, chart="throughput")["aside"] for a, b in ("ab", "ba")
    ]
    assert units == ["samples a second and steps a second", "steps a second and samples a second"]
