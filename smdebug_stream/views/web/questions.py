"""What a page may ask for in its address, as types. msgspec checks them."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ...events.field_types import Count, Name

_Text = Annotated[str, Meta(max_length=20_000)]

Chart = Literal["loss", "norm", "rate", "throughput", "phases"]


class Question(Struct, frozen=True, kw_only=True, rename={"first": "from", "last": "to"}):
    run: _Text = ""
    attempt: Count | None = None
    first: Count | None = None
    last: Count | None = None
    chart: Chart = "loss"
    incident: Name = ""

    collection: Name = ""
    statistic: Literal["l2", "abs_mean", "mean", "std", "min", "max", "zeros"] = "l2"
    colours: Literal["", "change", "size"] = ""
    toggled: _Text = ""
    """Paths in the model's tree, a line each."""
    tensor: Name = ""
    ranks: Literal["", "band"] = ""

    quantity: Name = "work"
    search: Name = ""
    page: Count = 0

    other: _Text = ""
    tolerance: Annotated[float, Meta(ge=0, le=1e6)] | None = None


class Unanswerable(Exception):
    """The page shows its text."""
