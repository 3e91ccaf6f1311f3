"""A live run has one writer. One whose host is dead can be continued."""

import errno
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import smdebug_stream as ss
from smdebug_stream.store.commit_metadata import CommitMetadata
from smdebug_stream.store.files.storage import LocalStorage
from smdebug_stream.store.write import lease, writer
from smdebug_stream.store.write.lease import Launch


@pytest.fixture
def storage(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    monkeypatch.setattr(lease, "LOOK_SECONDS", 0.01)
    return LocalStorage(str(tmp_path / "run"))


@pytest.fixture
def begin(storage, tmp_path):
    """As a host of this name does. None if it leaves the run to another task."""
    leases = []

    def on(host, resume=True, launch=lease.ALONE, **options):
        taken = lease.Lease(storage, tmp_path / host)
        leases.append(taken)
        if not taken.take(resume, launch, **options):
            return None
        writer.prepare(storage, [], resume=True, holder=taken.holder)
        return taken

    yield on
    for each in leases:
        each.release()


def die(taken, storage):
    """Its claim stays as it was while it was held."""
    held = lease.latest_record(storage)
    taken.release()
    storage.put(held.name, held.encode())


def all_at_once(begin, launches, resume):
    barrier = threading.Barrier(len(launches))

    def come(number):
        barrier.wait()
        try:
            return "serves" if begin(f"host{number}", resume, launches[number]) else "joins"
        except ss.Error:
            return "refused"

    with ThreadPoolExecutor(len(launches)) as pool:
        return sorted(pool.map(come, range(len(launches))))


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("job, the_rest", [("", "refused"), ("one job", "joins")])
def test_of_hosts_that_come_at_once_one_serves(begin, resume, job, the_rest):
    if resume:
        begin("earlier").release()
    launches = [Launch(id=job, task=number) for number in range(8)]
    assert all_at_once(begin, launches, resume) == [the_rest] * 7 + ["serves"]


def test_a_live_run_is_refused_though_it_commits_nothing(begin):
    begin("a")
    with pytest.raises(ss.Error, match="still being written, by process"):
        begin("b")


def test_the_same_host_goes_on_at_once(storage, begin):
    die(begin("a"), storage)
    assert begin("a", say=pytest.fail)


def test_a_run_that_its_host_has_left_is_free_at_once(begin):
    begin("a").release()
    assert begin("b", say=pytest.fail)


def test_a_dead_host_s_job_is_not_joined_but_continued_or_refused(storage, begin, monkeypatch):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0.05)
    die(begin("a", False, Launch(id="x", task=0, job="j")), storage)
    with pytest.raises(ss.Error, match="already holds a run"):
        begin("b", False, Launch(id="x", task=1, job="j"))
    assert begin("b", False, Launch(id="x", task=1, job="j", is_retried=True))


def test_a_damaged_claim_does_not_keep_a_run_from_being_continued(storage, begin, monkeypatch):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0.05)
    begin("a").release()
    storage.put(lease.latest_record(storage).name, b"")
    assert begin("b")


@pytest.mark.parametrize("times", [1, 7])
def test_a_stale_file_handle_on_nfs_is_tried_again(begin, monkeypatch, times):
    begin("a", False, Launch(id="x", is_unique=True, task=0))
    monkeypatch.setattr("smdebug_stream.store.files.storage.STALE_PAUSES", (0, 0), raising=False)
    read, left = Path.read_bytes, [True] * times

    def stale(path):
        if "claims" in path.parts and threading.current_thread().name != "lease" and left:
            left.pop()
            raise OSError(errno.ESTALE, "Stale file handle")
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", stale)
    assert begin("b", False, Launch(id="x", is_unique=True, task=1)) is None and not left


def test_a_refused_job_leaves_nothing_behind(storage, begin, tmp_path):
    (tmp_path / "run" / "stats").mkdir(parents=True)
    with pytest.raises(ss.Error, match="has a 'stats' of its own"):
        begin("a")
    assert storage.names() == ["stats"]


def test_a_run_that_is_removed_is_not_made_again(begin, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 60)
    taken = begin("a")
    shutil.rmtree(tmp_path / "run")
    taken.release()
    assert not (tmp_path / "run").exists()


def test_a_host_that_was_only_suspended_writes_no_more(storage, begin, monkeypatch):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0.05)
    first = begin("a")
    asleep = writer.Writer(storage, first.holder)
    die(first, storage)
    begin("b")
    for write in (lambda: asleep.commit([], 1, CommitMetadata()), asleep.finish):
        with pytest.raises(ss.Error, match="another writer has continued"):
            write()
    with pytest.raises(ss.Error, match="another writer has continued"):
        writer.Writer(storage, first.holder)
