"""The command line: many schedules, one schedule with its trace, or the run at scale."""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable

from simulator.scale import report_scale
from simulator.world import Outcome, prepare_worker, run_schedule

_FAILURES_SHOWN = 20


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count; give a whole number from 1")
    return int(text)


def _report(outcomes: Iterable[Outcome]) -> int:
    started, schedules, failures = time.monotonic(), 0, 0
    reached: Counter[str] = Counter()
    failovers = defaultdict(list)
    for outcome in outcomes:
        schedules += 1
        reached.update(outcome.events.keys())
        for kind, seconds in outcome.failover_seconds:
            failovers[kind].append(seconds)
        if outcome.failure is not None:
            failures += 1
            if failures <= _FAILURES_SHOWN:
                print(f"--replay {outcome.seed}: {outcome.failure}", flush=True)
    print("Schedules that reached each case:")
    for event, count in sorted(reached.items()):
        print(f"  {event:20} {count:7}")
    for kind, times in sorted(failovers.items()):
        print(
            f"From a leader's {kind} to the next commit, {len(times)} times: "
            f"median {statistics.median(times):.1f} s, worst {max(times):.1f} s"
        )
    print(f"{schedules} schedules in {time.monotonic() - started:.0f} s; {failures} failed")
    return int(failures > 0)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m simulator", description="Try the swarm under seeded faults.")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--schedules", type=_positive, default=200, help="how many seeds to try (default: 200)")
    mode.add_argument("--replay", type=int, metavar="SEED", help="print everything that happens in one schedule")
    mode.add_argument("--scale", type=_positive, nargs="*", metavar="PEERS", help="measure rounds of many peers")
    parser.add_argument("--billions", type=_positive, help="with --scale: the model's parameters, sent in int8")
    parser.add_argument("--first_seed", "--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=_positive, default=multiprocessing.cpu_count(), help="processes to use")
    options = parser.parse_args(arguments)
    if options.scale is not None:
        report_scale(options.scale or [10, 100, 300, 1000], options.billions)
        return 0
    if options.replay is not None:
        outcome = run_schedule(options.replay, trace=print)
        print(outcome.failure or "Every invariant held.")
        return int(outcome.failure is not None)
    seeds = range(options.first_seed, options.first_seed + options.schedules)
    if options.jobs == 1:
        return _report(map(run_schedule, seeds))
    with multiprocessing.get_context("spawn").Pool(options.jobs, prepare_worker) as pool:
        return _report(pool.imap(run_schedule, seeds, chunksize=10))


if __name__ == "__main__":
    sys.exit(main())
