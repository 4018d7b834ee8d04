"""The page, in headless Chromium."""

from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from benchmarks.dashboard import JOIN, chromium, find_chromium, line_of, overview_of, peer_id
from tests.dashboard.staging import NAME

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
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: "net::ERR_" in message.text or problems.append(message.text))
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
    run.close()
    look_again(page)
    expect(page.locator("#verdict")).to_contain_text("These are the final figures")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_crowd_is_paged_searched_and_zoomed_and_a_name_stays_text_also_on_a_dark_phone(stage, page):
    run = stage(steps=3000, peers=1000)
    run.start().change_peer(30, name=NAME, state="left", reason=NAME)
    run.change_peer(31, state="banned", reason=NAME)
    run.dashboard.pushed(100, "https://hub.example/tree/step-100")
    run.commit({peer_id(30): 1, peer_id(0): 3})
    run.wait_for("ban")
    page.goto(run.url)
    expect(page.locator("#pager")).to_contain_text("1 to 20 of 1,000")
    expect(page.locator("#events")).to_contain_text(f"{NAME} left")
    expect(page.locator("#events")).to_contain_text(f"peer …{peer_id(31)[-6:]} was banned: {NAME}")
    expect(page.get_by_role("link", name="is on the Hub")).to_have_attribute(
        "href", "https://hub.example/tree/step-100"
    )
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


@pytest.mark.parametrize("has_clipboard", [True, False])
def test_the_join_command_is_copied(stage, page, has_clipboard):
    if not has_clipboard:
        # As on plain http from another host.
        page.add_init_script("delete Navigator.prototype.clipboard")
    page.goto(stage().start().url)
    page.evaluate("""document.addEventListener("copy", () => (window.usedTheSelection = true))""")
    page.get_by_role("button", name="Copy").click()
    expect(page.locator("#copy")).to_have_text("Copied")
    page.get_by_label("Find a peer").press("ControlOrMeta+V")
    expect(page.get_by_label("Find a peer")).to_have_value(JOIN.command)
    assert has_clipboard or page.evaluate("window.usedTheSelection")
