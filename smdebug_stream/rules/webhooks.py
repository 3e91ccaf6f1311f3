"""Formats an alert for Slack, Discord or Teams, and posts it to a webhook.

An alert holds names that the user chose. Every format escapes them, so that they mention nobody and
are not read as markup. A message that is too long for the service is truncated.
"""

from __future__ import annotations

import base64
import html
import json
import re
import string
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit, urlunsplit

from .. import __version__
from ..errors import Error

FORMATS = ("slack", "discord", "teams")

SLACK_CHARACTERS = 40_000
DISCORD_CHARACTERS = 2000
TEAMS_BYTES = 28_000
"""Teams limits the whole body, and the others only the text."""
MAX_RESPONSE_BYTES = 4096

_HOST = re.compile(r"[\w.-]+(:\d*)?|\[[0-9A-Fa-f:.]+\](:\d*)?", re.ASCII)
_DISCORD_PATH = re.compile(r"(/api(?:/v\d+)?/webhooks/\d+/[^/]+)(?:/slack)?/?")
_CONNECTOR_PATH = re.compile(r"/webhook(?:b2)?/[^/]+/IncomingWebhook/.+")
_WORKFLOW_PATH = re.compile(r".*/workflows/[^/]+/triggers/manual/paths/invoke/?")
"""Teams has two kinds of webhook: Workflows, and the older connectors."""
_CONNECTOR_FAILURE = re.compile(rb"Microsoft Teams endpoint returned HTTP error \d+")
"""A connector answers 200 whatever happens, and tells of a failure in these words."""
_NO_LINK_PREVIEWS = 1 << 2
_ZERO_WIDTH_SPACE = "\u200b"
_HEADERS = {
    "Content-Type": "application/json",
    "User-Agent": f"smdebug-stream/{__version__}",  # Discord answers 403 to urllib's own
}

Body = dict[str, Any]


class Redirected(OSError):
    """The server answered with a redirect, which is neither followed nor retried."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Stops urllib from following redirects.

    It would follow with a GET that has no body, and we would take that 200 for a delivery.
    """

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def split_url(url: str) -> tuple[str, dict[str, str]]:
    """The URL as it is sent, and the header for its `user:password@`, if it has that.

    Raises `Error` for one that can't be sent. It never quotes the URL, which is a secret.
    """
    url = url.strip()
    if not url.lower().startswith(("http://", "https://")):
        raise Error("must be an http:// or https:// address")
    if not url.isprintable():
        raise Error("has a line break or an invisible character in it")
    try:
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        name, colon, port = host.partition(":")
        host = name.encode("idna").decode() + colon + port
        if parts.port == 0 or not _HOST.fullmatch(host):
            raise ValueError
    except ValueError:
        hint = "in a password, write / as %2F, ? as %3F, # as %23, and [ ] as %5B %5D"
        raise Error(f"has no valid host and port; {hint}") from None
    path, query = (quote(each, safe=string.punctuation) for each in (parts.path, parts.query))
    headers = {}
    if login:
        pair = unquote_to_bytes(login if ":" in login else f"{login}:")
        headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    return urlunsplit((parts.scheme, host, path, query, "")), headers


def format_of(url: str) -> str:
    """Tell the service from the URL's path alone, which also works behind a proxy."""
    path = urlsplit(url).path
    if _DISCORD_PATH.fullmatch(path):
        return "discord"
    if _CONNECTOR_PATH.fullmatch(path) or _WORKFLOW_PATH.fullmatch(path):
        return "teams"
    return "slack"


def post(url: str, format: str, text: str, details: Body, timeout: float) -> None:
    """Post one message, and raise `OSError` unless it was delivered.

    `details` are fields for a program to read. With no `format`, the URL decides.
    """
    url, login = split_url(url)
    format = format or format_of(url)
    if format == "discord":
        url = _with_discord_wait(url)
        body = _truncated(_for_discord, text, _fits_discord)
    elif format == "teams":
        body = _truncated(_for_teams, text, _fits_teams)
        if _WORKFLOW_PATH.fullmatch(urlsplit(url).path):  # a flow may be the user's own program
            whole = _for_slack(text) | details | body
            body = whole if _fits_teams(whole) else body
    else:
        body = _truncated(_for_slack, text, _fits_slack) | details
    with _send(url, body, _HEADERS | login, timeout) as answer:
        said = answer.read(MAX_RESPONSE_BYTES) if format == "teams" else b""
    if failure := _CONNECTOR_FAILURE.search(said):
        raise OSError(failure[0].decode())


def _send(url: str, body: Body, headers: dict[str, str], timeout: float) -> Any:
    """Post JSON, and return the open response."""
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        return urllib.request.build_opener(_NoRedirects).open(request, timeout=timeout)
    except urllib.error.HTTPError as error:
        error.close()
        if 300 <= error.code < 400:  # where it leads is as secret as the URL
            advice = "which is not followed; give the address that it leads to"
            raise Redirected(f"HTTP {error.code} is a redirect, {advice}") from None
        raise


def _truncated(make: Callable[[str], Body], text: str, fits: Callable[[Body], bool]) -> Body:
    """Shorten the text until its body fits. It is cut before escaping, so no escape is split."""
    body = make(text)
    while not fits(body):
        text = text[: len(text) * 9 // 10]
        body = make(text + "…")
    return body


def _for_slack(text: str) -> Body:
    return {"text": html.escape(text, quote=False), "mrkdwn": False}


def _fits_slack(body: Body) -> bool:
    return len(body["text"]) <= SLACK_CHARACTERS


def _for_discord(text: str) -> Body:
    """Wrap the text in a code block, where nothing is markup, and keep backticks from ending it."""
    inert = text.replace("`", "`" + _ZERO_WIDTH_SPACE)
    return {
        "content": f"```\n{inert}\n```",
        "allowed_mentions": {"parse": []},
        "flags": _NO_LINK_PREVIEWS,
    }


def _fits_discord(body: Body) -> bool:
    """Whether the text fits, counted in UTF-16 as Discord does."""
    return len(body["content"].encode("utf-16-le", "replace")) <= 2 * DISCORD_CHARACTERS


def _with_discord_wait(url: str) -> str:
    """Add `wait=true` to the URL, without which Discord gives no error for a dropped message.

    A trailing /slack is removed: there Discord takes Slack's format, which can't forbid mentions.
    """
    parts = urlsplit(url)
    known = _DISCORD_PATH.fullmatch(parts.path)
    others = [pair for pair in parts.query.split("&") if pair and not pair.startswith("wait=")]
    query = "&".join([*others, "wait=true"])
    return parts._replace(path=known[1] if known else parts.path, query=query).geturl()


def _for_teams(text: str) -> Body:
    """An Adaptive Card. A `TextRun` has no Markdown, unlike a `TextBlock`, but it has {{DATE}}."""
    lines = text.replace("{", "{" + _ZERO_WIDTH_SPACE).splitlines()
    runs = [{"type": "TextRun", "text": line} for line in lines if line]
    card = {
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [{"type": "RichTextBlock", "inlines": [run]} for run in runs],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}


def _fits_teams(body: Body) -> bool:
    return len(json.dumps(body)) <= TEAMS_BYTES
