"""The live page in Chromium, and its server."""

import gzip
import http.client
import json
import shutil
import urllib.parse

import pytest
from browser import chromium, drawn, serving, settle, tab
from made_runs import NETWORK, event, job, store
from playwright.sync_api import expect
from support import ROOT, THREADS, cli, started, torchrun

from smdebug_stream.testing import make_step

HOSTILE = "<img src=x onerror=window.broken=1>"
STEPS, SPIKE_AT = 1000, 617
expect.set_options(timeout=60_000)


def long_job(changed_from=STEPS):
    items = [event("join", rank, world=2, host=f"{HOSTILE}{rank}") for rank in range(2)]
    for step in range(STEPS):
        tensors = {
            "weights/body.0.w": [1.0 + step] * 2,
            f"outputs/body.{HOSTILE}": [1.0, 2.0 + (step >= changed_from)],
            "outputs/body.1": [3.0, 3.0],
            "outputs/head": [3.0, 3.0],
            "losses/loss": [1.0, 50.0 if step == SPIKE_AT else 1.0],
            "gradients/body.0.w": [3.0, 3.0],
            "gradients/head.w": [4.0, 4.0],
        }
        items.append(make_step(step, tensors, phases={"forward": [0.01, 0.012]}))
    return items + [event("exit", rank, how="finished") for rank in range(2)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    store(folder / "runs" / "long", long_job())
    store(folder / "runs" / "deep" / "changed", long_job(changed_from=40)[:70])
    store(folder / "runs" / "blind", job(names=NETWORK[:2]))
    store(folder / "runs" / "empty", [event("tick")] * 3)
    store(folder / "runs" / "damaged", job())
    max((folder / "runs" / "damaged" / "stats").iterdir()).unlink()
    shutil.copytree(ROOT / "tests" / "released" / "data" / "format1", folder / "runs" / "released")
    store(folder / "private", job())
    (folder / "runs" / "link").symlink_to(folder / "private")
    return folder / "runs"


@pytest.fixture(scope="module")
def address(runs):
    with serving(runs, "--allow-host", "Proxy.example") as server:
        yield server.address


@pytest.fixture(scope="module")
def browser():
    with chromium() as started_browser:
        yield started_browser


def test_a_live_job_is_followed_to_its_fault_and_the_page_outlives_its_server(browser, tmp_path):
    go, out = tmp_path / "go", tmp_path / "runs" / "a"
    out.parent.mkdir()
    line = torchrun("ddp.py", "--steps", 40, "--fault", "nan", 1, 30, "--wait", 20, go)
    with serving(out.parent) as server, tab(browser, server.address) as page:
        expect(page.locator("main")).to_contain_text("There is no run here yet")
        with started(["smdebug-stream", "run", "--out", out, "--", *line], THREADS) as run:
            page.click(".runs a")
            expect(page.locator("h1")).to_have_text("No incident so far, in 20 steps on 2 ranks")
            expect(page.locator("#where")).to_contain_text("running")
            go.touch()
            expect(page.locator("h1")).to_contain_text("began on rank 1, step 30")
            assert run.wait(120) == 0 and f"smdebug-stream ui {out}" in run.log()
        expect(page.locator("#where")).to_contain_text("finished")
        first, second, broken = drawn(page, "Loss")
        assert (second["name"], first["x"], broken["x"][0]) == ("rank 1", list(range(40)), 30)

        page.click("text=See the whole story")
        expect(page.locator("main")).to_contain_text("What followed")
        told = cli("explain", out).stdout.replace("`", "")
        assert all(line.strip() in told for line in page.inner_text("pre").splitlines())
        assert page.problems == []
        server.kill()
        expect(page.locator("#offline")).to_contain_text("can't be reached")
        expect(page.locator("h1")).to_contain_text("began on rank 1, step 30")
        page.goto("data:,")
        page.problems.clear()  # the browser's own lines on the refused connections


def test_the_list_tells_each_state_and_no_view_calls_a_blind_run_healthy(browser, address):
    with tab(browser, address) as page:
        expect(page.locator(".runs .finding")).to_have_count(6)
        found = dict(
            zip(
                *(page.locator(each).all_inner_texts() for each in (".runs a", ".finding")),
                strict=True,
            )
        )
        beginnings = {
            "blind": "Not seen",
            "damaged": "Damaged: stats/",
            "empty": "No training was seen",
            "long": "The loss spiked on rank 1",
            "released": "Non-finite values began on rank 1",
        }
        assert all(found[name].startswith(text) for name, text in beginnings.items()), found
        for name in ("blind", "damaged", "empty"):
            page.goto(f"{address}#run={name}")
            expect(page.locator("h1")).to_contain_text(beginnings[name])
            for key in "2345":
                page.keyboard.press(key)
                settle(page)
                assert "Loading" not in page.inner_text("main")
        page.goto(f"{address}#run=link")
        expect(page.locator("main")).to_contain_text("There is no run called 'link'")


def test_a_key_opens_its_view_though_the_browser_is_late_to_tell_of_the_address(browser, address):
    """A busy browser may send `hashchange` between a wait and the look that follows it."""
    hold_back = "addEventListener('hashchange', (e) => e.isTrusted && e.stopImmediatePropagation())"
    look = """dispatchEvent(new Event("hashchange")); document.querySelector("main").innerText"""
    with tab(browser, f"{address}#run=blind") as page:
        page.add_init_script(hold_back)
        page.reload()
        settle(page)
        page.keyboard.press("2")
        page.wait_for_function("() => shown.view.panels.every((panel) => panel.shownFor)")
        assert page.evaluate(look) == "No incident is known, but not everything was seen."


def test_keys_that_come_before_the_page_hears_of_its_new_address_all_count(browser, address):
    with tab(browser, f"{address}#run=long") as page:
        settle(page)
        page.evaluate(
            """[..."++4"].forEach((key) => document.body.dispatchEvent(
                new KeyboardEvent("keydown", { key, bubbles: true })))"""
        )
        assert page.url.endswith("#view=ranks&run=long&from=375&to=624")


def test_charts_are_drawn_though_their_script_failed_to_load_at_first(browser, address):
    with tab(browser, address.replace("/?", "/runs?")) as page:
        page.route("**/plotly.js*", lambda route: route.abort())
        with page.expect_response("**/chart?*"):
            page.goto(f"{address}#run=long")
        page.wait_for_function("() => shown.view.panels.every((panel) => !panel.isBusy)")
        page.unroute("**/plotly.js*")
        assert max(drawn(page, "Loss")[1]["y"]) == 50
        page.problems.clear()  # the browser's own lines on the failed requests


def test_open_pages_follow_when_another_run_is_put_in_a_folder(browser, tmp_path):
    def put_in_place(items):
        store(tmp_path / ".new", items)
        (tmp_path / "a").rename(tmp_path / ".old")
        (tmp_path / ".new").rename(tmp_path / "a")
        shutil.rmtree(tmp_path / ".old")

    store(tmp_path / "a", job(nan_in="outputs/a"))
    store(tmp_path / "b", job(nan_in="outputs/a"))
    with (
        serving(tmp_path) as server,
        tab(browser, server.address) as runs,
        tab(browser, f"{server.address}#run=a&view=incident") as story,
        tab(browser, f"{server.address}#run=b&view=compare&other=a") as compare,
    ):
        expect(runs.locator(".finding.critical")).to_have_count(2)
        expect(story.locator("main")).to_contain_text("What followed")
        expect(compare.locator("h1")).to_contain_text("The runs are the same")
        put_in_place(job(steps=12))
        expect(runs.locator(".finding.fine")).to_have_text("No fault found in 12 steps on 1 rank")
        expect(story.locator("main")).to_have_text("The run has no incident.", use_inner_text=True)
        expect(compare.locator("h1")).to_contain_text("The runs part at step 5")
        expect(compare.locator(".annotation-text").first).to_have_text("first difference")
        assert max(max(trace["x"]) for trace in drawn(compare, "Loss")) == 11


def test_a_run_of_the_first_release_shows_in_every_view_on_a_phone(browser, address):
    phone = {"viewport": {"width": 390, "height": 800}, "color_scheme": "dark"}
    with tab(browser, f"{address}#run=released", **phone) as page:
        expect(page.locator("h1")).to_contain_text("began on rank 1, step 5, in inputs/0")
        for key in "1234":
            page.keyboard.press(key)
            assert drawn(page, "")
            assert page.evaluate("document.documentElement.scrollWidth") <= 390
        expect(page.locator("html")).to_have_attribute("data-theme", "dark")
        page.click("#theme")
        expect(page.locator("html")).to_have_attribute("data-theme", "light")


def test_a_spike_survives_and_zoom_is_shared_down_to_single_steps(browser, address):
    with tab(browser, f"{address}#run=long") as page:
        assert max(drawn(page, "Loss")[1]["y"]) == 50
        assert set(drawn(page, "Gradient norm")[0]["y"]) == {5}
        box = page.locator(".nsewdrag").first.bounding_box()
        height = box["y"] + box["height"] / 2
        page.mouse.move(box["x"] + 0.5 * box["width"], height)
        page.mouse.down()
        page.mouse.move(box["x"] + 0.7 * box["width"], height, steps=4)
        page.mouse.up()
        page.wait_for_url("**from=**")
        steps = drawn(page, "Gradient norm")[0]["x"]
        assert abs(steps[0] - 500) < 20 and abs(steps[-1] - 700) < 20
        for _ in range(9):
            page.keyboard.press("+")
            drawn(page, "Loss")
        [step] = drawn(page, "Loss")[0]["x"]
        page.keyboard.press("]")
        page.wait_for_url(f"**from={step + 1}**")
        with tab(browser, page.url) as colleague:
            assert drawn(colleague, "Gradient norm")[0]["x"] == [step + 1]


def test_layers_fold_search_and_open_and_names_stay_text(browser, address):
    with tab(browser, f"{address}#run=long&view=layers&collection=outputs") as page:
        names = page.locator(".labels .name")
        expect(names).to_have_text(["body", HOSTILE, "1", "head"])
        page.locator("button.fold").press("Enter")
        expect(names).to_have_text(["body", "head"])
        expect(page.locator("button.fold")).to_be_focused()
        page.keyboard.press("/")
        page.keyboard.type("IMG")
        expect(names).to_have_text([f"body.{HOSTILE}"])
        drawn(page, "")
        box = page.locator(".map .nsewdrag").bounding_box()
        page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        expect(page.locator(".pinned h2")).to_contain_text(f"outputs/body.{HOSTILE}")
        assert [set(trace["y"]) for trace in drawn(page, "outputs/")] == [{1}, {2}]
        page.click("#tabs >> text=Ranks")
        expect(page.locator(".labels li")).to_have_text([f"{HOSTILE}1rank 1", f"{HOSTILE}0rank 0"])
        assert page.evaluate("window.broken") is None


def test_a_click_on_the_map_opens_its_row_and_a_drag_only_zooms(browser, address):
    with tab(browser, f"{address}#run=long&view=layers&collection=outputs") as page:
        drawn(page, "")
        box = page.locator(".map .nsewdrag").bounding_box()
        middle, last_row = box["x"] + box["width"] / 2, box["y"] + box["height"] * 7 / 8
        page.mouse.move(middle, last_row)
        page.mouse.down()
        page.mouse.move(middle + 100, last_row, steps=5)
        page.mouse.up()
        page.wait_for_url(lambda url: "from=" in url)
        assert "tensor=" not in page.url
        page.mouse.click(middle, last_row)
        expect(page.locator(".pinned h2")).to_contain_text("outputs/head")


def test_menus_buttons_and_links_change_the_view(browser, tmp_path):
    store(tmp_path / "a", job(30, nan_in="outputs/a"))
    with serving(tmp_path) as server, tab(browser, f"{server.address}#run=a&view=incident") as page:
        page.click("text=See it among the layers")
        expect(page.locator(".labels .chosen")).to_have_text("a")
        page.select_option("select[name=statistic]", "max")
        expect(page.locator(".pinned h2")).to_have_text("outputs/a largest value")
        page.click("text=Close")
        expect(page.locator(".pinned")).to_be_hidden()

        page.click("#tabs >> text=Ranks")
        expect(page.locator(".labels li").last).to_have_text("6 more")
        page.click("text=Next")
        expect(page.locator(".labels li")).to_have_count(6)
        page.select_option("select[name=quantity]", "loss")
        expect(page.locator("main")).to_contain_text("Page 1 of 2")
        page.fill("[aria-label='First step']", "3")
        page.keyboard.press("Enter")
        page.wait_for_url("**from=3**")
        page.click("[aria-label='All steps']")
        expect(page.locator("[aria-label='First step']")).to_have_value("0")


def test_two_runs_are_overlaid_with_their_first_difference_marked(browser, address):
    with tab(browser, f"{address}#run=long&view=compare") as page:
        page.select_option("select", "deep/changed")
        expect(page.locator("h1")).to_contain_text("The runs part at step 40 on rank 1")
        assert {trace["name"] for trace in drawn(page, "Loss")} == {"long", "deep/changed"}
        expect(page.locator(".annotation-text").first).to_have_text("first difference")
        page.fill("input[placeholder=exact]", "0.9")
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text(
            "The runs are within 0.9 over the 68 steps that both have"
        )


def fetch(address, path, method="GET", host=None, **fields):
    parts = urllib.parse.urlsplit(address)
    fields = dict(urllib.parse.parse_qsl(parts.query)) | fields
    connection = http.client.HTTPConnection(parts.netloc, timeout=30)
    query = urllib.parse.urlencode({name: value for name, value in fields.items() if value})
    connection.request(method, f"{path}?{query}", headers={"Host": host or parts.netloc})
    answer = connection.getresponse()
    return answer.status, answer.read().decode()


def test_the_server_wants_its_token_and_its_name_and_only_reads(address):
    for path in ("/", "/page.js", "/runs"):
        assert [fetch(address, path, token=each)[0] for each in ("", "wröng")] == [403, 403]
    hosts = "localhost:9999", "proxy.example", "[::1]:80", "other.example", "127.0.0.1.example"
    assert [fetch(address, "/", host=each)[0] for each in hosts] == [200, 200, 200, 403, 403]
    assert fetch(address, "/runs", "POST")[0] == 405
    assert fetch(address, "/../long/run.json")[0] == 404
    assert fetch(address, "/user/me/proxy/runs") == fetch(address, "/runs")
    assert json.loads(fetch(address, "/chart", run="../private")[1]).keys() == {"problem"}


def test_scripts_are_compressed_for_a_client_that_accepts_it(address):
    parts = urllib.parse.urlsplit(address)
    connection = http.client.HTTPConnection(parts.netloc, timeout=30)
    connection.request("GET", f"/page.js?{parts.query}", headers={"Accept-Encoding": "gzip"})
    answer = connection.getresponse()
    assert answer.getheader("cache-control") == "private, max-age=86400"
    assert (200, gzip.decompress(answer.read()).decode()) == fetch(address, "/page.js")


def test_a_place_that_is_not_there_is_refused(tmp_path):
    result = cli("ui", tmp_path / "typo")
    assert result.returncode == 2 and "typo is not a folder" in result.stderr and not result.stdout
