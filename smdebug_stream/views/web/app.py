"""The server's routes. They go by a path's last part alone, so any prefix of a proxy's works."""

from __future__ import annotations

import contextlib
import functools
import json
import threading
import time
from collections.abc import Callable, Collection, Sequence
from urllib.parse import quote

import msgspec
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ...errors import Error
from ...events.records import plain
from ...store.inspection import fingerprint
from ..analysis import cards
from ..console import printable
from . import assets, map_views, run_views
from .comparison import Comparisons
from .finding import Finder
from .guard import Guard
from .questions import Question, Unanswerable
from .run_views import Answer
from .watched import Watched

MAX_WATCHED = 8
CHARTS_KEPT = 16
OF_ONE_RUN: dict[str, Callable[[Watched, Question], Answer]] = {
    "status": run_views.status,
    "account": run_views.account,
    "incident": run_views.incident,
    "layers": map_views.layers,
    "tensor": map_views.tensor,
    "quantity": map_views.quantity,
    "ranks": map_views.ranks,
}


def make_app(places: Sequence[str], token: str, hosts: Collection[str] = ()) -> Starlette:
    site = _Routes(Finder(places), token)
    threading.Thread(target=site.read_ahead, daemon=True).start()
    layers = [
        Middleware(Guard, token=token, hosts=hosts),
        Middleware(GZipMiddleware, compresslevel=1),
    ]
    return Starlette(routes=[Route("/{path:path}", site.respond)], middleware=layers)


class _Routes:
    def __init__(self, finder: Finder, token: str) -> None:
        self._finder = finder
        self._token = token
        self._assets = assets.load()
        self._comparisons = Comparisons()
        self._watched: dict[str, Watched] = {}
        self._opening: dict[str, threading.Lock] = {}
        self._lock = threading.Lock()
        self._summaries: dict[str, tuple[str, Answer]] = {}
        """Of finished runs, each with the fingerprint of its files."""
        self._chart_at = functools.lru_cache(CHARTS_KEPT)(_chart_at)

    def read_ahead(self) -> None:
        """If there is one run, its charts are read while the browser is still being opened."""
        with contextlib.suppress(Unanswerable, Error, OSError):  # a page that asks is told
            names = list(self._finder.runs())
            for chart in run_views.TRACK_OF if len(names) == 1 else ():
                run_views.chart(self._watch(names[0]), Question(chart=chart))

    def respond(self, request: Request) -> Response:
        name = request.url.path.rpartition("/")[2]
        if name == "":
            page = assets.own_file("index.html").replace("TOKEN", quote(self._token, safe=""))
            return Response(page, media_type="text/html", headers={"cache-control": "no-store"})
        if name in self._assets:
            return self._assets[name].response_to(request)
        try:
            asked = msgspec.convert(dict(request.query_params), Question, strict=False)
            if name == "chart":
                watched = self._watch(asked.run)
                return _as_json(self._chart_at(watched, watched.version, asked))
            answer = self._answer(name, asked)
        except (Unanswerable, Error, OSError, msgspec.ValidationError) as error:
            answer = {"problem": cards.sentence(printable(str(error)))}
        if answer is None:
            return PlainTextResponse("There is no such page.", 404)
        return _as_json(_encoded(answer))

    def _answer(self, name: str, asked: Question) -> Answer | None:
        if name == "runs":
            return {"runs": list(self._finder.runs())}
        if name == "summary":
            return self._summary(asked.run)
        if name in OF_ONE_RUN:
            return OF_ONE_RUN[name](self._watch(asked.run), asked)
        of_two = {"difference": self._comparisons.difference, "overlay": self._comparisons.chart}
        if name in of_two:
            return of_two[name](self._watch(asked.run), self._watch(asked.other), asked)
        return None

    def _location_of(self, name: str) -> str:
        location = self._finder.location_of(name)
        if location is None:
            raise Unanswerable(f"There is no run called {name!r:.200} here.")
        return location

    def _watch(self, name: str) -> Watched:
        location = self._location_of(name)
        asked_at = time.monotonic()  # requests that wait here together share one look at the files
        with self._opening.setdefault(location, threading.Lock()):
            watched = self._watched.get(location)
            if watched is None or watched.is_outdated(asked_at):
                watched = Watched(location)
            with self._lock:
                self._watched.pop(location, None)
                self._watched[location] = watched
                if len(self._watched) > MAX_WATCHED:
                    del self._watched[next(iter(self._watched))]
        return watched

    def _summary(self, name: str) -> Answer:
        """For the list, which must not hold every run in memory, or subscribe to each."""
        location = self._location_of(name)
        if location in self._watched:
            return run_views.status(self._watch(name), Question())
        files = fingerprint(location)
        known_files, summary = self._summaries.get(location, ("", {}))
        if files != known_files:
            summary = run_views.status(Watched(location, keeps_up=False), Question())
            if summary["state"] == "finished":
                self._summaries[location] = files, summary
        return summary


def _chart_at(watched: Watched, version: int, asked: Question) -> str:
    """All pages that follow a run ask for the same charts at each version."""
    return _encoded(run_views.chart(watched, asked))


def _encoded(answer: Answer) -> str:
    return json.dumps(plain(answer))


def _as_json(text: str) -> Response:
    return Response(text, media_type="application/json", headers={"cache-control": "no-store"})
