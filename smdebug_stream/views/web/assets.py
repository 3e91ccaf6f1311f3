"""The page's scripts and styles. They are compressed once, as the server starts."""

from __future__ import annotations

import gzip
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response

from ..export import report

SCRIPTS = ("elements", "address", "panels", "run_views", "map_views", "list_views", "main")


class Asset:
    def __init__(self, text: str, kind: str) -> None:
        self._plain = text.encode()
        self._compressed = gzip.compress(self._plain, compresslevel=1)
        self._kind = kind

    def response_to(self, request: Request) -> Response:
        headers = {"cache-control": "private, max-age=86400"}
        if "gzip" not in request.headers.get("accept-encoding", ""):
            return Response(self._plain, media_type=self._kind, headers=headers)
        headers |= {"content-encoding": "gzip", "vary": "accept-encoding"}
        return Response(self._compressed, media_type=self._kind, headers=headers)


def load() -> dict[str, Asset]:
    """By the name under which each is served."""
    scripts = [report.chart_script(), *(own_file(f"{name}.js") for name in SCRIPTS)]
    return {
        "plotly.js": Asset(report.plotly_script(), "text/javascript"),
        "page.js": Asset("\n".join(scripts), "text/javascript"),
        "page.css": Asset(own_file("page.css"), "text/css"),
    }


def own_file(name: str) -> str:
    return files(__package__).joinpath("page").joinpath(name).read_text("utf-8")
