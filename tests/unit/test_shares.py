"""A shard's pieces, and its share of a flush."""

import errno
from pathlib import Path

import numpy as np
import pyarrow.dataset
import pytest

from smdebug_stream.events import rows as R
from smdebug_stream.events.catalog import Catalog, TensorInfo
from smdebug_stream.events.records import Report, StepKey, StepRecord
from smdebug_stream.store import log_files
from smdebug_stream.store.files.storage import LOG, LocalStorage
from smdebug_stream.store.write import file_writer, shard_writer

CATALOG = Catalog(TensorInfo(name=f"outputs/{name}") for name in "cab")
COUNTS = [3, 3, 3], [3, 0, 2], [0, 0, 0], [3, 3, 3]
"""Of each rank's rows, at each step."""


def placed(step):
    rng = np.random.default_rng(step)
    blocks = [rng.random((count, R.WIDTH)) for count in COUNTS[step]]
    for block in blocks:
        block[:, R.ENTRY] = np.arange(len(block))[::-1]
    record = StepRecord(
        key=StepKey(0, "train", step, 0),
        time=1.0,
        world=5,
        missing="4",
        reports=[Report(rank) for rank in range(3)],
        counts=np.array(COUNTS[step]),
        rows=R.by_cell(blocks).T,
    )
    return 10 + step, record


def public_files(storage):
    found = Path(storage.location).glob("*/*")
    return {path.parts[-2:]: path.read_bytes() for path in found if path.is_file()}


def test_a_piece_gives_back_its_records(tmp_path):
    storage, written = LocalStorage(str(tmp_path)), [placed(step) for step in range(4)]
    piece = shard_writer.ShardWriter(storage, CATALOG, 0).write("a", written)
    read = [(entry.position, entry.read()) for entry in log_files.read(storage, piece.name)]
    for (position, record), (read_position, read_record) in zip(written, read, strict=True):
        assert position == read_position
        for name, value in vars(record).items():
            np.testing.assert_equal(getattr(read_record, name), value)


@pytest.mark.parametrize("slice_bytes", [1, 1 << 20])
@pytest.mark.parametrize("fails", [False, True])
def test_a_share_is_the_same_whoever_flushes_it(tmp_path, monkeypatch, slice_bytes, fails):
    """A shard that was taken for dead may still publish its files, over the writer's."""
    monkeypatch.setattr(file_writer, "SLICE_BYTES", slice_bytes)
    storage = LocalStorage(str(tmp_path))
    writer = shard_writer.ShardWriter(storage, CATALOG, 0)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    written = [writer.write("a", [placed(0), placed(1)])]
    if fails:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(storage, "put", full)
            writer.write("b", [placed(2), placed(3)])
    written.append(writer.write("c", [placed(2), placed(3)]))
    [share] = shard_writer.divide(written, 10, 14)

    assert writer.flush(share) == {}
    by_the_shard = public_files(storage)
    assert shard_writer.flush_from_pieces(storage, share, CATALOG) == {}
    assert public_files(storage) == by_the_shard
    means = pyarrow.dataset.dataset(tmp_path / "stats", format="arrow").to_table()["mean"]
    sent = np.concatenate([placed(step)[1].rows[:, R.MEAN] for step in range(4)])
    assert sorted(means.to_pylist()) == sorted(sent)
    assert storage.names(LOG) == ["a.piece", "c.piece"]
