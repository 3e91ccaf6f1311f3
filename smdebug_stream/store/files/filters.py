"""Row filters for Arrow tables, made of one test for each of a few columns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...events.catalog import Catalog, matches

Predicate = Callable[[Any], Any]
"""A function from an Arrow column to a mask of its rows."""
Filter = dict[str, Predicate]
"""A test for each of some columns. A row must pass all, so an empty filter passes every row."""


def mask(where: Filter, rows: pa.Table | pa.RecordBatch) -> Any:
    """Which rows pass the filter, which must not be empty."""
    return functools.reduce(pc.and_, (test(rows[name]) for name, test in where.items()))


def one_of(texts: Sequence[str]) -> Predicate:
    return lambda column: pc.is_in(column, pa.array(texts, pa.string()))


def matching(patterns: Sequence[str]) -> Predicate:
    """Test names against wildcards. A column repeats few names, so each is matched only once."""
    is_match = functools.cache(lambda name: matches(name, patterns))

    def test(column: Any) -> Any:
        names = [name for name in pc.unique(column).to_pylist() if name and is_match(name)]
        return one_of(names)(column)

    return test


def within(steps: range) -> Predicate:
    """Test whether a step is in the range, which must count upward."""

    def test(column: Any) -> Any:
        if steps.step == 1:
            return pc.and_(pc.greater_equal(column, steps.start), pc.less(column, steps.stop))
        wanted = [step for step in pc.unique(column).drop_null().to_pylist() if step in steps]
        return pc.is_in(column, pa.array(wanted, pa.int64()))

    return test


def entries(catalog: Catalog, of_names: Predicate) -> Predicate:
    """Turn a test of the column `tensor` into one of `entry`, which is faster to read."""
    codes, names = catalog.codes("name")
    passes = of_names(pa.array(names, pa.string())).to_numpy(zero_copy_only=False)
    by_entry = np.append(passes, False)[codes]  # the last is for any that the catalog lacks
    return lambda column: pa.array(by_entry.take(column.to_numpy(), mode="clip"))


def among(numbers: Sequence[int]) -> Predicate:
    wanted = pa.array(numbers, pa.int64())
    return lambda column: pc.is_in(column, wanted)
