"""Loads the Jinja2 templates from which the page and the report get all their HTML.

Every value that a template prints is escaped and shortened, with its control characters spelt out.
So users' text, such as a layer's name, needs no other treatment on its way there.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import jinja2

from ..events.one_line import on_one_line
from . import wording
from .console import printable

FOLDER = Path(__file__).parent
MAX_CHARACTERS = 6000


def _as_text(value: Any) -> Any:
    is_markup = hasattr(value, "__html__")
    return value if is_markup else printable(str(value)[:MAX_CHARACTERS])


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(FOLDER),
    auto_reload=False,
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(
    counted=wording.count,
    one_line=on_one_line,
    split_at_backticks=re.compile("`([^`]+)`").split,
    zip=zip,
)


def load(path: str) -> jinja2.Template:
    """The template at `path`, which is relative to this package."""
    return _ENVIRONMENT.get_template(path)
