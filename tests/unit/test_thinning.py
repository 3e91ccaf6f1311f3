"""Bounded disk: which rows thinning keeps, and that crashes, readers and old writers do no harm."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.dataset
import pytest
from made_runs import job, store

import smdebug_stream as ss
from smdebug_stream import cli
from smdebug_stream.events import rows as R
from smdebug_stream.events.catalog import Catalog, TensorInfo
from smdebug_stream.events.records import CatalogRecord, Report, StepKey, StepRecord, TensorChunk
from smdebug_stream.protocol import disk
from smdebug_stream.protocol.disk import DiskLimits
from smdebug_stream.protocol.messages import Identity
from smdebug_stream.rank.transport.spool import Spool
from smdebug_stream.rules import config
from smdebug_stream.store import log_format, thinned
from smdebug_stream.store.commit_metadata import CommitMetadata
from smdebug_stream.store.files import s3
from smdebug_stream.store.files.storage import LocalStorage, storage_at
from smdebug_stream.store.inspection import Inspection
from smdebug_stream.store.thinned import Thinned
from smdebug_stream.store.write import pruning, retention, writer
from smdebug_stream.store.write.lease import Lease
from smdebug_stream.store.write.shard_writer import ShardWriter
from smdebug_stream.testing import make_step
from smdebug_stream.views.terminal import summary

pytestmark = pytest.mark.filterwarnings("error:.*is damaged")
RELEASED = Path(__file__).parents[1] / "released" / "data"
WHOLE = ("losses/loss", "scalars/rate")
TURNS = {f"outputs/{index}": (8, index % 8) for index in range(16)}
PERIODS = dict.fromkeys([*WHOLE, *(f"gradients/{index}" for index in range(40))], (1, 0)) | TURNS
"""By tensor, how seldom it is read, and at which of those steps."""
CATALOG = Catalog([TensorInfo(name=name) for name in PERIODS])
STEPS, INCIDENT, RANKS = 600, 300, (0, 1)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("smdebug_stream.store.files.storage._sync", lambda path: None)
    monkeypatch.setattr(writer, "MIN_FLUSH_SECONDS", 300)


def read_at(step):
    return [name for name, (period, turn) in PERIODS.items() if step % period == turn]


def record(step, ranks=RANKS):
    entries = [list(PERIODS).index(name) for name in read_at(step)]
    rows = np.random.default_rng([step, *ranks]).random((len(entries) * len(ranks), R.WIDTH))
    rows[:, R.ENTRY] = entries * len(ranks)
    return StepRecord(
        key=StepKey(0, "train", step, 0),
        time=step + 1.0,
        world=len(RANKS),
        reports=[Report(rank, start=float(step)) for rank in ranks],
        counts=np.full(len(ranks), len(entries)),
        rows=rows,
        missing="",
    )


def begin(where, limits=DiskLimits()):  # noqa: B008
    storage = storage_at(where)
    writer.prepare(storage, [], resume=False)
    out = writer.Writer(storage, limits=limits)
    out.commit([log_format.encode(CatalogRecord(CATALOG.entries), 0)], 1, CommitMetadata())
    return out


def commit(out, steps, flush=False, sharded=False, more=(), cursors=None):
    placed = list(enumerate(steps, out.position))
    pieces = []
    for rank in RANKS if sharded else ():
        shard = ShardWriter(out._storage, CATALOG, rank)
        pieces.append(
            shard.write(f"e-{rank}-{steps[0]}", [(at, record(n, [rank])) for at, n in placed])
        )
    items = [] if sharded else [(at, record(step)) for at, step in placed]
    if INCIDENT in steps:
        more = [*more, ss.Alert(rule="spike", time=0.0, step=INCIDENT, message="a spike")]
    items += enumerate(more, out.position + len(steps))
    entries = [log_format.encode(item, at) for at, item in items]
    last = out.position + len(steps) + len(more)
    out.commit(entries, last, CommitMetadata(cursors=cursors or {}), flush, written=pieces)


def make_run(where, sharded=False, steps=STEPS):
    out = begin(where)
    for first in range(0, steps, 100):
        commit(out, range(first, first + 100), flush=True, sharded=sharded)
    out.finish()
    return out._storage


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def rows_of(where):
    rows = ss.open_run(where).table("stats", ["step", "rank", "tensor", "l2"]).to_pylist()
    by_key = {(row["step"], row["rank"], row["tensor"]): row for row in rows}
    assert len(by_key) == len(rows)
    return by_key


def must_stay(where, steps=STEPS):
    """Each row that the run's own account of its thinning promises."""
    stretches = ss.open_run(where).thinned()
    for step, rank in itertools.product(range(steps), RANKS):
        every = next((each.every for each in stretches if each.first <= step <= each.last), 1)
        for name in read_at(step):
            if name in WHOLE or (every and step % every < PERIODS[name][0]):
                yield step, rank, name


def assert_intact(where):
    run = Inspection(where)
    assert run.check() == 0 and not run.damage.files


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short") / "run"
    make_run(folder, steps=200)
    return folder


@pytest.mark.parametrize("sharded", [False, True])
def test_prune_keeps_what_it_says_and_leaves_the_jobs_files_alone(tmp_path, sharded):
    storage, before = make_run(tmp_path, sharded), rows_of(tmp_path)
    size = size_of(tmp_path) * 2 // 5
    theirs = [tmp_path / "model.pt", tmp_path / "stats" / "mine.arrow"]
    for path in theirs:
        path.write_bytes(bytes(size))
    assert not pruning.prune(storage, size).problem
    assert [path.read_bytes() == bytes(size) for path in theirs] == [True, True]
    for path in theirs:
        path.unlink()
    assert size * 0.8 < size_of(tmp_path) <= size

    after, stretches = rows_of(tmp_path), ss.open_run(tmp_path).thinned()
    assert all(row == before[key] for key, row in after.items())
    assert set(must_stay(tmp_path)) <= set(after)
    assert [
        step for step in range(STEPS) if not any(s.first <= step <= s.last for s in stretches)
    ] == [
        *range(INCIDENT - 32, INCIDENT + 33),
        *range(STEPS - 32, STEPS),
    ]
    oldest = stretches[0]
    kept = [step for step, rank, name in after if (rank, name) == (1, "gradients/0")]
    assert sorted(step for step in kept if step <= oldest.last) == list(
        range(0, oldest.last + 1, oldest.every)
    )
    assert pyarrow.dataset.dataset(tmp_path / "stats", format="arrow").count_rows() == len(after)
    assert [step.step for step in ss.open_run(tmp_path).steps()] == list(range(STEPS))
    assert ss.open_run(tmp_path).finished
    assert_intact(tmp_path)


def test_a_size_that_cannot_be_reached_is_told_and_no_tensor_is_lost(tmp_path, short_run, capsys):
    run = shutil.copytree(short_run, tmp_path / "run")
    assert cli.main(["prune", str(run), "--keep-size", "1GB"]) == 0
    assert "nothing was deleted" in capsys.readouterr().out and rows_of(run) == rows_of(short_run)
    assert cli.main(["prune", str(run), "--keep-size", "10kB"]) == 1
    said = capsys.readouterr()
    assert "can't be kept under 10 kB" in said.err and "steps 0-167" in said.out
    early = [(rank, name) for step, rank, name in rows_of(run) if step < 168 and name not in WHOLE]
    assert sorted(early) == sorted(itertools.product(RANKS, set(PERIODS) - set(WHOLE)))


class Interrupted(LocalStorage):
    """Calls `meanwhile` before its n-th write, the lease's aside."""

    def __init__(self, path, writes, meanwhile):
        super().__init__(str(path))
        self.writes_left, self._meanwhile = writes, meanwhile

    def move_in(self, path, name):
        if "claims" not in name:
            self.writes_left -= 1
            if self.writes_left == -1:
                self._meanwhile()
        super().move_in(path, name)


def thin_with(storage, size):
    out = writer.Writer(storage, limits=DiskLimits(size))
    out.retention.finish()


@pytest.mark.parametrize("how", ["crashes", "is replaced"])
def test_a_writer_that_stops_at_any_write_leaves_a_valid_run(tmp_path, short_run, how):
    size = size_of(short_run) * 2 // 3
    for writes in itertools.count():
        run = shutil.copytree(short_run, tmp_path / str(writes))

        def meanwhile(run=run):
            assert set(must_stay(run, 200)) <= set(rows_of(run))
            if how == "crashes":
                raise ss.Error("killed")
            thin_with(LocalStorage(str(run)), size * 3 // 4)

        storage = Interrupted(run, writes, meanwhile)
        try:
            thin_with(storage, size)
        except ss.Error:
            assert storage.writes_left < 0
        assert_intact(run)
        assert set(must_stay(run, 200)) <= set(rows_of(run))
        thin_with(LocalStorage(str(run)), size)
        assert size_of(run) <= size
        if storage.writes_left >= 0:
            break
    assert writes > 6


def test_a_reader_goes_on_while_files_are_thinned_on_s3(moto, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto)
    s3.aws.client("s3", timeout=15, attempts=1).create_bucket(Bucket="thinning")
    storage = make_run("s3://thinning/run", steps=200)
    reader, get_range, pruned = Inspection(storage.location), s3.S3Storage.get_range, []
    assert len(reader.table("stats", tensors="gradients/1")) == 400

    def prune_between_two_ranges(self, name, start, end):
        if start and not pruned:
            pruned.append(None)
            pruned.append(pruning.prune(storage, 900_000))
        return get_range(self, name, start, end)

    monkeypatch.setattr(s3, "READ_WHOLE_BYTES", 1000)
    monkeypatch.setattr(s3.S3Storage, "get_range", prune_between_two_ranges)
    assert len(reader.table("stats", tensors="losses/loss")) == 400
    assert pruned[1].after <= 900_000 < pruned[1].before
    assert len(reader.table("stats", tensors="gradients/1")) < 400
    assert reader.thinned() and reader.check() == 0 and not reader.damage.files


def test_damage_to_a_thinned_file_is_found_and_a_damaged_one_is_not_thinned(tmp_path, short_run):
    for is_thinned_first in (True, False):
        run = shutil.copytree(short_run, tmp_path / str(is_thinned_first))
        if is_thinned_first:
            pruning.prune(LocalStorage(str(run)), 1)
        path = sorted(run.glob("stats/*"))[1]
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
        with pytest.warns(UserWarning, match="its checksum is wrong"):
            pruning.prune(LocalStorage(str(run)), 1)
            ss.open_run(run).table("stats")
        assert path.read_bytes() == data


@pytest.mark.parametrize("sharded", [False, True])
def test_a_live_run_stays_under_its_size(tmp_path, sharded):
    size = 2_000_000
    out = begin(tmp_path, DiskLimits(size))
    for first in range(0, STEPS, 10):
        commit(out, range(first, first + 10), sharded=sharded)
        out.thin(60)
        assert size_of(tmp_path) <= size and not out.retention.problems
    out.finish()
    assert set(must_stay(tmp_path)) <= set(rows_of(tmp_path))
    stretches = ss.open_run(tmp_path).thinned()
    assert stretches[0].first == 0 and stretches[-1].last < STEPS - 32
    assert not any(each.first <= INCIDENT + 32 and each.last >= INCIDENT - 32 for each in stretches)
    assert_intact(tmp_path)


def test_what_the_rules_have_yet_to_read_is_not_thinned_for_a_while(tmp_path, monkeypatch):
    out = begin(tmp_path, DiskLimits(100_000))
    for first in range(0, 300, 100):
        commit(out, range(first, first + 100), flush=True, cursors={"slow": 150, "quick": 10**6})
        out.thin(60)
    assert [(each.first, each.last) for each in ss.open_run(tmp_path).thinned()] == [(0, 99)]
    assert retention.UNREAD not in out.retention.problems
    monkeypatch.setattr(retention, "MAX_RULE_LAG_SECONDS", 0)
    commit(out, range(300, 400), flush=True, cursors={"slow": 150})
    out.thin(60)
    assert ss.open_run(tmp_path).thinned()[-1].last == 267
    assert retention.UNREAD in out.retention.problems


def set_disk(monkeypatch, total, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (total, total - free, free))


def test_below_the_floor_new_detail_is_dropped_until_there_is_room(tmp_path, monkeypatch):
    out = begin(tmp_path)
    free = [500, 90, 90, 110, 110, 500, 500]  # in MB of 1,000
    for index, megabytes in enumerate(free):
        set_disk(monkeypatch, 10**9, megabytes * 10**6)
        commit(out, range(index * 100, index * 100 + 100), flush=True)
        out.thin(60)
        assert (retention.SHORT_OF_SPACE in out.retention.problems) == (megabytes < 500)
    out.finish()
    assert ss.open_run(tmp_path).thinned() == [Thinned(0, 100, 267, 0), Thinned(0, 333, 399, 0)]
    assert set(must_stay(tmp_path, 700)) == set(rows_of(tmp_path))


@pytest.mark.parametrize(
    ("total", "free", "floor", "is_short"),
    [
        (64e6, 40e6, None, False),
        (1e15, 1e10, None, False),
        (0, 0, None, False),
        (1e12, 4e9, None, True),
        (1e12, 4e9, 0, False),
        (1e12, 1e11, 2e11, True),
    ],
)
def test_the_floor_suits_the_disk(tmp_path, monkeypatch, total, free, floor, is_short):
    set_disk(monkeypatch, total, free)
    assert bool(begin(tmp_path, DiskLimits(keep_free=floor)).retention.problems) == is_short


def test_a_spool_stays_small_below_the_floor(tmp_path, monkeypatch):
    who = Identity(rank=0, world=1, incarnation="a", host="here", pid=1)
    spool = Spool(tmp_path / "spool", who)
    set_disk(monkeypatch, 10**9, 16 * 10**6)
    spool.append(bytes(900_000))
    with pytest.raises(OSError, match="nearly full"):
        spool.append(bytes(200_000))
    set_disk(monkeypatch, 10**9, 5 * 10**8)
    spool.append(bytes(200_000))
    assert spool.size == spool.start + 1_100_000
    spool.close()


def test_full_tensors_are_thinned_but_not_an_alerts(tmp_path):
    def saved(step, alert=""):
        data = np.random.default_rng(step).bytes(40_000)
        fields = {"dtype": "uint8", "stored_as": "uint8", "shape": (40_000,), "data": data}
        return TensorChunk(mode="train", step=step, tensor="weights/w", alert=alert, **fields)

    out = begin(tmp_path)
    commit(out, range(100), more=[saved(7), saved(17), saved(27, "a1"), saved(97)])
    out.finish()
    pruning.prune(out._storage, 1)
    run = ss.open_run(tmp_path)
    assert run.table("tensors")["step"].to_pylist() == [7, 27, 97]
    with pytest.raises(KeyError, match="thinned"):
        run.tensor("weights/w", 17)


def test_a_restarted_jobs_history_survives(tmp_path):
    def attempt(number, steps, shift):
        info = {"weights/w": {"requires_grad": True, "optimized": True}}
        return [
            make_step(
                step - shift, {"weights/w": [step], "outputs/a": [step]}, attempt=number, info=info
            )
            for step in steps
        ]

    store(tmp_path, [*attempt(0, range(150), 0), *attempt(1, range(77, 130), 77)])
    pruning.prune(LocalStorage(str(tmp_path)), 1)
    run = ss.open_run(tmp_path)
    assert run.thinned()
    assert [(step.step, step["weights/w"].mean[0]) for step in run.history()] == [
        (step, step) for step in range(130)
    ]


@pytest.mark.parametrize("name", ["format1", "format1-unfinished", "finished", "shards"])
def test_runs_of_earlier_formats_are_pruned(tmp_path, monkeypatch, name):
    monkeypatch.setattr(retention, "AROUND", 0)
    monkeypatch.setattr(pruning, "LAPSE_SECONDS", 0)
    run = ss.open_run(shutil.copytree(RELEASED / name, tmp_path / name))

    def what_stays():
        losses = run.table("stats", ["step", "rank", "count"], tensors="losses/*").to_pylist()
        return run.finished, sorted(map(str, losses)), str(run.alerts()), len(run.table("steps"))

    before, rows = what_stays(), len(run.table("stats"))
    pruning.prune(storage_at(run.location), 1, say=lambda text: None)
    assert what_stays() == before
    if name != "shards":  # it has two steps: the first, and one with an alert
        assert len(run.table("stats")) < rows and run.thinned()
    assert json.loads((tmp_path / name / "run.json").read_text())["format"] == 3
    assert_intact(run.location)


def test_a_live_run_is_refused(tmp_path, short_run, capsys, monkeypatch):
    monkeypatch.setattr("smdebug_stream.store.write.lease.RENEW_SECONDS", 0.05)
    run = shutil.copytree(short_run, tmp_path / "run")
    lease = Lease(LocalStorage(str(run)), tmp_path / "another host")
    lease.take(resume=True)
    try:
        assert cli.main(["prune", str(run), "--keep-size", "1kB"]) == 2
    finally:
        lease.release()
    assert "a live run can't be pruned" in capsys.readouterr().err
    assert rows_of(run) == rows_of(short_run)


def test_readers_say_what_was_thinned(tmp_path, capsys):
    whole = store(tmp_path / "whole", job(world=2, steps=100))
    run = str(shutil.copytree(whole, tmp_path / "run"))
    pruning.prune(LocalStorage(run), 1)
    line = "thinned: in steps 0-67, each tensor is kept once in "
    said = {}
    for command, *more in ["alerts"], ["explain"], ["replay"], ["diff", whole]:
        assert cli.main([command, run, *more]) == 0
        said[command] = capsys.readouterr()
        assert line in said[command].err
    assert "not seen" not in said["alerts"].err
    assert "not seen: The replay saw only" in said["replay"].err
    assert said["replay"].out == "no alerts\n"
    assert cli.main(["report", run, "--out", str(tmp_path / "report.html")]) == 0
    assert line in (tmp_path / "report.html").read_text()
    assert any(each.startswith(line) for each in summary.describe(ss.open_run(run)))


def test_the_summary_gives_the_growth_per_day(short_run):
    (line,) = (each for each in summary.describe(ss.open_run(short_run)) if "a day" in each)
    said = disk.parse_size(line.partition("about ")[2].partition(" a day")[0], "growth")
    a_day = 86_400 / 200  # each step takes a second
    assert said == pytest.approx(size_of(short_run / "stats") * a_day, rel=0.03)


def test_stretches_are_joined_and_the_thinnest_holds():
    given = [
        (0, 0, 9, 2),
        (0, 10, 19, 2),
        (0, 5, 12, 8),
        (0, 12, 14, 0),
        (0, 30, 39, 2),
        (1, 40, 49, 2),
    ]
    assert thinned.combine(itertools.starmap(Thinned, given)) == [
        (0, 0, 4, 2),
        (0, 5, 11, 8),
        (0, 12, 14, 0),
        (0, 15, 19, 2),
        (0, 30, 39, 2),
        (1, 40, 49, 2),
    ]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("500MB", 5 * 10**8),
        ("2GiB", 2**31),
        ("1.5g", 15 * 10**8),
        (" 2 Ti ", 2**41),
        (".5\N{NO-BREAK SPACE}kb", 500),
        ("4096", 4096),
        *(
            (text, None)
            for text in ("", "0", "0GB", "-1g", "1,5GB", "GB", "5 parsecs", "500", "inf")
        ),
    ],
)
def test_sizes_are_read_as_people_write_them(tmp_path, text, size):
    path = tmp_path / "monitor.toml"
    path.write_text(f'keep_size = "{text}"\nkeep_free = 0', encoding="utf-8")
    if size is None:
        with pytest.raises(ss.Error, match=r"monitor\.toml: keep_size: .*give"):
            config.load(str(path))
    else:
        assert config.load(str(path)).disk == (size, 0)
        assert config.load(str(path), keep_size=7).disk == (7, 0)
