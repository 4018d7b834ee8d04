"""Deadlines. Each restarts when its peer makes progress; none compares two peers' clocks."""

HEARTBEAT_SECONDS = 1.0
# A member or leader that says nothing for this long is gone.
SILENCE_SECONDS = 8.0
# What every wait allows for latency and a busy machine, before counting bytes.
GRACE_SECONDS = 5.0
# What a trainer is allowed for its quota, beyond the time in which idle ones could have done the work.
QUOTA_GRACE_SECONDS = 1.0
# Bytes a second (1 Mbit/s) below which a link is not waited for.
MIN_RATE = 125_000
# Once most contributors have delivered everything, the rest have this many times as long.
STRAGGLER_FACTOR = 8.0
# After a commit, a reducer that sends nothing for this long is passed over for another source.
STALL_SECONDS = 2.0
# A member reports a fetch from a forwarder that takes longer than this.
QUICK_FETCH_SECONDS = 0.25
# An async upload that is unfinished after this long is requested afresh. Nobody waits for it meanwhile.
ASYNC_UPLOAD_SECONDS = 600.0
# A peer that is polled has this long to answer.
POLL_SECONDS = 3.0
# A standby that takes over waits this long, at most, to hear from all the members.
GATHER_SECONDS = 3.0
# A standby that hears nobody at all has probably lost its own link, and waits this long before it leads alone.
CUT_OFF_SECONDS = 10.0


def forwarding_timeout(size: int) -> float:
    """Seconds to wait for a forwarder's copy of a message, before asking the leader for it."""
    return STALL_SECONDS + size / MIN_RATE


def part_timeout(part_bytes: int, reducers: int, ceiling: float) -> float:
    """Seconds to wait for a peer's next part, while its link also serves the other reducers."""
    return min(ceiling, GRACE_SECONDS + part_bytes * reducers / MIN_RATE)
