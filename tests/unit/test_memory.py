import os

import psutil
import pytest

from smdebug_stream.rank.step import process_stats

MB = 10**6


def test_it_sees_what_the_process_takes():
    before = process_stats.Memory().read()["memory"]
    taken = b"x" * (100 * MB)
    assert process_stats.Memory().read()["memory"] - before == pytest.approx(len(taken), rel=0.1)


def test_a_forked_child_reads_its_own():
    before = process_stats.Memory().read()["memory"]
    if (child := os.fork()) == 0:
        taken = b"x" * (100 * MB)
        os._exit(process_stats.Memory().read()["memory"] - before < 0.9 * len(taken))
    assert os.waitpid(child, 0)[1] == 0


def test_the_tightest_control_group_above_the_process_sets_what_is_left(tmp_path, monkeypatch):
    for group, limit in {"job": 50 * MB, "job/step": "max", "other": MB}.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
        (tmp_path / group / "memory.stat").write_text(
            f"anon {30 * MB}\nfile {15 * MB}\nshmem {MB}\n"
        )
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr(process_stats, "GROUPS", tmp_path)
    monkeypatch.setattr(process_stats, "OWN_GROUP", tmp_path / "own")
    assert process_stats.Memory().read()["memory_left"] == 19 * MB

    (tmp_path / "own").write_text("0::/\n")
    available = psutil.virtual_memory().available
    assert process_stats.Memory().read()["memory_left"] == pytest.approx(available, rel=0.2)


def test_without_proc_nothing_is_known(monkeypatch):
    monkeypatch.setattr(process_stats, "STATM", "/nonexistent")
    process_stats._statm_of.cache_clear()
    assert process_stats.Memory().read() == {"memory": None, "memory_left": None}
