"""The log and the public files: crashes, damage and long runs."""

import dataclasses
import itertools
import json
import shutil
import types

import numpy as np
import pyarrow.dataset
import pytest

import smdebug_stream as ss
from smdebug_stream.events import rows as R
from smdebug_stream.events.records import CatalogRecord
from smdebug_stream.store import log_format, snapshot
from smdebug_stream.store.commit_metadata import CommitMetadata
from smdebug_stream.store.files import inventory, layout, public_files
from smdebug_stream.store.files.storage import LocalStorage
from smdebug_stream.store.inspection import Inspection
from smdebug_stream.store.write import writer
from smdebug_stream.testing import make_step


def entries_of(steps, tensors=3):
    """One catalog, then one record for each step."""
    made = make_step(0, {f"outputs/{i}": [[i, 1.0]] * 2 for i in range(tensors)})
    records = [CatalogRecord(made._catalog.entries)]
    for step in range(steps):
        records.append(dataclasses.replace(made._record, key=made._record.key._replace(step=step)))
    return [log_format.encode(record, position) for position, record in enumerate(records)]


def write(storage, entries, per_segment=5, flush_every=2, finish=True):
    """Carries on from wherever the run ends."""
    out = writer.Writer(storage)
    for first in range(out.position, len(entries), per_segment):
        batch = entries[first : first + per_segment]
        number = first // per_segment + 1
        out.commit(batch, first + len(batch), CommitMetadata(), flush=number % flush_every == 0)
    if finish:
        out.finish()


def new_run(path):
    storage = LocalStorage(str(path))
    writer.prepare(storage, [], False)
    return storage


def count_rows_from_outside(path):
    """As a reader with Arrow alone sees `stats`. It must see no row twice."""
    dataset = pyarrow.dataset.dataset(path / "stats", format="arrow")
    rows = dataset.to_table(["step", "rank", "tensor"]).to_pylist()
    assert len({tuple(row.values()) for row in rows}) == len(rows)
    return len(rows)


class Crashing(LocalStorage):
    """Puts a number of files in place, and then no more."""

    def __init__(self, path, files):
        super().__init__(str(path))
        self._files_left = files

    def move_in(self, path, name):
        self._files_left -= 1
        if self._files_left < 0:
            raise OSError("crash")
        super().move_in(path, name)


def test_a_crash_at_any_file_operation_loses_and_repeats_nothing(tmp_path):
    entries = entries_of(22)
    for files in itertools.count():
        path = tmp_path / str(files)
        storage = new_run(path)
        try:
            write(Crashing(path, files), entries)
        except OSError:
            pass
        else:
            break
        count_rows_from_outside(path)
        steps = [step.step for step in ss.open_run(path).steps()]
        assert steps == list(range(len(steps)))
        published = set(path.glob("stats/*"))

        write(storage, entries)
        assert count_rows_from_outside(path) == 22 * 6
        assert published <= set(path.glob("stats/*"))
    assert files > 15


class GoesDownAtADelete(LocalStorage):
    """It then fails so many calls, deletes and writes alike."""

    def __init__(self, path, calls):
        super().__init__(str(path))
        self._calls_left = calls
        self._is_down = False

    def delete(self, names):
        self._is_down = self._is_down or any("/log/" in name for name in names)
        self._fail_if_down()
        super().delete(names)

    def put(self, name, data):
        self._fail_if_down()
        super().put(name, data)

    def _fail_if_down(self):
        if self._is_down and self._calls_left:
            self._calls_left -= 1
            raise OSError("no answer")


def test_a_delete_that_fails_once_is_no_refusal(tmp_path):
    storage = new_run(tmp_path)
    out = writer.Writer(GoesDownAtADelete(tmp_path, calls=1))
    out.commit(entries_of(4), 5, CommitMetadata(), flush=True)
    assert not out.undeleted and not layout.segments(storage)


def test_an_outage_that_begins_at_a_delete_is_a_failed_write_and_leaves_nothing_behind(tmp_path):
    storage = new_run(tmp_path)
    entries = entries_of(9)
    with pytest.raises(OSError, match="no answer"):
        write(GoesDownAtADelete(tmp_path, calls=100), entries, flush_every=1)
    write(storage, entries, flush_every=1, finish=False)
    assert not layout.segments(storage) and count_rows_from_outside(tmp_path) == 9 * 6


def test_a_write_that_lands_after_its_retry_is_ignored(tmp_path):
    entries = entries_of(9)
    storage = new_run(tmp_path)
    late = layout.Segment(0, 4, False, str(writer.Writer(storage).token))
    writer.Writer(storage).commit(entries, 10, CommitMetadata())
    storage.put(late.name, layout.with_checksum(*(entry.data for entry in entries[:4])))
    assert [step.step for step in ss.open_run(tmp_path).steps()] == list(range(9))


@pytest.mark.parametrize(
    "damaged", ["stats/*0010-*", "steps/*0010-*", "catalog/*0010.*", "*/log/*.log", "*/state/*"]
)
def test_a_damaged_file_is_named_and_the_rest_still_opens(tmp_path, damaged):
    write(new_run(tmp_path), entries_of(34), finish=False)
    [path] = tmp_path.glob(damaged)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.warns(UserWarning, match=path.name):
        steps = [step for step in ss.open_run(tmp_path).steps() if "outputs/2" in step]
    assert len(steps) >= 24 and all(step["outputs/2"].max.tolist() == [2, 2] for step in steps)


def test_a_column_that_a_file_is_too_old_to_have_is_null(tmp_path, monkeypatch):
    write(new_run(tmp_path), entries_of(4))
    grown = snapshot.SCHEMAS["steps"].insert(2, pyarrow.field("added", pyarrow.float64()))
    monkeypatch.setitem(snapshot.SCHEMAS, "steps", grown)
    run = ss.open_run(tmp_path)
    rows = run.table("steps", ["added", "rank", "step"], steps=3).to_pylist()
    assert rows == [{"added": None, "rank": rank, "step": 3} for rank in range(2)]
    assert run.table("steps", ["added"])["added"].null_count == 8
    assert [step.step for step in run.steps()] == [0, 1, 2, 3]


def test_a_column_whose_name_is_damaged_is_not_taken_for_one_that_came_later(tmp_path):
    write(new_run(tmp_path), entries_of(4))
    shutil.rmtree(tmp_path / "checksums")  # as in a run that has none
    [state] = tmp_path.glob("*/state/*")
    state.write_text(json.dumps({"sealed": 6}))
    path = max(tmp_path.glob("stats/*"))
    path.write_bytes(path.read_bytes().replace(b"nan_count", b"nan_coumt"))
    with pytest.warns(UserWarning, match="damaged.*nan_coumt"):
        assert len(ss.open_run(tmp_path).table("stats")) == 0


def test_every_table_has_the_same_rows_in_the_log_as_in_its_files(tmp_path):
    step = make_step(0, {"losses/loss": [1.0, 2.0]}, descheduled=[0.25, 0.5])
    records = [CatalogRecord(step._catalog.entries), step._record]
    out = writer.Writer(new_run(tmp_path))
    out.commit(
        [log_format.encode(record, at) for at, record in enumerate(records)], 2, CommitMetadata()
    )
    run = ss.open_run(tmp_path)
    logged = {name: run.table(name) for name in snapshot.SCHEMAS}
    out.finish()
    assert logged == {name: run.table(name) for name in snapshot.SCHEMAS}
    assert logged["scheduling"]["descheduled"].to_pylist() == [0.25, 0.5]
    assert next(run.steps()).descheduled.tolist() == [0.25, 0.5]


def test_a_newer_format_is_refused(tmp_path):
    new_run(tmp_path)
    (tmp_path / "run.json").write_text(json.dumps({"format": 4}))
    with pytest.raises(ss.Error, match="has format 4.*upgrade"):
        ss.open_run(tmp_path)


def test_a_days_run_makes_hundreds_of_files(tmp_path, monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(writer, "time", types.SimpleNamespace(time=lambda: clock.now))
    monkeypatch.setattr("smdebug_stream.store.files.storage._sync", lambda path: None)
    out = writer.Writer(new_run(tmp_path))
    for at, entry in enumerate(entries_of(1440)):
        clock.now += 60
        out.commit([entry], at + 1, CommitMetadata())
    assert 250 < len(list(tmp_path.glob("stats/*"))) < 350


def test_one_tensor_or_some_steps_are_read_without_the_rest(tmp_path, monkeypatch):
    write(new_run(tmp_path), entries_of(600, tensors=200), per_segment=200, flush_every=1)
    run = ss.open_run(tmp_path)
    cells = []
    validated = public_files._valid

    def counted(batch):
        cells.append(len(batch) * batch.num_columns)
        return validated(batch)

    monkeypatch.setattr(public_files, "_valid", counted)

    def cost(rows, **options):
        cells.clear()
        assert len(run.table("stats", **options)) == rows
        return sum(cells)

    whole = cost(240_000)
    assert cost(1200, tensors="outputs/77") < whole / 5
    assert cost(4000, steps=range(300, 310)) < whole / 2

    run = Inspection(tmp_path)  # which keeps one snapshot, and so learns what each batch holds
    first = cost(1200, tensors="outputs/77")
    assert cost(1200, tensors="outputs/3") < first - 200_000


def test_of_a_large_file_only_the_blocks_that_are_read_are_checked(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    values = [{f"outputs/{i}": random.random((2, 2)) for i in range(200)} for _ in range(10)]
    made = [make_step(0, tensors) for tensors in values]
    records = [CatalogRecord(made[0]._catalog.entries)]
    for step in range(400):
        record = made[step % 10]._record
        rows = record.rows.copy()
        rows[:, list(R.MEASURES.values())] = random.random((len(rows), len(R.MEASURES)))
        records.append(dataclasses.replace(record, key=record.key._replace(step=step), rows=rows))
    write(new_run(tmp_path), [log_format.encode(each, at) for at, each in enumerate(records)], 500)
    path = max(tmp_path.glob("stats/*"))
    whole = path.read_bytes()
    assert len(whole) > 4 * inventory.CHECKED_AT_ONCE_BYTES
    assert sum(file.stat().st_size for file in tmp_path.glob("checksums/*")) < len(whole) / 1000

    checked = []
    checksum = inventory._checksum
    monkeypatch.setattr(inventory, "_checksum", lambda b: checked.append(len(b)) or checksum(b))
    assert len(ss.open_run(tmp_path).table("stats", tensors="outputs/77")) == 800
    assert 0 < sum(checked) < len(whole) / 3

    middle = len(whole) // 2
    path.write_bytes(whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :])
    with pytest.warns(UserWarning, match=f"{path.name}.*checksum"):
        assert len(ss.open_run(tmp_path).table("stats")) == 0
