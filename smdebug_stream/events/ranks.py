"""Formats and parses sets of ranks: as short labels such as "0-3,8", and in words."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

MAX_RANKS = 65_536
_MAX_LISTED = 4
_MAX_HOSTS = 3
_MAX_LIST_LENGTH = 60


def to_label(ranks: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for rank in sorted(set(map(int, ranks))):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in runs)


@lru_cache(maxsize=1024)
def from_label(label: str) -> tuple[int, ...]:
    ranks: list[int] = []
    for run in filter(None, label.split(",")):
        first, _, last = run.partition("-")
        span = range(int(first), int(last or first) + 1)
        if len(ranks) + len(span) > MAX_RANKS:
            raise ValueError(f"a group has more than {MAX_RANKS} ranks")
        ranks.extend(span)
    return tuple(ranks)


def in_words(ranks: Iterable[int]) -> str:
    """For example "rank 1", "ranks 0, 1" or "ranks 0-63"."""
    listed = sorted(set(map(int, ranks)))
    if not listed:
        return "no rank"
    if len(listed) == 1:
        return f"rank {listed[0]}"
    if len(listed) <= _MAX_LISTED:
        return f"ranks {', '.join(map(str, listed))}"
    runs = to_label(listed).replace(",", ", ")
    return f"ranks {runs}" if len(runs) <= _MAX_LIST_LENGTH else f"{len(listed)} ranks"


def hosts_in_words(hosts: Iterable[str]) -> str:
    """For example "host a", "hosts a, b" or "hosts a, b, c and 61 more"."""
    listed = sorted(set(hosts))
    more = f" and {len(listed) - _MAX_HOSTS} more" if len(listed) > _MAX_HOSTS else ""
    return f"host{'s' * (len(listed) != 1)} {', '.join(listed[:_MAX_HOSTS])}{more}"
