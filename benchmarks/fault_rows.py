"""The table's rows on faults and on many peers."""

from collections.abc import Callable, Iterator, Sequence
from statistics import mean, median

from benchmarks.rows import Bench, Line, round_seconds
from benchmarks.trial import Report

CHURN_MINUTES = 30
# Enough for each of 32 reducers to get a part.
CROWD_VALUES = 2**21


def _strike(bench: Bench, fault: str, times: int, leader: bool = False, stock: bool = False) -> list[Report]:
    return list(bench.trial("faults:strike", 1, fault=fault, leader=leader, times=times, stock=stock)[0]["records"])


def _agreement(records: Sequence[Report]) -> str:
    before, after = (sum(record[name] for record in records) for name in ("identical_before", "identical"))
    return f"survivors identical {after} times of {len(records)} ({before} before the fault)"


def _added_delay(records: Sequence[Report]) -> str:
    added = [max(record["longest"], record["after"]) - record["usual"] for record in records]
    usual = median(record["usual"] for record in records)
    return (
        f"a step of {usual:.2f} s delayed by {median(added):.2f} s, at worst {max(added):.2f} s; {_agreement(records)}"
    )


def _longest_step(records: Sequence[Report]) -> str:
    longest = [record["longest"] for record in records]
    return (
        f"that step took {median(longest):.2f} s, at worst {max(longest):.2f} s, and later ones at worst "
        f"{max(record['after'] for record in records):.2f} s (usually {median(r['usual'] for r in records):.2f} s); "
        f"{_agreement(records)}"
    )


def kills(bench: Bench) -> Iterator[Line]:
    ours, stock = _strike(bench, "kill", 50), _strike(bench, "kill", 4, stock=True)
    yield "SIGKILL of a member at a random moment", _added_delay(ours), f"stock: {_added_delay(stock)}", ""


def stalls(bench: Bench) -> Iterator[Line]:
    for fault, name in (("suspend", "A member suspended"), ("drop", "A member's packets dropped")):
        ours, stock = _strike(bench, fault, 6), _strike(bench, fault, 1, stock=True)
        yield name, _longest_step(ours), f"stock: {_longest_step(stock)}", ""


def lost_leader(bench: Bench) -> Iterator[Line]:
    for fault, times, name in (("kill", 10, "The leader killed"), ("drop", 3, "The leader's packets dropped")):
        records = _strike(bench, fault, times, leader=True)
        yield name, f"{_longest_step(records)}; {sum(record['resyncs'] for record in records)} went back a step", "", ""


def churn(bench: Bench) -> Iterator[Line]:
    (run,) = bench.trial("faults:churn", 1, data=bench.data, minutes=CHURN_MINUTES)
    yield (
        f"{CHURN_MINUTES} minutes of churn: {run['kills']} kills, {run['steps']} steps",
        f"{run['committed']} samples committed; {run['diverged']} of {run['compared']} steps differ; "
        f"{run['resyncs']} resyncs",
        f"{run['computed']} computed",
        f"{run['committed'] / run['computed']:.1%}",
    )
    size = len(run["usage"]) // 6
    for index, name in enumerate(("The leader", "A member")):
        sixths = [[reading[index] for reading in run["usage"][n * size : (n + 1) * size]] for n in range(6)]
        megabytes, descriptors = ([median(r[column] for r in sixth) for sixth in sixths] for column in (0, 1))
        listed = (", ".join(f"{value:.0f}" for value in values) for values in (megabytes, descriptors))
        yield f"{name} and its daemon, by sixths of that run", "{} MB; {} descriptors".format(*listed), "", ""


def crowd(bench: Bench) -> Iterator[Line]:
    for members in (4, 8, 16, 32):
        leader, *others = bench.trial("crowd:rounds", members + 1, values=CROWD_VALUES, steps=8)
        stock = round_seconds(bench.trial("stock:exchange", members, values=CROWD_VALUES, rounds=3, compression="int8"))
        yield (
            f"{members} members, 2M values, a step",
            f"{leader['wall']:.2f} s; the leader {leader['messages']:.0f} messages and {leader['cpu'] * 1000:.0f} ms; "
            f"a member sends {mean(member['payload'] for member in others) / 1e6:.2f} MB",
            f"stock's 8-bit exchange {stock:.2f} s",
            "",
        )


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {
    row.__name__: row for row in (kills, stalls, lost_leader, churn, crowd)
}
SHAPED_ROWS = {"stalls", "lost_leader"}
