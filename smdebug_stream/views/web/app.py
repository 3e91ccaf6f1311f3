"""The read-only web server behind `smdebug-stream ui`: its access check, routes and static files.

Requests are routed by the last part of their path alone, so it works behind any proxy's prefix.
"""

from __future__ import annotations

import contextlib
import functools
import hmac
import ipaddress
import json
import threading
import time
from collections.abc import Callable, Collection, Sequence
from importlib.resources import files
from urllib.parse import quote, urlsplit

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...errors import Error
from ...events.records import plain
from ...store.inspection import fingerprint
from .. import cards
from ..charts import figures
from ..console import printable
from . import api
from .api import Answer, NothingToShow, Query
from .comparison import Comparisons
from .run_finder import RunFinder
from .watched_run import WatchedRun

MAX_WATCHED = 8
MAX_CACHED_CHARTS = 16
SCRIPTS = ("elements", "address", "panels", "run_views", "map_views", "list_views", "main")
"""The files in `page/` that are joined into page.js, in this order."""
HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; connect-src 'self';"
    " style-src 'self' 'unsafe-inline'; img-src data: blob:; base-uri 'none'; form-action 'none'",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}
ENDPOINTS: dict[str, Callable[[WatchedRun, Query], Answer]] = {
    "status": api.status,
    "account": api.account,
    "incident": api.incident,
    "layers": api.layers,
    "tensor": api.tensor,
    "quantity": api.quantity,
    "ranks": api.ranks,
}


def make_app(places: Sequence[str], token: str, hosts: Collection[str] = ()) -> Starlette:
    site = _Routes(RunFinder(places), token)
    threading.Thread(target=site.read_ahead, daemon=True).start()
    layers = [
        Middleware(AccessCheck, token=token, hosts=hosts),
        Middleware(GZipMiddleware, compresslevel=1),
    ]
    return Starlette(routes=[Route("/{path:path}", site.respond)], middleware=layers)


class AccessCheck:
    """Middleware that refuses requests without the token, or for another host name.

    The token stays in the URL, because a cookie would go to every other server on localhost too.
    """

    def __init__(self, app: ASGIApp, token: str, hosts: Collection[str]) -> None:
        self._app = app
        self._token = token.encode()
        self._hosts = {"localhost", *(host.lower() for host in hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        request = HTTPConnection(scope)
        given = request.query_params.get("token", "").encode(errors="replace")
        app = self._app
        if not self._is_our_name(request.headers.get("host", "")):
            text = "This server was not started for that host name. Give it --allow-host NAME."
            app = PlainTextResponse(text, 403)
        elif not hmac.compare_digest(given, self._token):
            text = "Open the whole address that `smdebug-stream ui` printed, with its token."
            app = PlainTextResponse(text, 403)
        await app(scope, receive, send_with_headers)

    def _is_our_name(self, header: str) -> bool:
        """Guard against DNS rebinding. That needs a name, so any IP address is allowed."""
        try:
            host = urlsplit(f"//{header}").hostname or ""
            return host in self._hosts or bool(ipaddress.ip_address(host))
        except ValueError:
            return False


class _Routes:
    """Answers every request, and keeps the most recently used runs open."""

    def __init__(self, finder: RunFinder, token: str) -> None:
        self._finder = finder
        self._token = token
        self._assets = _load_assets()
        self._comparisons = Comparisons()
        self._watched: dict[str, WatchedRun] = {}
        self._opening: dict[str, threading.Lock] = {}
        self._lock = threading.Lock()
        self._summaries: dict[str, tuple[str, Answer]] = {}
        """The cached status of each finished run, with the fingerprint of its files."""
        self._chart_at = functools.lru_cache(MAX_CACHED_CHARTS)(_chart_at)

    def read_ahead(self) -> None:
        """If there is only one run, read its charts while the browser is still starting."""
        with contextlib.suppress(NothingToShow, Error, OSError):  # a request reports it
            names = list(self._finder.runs())
            for chart in api.SERIES_OF_CHART if len(names) == 1 else ():
                api.chart(self._watch(names[0]), Query(chart=chart))

    def respond(self, request: Request) -> Response:
        name = request.url.path.rpartition("/")[2]
        if name == "":
            page = _page_file("index.html").replace("TOKEN", quote(self._token, safe=""))
            return Response(page, media_type="text/html", headers={"cache-control": "no-store"})
        if name in self._assets:
            content, kind = self._assets[name]
            headers = {"cache-control": "private, max-age=86400"}
            return Response(content, media_type=kind, headers=headers)
        try:
            query = msgspec.convert(dict(request.query_params), Query, strict=False)
            if name == "chart":
                watched = self._watch(query.run)
                return _as_json(self._chart_at(watched, watched.version, query))
            answer = self._answer(name, query)
        except (NothingToShow, Error, OSError, msgspec.ValidationError) as error:
            answer = {"problem": cards.sentence(printable(str(error)))}
        if answer is None:
            return PlainTextResponse("There is no such page.", 404)
        return _as_json(_encoded(answer))

    def _answer(self, name: str, query: Query) -> Answer | None:
        if name == "runs":
            return {"runs": list(self._finder.runs())}
        if name == "summary":
            return self._summary(query.run)
        if name in ENDPOINTS:
            return ENDPOINTS[name](self._watch(query.run), query)
        of_two = {"difference": self._comparisons.difference, "overlay": self._comparisons.chart}
        if name in of_two:
            return of_two[name](self._watch(query.run), self._watch(query.other), query)
        return None

    def _location_of(self, name: str) -> str:
        location = self._finder.location_of(name)
        if location is None:
            raise NothingToShow(f"There is no run called {name!r:.200} here.")
        return location

    def _watch(self, name: str) -> WatchedRun:
        location = self._location_of(name)
        asked_at = time.monotonic()  # requests that wait here together share one look at the files
        with self._opening.setdefault(location, threading.Lock()):
            watched = self._watched.get(location)
            if watched is None or watched.is_outdated(asked_at):
                watched = WatchedRun(location)
            with self._lock:
                self._watched.pop(location, None)
                self._watched[location] = watched
                if len(self._watched) > MAX_WATCHED:
                    del self._watched[next(iter(self._watched))]
        return watched

    def _summary(self, name: str) -> Answer:
        """A run's status for the list of runs, without keeping it open or subscribing to it."""
        location = self._location_of(name)
        if location in self._watched:
            return api.status(self._watch(name), Query())
        current = fingerprint(location)
        known, summary = self._summaries.get(location, ("", {}))
        if current != known:
            summary = api.status(WatchedRun(location, follow=False), Query())
            if summary["state"] == "finished":
                self._summaries[location] = current, summary
        return summary


def _load_assets() -> dict[str, tuple[bytes, str]]:
    """The content and media type of each static file, by the name that it is served under."""
    scripts = [figures.chart_script(), *(_page_file(f"{name}.js") for name in SCRIPTS)]
    return {
        "plotly.js": (figures.plotly_script().encode(), "text/javascript"),
        "page.js": ("\n".join(scripts).encode(), "text/javascript"),
        "page.css": (_page_file("page.css").encode(), "text/css"),
    }


def _page_file(name: str) -> str:
    return files(__package__).joinpath("page").joinpath(name).read_text("utf-8")


def _chart_at(watched: WatchedRun, version: int, query: Query) -> str:
    """A chart as JSON. `version` is for the cache, which all pages that follow a run share."""
    return _encoded(api.chart(watched, query))


def _encoded(answer: Answer) -> str:
    return json.dumps(plain(answer))


def _as_json(text: str) -> Response:
    return Response(text, media_type="application/json", headers={"cache-control": "no-store"})
