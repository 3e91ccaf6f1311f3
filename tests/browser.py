"""The live page's server, and a real Chromium that notes every error and request."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright
from support import started, wait_until

QUIET = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def serving(*arguments, listen="127.0.0.1:0"):
    """The server's process, with its `address`."""
    with started(["smdebug-stream", "ui", *arguments, "--listen", listen]) as server:
        wait_until(lambda: "\n" in server.log())
        server.address = server.log().splitlines()[0]
        yield server
        assert "Traceback" not in server.log(), server.log()


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@contextlib.contextmanager
def tab(browser, address, **options):
    """It must end with no error in its console, and with no request to another server."""
    page = browser.new_page(**options)
    page.set_default_timeout(60_000)
    page.problems, requests = [], []
    page.on("console", lambda line: line.type == "error" and page.problems.append(line.text))
    page.on("pageerror", lambda error: page.problems.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)
    yield page
    assert page.problems == []
    own = "/".join(address.split("/")[:3])
    assert [url for url in requests if not url.startswith((own, "data:", "blob:"))] == []
    page.close()


def settle(page):
    """Wait until the view that the address names is shown whole, and not the one before it."""
    page.wait_for_function(
        """() => shown?.view.panels?.every(
            (panel) => panel.shownFor && panel.shownPlace === location.hash && !panel.isBusy)"""
    )


def drawn(page, title):
    """The traces of the chart under this title, with their numbers, once they are up to date."""
    settle(page)
    card = page.locator("section.card", has=page.locator("h2", has_text=title)) if title else page
    return card.locator(".js-plotly-plot").first.evaluate(
        """(plot) => plot._fullData.map((trace) => ({
            name: trace.name, x: Array.from(trace.x ?? []), y: Array.from(trace.y ?? []) }))"""
    )
