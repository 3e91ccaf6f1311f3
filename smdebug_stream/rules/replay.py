"""Runs rules again over a stored run, for the `replay` command."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from ..errors import Error
from ..events.assembler import Assembler
from ..events.records import Alert, Event, Metric, Record
from ..events.step import Step
from . import registry
from .pipeline import Pipeline
from .registry import RuleSpec


def replay(
    read: Callable[[Literal["digest", "both"]], Iterable[Record]], specs: Sequence[RuleSpec]
) -> Iterator[Alert | Metric | Event]:
    """Yield the rules' alerts, metrics and `coverage` events.

    `read` returns the run's records, either with digests only or with both digests and whole steps.
    """
    pipeline = Pipeline.of(specs)
    digest = None
    for item in _for_rules(read("both" if pipeline.needs_whole_steps else "digest")):
        if isinstance(item, Step) and item.digest and pipeline.needs_whole_steps:
            digest = item  # its whole step comes next
            continue
        is_its_step = (
            digest
            and isinstance(item, Step)
            and (item.step, item.role) == (digest.step, digest.role)
        )
        yield from pipeline.feed(item, digest if is_its_step else None)
        digest = None


def _for_rules(records: Iterable[Record]) -> Iterator[Step | Event]:
    """The steps and events, and an `end` if the run never got its own."""
    assembler = Assembler()
    last: Step | Event | None = None
    for record in records:
        item = assembler.feed(record)
        if isinstance(item, Step) or (isinstance(item, Event) and item.kind != "coverage"):
            last = item
            yield item
    has_ended = isinstance(last, Event) and last.kind == "end"
    if last is not None and not has_ended:
        yield Event(kind="end", time=last.time, attempt=last.attempt)


def stored_specs(stored: Iterable[dict[str, Any]]) -> list[RuleSpec]:
    """The rules that a run was started with. Raises if a rule's file has changed since then."""
    specs = []
    for entry in stored:
        path, source = registry.read_source(entry["path"]) if entry["path"] else ("", "")
        if registry.digest(source) != entry["sha256"]:
            raise Error(
                f"{path} has changed since the run; to use it as it is now, give it with --rule"
            )
        specs.append(RuleSpec(entry["name"], entry["parameters"], path, source))
    return specs
