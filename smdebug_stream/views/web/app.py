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
import zlib
from collections.abc import Callable, Collection, Sequence
from urllib.parse import urlencode, urlsplit

from plotly.offline import get_plotlyjs
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...errors import Error
from ...events.records import json_safe
from ...store.inspection import fingerprint
from .. import templates
from ..charts.run_charts import OVERVIEW
from ..console import printable
from ..wording import sentence
from . import api
from .api import Answer, NothingToShow, Query
from .comparison import Comparisons
from .run_finder import RunFinder
from .watched_run import WatchedRun

MAX_WATCHED = 8
MAX_CACHED_CHARTS = 16
SCRIPTS = ("charts/charts.js", "web/page/address.js", "web/page/panels.js", "web/page/main.js")
"""The files that are joined into page.js, in this order."""
HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; connect-src 'self';"
    " style-src 'self' 'unsafe-inline'; img-src data: blob:; base-uri 'none'; form-action 'none'",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}
ENDPOINTS: dict[str, Callable[[WatchedRun, Query], Answer]] = {
    "status": api.status,
    "time": api.time_and_checks,
    "incident": api.incident,
    "culprit": api.culprit,
    "layers": api.layers,
    "tensor": api.tensor,
    "ranks": api.ranks,
    "quantity": api.quantity,
    "metric": api.metric,
    "experts": api.experts,
}
_SHOWN_AS_PROBLEMS = Error, OSError
_NO_RUN = "There is no run here yet. One shows as soon as `smdebug-stream run` begins it."
_NO_OTHER_RUN = "There is no other run. Give `smdebug-stream ui` a second one, or a folder of runs."
_CHOOSE_A_RUN = (
    "Choose a second run. Their curves are overlaid, and the first difference is marked."
)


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
        self._assets = {
            "plotly.js": (get_plotlyjs(), "text/javascript"),
            "page.js": ("\n".join(map(_read, SCRIPTS)), "text/javascript"),
            "style.css": (_read("style.css"), "text/css"),
        }
        # A browser keeps the assets, and the token outlives an upgrade.
        version = zlib.crc32("".join(text for text, _ in self._assets.values()).encode())
        self._index = templates.load("web/page/index.html").render(
            key=urlencode({"token": token, "version": version}),
            overview=OVERVIEW,
            metrics=api.METRICS_SHOWN,
        )
        self._comparisons = Comparisons()
        self._watched: dict[tuple[str, str], WatchedRun] = {}
        """By location and role. The main role is the empty one."""
        self._opening: dict[tuple[str, str], threading.Lock] = {}
        self._lock = threading.Lock()
        self._summaries: dict[str, tuple[str, Answer]] = {}
        """The cached status of each finished run, with the fingerprint of its files."""
        self._chart_at = functools.lru_cache(MAX_CACHED_CHARTS)(_chart_at)

    def read_ahead(self) -> None:
        """If there is only one run, read its charts while the browser is still starting."""
        with contextlib.suppress(*_SHOWN_AS_PROBLEMS):  # a request reports it
            names = list(self._finder.runs())
            for chart in OVERVIEW if len(names) == 1 else ():
                api.chart(self._watch(names[0]), api.parse({"chart": chart})[0])

    def respond(self, request: Request) -> Response:
        name = request.url.path.rpartition("/")[2]
        if name == "":
            return _uncached(self._index, "text/html")
        if name in self._assets:
            content, kind = self._assets[name]
            headers = {"cache-control": "private, max-age=86400"}
            return Response(content, media_type=kind, headers=headers)
        query, ignored = api.parse(request.query_params)
        try:
            if name == "chart":
                watched = self._watch(query.run, query.role)
                return _uncached(self._chart_at(watched, watched.version, query))
            answer = self._answer(name, query)
        except _SHOWN_AS_PROBLEMS as error:
            return _uncached(json.dumps(_problem(error)))
        if answer is None:
            return PlainTextResponse("There is no such page.", 404)
        return _uncached(_encoded(name, answer | {"ignored": ignored}, query))

    def _answer(self, name: str, query: Query) -> Answer | None:
        if name == "runs":
            runs = list(self._finder.runs())
            return {"runs": runs, "message": "" if runs else _NO_RUN}
        if name == "others":
            others = {run: run for run in self._finder.runs() if run != query.run}
            message = "" if query.other else _CHOOSE_A_RUN if others else _NO_OTHER_RUN
            return {"choices": {"": "choose a run…"} | others, "message": message}
        if name == "summary":
            try:
                return self._summary(query.run)
            except _SHOWN_AS_PROBLEMS as error:  # the run still gets its row in the list
                return _problem(error)
        if name in ENDPOINTS:
            return ENDPOINTS[name](self._watch(query.run, query.role), query)
        of_two = {"difference": self._comparisons.difference, "overlay": self._comparisons.chart}
        if name in of_two:
            one, other = (self._watch(run, query.role) for run in (query.run, query.other))
            return of_two[name](one, other, query)
        return None

    def _location_of(self, name: str) -> str:
        location = self._finder.location_of(name)
        if location is None:
            raise NothingToShow(f"There is no run called {name!r:.200} here.")
        return location

    def _watch(self, name: str, role: str = "") -> WatchedRun:
        """The run with the steps of `role`, or of its main role if it has no such role."""
        location = self._location_of(name)
        main = self._open(location, "")
        return self._open(location, role) if role in main.now().roles[1:] else main

    def _open(self, location: str, role: str) -> WatchedRun:
        key = location, role
        asked_at = time.monotonic()  # requests that wait here together share one look at the files
        with self._opening.setdefault(key, threading.Lock()):
            watched = self._watched.get(key)
            if watched is None or watched.is_outdated(asked_at):
                watched = WatchedRun(location, role)
            with self._lock:
                self._watched.pop(key, None)
                self._watched[key] = watched
                if len(self._watched) > MAX_WATCHED:
                    del self._watched[next(iter(self._watched))]
        return watched

    def _summary(self, name: str) -> Answer:
        """A run's status for the list of runs, without keeping it open or subscribing to it."""
        location = self._location_of(name)
        if (location, "") in self._watched:
            return api.status(self._watch(name), Query())
        current = fingerprint(location)
        known, summary = self._summaries.get(location, ("", {}))
        if current != known:
            summary = api.status(WatchedRun(location, follow=False), Query())
            if summary["state"] == "finished":
                self._summaries[location] = current, summary
        return summary


def _read(path: str) -> str:
    return (templates.FOLDER / path).read_text("utf-8")


def _problem(error: Exception) -> Answer:
    return {"problem": sentence(printable(str(error)))}


def _chart_at(watched: WatchedRun, version: int, query: Query) -> str:
    """A chart as JSON. `version` is for the cache, which all pages that follow a run share."""
    return _encoded("chart", api.chart(watched, query), query)


def _encoded(endpoint: str, answer: Answer, query: Query) -> str:
    """An answer as JSON, with the HTML that the endpoint's macro makes of it."""
    macro = getattr(templates.load("web/page/parts.html").module, endpoint)
    return json.dumps(json_safe(answer) | {"html": macro(answer, query)})


def _uncached(text: str, media_type: str = "application/json") -> Response:
    return Response(text, media_type=media_type, headers={"cache-control": "no-store"})
