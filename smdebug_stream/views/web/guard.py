"""Lets through only requests that have the token, and that name this server as their host."""

from __future__ import annotations

import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; connect-src 'self';"
    " style-src 'self' 'unsafe-inline'; img-src data: blob:; base-uri 'none'; form-action 'none'",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


class Guard:
    """The token stays in the address. A cookie would go to every other server on localhost too."""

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
        """Another site can point a name of its own at this server, but not a number."""
        try:
            host = urlsplit(f"//{header}").hostname or ""
            return host in self._hosts or bool(ipaddress.ip_address(host))
        except ValueError:
            return False
