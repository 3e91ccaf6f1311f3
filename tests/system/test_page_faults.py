"""Three promises of the page, in Chromium: the address is its whole state, its pictures are true,
and ordinary gestures work."""

import contextlib
import http.client
import http.server
import os
import re
import threading
import time
import urllib.parse

import numpy as np
import pytest
from browser import chromium, drawn, serving, settle, tab
from made_runs import event, job, store
from playwright.sync_api import expect
from support import FakeRank, cli, free_port

from smdebug_stream.testing import make_step

WORLD, STEPS, SLOW_FROM = 64, 60, 25
LONG_NAME = f"encoder_{'very_' * 20}long_tail"
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
expect.set_options(timeout=60_000)


def joined(world):
    return [event("join", rank, world=world, host=f"node{rank // 8}") for rank in range(world)]


def wide_job():
    """Rank 9 grows slow, and once all ranks wait 45 s for rank 20."""
    ranks, items = np.arange(WORLD), joined(WORLD)
    for step in range(STEPS):
        work = 0.01 + 0.012 * (ranks == 9) * (step >= SLOW_FROM) + 45 * (ranks == 20) * (step == 5)
        tensors = {
            "weights/head.weight": [1.0 + step] * WORLD,
            "outputs/stem": 1.0 + ranks,
            "outputs/block.inner": [23.0] * WORLD,
            "outputs/block": [10.0] * WORLD,
            "outputs/head": [1.0] * WORLD,
            f"outputs/{LONG_NAME}": [1.0] * WORLD,
            "losses/loss": 1 + ranks / 1000,
            "gradients/head.weight": [1.0] * WORLD,
            "gradients/stem.weight": [2.0] * WORLD,
        }
        phases = {"input": work, "sync": work.max() - work + 0.001}
        items.append(make_step(step, tensors, phases=phases, samples=4))
    return items


def long_job(steps=3200):
    tensors = {f"outputs/layer{number}": [1.0 + number] for number in range(40)}
    rare = [make_step(step, tensors | {"losses/loss": [1.0]}) for step in range(0, steps, 100)]
    return [*joined(1), *rare, make_step(steps - 1, tensors)]


def nan_job():
    items = joined(12)
    for step in range(12):
        values = [np.nan if step > 5 or (step, rank) == (5, 7) else 3.0 for rank in range(12)]
        tensors = {"inputs/0": [1.0] * 12, "outputs/a": values, "losses/loss": values}
        items.append(make_step(step, tensors | {"gradients/w": [values[7]] * 12}))
    return items


def roles_job():
    items = []
    for step in range(20):
        metrics = {f"scalars/time/{number}": [1.0] for number in range(7)}
        metrics |= {"scalars/critic/reward": [step / 2], "losses/loss": [1.0]}
        experts = {f"routing/moe.{number}": [4.0 + number] for number in range(3)}
        items.append(make_step(step, metrics | experts, role="policy"))
        loss = [7.0, np.nan if step == 15 else 7.0]
        items.append(make_step(step, {"losses/loss": loss}, role="critic"))
    return items


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    made = {"wide": wide_job(), "long": long_job(), "nan": nan_job(), "roles": roles_job()}
    made |= {"a": job(), "b": job(nan_in="outputs/a"), "c": job(nan_in="inputs/0")}
    for name, items in made.items():
        store(folder / name, items)
    return folder


@pytest.fixture(scope="module")
def address(runs):
    with serving(runs) as server:
        yield server.address


@pytest.fixture(scope="module")
def browser():
    with chromium() as started_browser:
        yield started_browser


@pytest.fixture(scope="module")
def report(runs, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "wide.html"
    assert cli("report", runs / "wide", "--out", path).returncode == 0
    return path.as_uri()


def place_in(page, share=0.5, plot=0):
    area = page.locator(".nsewdrag").nth(plot)
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    return box["x"] + share * box["width"], box["y"] + box["height"] / 2


def drag(page):
    page.mouse.move(*place_in(page, 0.5))
    page.mouse.down()
    page.mouse.move(*place_in(page, 0.75), steps=4)
    page.mouse.up()


def of_plot(page, expression):
    return page.locator(".js-plotly-plot").first.evaluate(f"(plot) => {expression}")


def map_rows(page, field):
    """The heat map's rows, by their labels. An empty cell is None."""
    settle(page)
    rows = of_plot(
        page, f"plot._fullData[0].{field}.map((row) => [...row].map((x) => x === x ? x : null))"
    )
    labels = page.locator(".labels li > :is(.rank, button.name)").all_text_contents()
    return dict(zip(labels, rows, strict=False))


# The address is the whole state


def test_any_rank_can_be_picked_and_the_link_shows_it(browser, address):
    with tab(browser, f"{address}#run=wide&view=layers&tensor=outputs/stem") as page:
        page.fill("[name=rank]", "41, 50-51")
        page.keyboard.press("Enter")
        with tab(browser, page.url) as colleague:
            lines = {each["name"]: set(each["y"]) for each in drawn(colleague, "outputs/stem")}
            assert [lines[f"rank {rank}"] for rank in (41, 50, 51)] == [{42}, {51}, {52}]
            expect(colleague.locator("[name=rank]")).to_have_value("41, 50-51")
        page.click("#tabs >> text=Ranks")
        page.click("button:text-is('rank 20')")
        assert max(drawn(page, "Time at work")[-1]["y"]) == 45_010
        page.click("#tabs >> text=Overview")
        assert {"rank 20", "rank 41"} <= {each["name"] for each in drawn(page, "Loss")}


def test_fields_follow_a_drag_and_the_back_button_and_apply_no_old_value(browser, address):
    with tab(browser, f"{address}#run=wide&view=layers") as page:
        drawn(page, "")
        first = page.locator("[aria-label='First step']")
        first.fill("7")
        drag(page)
        page.wait_for_url(re.compile("to=4[45]"))
        assert first.input_value() in ("29", "30")
        page.click("[name=search]")
        assert re.search("from=(29|30)", page.url)
        page.select_option("[name=statistic]", "max")
        page.fill("[name=search]", "stem")
        page.wait_for_url("**search=stem**")
        page.go_back()
        expect(page.locator("[name=search]")).to_have_value("")
        expect(page.locator("[name=statistic]")).to_have_value("l2")

        page.goto(f"{address}#run=a&view=compare&other=b")
        page.fill("[name=tolerance]", "0.5")
        page.keyboard.press("Enter")
        page.go_back()
        expect(page.locator("[name=tolerance]")).to_have_value("")


def test_changing_tabs_forgets_nothing(browser, address):
    state = "collection=weights&tensor=outputs%2Fa&other=a&tolerance=0.5&quantity=loss"
    with tab(browser, f"{address}#view=layers&run=b&{state}") as page:
        for key in "1245123":
            settle(page)
            page.keyboard.press(key)
        assert all(field in page.url for field in state.split("&"))
        expect(page.locator("[name=collection]")).to_have_value("weights")
        expect(page.locator(".pinned h2")).to_contain_text("outputs/a")


@pytest.mark.parametrize("field", ["tolerance=-1", "from=-5", "to=x", "statistic=no", "rank=a"])
def test_a_bad_field_is_named_and_ignored_and_the_controls_stay(browser, address, field):
    with tab(browser, f"{address}#run=a&view=compare&other=b&{field}") as page:
        expect(page.locator("#ignored")).to_contain_text(f"{field} is ignored: it must be")
        assert drawn(page, "Loss")[0]["x"] == list(range(8))
        expect(page.locator("[aria-label='Last step']")).to_have_value("7")
        expect(page.locator("[name=tolerance]")).to_be_visible()


def test_pages_and_links_outlive_a_restart_until_the_token_is_renewed(browser, tmp_path):
    store(tmp_path / "a", job())
    listen = f"127.0.0.1:{free_port()}"
    with serving(tmp_path, listen=listen) as first, tab(browser, first.address) as page:
        settle(page)
        first.kill()
        expect(page.locator("#offline")).to_be_visible()
        with serving(tmp_path, listen=listen) as second:
            expect(page.locator("#offline")).to_be_hidden()
            page.keyboard.press("3")
            assert drawn(page, "") and second.address == first.address
        with serving(tmp_path, "--new-token", listen=listen):
            expect(page.locator("#offline")).to_contain_text("another token")
        page.goto("data:,")
        page.problems.clear()  # the browser's own lines on the refused requests
    with serving(tmp_path / "a", listen=listen) as of_other_runs:
        assert of_other_runs.address != first.address
    home = os.environ["SMDEBUG_STREAM_HOME"]
    modes = {each.stat().st_mode & 0o777 for each in os.scandir(home) if ".token" in each.name}
    assert modes == {0o600}


# A picture says nothing untrue


def test_the_first_difference_is_marked_for_each_run_that_is_chosen(browser, address):
    with tab(browser, f"{address}#run=a&view=compare") as page:
        for other, tensor in ("b", "outputs/a"), ("c", "inputs/0"), ("b", "outputs/a"):
            page.select_option("[name=other]", other)
            expect(page.locator("h1")).to_contain_text(tensor)
            settle(page)
            assert of_plot(page, "plot.layout.annotations.map((each) => each.x)") == [5]


def test_a_row_has_its_own_value_and_gradients_are_in_the_order_of_execution(browser, address):
    with tab(browser, f"{address}#run=wide&view=layers&collection=outputs") as page:
        rows = map_rows(page, "customdata")
        assert (set(rows["block"]), set(rows["inner"])) == ({10}, {23})
        page.click("button.fold")
        assert set(map_rows(page, "customdata")["block"]) == {10}
        page.select_option("[name=collection]", "gradients")
        expect(page.locator(".labels .name")).to_have_text(["stem.weight", "head.weight"])


def test_a_cell_or_point_of_several_steps_names_them_all(browser, address):
    with tab(browser, f"{address}#run=long&view=layers") as page:
        settle(page)
        x, y = place_in(page, 1604 / 3200)
        page.mouse.move(x, y - 11)
        expect(page.locator(".hovertext")).to_contain_text("steps 1,600 to 1,607: 20")
        page.keyboard.press("1")
        settle(page)
        page.mouse.move(*place_in(page))
        expect(page.locator(".hoverlayer").first).to_contain_text("steps 1,600 to 1,603")


def test_non_finite_steps_have_no_value_and_name_their_rank_and_origin(browser, address):
    with tab(browser, f"{address}#run=nan") as page:
        *curves, broken = drawn(page, "Loss")
        assert broken["name"] == "not finite from step 5, on rank 7"
        assert broken["x"] == list(range(5, 12)) and of_plot(page, "plot.data.at(-1).yaxis") == "y2"
        assert {y for each in curves for y in each["y"] if y == y} == {3}
        page.goto(f"{address}#run=nan&from=8")
        settle(page)
        assert of_plot(page, "plot._fullLayout.yaxis.visible") is False
        page.keyboard.press("3")
        expect(page.locator("[name=collection]")).to_have_value("outputs")


def test_a_long_wait_has_a_colour_of_its_own_and_a_stragglers_onset_is_marked(browser, address):
    with tab(browser, f"{address}#run=wide&view=ranks") as page:
        rows = map_rows(page, "z")
        assert (rows["rank 20"][5], rows["rank 9"][50]) == pytest.approx((2, 1))
        assert of_plot(page, "plot._fullData[0].zmax") == 2
        marks = of_plot(page, "plot.layout.annotations.map((each) => [each.x, each.text])")
        assert marks[0] == [SLOW_FROM, "straggler began"]
        page.keyboard.press("1")
        expect(page.locator("h2", has_text="Throughput")).to_contain_text(
            f"median: {4 * WORLD / 0.023:,.0f} samples a second"
        )


def test_roles_logged_metrics_and_experts_are_shown(browser, address):
    with tab(browser, f"{address}#run=roles") as page:
        assert set(drawn(page, "Loss")[0]["y"]) == {1}
        assert drawn(page, "critic/reward")[0]["y"] == [step / 2 for step in range(20)]
        expect(page.locator("main")).to_contain_text("8 metrics; search to see the others")
        page.fill("[name=metric]", "time/6")
        expect(page.locator("h2:visible", has_text="time/")).to_have_text(["time/6"])
        page.click(".labels >> text='2'")
        assert set(drawn(page, "routing/moe.2")[0]["y"]) == {6}
        page.keyboard.press("2")
        expect(page.locator("[name=role]")).to_have_value("critic")
        assert drawn(page, "Loss")[-1]["name"] == "not finite from step 15, on rank 1"
        page.select_option("[name=role]", "policy")
        assert [each["name"] for each in drawn(page, "Loss")] == ["rank 0"]


# Ordinary gestures work


def test_a_double_click_zooms_out_on_the_page_and_in_the_report(browser, address, report):
    for link in f"{address}#run=wide", f"{address}#run=wide&view=ranks", report:
        with tab(browser, link) as page:
            width = "() => { const [a, b] = document.querySelector('.js-plotly-plot')"
            width += "?._fullLayout?.xaxis.range ?? []; return b - a"
            page.wait_for_function(f"{width} === {STEPS} }}")
            link == report or settle(page)
            drag(page)
            page.wait_for_function(f"{width} < {STEPS / 2} }}")
            link == report or settle(page)
            page.mouse.dblclick(*place_in(page))
            page.wait_for_function(f"{width} === {STEPS} }}")


def test_on_a_phone_a_swipe_on_a_chart_scrolls_and_no_number_is_broken(browser, address, report):
    for link in f"{address}#run=wide", report:
        with tab(browser, link, **PHONE) as page:
            link == report or settle(page)
            x, y = place_in(page)
            before, touch = page.evaluate("scrollY"), page.context.new_cdp_session(page)
            for kind, dy in ("Start", 0), *(("Move", 20 * n) for n in range(1, 8)), ("End", 0):
                points = [{"x": x, "y": y - dy}] * (kind != "End")
                touch.send(
                    "Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points}
                )
            page.wait_for_function(f"() => scrollY > {before + 50}")
            assert page.evaluate("document.documentElement.scrollWidth") <= 390
            lines = page.locator(".data td:not(:first-child)").evaluate_all(
                """(cells) => cells.map((cell) => { const range = new Range();
                range.selectNodeContents(cell); return range.getClientRects().length })"""
            )
            assert set(lines) == ({1} if link == report else set())


def test_search_finds_what_we_print_and_keys_work_after_a_menu(browser, address):
    with tab(browser, f"{address}#run=wide&view=layers&collection=outputs") as page:
        page.fill("[name=search]", "Gradients/stem.weight ")
        expect(page.locator(".labels .name")).to_have_text(["stem.weight"])
        page.focus("[name=statistic]")
        page.select_option("[name=statistic]", "max")
        page.keyboard.press("4")
        for search, found in ("rank 1", [1]), ("ranks 2, 3", [2, 3]), ("NODE7", range(56, 64)):
            page.fill("[name=host]", search)
            expect(page.locator(".labels .rank")).to_have_text([f"rank {each}" for each in found])


def test_the_focus_never_hides_behind_the_pinned_chart(browser, address):
    with tab(browser, f"{address}#run=long&view=layers&tensor=outputs/layer0") as page:
        settle(page)
        page.focus(".labels .name")
        for _ in range(39):
            page.keyboard.press("Tab")
            row, chart = (page.locator(each).bounding_box() for each in (":focus", ".pinned"))
            assert row["y"] + row["height"] <= chart["y"]


def test_text_shows_as_prose_and_a_long_name_keeps_both_ends(browser, address, report):
    with tab(browser, f"{address}#run=nan&view=incident") as page:
        settle(page)
        assert "clean_ranks: 0, 1" in page.inner_text("main")
        assert not re.search(r'[`{"]|\[\d', page.inner_text("main"))
        page.goto(f"{address}#run=wide&view=layers&collection=outputs")
        settle(page)
        name = page.locator(f"[title={LONG_NAME}]")
        whole, start, end = (each.bounding_box() for each in (name, *name.locator("span").all()))
        assert start["x"] == whole["x"] and start["width"] > 50
        assert end["x"] + end["width"] <= whole["x"] + whole["width"] + 0.5
    with tab(browser, report) as page:
        assert re.search(r"began \d{4}-\d\d-\d\d .*report written \d{4}", page.inner_text("main"))


# Where and when it is used


@contextlib.contextmanager
def proxy(target, prefix):
    """Serves `target` under a prefix, which it strips, and nothing else."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(prefix):
                return self.send_error(404)
            with contextlib.closing(http.client.HTTPConnection(target, timeout=60)) as server:
                server.request("GET", self.path[len(prefix) - 1 :], headers=dict(self.headers))
                answer = server.getresponse()
                self.send_response(answer.status)
                for name, value in answer.getheaders():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(answer.read())

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}{prefix}"
        server.shutdown()


def test_every_view_works_behind_a_proxy_with_a_prefix(browser, address):
    parts = urllib.parse.urlsplit(address)
    with (
        proxy(parts.netloc, "/user/me/proxy/") as base,
        tab(browser, f"{base}?{parts.query}") as page,
    ):
        page.click(".runs >> text='b'")
        for key in "1234":
            page.keyboard.press(key)
            assert drawn(page, "") and page.url.startswith(base)


def test_a_run_that_ends_while_nobody_watches_is_shown_as_it_ended(browser, bus, tmp_path):
    live = bus(tmp_path / "a")
    rank = FakeRank(live.link, 0, 1)
    rank.step(0, {"losses/loss": 1.0})
    with serving(tmp_path) as server:
        with tab(browser, f"{server.address}#run=a") as page:
            expect(page.locator("#where")).to_contain_text("running 1 step")
        time.sleep(33)  # the server stops following a run that nobody asks about
        for step in range(1, 9):
            rank.step(step, {"losses/loss": np.nan if step == 6 else 1.0})
        rank.close()
        assert live.host.finish()
        with tab(browser, f"{server.address}#run=a") as page:
            assert drawn(page, "Loss")[0]["x"] == list(range(9))
            assert re.search(r"finished\s+9 steps", page.inner_text("#where"))
            assert "step 6" in page.inner_text("h1")
