"""Adds spool files to a stored run, for `smdebug-stream import`.

A spool holds the frames that a rank could not send. Those that the run has already are skipped.
"""

from __future__ import annotations

import dataclasses
import fcntl
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..errors import Error
from ..protocol import wire
from ..protocol.link import try_lock
from ..rank.crash import process_file
from ..rank.transport import spool
from ..rules import config as configuration
from ..rules.config import Config
from ..rules.replay import stored_specs
from ..store.files.storage import storage_at
from ..store.manifest import find_manifest
from ..views import console
from .crashes.evidence import read_record
from .host import BusHost

_SUFFIXES = (spool.SUFFIX, spool.REFUSED_SUFFIX)


def add_spools(sources: Sequence[str], out: str, config: Config | None) -> bool:
    """Add copies of the spools to the run in `out`, and return whether the run is then complete.

    Without `config`, the new steps are checked by the rules that the run was started with.
    """
    files = [file for source in sources for file in _spools_in(Path(source))]
    manifest = find_manifest(storage_at(out))
    if not files and (manifest is None or manifest.get("finished")):
        raise Error(f"there is no spool in {', '.join(sources)}")
    if config is None:
        config = (
            Config(stored_specs(manifest.get("rules", []))) if manifest else configuration.load()
        )
    with tempfile.TemporaryDirectory(prefix="smdebug-stream-") as staging:
        copies = [
            Path(shutil.copy2(file, Path(staging, file.stem + spool.SUFFIX))) for file in files
        ]
        deaths = [Path(shutil.copy2(file, staging)) for file in _process_files_beside(files)]
        host = BusHost(
            out,
            dataclasses.replace(config, actions=[]),
            resume=True,
            threads=True,
            on_alert=console.show_alert,
            say=console.say,
        )
        try:
            for copy in [*deaths, *sorted(copies, key=lambda path: path.stat().st_mtime)]:
                draft = Path(shutil.move(copy, Path(host.link.spool, f"{copy.stem}.draft")))
                draft.rename(draft.with_suffix(copy.suffix))
            return host.finish()
        finally:
            host.abandon()


def _process_files_beside(spools: list[Path]) -> set[Path]:
    """The files that say how these spools' processes have died."""
    incarnations = set(map(spool.incarnation_of, spools))
    folders = {file.parent for file in spools}
    files = (file for folder in folders for file in folder.glob(f"*{process_file.SUFFIX}"))
    return {file for file in files if read_record(file).state.get("incarnation") in incarnations}


def _spools_in(source: Path) -> list[Path]:
    if not source.exists():
        raise Error(f"{source} does not exist")
    files = (
        [file for file in sorted(source.rglob("*")) if file.suffix in _SUFFIXES]
        if source.is_dir()
        else [source]
    )
    for file in files:
        with file.open("rb") as opened:
            if opened.read(4) != wire.MAGIC:
                raise Error(f"{file} is not a spool")
            if not try_lock(opened, fcntl.LOCK_SH):
                raise Error(f"{file} is still being written by a running process")
    return files
