"""`triage` gives the same verdicts under Horovod and Keras as under torchrun, for any writer."""

import json
import os
import re
import subprocess

import pytest
from support import cli, python, run_job

LINE = r"crashing\.py:\d+"
VERDICTS = {
    "memory": ("host_memory", 1, ["mixer", "300,?000", LINE]),
    "label": ("script", 1, ["sample 3", LINE]),
    "disk": ("disk_full", 1, [r"small/saved\.", LINE]),
    "storage": ("storage", 75, ["shard-7", LINE]),
    "segfault": ("native_crash", 75, ["SIGSEGV", LINE]),
}
QUICK = [("horovod", "disk"), ("keras", "memory")]
CASES = [
    pytest.param(framework, ending, marks=() if (framework, ending) in QUICK else pytest.mark.slow)
    for framework in ("horovod", "keras")
    for ending in VERDICTS
]


def with_a_small_disk(folder, command):
    user = ["--map-root-user"] if os.geteuid() else []
    mount = 'mount -t tmpfs -o size=64k none "$0" && exec "$@"'
    return ["unshare", *user, "--mount", "sh", "-c", mount, folder, *command]


def test_each_writers_file_is_found_on_a_full_disk(tmp_path):
    job = with_a_small_disk(tmp_path, python("full_disk.py", tmp_path))
    disks = json.loads(subprocess.run(job, stdout=subprocess.PIPE, timeout=200).stdout)
    assert len(disks) == 8
    found = {name: disk and (disk["path"], disk["total"]) for name, disk in disks.items()}
    assert found == {name: (str(tmp_path / name), 64 << 10) for name in disks}


@pytest.mark.parametrize(("framework", "ending"), CASES)
def test_the_verdict(tmp_path, framework, ending):
    small = tmp_path / "small"
    small.mkdir()
    job = python("crashing.py", framework, ending, small)
    if framework == "horovod":
        job = ["horovodrun", "-np", 2, "--gloo", *job]
    if ending == "disk":
        job = with_a_small_disk(small, job)
    assert run_job(tmp_path / "run", job, status=None).returncode != 0

    cause, status, patterns = VERDICTS[ending]
    result = cli("triage", tmp_path / "run", "--json")
    verdict = json.loads(result.stdout)
    assert (verdict["cause"], result.returncode) == (cause, status), verdict
    assert verdict["ranks"] == [1 if framework == "horovod" else 0]
    assert [each for each in patterns if not re.search(each, verdict["message"])] == [], verdict
