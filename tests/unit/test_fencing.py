"""A writer that has been replaced changes nothing that is read, wherever it had stood still."""

import dataclasses
import itertools
import shutil
import threading
import types
from pathlib import Path

import pyarrow.dataset
import pytest

import smdebug_stream as ss
from smdebug_stream.bus.runtime import writer_actor
from smdebug_stream.events.records import CatalogRecord
from smdebug_stream.store import log_format
from smdebug_stream.store.commit_metadata import Checkpoint, CommitMetadata
from smdebug_stream.store.files.storage import LocalStorage
from smdebug_stream.store.inspection import Inspection
from smdebug_stream.store.manifest import add_problems, read_manifest
from smdebug_stream.store.write import checkpoints, writer
from smdebug_stream.store.write.lease import LeaseRecord
from smdebug_stream.store.write.shard_writer import ShardWriter
from smdebug_stream.testing import make_step

pytestmark = pytest.mark.filterwarnings("error:.*is damaged")
RELEASED = Path(__file__).parents[1] / "released" / "data"
MADE = make_step(0, {"outputs/a": [[1.0, 2.0]]})


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("smdebug_stream.store.files.storage._sync", lambda path: None)
    monkeypatch.setattr(checkpoints, "MAX_INLINE_BYTES", 1)
    monkeypatch.setattr(writer, "MIN_FLUSH_SECONDS", 300)


class Suspended(LocalStorage):
    """Stands still before one of its changes, while `meanwhile` runs."""

    def __init__(self, path, changes, meanwhile):
        super().__init__(str(path))
        self._changes_left, self._meanwhile = changes, meanwhile

    def _before_a_change(self):
        self._changes_left -= 1
        if self._changes_left == -1:
            self._meanwhile()

    def move_in(self, path, name):
        self._before_a_change()
        super().move_in(path, name)

    def scratch(self, owner):
        self._before_a_change()
        return super().scratch(owner)

    def delete(self, names):
        if names:
            self._before_a_change()
        super().delete(names)


def claim(storage, number, holder):
    made = LeaseRecord(number=number, holder=holder)
    storage.create(made.name, made.encode())


def commit(storage, out, step, flush):
    """Odd steps go through a shard's piece. Each commit has a rule's checkpoint too."""
    at, entries, written = out.position, [], []
    if not at:
        entries.append(log_format.encode(CatalogRecord(MADE._catalog.entries), 0))
        at = 1
    record = dataclasses.replace(MADE._record, key=MADE._record.key._replace(step=step))
    if step % 2:
        shard = ShardWriter(storage, MADE._catalog, 0)
        written.append(shard.write(f"epoch-0-{step}", [(at, record)]))
    else:
        entries.append(log_format.encode(record, at))
    checkpoint = Checkpoint(rule_worker="rules", position=at, state=f"at {step}")
    entries.append(log_format.encode(checkpoint, at))
    out.commit(entries, at + 1, CommitMetadata(), flush, written=written)


def steps_of(path):
    return [step.step for step in ss.open_run(path).steps()]


def replace_a_writer(path, changes, by_another_host):
    """Returns whether it made that many changes. The old one's steps are below 100."""
    acknowledged, new = [], types.SimpleNamespace(out=None)
    holder = "new" if by_another_host else "old"

    def take_over():
        new.storage = LocalStorage(str(path))
        if by_another_host:
            claim(new.storage, 1, holder)
            writer.prepare(new.storage, [], resume=True, holder=holder)
        new.out = writer.Writer(new.storage, holder)
        for step in (100, 101, 102, 103):
            commit(new.storage, new.out, step, flush=step == 101)
        new.steps, new.manifest = steps_of(path), read_manifest(new.storage)

    storage = LocalStorage(str(path))
    claim(storage, 0, "old")
    writer.prepare(storage, [], resume=False, holder="old")
    old = writer.Writer(storage, "old")
    old._storage = old._checkpoint_store._storage = old._file_writer._storage = Suspended(
        path, changes, take_over
    )
    try:
        for step in range(4):
            commit(storage, old, step, flush=step in (1, 2))
            acknowledged.append(step)
        old.finish()
    except (ss.Error, OSError):
        assert new.out
    if new.out is None:
        return False
    if by_another_host:
        add_problems(storage, ["of the old host"], "old")
        assert not read_manifest(storage).get("problems")

    assert steps_of(path) == new.steps
    assert new.steps[: len(acknowledged)] == acknowledged and new.steps[-4:] == [100, 101, 102, 103]
    assert read_manifest(storage) == new.manifest and new.manifest["holder"] == holder
    commit(new.storage, new.out, 104, flush=True)
    assert writer.Writer(storage, holder).recovered().checkpoints["rules"].state == "at 104"

    writer.Writer(storage, holder).finish()
    run = Inspection(path)
    assert run.finished and run.check() == 0 and not run.damage.files
    from_outside = pyarrow.dataset.dataset(path / "stats", format="arrow").to_table()["step"]
    assert sorted(from_outside.to_pylist()) == steps_of(path) == [*new.steps, 104]
    assert not list(path.glob("*/log/*"))
    return True


@pytest.mark.parametrize("by_another_host", [True, False])
def test_whichever_change_comes_late_no_step_is_lost_or_added(tmp_path, by_another_host):
    for changes in itertools.count():
        if not replace_a_writer(tmp_path / str(changes), changes, by_another_host):
            break
    assert changes > 25


def test_a_host_that_stood_still_as_it_began_does_not_take_the_run_back(tmp_path):
    for changes in itertools.count():
        path, new = tmp_path / str(changes), []
        storage = LocalStorage(str(path))
        writer.prepare(storage, [], resume=False)
        claim(storage, 0, "old")

        def take_over(storage=storage, new=new):
            claim(storage, 1, "new")
            writer.prepare(storage, [], resume=True, holder="new")
            new.append(writer.Writer(storage, "new"))
            commit(storage, new[0], 100, flush=True)

        suspended = Suspended(path, changes, take_over)
        try:
            writer.prepare(suspended, [], resume=True, holder="old")
            commit(storage, writer.Writer(suspended, "old"), 0, flush=False)
        except ss.Error:
            assert new
        if not new:
            break
        commit(storage, new[0], 102, flush=True)
        assert steps_of(path) == [100, 102] and read_manifest(storage)["holder"] == "new"
    assert changes > 25


def test_a_state_that_lands_twice_does_not_turn_the_run_back(tmp_path):
    storage = LocalStorage(str(tmp_path))
    writer.prepare(storage, [], resume=False)
    out = writer.Writer(storage)
    commit(storage, out, 0, flush=True)
    [early] = [(path, path.read_bytes()) for path in tmp_path.glob("**/state*/*")]
    commit(storage, out, 2, flush=True)
    early[0].write_bytes(early[1])
    assert steps_of(tmp_path) == [0, 2]


def test_the_actor_of_a_replaced_writer_does_not_start_over(tmp_path, monkeypatch):
    storage, stop = LocalStorage(str(tmp_path)), threading.Event()
    writer.prepare(storage, [], resume=False)
    told, new = [], []

    def next_commit(*_):
        new.append(writer.Writer(storage))
        raise OSError("no answer")

    def report_writing(problem):
        told.append(problem)
        if len(told) == 2:
            stop.set()

    methods = {"next_commit": next_commit, "report_writing_fails": report_writing}
    coordinator = types.SimpleNamespace(
        call_blocking=lambda method, *arguments: methods[method.__name__](*arguments)
    )
    monkeypatch.setattr(writer_actor.CoordinatorProxy, "start", lambda *_: coordinator)
    monkeypatch.setattr(writer_actor, "RETRY_SECONDS", 0)
    settings = types.SimpleNamespace(out=str(tmp_path), holder="", disk=writer.DEFAULT_LIMITS)
    writer_actor.WriterLoop(settings, None, stop).run()
    assert "another writer has continued" in told[1] and "nothing more is stored" in told[1]
    [out] = new
    commit(storage, out, 0, flush=True)
    assert steps_of(tmp_path) == [0]


def test_a_writer_recovers_on_a_full_disk_and_stores_once_there_is_room(tmp_path, monkeypatch):
    storage = LocalStorage(str(tmp_path))
    writer.prepare(storage, [], resume=False)
    commit(storage, writer.Writer(storage), 0, flush=False)
    put = storage.put

    def only_empty_files(name, data):
        if data:
            raise OSError("No space left on device")
        put(name, data)

    with monkeypatch.context() as full:
        full.setattr(storage, "put", only_empty_files)
        for _ in range(5):
            out = writer.Writer(storage)
        assert out.recovered().position == 2 and len(list(tmp_path.glob("*/state/*"))) == 2
    commit(storage, out, 2, flush=False)
    assert steps_of(tmp_path) == [0, 2]


def test_what_an_earlier_release_writes_after_its_run_is_continued_is_not_read(tmp_path):
    run = shutil.copytree(RELEASED / "unfinished", tmp_path / "run")
    storage, before = LocalStorage(str(run)), steps_of(run)
    writer.prepare(storage, [], resume=True)
    assert b'"format": 3,' in storage.get("run.json") and not storage.names("log")
    shutil.copytree(RELEASED / "unfinished", run, dirs_exist_ok=True)
    assert steps_of(run) == before and read_manifest(storage)["format"] == 3
