"""No file that we didn't write is deleted or replaced, and none makes a run unreadable."""

import errno
import json
import os
import shutil
import time
from pathlib import Path

import pytest
from made_runs import job, store
from tensorboardX import FileWriter

import smdebug_stream as ss
from smdebug_stream.cli import main
from smdebug_stream.launcher.discovery import token_file
from smdebug_stream.rank.profiler.windows import Window, WindowScheduler
from smdebug_stream.store.commit_metadata import CommitMetadata
from smdebug_stream.store.files.storage import LocalStorage
from smdebug_stream.store.inspection import Inspection
from smdebug_stream.store.manifest import problems_in
from smdebug_stream.store.write import writer
from smdebug_stream.store.write.lease import Lease
from smdebug_stream.views.export.tensorboard import TensorBoardWriter

pytestmark = pytest.mark.filterwarnings("error:.*is damaged")
RELEASED = Path(__file__).parents[1] / "released" / "data"
IN_FOLDERS = {
    "log/train.log": "loss 0.3",
    "log/model.pt": "weights",
    "log/a.piece": "music",
    "log/.sealing-0-wax/a": "wax",
    "log/202601010000-202601020000.log": "a day",
    "checkpoints/0badcafe.json": "{}",
    "claims/000000.json": '{"amount": 3}',
}
AT_THE_TOP = {
    "state.json": json.dumps({"sealed": 5, "epoch": 3}),
    "run.json": json.dumps({"format": 1, "lr": 0.1}),
}
AS_FILES = {"log": "loss 0.3", "claims": "3", "run.json/a": "", "state.json/a": ""}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def resume(out, home):
    lease = Lease(LocalStorage(str(out)), home)
    try:
        assert lease.take(resume=True, say=pytest.fail)
        writer.prepare(lease.storage, [], resume=True, holder=lease.holder)
        writer.Writer(lease.storage, lease.holder).finish()
    finally:
        lease.release()


def assert_whole(out, files, steps):
    assert {name: (out / name).read_text() for name in files} == files
    run = Inspection(out)
    assert run.finished and run.check() == 0 and len(list(run.steps())) == steps


@pytest.mark.parametrize("files", [IN_FOLDERS | AT_THE_TOP, AS_FILES, {"run.json": "[1"}])
def test_files_that_were_there_before_the_run(tmp_path, files):
    out = tmp_path / "run"
    put(out, files)
    store(out, job())
    assert_whole(out, files, 8)
    resume(out, tmp_path / "home")
    assert_whole(out, files, 8)


def test_files_that_the_job_writes_over_and_beside_ours(tmp_path):
    out = tmp_path / "run"
    in_ours = {"metrics/a.csv": "1", "checksums/a.json": "2", "_smdebug_stream/log/a.txt": "3"}
    files = IN_FOLDERS | AT_THE_TOP | in_ours
    store(out, job(), finish=False)
    put(out, files)
    writer.Writer(LocalStorage(str(out))).finish()
    assert_whole(out, files, 8)
    resume(out, tmp_path / "home")
    assert_whole(out, files, 8)


def test_files_in_an_earlier_releases_run_outlast_its_resumption(tmp_path):
    out = shutil.copytree(RELEASED / "unfinished", tmp_path / "run")
    steps = len(list(ss.open_run(out).steps()))
    put(out, IN_FOLDERS)
    resume(out, tmp_path / "home")
    put(out, AT_THE_TOP)
    assert_whole(out, IN_FOLDERS | AT_THE_TOP, steps)


def test_a_log_that_cannot_be_deleted_is_reported(tmp_path, monkeypatch):
    storage = LocalStorage(store(tmp_path, job(), finish=False))
    unlink = os.unlink

    def refuse_segments(path, **options):
        if os.fspath(path).endswith((".log", ".seal")):
            raise OSError(errno.EPERM, "Operation not permitted")
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", refuse_segments)
    out = writer.Writer(storage)
    out.commit([], out.position + 1, CommitMetadata(closed=True), flush=True)
    out.finish()
    [problem] = problems_in(Inspection(tmp_path).manifest)
    assert "can't be deleted" in problem and "not permitted" in problem
    assert_whole(tmp_path, {}, 8)


def test_a_token_file_of_the_users(tmp_path):
    put(tmp_path, {".hf.token": "theirs"})
    path = token_file.beside(str(tmp_path / "hf"))
    assert token_file.write(path, "ours") and token_file.read(path) == "ours"
    token_file.remove(path, "ours")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["theirs"]


@pytest.mark.parametrize("command", ["report", "trace"])
def test_a_command_replaces_only_its_own_file(tmp_path, capsys, command):
    run, out, link = str(RELEASED / "format1"), tmp_path / "out", tmp_path / "link"
    theirs = '{"displayTimeUnit": "ms", "traceEvents": []}'
    out.write_text(theirs)
    assert main([command, run, "--out", str(out)]) == 2
    assert "didn't write it" in capsys.readouterr().err and out.read_text() == theirs
    out.write_text("")
    link.symlink_to(out)
    for name in (out, link):
        assert main([command, run, "--out", str(name)]) == 0
    assert link.is_symlink() and out.stat().st_size and len(list(tmp_path.iterdir())) == 2


def test_the_jobs_tensorboard_file_of_the_same_second(tmp_path, monkeypatch):
    now = time.time()
    with monkeypatch.context() as stopped:
        stopped.setattr(time, "time", lambda: now)
        theirs, board = FileWriter(str(tmp_path / "train")), TensorBoardWriter(str(tmp_path))
        board.take(ss.Metric(name="gap", value=1.0, step=0, time=now))
    theirs.close()
    board.close()
    assert len(list(tmp_path.glob("train/events.out.tfevents.*"))) == 2


def test_a_profile_of_the_same_name(tmp_path):
    put(tmp_path, {"cprofile-rank0-step0.pstats": "theirs"})
    windows = WindowScheduler()
    windows.request(Window(kind="cprofile", folder=str(tmp_path)))
    windows.advance(0, "pytorch", 0, "train", 0)
    windows.close_all(1)
    assert windows.closed[0].session.result().file == tmp_path / "cprofile-rank0-step0-2.pstats"
    assert (tmp_path / "cprofile-rank0-step0.pstats").read_text() == "theirs"


def test_a_path_that_is_not_utf_8_is_refused_for_writing_but_can_be_read(tmp_path, capsys):
    out = tmp_path / os.fsdecode(b"caf\xe9")
    with pytest.raises(ss.Error, match=r"caf\\udce9.* is not UTF-8"):
        Lease(LocalStorage(str(out)), tmp_path / "home").take(resume=False)
    with pytest.raises(ss.Error, match="is not UTF-8"):
        store(out, job())
    assert not out.exists()
    shutil.copytree(store(tmp_path / "run", job()), out)
    assert_whole(out, {}, 8)
