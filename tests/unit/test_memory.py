import os

import psutil
import pytest

from smdebug_stream.rank.step import memory

MB = 10**6


def test_it_sees_what_the_process_takes():
    before = memory.Memory().read()["memory"]
    taken = b"x" * (100 * MB)
    assert memory.Memory().read()["memory"] - before == pytest.approx(len(taken), rel=0.1)


def test_a_forked_child_reads_its_own():
    before = memory.Memory().read()["memory"]
    if (child := os.fork()) == 0:
        taken = b"x" * (100 * MB)
        os._exit(memory.Memory().read()["memory"] - before < 0.9 * len(taken))
    assert os.waitpid(child, 0)[1] == 0


def test_the_tightest_control_group_above_the_process_sets_what_is_left(tmp_path, monkeypatch):
    for group, limit in {"job": 50 * MB, "job/step": "max", "other": MB}.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
        (tmp_path / group / "memory.stat").write_text(
            f"anon {30 * MB}\nfile {15 * MB}\nshmem {MB}\n"
        )
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_GROUP", tmp_path / "own")
    assert memory.Memory().read()["memory_left"] == 19 * MB

    (tmp_path / "own").write_text("0::/\n")
    available = psutil.virtual_memory().available
    assert memory.Memory().read()["memory_left"] == pytest.approx(available, rel=0.2)


def test_without_proc_nothing_is_known(monkeypatch):
    monkeypatch.setattr(memory, "STATM", "/nonexistent")
    memory._statm_of.cache_clear()
    assert memory.Memory().read() == {"memory": None, "memory_left": None}
