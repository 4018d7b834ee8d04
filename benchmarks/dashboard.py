"""python -m benchmarks.dashboard: the real dashboard of a made-up run of 100,000 steps and 1,000 peers."""

import argparse
import contextlib
import math
import random
import shutil
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import base58
from playwright.sync_api import Browser, sync_playwright

from hivetrain.config.dashboard import DashboardSettings
from hivetrain.coordinator.step_metrics import StepMetrics
from hivetrain.dashboard import Dashboard
from hivetrain.dashboard.contributions import SPANS, Contributions
from hivetrain.dashboard.event_detector import EventDetector, Memory
from hivetrain.dashboard.recorder import Source
from hivetrain.dashboard.state import JoinCommand
from hivetrain.protocol.commit import Commit, Entry, Head, Share, Term
from hivetrain.protocol.overview import Overview, PeerView
from hivetrain.protocol.signing import Signed
from hivetrain.storage.commit_log import CommitLog

JOIN = JoinCommand("python trainer.py --initial_peers /dns4/run.example.org/tcp/31337/p2p/QmRun", "internet", False)
_REPEATS = 9
# The page's own clock starts with the navigation. Two frames on, what was added has been painted.
_NOTE_THE_FIRST_DRAWING = """window.drawn = new Promise((resolve) => new MutationObserver(() => {
  if (document.querySelector("canvas") && document.querySelector("#leaderboard a"))
    requestAnimationFrame(() => requestAnimationFrame(() => resolve(performance.now())));
}).observe(document, { childList: true, subtree: true }));"""


def peer_id(number: int) -> str:
    return base58.b58encode(b"\x12\x20" + random.Random(number).randbytes(32)).decode()


def line_of(step: int, peers: int) -> dict[str, Any]:
    noise = math.sin(step**2)
    present = max(1, round(peers * min(1, 0.3 + step / 50_000) * (0.9 + 0.1 * math.sin(step / 3000))))
    loss, seconds = 2 + 9 / (1 + step) ** 0.3, (0, 6 + noise, 0.4, 2 + noise / 2)
    metrics = StepMetrics(step, loss + noise / 20, 16 * present, present, 10**9, 1e-3, None, None, 1_800_000_000 + step)
    phases = ("idle_seconds", "computing_seconds", "encoding_seconds", "exchanging_seconds")
    scores = {"eval_loss": loss + 0.1} if step % 100 == 0 else {}
    return asdict(metrics) | dict(zip(phases, seconds, strict=True)) | {"bytes_saved": 3 * 10**9} | scores


def entry_after(head: Head, samples: dict[str, int], loss: float | None = 2.0) -> Entry:
    shares = (
        Share(peer=peer, samples=count, weight=count, loss=loss, positions=((0, count),), base_step=head.step)
        for peer, count in samples.items()
    )
    commit = Commit(
        parent=head.hash, step=head.step + 1, round=0, contributors=tuple(samples), part_values=4096, parts=(),
        shares=tuple(shares), statement_hashes=(), touched=b"", alive_peers=len(samples), groups=(), max_grad_norm=None,
    )  # fmt: skip
    return Entry(commit, Signed(body=commit.to_bytes(), signature=b""))


def overview_of(step: int, peers: int, /, **changes: Any) -> Overview:
    views = [
        PeerView(
            peer=peer_id(number), name=f"volunteer-{number}", state="training", samples=step * (peers - number),
            verified=step * (peers - number) // 2, samples_per_second=2, last_seen=0.5,
        )
        for number in range(peers)
    ]  # fmt: skip
    run = Overview(
        run_id="made-up", strategy="gradients", compression="int8", parameters=124_000_000, leader="Leader",
        term=Term(), phase="computing", step=step, last_step=2 * step + 100, total_tokens=None, round_samples=1000,
        total_samples=sum(view.samples for view in views), target_batch_size=4096, window_seconds=None,
        window_left=None, min_peers=1, loss=2.3, learning_rate=1e-3, samples_per_second=2 * peers, seconds_per_step=8,
        seconds_left=8 * step, order=None, peers=tuple(views),
    )  # fmt: skip
    return run.model_copy(update=changes)


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=["--disable-gpu"])


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _median(work: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
    return statistics.median((before(), _seconds(work))[1] for _ in range(_REPEATS))


def _row(what: str, seconds: float, size: int | None = None) -> None:
    print(f"| {what} | {1000 * seconds:,.{0 if seconds > 0.01 else 3 if seconds < 1e-4 else 1}f} ms |", end="")
    print(" |" if size is None else f" {size / 1000:,.1f} kB |", flush=True)


def _fetch(url: str) -> bytes:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, headers={"Accept-Encoding": "gzip"})) as response:
        return response.read()


def _time_the_recorder(run: Overview, folder: Path) -> None:
    """Leaves every peer's history in `folder`, as a restart would find it."""
    contributions, samples = Contributions(), {view.peer: 16 for view in run.peers}
    for step in range(0, run.step - 1, max(1, run.step // SPANS)):
        contributions.add(entry_after(Head(step=step, hash=bytes(32)), samples))
    content = contributions.to_bytes()
    (folder / "contributions.npz").write_bytes(content)
    with contextlib.closing(CommitLog(Head(step=run.step, hash=bytes(32)), {})) as log:
        commit = lambda: log.append(entry_after(log.head, samples))  # noqa: E731
        _row(
            "A step with every peer, in the recorder's thread",
            _median(lambda: contributions.follow(log, lambda: True), commit),
        )
    detector = EventDetector(Memory())
    _row("Finding the events in an overview", _median(lambda: detector.read(run, 0)))
    _row("Packing the peers' histories, once a minute", _median(contributions.to_bytes), len(content))


def _time_the_page(url: str, add_step: Callable[[], None]) -> None:
    with chromium() as browser:
        for what, slowdown in (("Opening the page until it is drawn", 1), ("The same, with the CPU slowed 4 times", 4)):
            times = []
            for _ in range(3):
                add_step()
                with browser.new_context(viewport={"width": 1280, "height": 1600}) as context:
                    page = context.new_page()
                    context.new_cdp_session(page).send("Emulation.setCPUThrottlingRate", {"rate": slowdown})
                    page.add_init_script(_NOTE_THE_FIRST_DRAWING)
                    page.goto(url)
                    times.append(page.evaluate("window.drawn") / 1000)
                    size = page.evaluate("performance.getEntries().reduce((sum, e) => sum + (e.transferSize ?? 0), 0)")
            _row(what, statistics.median(times), size)


def measure(steps: int, peers: int, folder: Path) -> None:
    lines, run = [line_of(step, peers) for step in range(1, steps + 1)], overview_of(steps, peers)
    print(f"| {steps:,} steps, {peers:,} peers | Time | Size |\n|---|---|---|")
    _time_the_recorder(run, folder)
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(contextlib.closing(CommitLog(Head(step=steps, hash=bytes(32)), {})))
        started = time.perf_counter()
        dashboard = stack.enter_context(Dashboard(DashboardSettings(dashboard_port=0), folder, run.run_id))
        dashboard.restore(lines)
        stack.enter_context(
            dashboard.following(Source(run.leader, log, lambda: run, lambda: True, lambda: False), JOIN)
        )
        _row("What it adds to the coordinator's start", time.perf_counter() - started)
        later = iter([line_of(step, peers) for step in range(steps + 1, steps + 200)])

        def add_step() -> None:
            dashboard.add_step(next(later))

        _row("A step, in the coordinator's thread", _median(add_step))
        url = str(dashboard.url)
        _row("The first request, which loads the framework", _seconds(lambda: _fetch(url)))
        while peer_id(0).encode() not in _fetch(f"{url}api/v1/peers?limit=1"):
            time.sleep(0.05)
        routes = ["api/v1/run", "api/v1/history", "api/v1/peers", f"api/v1/peers/{peer_id(0)}", "metrics"]
        for route in routes:
            # After a step, so that no answer comes from a cache.
            seconds = _median(lambda route=route: _fetch(url + route), add_step)  # type: ignore[misc]
            _row(f"`/{route.replace(peer_id(0), 'ID')}`", seconds, len(_fetch(url + route)))
        if find_chromium():
            _time_the_page(url, add_step)
        else:
            print("| Opening the page | skipped: chromium is not on PATH | |")
        _row("What it adds to the coordinator's exit", _seconds(stack.close))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dashboard", description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--peers", type=int, default=1000)
    arguments = parser.parse_args()
    if arguments.steps < 1 or not 1 <= arguments.peers <= 4096:
        parser.error("--steps must be at least 1, and --peers from 1 to 4096")
    with tempfile.TemporaryDirectory() as folder:
        measure(arguments.steps, arguments.peers, Path(folder))


if __name__ == "__main__":
    main()
