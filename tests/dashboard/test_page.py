"""The page, in headless Chromium."""

import itertools
import re
from dataclasses import replace
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from benchmarks.dashboard import JOIN, chromium, find_chromium, line_of, overview_of, peer_id
from hivetrain.cli.status_text import describe_run
from hivetrain.config.base import MAX_PEER_NAME
from hivetrain.loggers import Generations
from hivetrain.protocol.commit import Term
from tests.coordinator.generating import HOSTILE, SHOWN
from tests.dashboard.staging import NAME
from tests.support.names import NAMES
from tests.support.swarm import one_round
from tests.swarm.test_orders import order

pytestmark = pytest.mark.skipif(find_chromium() is None, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails the test if a script fails, or if the page asks for anything that its policy forbids."""
    problems = []

    def note(message):
        # The coordinator may be away, and may not know a peer.
        if "net::ERR_" not in message.text and "/api/v1/peers/" not in message.location["url"]:
            problems.append(message.text)

    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", note)
        yield page
    assert problems == []


def look_again(page):
    """As when the reader comes back to the tab, which spares the wait for the next poll."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def test_it_goes_from_empty_to_training_to_disconnected_and_back_to_finished(stage, page):
    run = stage()
    page.goto(run.url)
    expect(page.locator("#phase")).to_have_text("Starting")
    run.change(phase="waiting", min_peers=2)
    run.start()
    look_again(page)
    expect(page.locator("#verdict")).to_contain_text("needs 2 trainers to start")
    expect(page.get_by_text("This chart starts with the first step.")).to_have_count(7)

    run.run = overview_of(1, 2)
    run.dashboard.add_step(line_of(1, 2))
    run.wait_for("join", 2)
    look_again(page)
    expect(page.locator("#charts canvas")).to_have_count(5)
    expect(page.locator("#run-meter")).to_contain_text("Step 1 of 1020% · about 8 s to go · ETA")
    expect(page.locator("#step-meter")).to_contain_text("1,000 of 4,096 samples")

    run.close()
    look_again(page)
    expect(page.get_by_role("alert")).to_contain_text("Cannot reach the coordinator")
    expect(page.locator("#leaderboard tbody tr")).to_have_count(2)

    run = stage(steps=2, peers=2, port=urlsplit(run.url).port)
    run.change(phase="finished")
    run.start()
    expect(page.locator("#phase")).to_have_text("Finished")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_crowd_is_paged_searched_and_zoomed_and_a_name_stays_text_also_on_a_dark_phone(stage, page):
    run = stage(steps=3000, peers=1000)
    run.start().change_peer(30, name=NAME, state="left", reason=NAME)
    run.change_peer(31, state="banned", reason=NAME)
    run.commit({peer_id(30): 1, peer_id(0): 3})
    run.wait_for("ban")
    page.goto(run.url)
    expect(page.locator("#pager")).to_contain_text("1 to 20 of 1,000")
    expect(page.locator("#events")).to_contain_text(f"{NAME} left")
    expect(page.locator("#events")).to_contain_text(f"peer …{peer_id(31)[-6:]} was banned: {NAME}")
    expect(page.locator("#range-note")).to_contain_text("the mean of 8 steps")
    plot = page.locator(".u-over").first
    plot.drag_to(plot, source_position={"x": 100, "y": 50}, target_position={"x": 150, "y": 50})
    expect(page.locator("#range-note")).to_have_text("Drag across a chart to zoom.")
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#leaderboard tbody .rank").first).to_have_text("21")
    page.locator("th.samples button").click()
    expect(page.locator("#leaderboard tbody .rank").first).to_have_text("1000")

    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 740})
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 17, 16)")
    page.get_by_label("Find a peer").fill("<img")
    expect(page.locator("#leaderboard a")).to_have_text([NAME])
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator("#leaderboard a").click()
    expect(page.locator("#peer-name")).to_have_text(NAME)
    expect(page.locator("#peer-advice")).to_contain_text(NAME)
    expect(page.locator("#peer-charts")).to_contain_text("This peer25%")
    assert page.evaluate("[document.images.length, document.documentElement.scrollWidth]") == [1, 360]


def zoom(page, first, last, steps):
    plot = page.locator(".u-over").first
    start, stop = ({"x": plot.bounding_box()["width"] * step / steps, "y": 50} for step in (first, last))
    plot.drag_to(plot, source_position=start, target_position=stop)
    expect(page.locator("#ranges [aria-pressed=true]")).to_have_count(0)


def tile(page, label):
    return page.locator(".tiles .card:visible", has=page.get_by_text(label, exact=True)).locator(".figure")


def expect_to_find(page, searches):
    """`searches` gives the one name that each should find. No two in a row may find the same."""
    for search, name in searches.items():
        page.get_by_label("Find a peer").fill(search)
        expect(page.locator("#leaderboard a")).to_have_text([name])


def test_peers_are_found_by_what_is_shown_of_them_with_or_without_the_coordinator(stage, page):
    run, names = stage(steps=1, peers=10), [*NAMES.values(), "", "\u200d"]
    for number, name in enumerate(names):
        run.change_peer(number, name=name)
    page.goto(run.start().url)
    shown = [*NAMES.values(), *(f"trainer …{peer_id(number)[-6:]}" for number in (7, 8)), "volunteer-9"]
    expect(page.locator("#leaderboard a")).to_have_count(10)
    assert page.locator("#leaderboard a").all_text_contents() == shown
    searches = {name: name for name in shown} | {"山田 太郎": names[0], "علیرضا": names[1], peer_id(9): shown[9]}
    searches |= {f"peer …{peer_id(7)[-6:]}": shown[7], f"...{peer_id(8)[-8:].lower()} ": shown[8]}
    expect_to_find(page, searches)
    run.close()
    look_again(page)
    expect(page.locator("#phase")).to_have_text("Disconnected")
    expect_to_find(page, searches)


def test_the_narrowest_phone_shows_long_names_whole_and_headings_apart(stage, page):
    def assert_nothing_is_cut():
        is_cut = "(each) => each.scrollWidth > each.clientWidth + 1 && each.clientWidth"
        texts = page.locator(":is(bdi, h1, h2, h3, th, td, dt, dd, p, button):visible")
        assert texts.evaluate_all(f"(all) => all.filter({is_cut}).map((each) => each.textContent)") == []
        assert page.evaluate("document.documentElement.scrollWidth") == 320

    run, name = stage(steps=3, peers=2), "W" * MAX_PEER_NAME
    run.change(run_id="a-run-whose-name-is-much-too-long-for-one-line")
    run.change_peer(0, name=name)
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(run.start().url)
    expect(page.locator("#leaderboard a").first).to_have_text(name)
    assert_nothing_is_cut()
    boxes = [heading.bounding_box() for heading in page.locator("th button").all()]
    for left, right in itertools.pairwise(boxes):
        assert right["y"] > left["y"] or right["x"] - left["x"] - left["width"] >= 6
    page.locator("#leaderboard a").first.click()
    expect(page.locator("#peer-name")).to_have_text(name)
    assert_nothing_is_cut()


def test_the_last_figures_stay_while_the_coordinator_starts_again(stage, page):
    run = stage(steps=5, peers=2).start()
    page.goto(f"{run.url}#peer/{peer_id(1)}")
    expect(tile(page, "Samples")).to_have_text("5")
    page.get_by_role("link", name="The whole run").click()
    expect(page.locator("#events")).to_contain_text("This coordinator started")
    run.close()
    run = stage(port=urlsplit(run.url).port)
    look_again(page)
    expect(page.locator("#verdict")).to_contain_text("starting again")
    expect(page.get_by_role("alert")).to_contain_text("These figures are from")
    expect(page.locator("#events")).to_contain_text("This coordinator started")
    expect(tile(page, "Samples")).to_have_text("15")
    expect(page.locator("#charts .blank")).to_have_count(0)
    page.get_by_role("link", name="volunteer-1").click()
    expect(page.locator("#peer-verdict")).to_contain_text("has computed 33.3%")

    # A page that has seen nothing yet does not claim that there is nothing.
    page.reload()
    expect(page.locator("#peer-verdict")).to_contain_text("needs the coordinator")
    run.run = overview_of(6, 2)
    run.start()
    look_again(page)
    expect(tile(page, "Samples")).to_have_text("6")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_speeds_are_true_for_a_newcomer_a_lone_trainer_and_a_pause(stage, page, swarm, monkeypatch):
    # The trainers rest while the page is read, and must not count as idle for it.
    monkeypatch.setattr("hivetrain.swarm.leader.status_rpc.timing", SimpleNamespace(SILENCE_SECONDS=600))
    founder = swarm.add(target_batch_size=16, name="first")
    one_round([founder, founder])
    joiner = swarm.add(name=NAMES["ideographic space"])
    commits = [one_round([founder, joiner]) for _ in range(2)]
    seconds = [(sum(commit.times) - commit.times.idle) / 1000 for commit in commits]
    run = stage().start(overview=founder.manager.overview)
    page.goto(f"{run.url}#peer/{joiner.opt.peer_id}")
    expect(page.locator("#peer-name")).to_have_text(NAMES["ideographic space"])
    speed, founders_speed = 8 / seconds[-1], 16 / sum(seconds)
    assert float(tile(page, "Speed").inner_text().replace(",", "")) == pytest.approx(speed, rel=0.01)
    share = re.search(r"computed 33.3% .* doing (.+)% of the work now", page.locator("#peer-verdict").inner_text())[1]
    assert float(share) == pytest.approx(100 * speed / (speed + founders_speed), abs=0.1)

    joiner.opt.close()
    run.wait_for("leave")
    page.goto(f"{run.url}#peer/{founder.opt.peer_id}")
    expect(page.locator("#peer-verdict")).to_contain_text("doing all the work now")
    speed = tile(page, "Speed").inner_text()
    page.get_by_role("link", name="The whole run").click()
    expect(tile(page, "Samples a second")).to_have_text(speed)

    order(founder, paused=True)
    run.wait_for("pause")
    look_again(page)
    expect(tile(page, "Samples a second")).to_have_text("0")
    expect(page.locator("td.samples_per_second")).to_have_text(["0", "\N{EN DASH}"])
    expect(page.locator("td.status")).to_have_text(["Paused", "Left"])
    assert set(re.findall(r"\b\d+\.\d\b(?= samples/s|  )", describe_run(founder.manager.overview()))) == {"0.0"}


def test_the_first_step_after_a_long_pause_is_not_called_slow(stage, page):
    run = stage(peers=1)
    run.dashboard.restore([line_of(1, 1) | {"time": 1}])
    page.goto(run.start().url)
    expect(page.locator("#phase")).to_have_text("Slow")
    run.publish(phase="paused")
    run.publish(phase="computing")
    look_again(page)
    expect(page.locator("#phase")).to_have_text("Training")


@pytest.mark.parametrize("rollbacks", [1, 0], ids=["a rollback", "a leader that lacks them"])
def test_the_zoom_resets_when_its_steps_go(stage, page, rollbacks):
    run = stage(steps=200, peers=1).start()
    page.goto(run.url)
    zoom(page, 150, 190, 200)
    run.dashboard.restore([line_of(step, 1) for step in range(1, 101)])
    run.publish(step=100, term=Term(number=1, rollbacks=rollbacks))
    look_again(page)
    expect(page.locator("#ranges [aria-pressed=true]")).to_have_text("All")
    expect(page.locator("#run-meter")).to_contain_text("Step 100 of")
    expect(page.locator("#charts .blank")).to_have_count(0)
    page.locator("#leaderboard a").click()
    expect(page.locator("#peer-tiles")).to_contain_text("in the model")
    expect(page.get_by_text("without any that a rollback dropped")).to_have_count(rollbacks)


@pytest.mark.parametrize("is_hidden", [False, True], ids=["open", "hidden"])
def test_the_page_of_a_finished_run_works_without_its_coordinator(stage, page, is_hidden):
    run = stage(steps=200, peers=150).start()
    page.goto(run.url)
    expect(page.locator("#pager")).to_contain_text("1 to 20 of 150")
    page.evaluate("(value) => Object.defineProperty(document, 'hidden', { value, configurable: true })", is_hidden)
    look_again(page)
    run.commit({peer_id(140): 1, peer_id(0): 3})
    with page.expect_event("requestfinished", lambda request: request.url.endswith("/final")):
        run.publish(phase="finished")
    run.close()
    page.evaluate("delete document.hidden")
    look_again(page)
    expect(page.locator("#verdict")).to_contain_text("These are the final figures")
    expect(page).to_have_title("made-up · Finished")
    expect(page.get_by_role("alert")).to_be_hidden()

    zoom(page, 150, 190, 200)
    expect(page.locator("#charts .blank")).to_have_count(0)
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#pager")).to_contain_text("21 to 40 of 150")
    page.locator("th.samples button").click()
    expect(page.locator("#leaderboard tbody .rank").first).to_have_text("150")
    page.get_by_role("button", name="Run", exact=True).click()
    expect(page.locator("#events li p")).to_have_text(["The run finished", "This coordinator started"])
    expect_to_find(page, {"teer-140": "volunteer-140"})
    page.locator("#leaderboard a").click()
    expect(page.locator("#peer-state")).to_have_text("Finished")
    expect(page.locator("#peer-charts")).to_contain_text("This peer25%")


def test_scores_and_generations_follow_a_rollback_stay_text_and_outlast_the_coordinator(stage, page):
    run, texts = stage(steps=200, peers=1).start(), page.locator("#generations p")
    page.goto(run.url)
    expect(tile(page, "Held-out loss")).to_be_visible()
    expect(page.locator("#scores:visible, #generations:visible")).to_have_count(0)
    run.dashboard.add_scores(200, {"completion_length": 31.5, NAME: -2.0})
    run.dashboard.show_generations(Generations(200, [(HOSTILE, "W" * 3000)]))
    look_again(page)
    expect(page.locator("#scores h3")).to_have_text(["Loss", "Completion length", NAME])
    expect(texts).to_have_count(2)
    assert texts.all_text_contents() == [SHOWN, "W" * 3000]
    page.set_viewport_size({"width": 320, "height": 640})
    assert page.evaluate("[document.images.length, document.documentElement.scrollWidth]") == [1, 320]
    page.set_viewport_size({"width": 1280, "height": 900})

    run.dashboard.restore([line_of(step, 1) | {"eval_reward": step} for step in range(1, 100)])
    run.dashboard.show_generations(None)
    run.publish(step=99, term=Term(number=1, rollbacks=1))
    look_again(page)
    expect(page.locator("#scores .legend:visible")).to_have_text(["Held out99.00"])
    expect(tile(page, "Held-out reward")).to_have_text("99.00")
    expect(page.locator("#generations")).to_be_hidden()

    # The last generations come after the run has finished, while the page shows a peer.
    with page.expect_event("requestfinished", lambda request: request.url.endswith("/final")):
        run.publish(phase="finished")
        page.locator("#leaderboard a").click()
    with page.expect_event("requestfinished", lambda request: request.url.endswith("/final")):
        run.dashboard.show_generations(Generations(99, [("Why?", "Because.")]))
        look_again(page)
    run.close()
    page.get_by_role("link", name="The whole run").click()
    expect(page.locator("#verdict")).to_contain_text("has exited")
    expect(page.locator("#generations")).to_have_text(re.compile(r"at step 99\s*PromptWhy\?CompletionBecause"))
    zoom(page, 20, 40, 99)
    page.mouse.move(0, 0)
    expect(page.locator("#scores .legend:visible")).to_have_text(re.compile(r"Held out4\d\.00"))


@pytest.mark.parametrize(("scale", "last", "tick"), [(1, "-3.000", "-2"), (1e-9, "-3.00e-9", "-2e-9")])
def test_a_loss_below_zero_is_within_its_axis(stage, page, scale, last, tick):
    # The axes are drawn on a canvas, so their labels are known only from the calls that write them.
    page.add_init_script("window.labels = []; CanvasRenderingContext2D.prototype.fillText = (t) => labels.push(t)")
    run = stage(peers=1)
    run.dashboard.restore([{"step": step, "loss": (2 - step) * scale} for step in range(1, 6)])
    page.goto(run.start().url)
    expect(page.locator("#charts .legend").first).to_have_text(f"Training{last}")
    assert {tick, "0"} <= set(page.evaluate("labels"))


@pytest.mark.parametrize(("seconds_left", "phase"), [(60, "Probably finished"), (7200, "Disconnected")])
def test_a_page_that_slept_through_the_end_reports_no_failure(stage, page, seconds_left, phase):
    run = stage(steps=1, peers=1)
    run.change(seconds_left=seconds_left)
    page.clock.install(time=0)
    page.clock.pause_at(1)
    page.goto(run.start().url)
    expect(page.locator("#leaderboard a")).to_have_count(1)
    page.clock.set_system_time(3600)
    run.close()
    look_again(page)
    expect(page.locator("#phase")).to_have_text(phase)


def test_a_hub_link_opens_its_checkpoint_and_the_last_one_outlasts_the_coordinator(stage, page):
    page.context.route("https://hub.example/**", lambda route: route.fulfill(body="The checkpoint"))
    run = stage(steps=2, peers=1).start()
    run.dashboard.saved(1)
    run.dashboard.pushed(1, "file:///not/the/hub")
    run.publish(phase="finished")
    with page.expect_event("requestfinished", lambda request: request.url.endswith("/final")):
        page.goto(run.url)
    # The last push lands after the run has finished.
    with page.expect_event("requestfinished", lambda request: request.url.endswith("/final")):
        run.dashboard.pushed(2, url := "https://hub.example/bees/model/tree/step-2")
        run.wait_for("push", 2)
        look_again(page)
    run.close()
    look_again(page)
    expect(page.locator("#verdict")).to_contain_text("has exited")
    page.get_by_role("button", name="Saves").click()
    expect(page.locator("#events li")).to_have_count(3)
    expect(page.locator("#events a")).to_have_text(["Checkpoint 2 is on the Hub ↗"])
    with page.expect_popup() as opened:
        page.locator("#events a").click()
    expect(opened.value).to_have_url(url)
    assert opened.value.evaluate("[window.opener, document.referrer]") == [None, ""]


@pytest.mark.parametrize("origin", ["http://localhost", "http://run.example"])
def test_the_join_command_is_copied_also_over_plain_http(stage, page, origin):
    def proxy(route):
        response = run.request(route.request.url.removeprefix(f"{origin}/run/"))
        headers = {name: response.headers[name] for name in ("Content-Type", "Content-Security-Policy")}
        route.fulfill(status=response.status_code, headers=headers, body=response.content)

    # The browser takes this for another host, and gives it no clipboard object, though nothing leaves loopback.
    run = stage().start(join := replace(JOIN, command=f"{JOIN.command} --name {urlsplit(origin).hostname}"))
    page.route("**/*", proxy)
    page.goto(f"{origin}/run/")
    assert page.evaluate("'clipboard' in navigator") == (origin == "http://localhost")
    page.get_by_role("button", name="Copy").click()
    expect(page.locator("#copy")).to_have_text("Copied")
    page.get_by_label("Find a peer").press("ControlOrMeta+V")
    expect(page.get_by_label("Find a peer")).to_have_value(join.command)
    page.unroute_all(behavior="ignoreErrors")


@pytest.mark.parametrize(
    ("ending", "note"),
    [
        ("", "Install hivetrain, and run this."),
        ("/secret/SECRET", "The organiser gives out the whole line, with its SECRET."),
        (
            "/secret/SECRET --invite TOKEN",
            "The organiser gives out the whole line, with its SECRET. Ask the organiser for your TOKEN.",
        ),
    ],
    ids=["open", "secret", "invited"],
)
def test_the_join_command_says_who_has_what_it_leaves_out(stage, page, ending, note):
    page.goto(stage().start(replace(JOIN, command=JOIN.command + ending, needs_invitation="TOKEN" in ending)).url)
    expect(page.locator("#join-command")).to_have_text(JOIN.command + ending)
    expect(page.locator("#join-note")).to_have_text(note)


def test_a_subnets_peers_have_their_uid_hotkey_and_weight(stage, page):
    run, hotkey = stage(steps=3, peers=3).start(), "5GjryNZiqoGcuM89zN2vihVpThuP1hGe3weMzGVqpHkzfpLN"
    page.goto(run.url)
    expect(page.locator("#leaderboard tbody tr")).to_have_count(3)
    expect(page.locator(".weight")).to_have_count(0)
    run.change_peer(2, hotkey=hotkey, uid=0, weight=0.25)
    run.publish(netuid=7)
    look_again(page)
    page.get_by_role("button", name="Weight").click()
    expect(page.locator("#leaderboard tbody tr").first).to_contain_text("uid 0, 5GjryN…25")
    page.locator("#search").fill(hotkey)
    expect(page.locator("#leaderboard tbody tr")).to_have_count(1)
    page.locator("#leaderboard a").click()
    expect(page.locator("#peer-id")).to_contain_text(hotkey)
    expect(page.locator("#peer-tiles")).to_contain_text("for uid 0 of subnet 7")
