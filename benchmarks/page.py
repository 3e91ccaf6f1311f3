"""The live page in Chromium, on a long run and on a wide one, and what open pages cost the bus."""

from __future__ import annotations

import contextlib
import json
import shutil
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

from .common import COMMAND, Row, cpu_seconds, family, peak_megabytes, served, started
from .simulation import COLLECTIONS, Ranks

SMALL = {"weights": 7, "inputs": 1, "outputs": 7, "losses": 1, "local_gradients": 7, "gradients": 7}
RUNS = {
    "100,000 steps of 2 ranks": (2, 100_000, SMALL),
    "45 steps of 1,024 ranks": (1024, 45, COLLECTIONS),
}
ALL_DRAWN = """(hash) => location.hash === hash && shown?.view.panels.every(
    (panel) => panel.shownFor && !panel.isBusy && panel.shownPlace === hash)"""
VERDICT_SHOWN = "document.querySelector('section.verdict') !== null"
CHARTS = "loss", "norm", "rate", "throughput", "phases"
LIVE_RANKS, LIVE_RATE, LIVE_SECONDS, PAGES = 64, 5, 15, 10


def measure(folder: Path) -> Iterator[Row]:
    for number, (name, (world, steps, collections)) in enumerate(RUNS.items()):
        out = folder / str(number)
        with _bus(out, world, collections) as (_, ranks):
            for step in range(steps):
                ranks.step(step, 1.0)
                ranks.wait_until_stored(step - 2000 // world)
        yield browse(out, name, steps)
    yield _beside_a_bus(folder / "live")


def browse(out: Path, name: str, steps: int) -> Row:
    seconds = {}
    with _server(out) as (server, address), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(bypass_csp=True)
        for view in ("run", "layers", "ranks"):
            whole = f"#view={view}&run={out.name}"
            for hash in (whole, f"{whole}&from={steps // 4}&to={steps // 2}"):
                began = time.monotonic()
                page.goto(address + hash)
                if not seconds:
                    page.wait_for_function(VERDICT_SHOWN, polling=20)
                    verdict = time.monotonic() - began
                page.wait_for_function(ALL_DRAWN, arg=hash, polling=20)
                seconds[view, hash != whole] = time.monotonic() - began
        megabytes = peak_megabytes(server.pid)
    zoom = max(value for (_, is_zoom), value in seconds.items() if is_zoom)
    first = seconds["run", False]
    return Row(
        f"The page of {name}",
        f"verdict {verdict:.1f} s, all charts {first:.1f} s; zoom {zoom:.1f} s; {megabytes} MB",
        f"opening layers {seconds['layers', False]:.1f} s, ranks {seconds['ranks', False]:.1f} s",
    )


def _beside_a_bus(out: Path) -> Row:
    """Ten browsers would fill two cores, so each page is a thread that asks what a page asks."""
    used: dict[int, list[float]] = {0: [], PAGES: []}
    delays: list[float] = []
    sent: dict[int, float] = {}
    with _bus(out, LIVE_RANKS, COLLECTIONS) as (bus, ranks):
        for pages in (0, 0, PAGES, 0, PAGES):
            with _server(out) as (_, address), _pages(address, out.name, pages, sent, delays):
                began, before = time.monotonic(), cpu_seconds(family(bus))
                for number in range(LIVE_SECONDS * LIVE_RATE):
                    ranks.wait_until(began + number / LIVE_RATE)
                    step = len(sent)
                    sent[step] = time.monotonic()
                    ranks.step(step, 1 / LIVE_RATE)
                used[pages].append((cpu_seconds(family(bus)) - before) / LIVE_SECONDS)
    alone, watched = (sum(cores[-2:]) / 2 for cores in used.values())
    delays.sort()
    median, worst = delays[len(delays) // 2], delays[len(delays) * 95 // 100]
    return Row(
        f"The bus of {LIVE_RANKS} ranks at {LIVE_RATE} steps a second, with ten pages open",
        f"{watched:.2f} cores; a page has a step after {median:.2f} s, p95 {worst:.2f} s",
        f"with none {alone:.2f} cores",
    )


@contextlib.contextmanager
def _bus(out: Path, world: int, collections: Mapping[str, int]) -> Iterator[tuple[Any, Ranks]]:
    with served(out) as (bus, link):
        ranks = Ranks(link, world, collections).join()
        yield bus, ranks
        ranks.close()


@contextlib.contextmanager
def _server(out: Path) -> Iterator[tuple[Any, str]]:
    log = out.with_suffix(".address")
    with started([*COMMAND, "ui", out, "--listen", "127.0.0.1:0"], log) as server:
        while not log.read_text().endswith("\n"):
            time.sleep(0.05)
        yield server, log.read_text().strip()


@contextlib.contextmanager
def _pages(
    address: str, run: str, count: int, sent: dict[int, float], delays: list[float]
) -> Iterator[None]:
    closed = threading.Event()

    def ask(what: str, more: str = "") -> Any:
        url = f"{address.replace('/?', f'/{what}?')}&run={run}{more}"
        with urllib.request.urlopen(url, timeout=30) as answer:
            return json.load(answer)

    def keep_up() -> None:
        shown, first_new = None, len(sent)  # earlier steps were sent before this page was open
        while not closed.wait(0.3):
            last = ask("status")["span"]["last"]
            for chart in CHARTS if last != shown else ():
                ask("chart", f"&chart={chart}")
            arrived = range(max(1 + (shown or last), first_new), last + 1)
            delays.extend(time.monotonic() - sent[step] for step in arrived)
            shown = last

    threads = [threading.Thread(target=keep_up) for _ in range(count)]
    for thread in threads:
        thread.start()
    time.sleep(3 * bool(count))
    yield
    closed.set()
    for thread in threads:
        thread.join()
