"""Any damage to any file is named, the rest still opens, and the run is not called healthy."""

import random
import shutil
from pathlib import Path

import pytest
from made_runs import NETWORK, job, store

import smdebug_stream as ss
from smdebug_stream.cli import main
from smdebug_stream.store.files import layout
from smdebug_stream.store.files.storage import LocalStorage
from smdebug_stream.store.inspection import Inspection
from smdebug_stream.store.manifest import read_manifest
from smdebug_stream.store.write import writer
from smdebug_stream.views.export import report
from smdebug_stream.views.terminal import summary

pytestmark = pytest.mark.filterwarnings("ignore:.*is damaged")
RELEASED = Path(__file__).parents[1] / "released" / "data"


def flip(path, bit=None):
    data = bytearray(path.read_bytes())
    place, shift = divmod(random.Random(0).randrange(8 * len(data)) if bit is None else bit, 8)
    data[place] ^= 1 << shift
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def damaged(run):
    inspection = Inspection(run)
    assert inspection.check() == 0
    return list(inspection.damage.files)


@pytest.mark.parametrize("harm", [flip, cut, Path.unlink])
def test_whichever_file_it_is_it_is_named(tmp_path, harm):
    store(tmp_path, job(nan_in="outputs/a"))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) > 20 and damaged(tmp_path) == []
    for path in files:
        whole = path.read_bytes()
        harm(path)
        name = str(path.relative_to(tmp_path))
        if not path.exists() and path.parent.name in ("state", "manifest"):
            name = name.removesuffix(path.name)  # nothing else knows its version
        assert damaged(tmp_path) == [name]
        assert len(list(ss.open_run(tmp_path).steps())) >= 2
        path.write_bytes(whole)


@pytest.mark.parametrize("pattern", ["run.json", "*/manifest/*", "*/state/*"])
def test_no_bit_at_the_head_of_a_json_file_turns_its_check_off(tmp_path, pattern):
    storage = LocalStorage(store(tmp_path, job()))
    [name] = [str(path.relative_to(tmp_path)) for path in tmp_path.glob(pattern)]
    for bit in range(8 * min(48, (tmp_path / name).stat().st_size)):
        flip(tmp_path / name, bit)
        with pytest.raises(ValueError):
            layout.read_json(storage, name)
        assert read_manifest(storage)["finished"]
        flip(tmp_path / name, bit)


@pytest.mark.parametrize(
    "pattern",
    ["alerts/*", "catalog/*", "events/*", "stats/*", "steps/*", "*/manifest/*", "*/state/*"],
)
def test_no_command_crashes_or_reassures(tmp_path, capsys, pattern):
    run = store(tmp_path / "run", job(nan_in="outputs/a"))
    path = max(Path(run).glob(pattern))
    cut(path)
    for command in ("alerts", "replay", "watch"):
        assert main([command, run]) == 0
        said = "".join(capsys.readouterr())
        assert f"damaged: {path.relative_to(run)}" in said
        assert "no fault found" not in said and "no alerts" not in said
    assert not any(line.startswith("passed") for line in summary.describe(ss.open_run(run)))
    page = report.page(ss.open_run(run))
    assert path.name in page and "no fault found" not in page.lower()


@pytest.mark.parametrize("harm", [flip, Path.unlink])
def test_a_lost_segment_is_named_even_after_the_run_is_continued(tmp_path, capsys, harm):
    storage = LocalStorage(store(tmp_path, job(), finish=False))
    path = min(tmp_path.glob("*/log/*.log"))  # it holds the catalog
    harm(path)
    assert damaged(tmp_path) == [str(path.relative_to(tmp_path))]
    assert main(["replay", str(tmp_path)]) == 0
    writer.prepare(storage, [], resume=True)
    assert damaged(tmp_path) == [str(path.relative_to(tmp_path))]
    assert len(list(ss.open_run(tmp_path).steps())[-1].names) == len(NETWORK)


def test_a_copy_whose_state_is_from_before_the_end_is_damaged(tmp_path):
    storage = LocalStorage(store(tmp_path, job(), finish=False))
    [path] = tmp_path.glob("*/state/*")
    early = path.read_bytes()
    writer.Writer(storage).finish()
    shutil.rmtree(path.parent)
    storage.put(name := str(path.relative_to(tmp_path)), early)
    assert damaged(tmp_path) == [name]


def test_a_run_with_no_checksums_gets_them_from_where_it_is_continued(tmp_path):
    run = shutil.copytree(RELEASED / "unfinished", tmp_path / "run")
    assert damaged(run) == []
    writer.prepare(LocalStorage(str(run)), [], resume=True)
    assert damaged(run) == []
    assert any("no checksums" in line for line in summary.describe(ss.open_run(run)))
    newest = max(run.glob("stats/*"))
    flip(newest)
    assert damaged(run) == [f"stats/{newest.name}"]
