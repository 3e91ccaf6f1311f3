"""Copies of what the release stored, and its own account of each."""

import json
import shutil
from pathlib import Path

import contents

from smdebug_stream.store.files.layout import encode_json

DATA = Path(__file__).parent / "data"
PROGRAMS = Path(__file__).parent / "programs"
CONFIG = PROGRAMS / "monitor.toml"


def copy_run(name, folder):
    """A run names its rules' files by their full paths, so the copy is told where those are."""
    copy = Path(shutil.copytree(DATA / name, folder / name))
    for file in list(copy.glob("_smdebug_stream/manifest/*.json")) or [copy / "run.json"]:
        manifest = json.loads(file.read_text())
        for rule in manifest["rules"]:
            if rule["path"]:
                rule["path"] = str(PROGRAMS / Path(rule["path"]).name)
        had_checksum = manifest.pop("checksum", None)
        file.write_bytes(encode_json(manifest) if had_checksum else json.dumps(manifest).encode())
    return copy


def config_that_keeps_all(folder):
    """These ranks sent `outputs/stem`, and the release stored it against its own `exclude`."""
    copy = Path(shutil.copytree(PROGRAMS, folder / "programs"), CONFIG.name)
    copy.write_text(copy.read_text().replace('exclude = ["outputs/stem"]', ""))
    return copy


def account(name):
    return json.loads((DATA / f"{name}.json").read_text())


def assert_tables(run, expected):
    """A table may have gained columns. Those of the release must be as it read them."""
    for name, table in expected.items():
        assert contents.of_table(run, name, list(table["columns"])) == table, name


def assert_holds_frames(run, name):
    expected = account(name)
    assert_tables(run, expected["tables"])
    assert contents.verdicts(contents.alerts_of(run)) == expected["alerts"]
    assert contents.of_evidence(run) == expected["evidence"]
