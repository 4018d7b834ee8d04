"""Whole subnets: the real commands, SDK and wallets, on the tests' chain."""

import itertools
import json
import re
import urllib.request

import pytest

from tests.support.organiser import next_step
from tests.support.replay import commits_in
from tests.support.swarm import wait_until

JOINED = r"Joined at step \d+ as (\w+)\n"


def fails_with(command, pattern, status=1):
    assert command.wait() == status and re.search(f"error: .*{pattern}", command.output), command.output


@pytest.mark.timeout(300)
def test_a_subnet_pays_its_miners_for_verified_work_and_a_cheat_nothing(subnet):
    root, chain = subnet.root, subnet.chain
    checker = subnet.register("validator", has_permit=True)
    uids = {name: subnet.register(name) for name in ("ann", "bob", "cy", "cheat")}
    coordinator = subnet.coordinator("--checks_per_round=4", "--credit_steps=10000", "--min_peers=4")
    coordinator.expect(r"trainer --netuid 7 --subtensor.network local --wallet.name WALLET --wallet.hotkey HOTKEY\n")
    published = subnet.commitment_of("owner")
    address = f"{published['addresses'][0]}/p2p/{published['peer']}"

    # Until anyone has earned a weight, the owner's uid has it all.
    validator = subnet.start("validator", "validator")
    assert subnet.next_weights(checker) == {0: 1.0}
    miners = {name: subnet.start("trainer", name, cheat_if=f"{name}-cheats") for name in uids}
    peers = {name: miner.expect(JOINED)[1] for name, miner in miners.items()}
    assert {name: subnet.commitment_of(name)["peer"] for name in uids} == peers
    subnet.next_weights(checker, lambda weights: weights.keys() == set(uids.values()))

    (root / "cheat-cheats").touch()
    fails_with(miners["cheat"], "banned from the run")
    subnet.next_weights(checker, lambda weights: weights.keys() == {uids["ann"], uids["bob"], uids["cy"]})
    fails_with(subnet.start("trainer", "cheat", folder="disguise"), f"hotkey is banned, as its peer {peers['cheat']}")

    # No fault of the chain stops the run or puts anyone out, and a miner can even restart.
    chain.set(fault="syncing")
    coordinator.expect("Going on without the chain.* has no subnet 7")
    chain.set(fault="silent")
    silent_from = next_step(coordinator)
    wait_until(lambda: next_step(coordinator) > silent_from + 5)
    chain.set(fault="down")
    miners["ann"].kill()
    assert subnet.start("trainer", "ann").expect(JOINED)[1] == peers["ann"]
    assert miners["bob"].wait(0) is None and miners["cy"].wait(0) is None
    chain.set(fault=None)

    # A newcomer takes cy's uid, and none of cy's credit.
    subnet.register("newcomer", uid=uids["cy"])
    fails_with(miners["cy"], "is not registered in subnet 7")
    subnet.output_of("set", "--pause", f"--output_dir={root / 'run'}")
    paid = {uids["ann"], uids["bob"]}
    subnet.next_weights(checker, lambda weights: weights.keys() == paid)

    # With the run at rest, everyone computes the same weights, and they are the log's.
    subnet.next_weights(checker)
    verified = {rating.peer: rating.after.verified for each in commits_in(root / "run") for rating in each.ratings}
    total = verified[peers["ann"]] + verified[peers["bob"]]
    expected = {uids[name]: pytest.approx(verified[peers[name]] / total, abs=1e-4) for name in ("ann", "bob")}
    assert subnet.next_weights(checker) == subnet.next_weights(0) == expected
    dry_run = subnet.command("validator", *subnet.flags, "--dry_run")
    rows = re.findall(r"^ *(\d+) +\w+ +([\d.]+)$", dry_run.expect(r"not set:\n.*\n.*\n.*\n")[0], re.MULTILINE)
    assert {int(uid): float(weight) for uid, weight in rows} == expected
    scores = json.loads(subnet.output_of("scores", *subnet.flags, "--format=json"))
    assert scores == json.loads(subnet.output_of("scores", root / "run", "--format=json"))
    with subnet.host.entered(), urllib.request.urlopen(coordinator.expect(r"is at (http\S+)")[1] + "api/v1/peers") as r:
        on_the_dashboard = json.load(r)["peers"]
    for listed in (scores["peers"], on_the_dashboard):
        assert {each["uid"]: each["weight"] for each in listed if each["weight"]} == expected
        assert {each["hotkey"]: each["peer"] for each in listed if each["hotkey"]} == {
            subnet.hotkey(name): peer for name, peer in peers.items()
        }
    assert re.search(rf"^ +2 +{subnet.hotkey('ann')} +{peers['ann']}", subnet.output_of("scores", root / "run"), re.M)

    stranger = subnet.command("trainer", f"--initial_peers={address}", "--client_mode", f"--output_dir={root / 'x'}")
    fails_with(stranger, "pass --netuid 7, --wallet.name")
    assert chain.read().refused == [] and validator.wait(0) is None
    coordinator.kill()
    assert peers["ann"] in subnet.output_of("audit", root / "run")


@pytest.mark.timeout(300)
def test_a_subnet_keeps_its_rules_under_a_standby(subnet):
    """With windows by blocks, a least stake, and weights under a timelock."""
    chain = subnet.chain
    chain.set(commit_reveal=True)
    uid = subnet.register("miner", stake=5)
    fails_with(subnet.start("trainer", "miner"), "owner has published no run", status=2)
    fails_with(subnet.coordinator(name="miner"), "miners follow only the owner", status=2)
    rules = ["--min_stake=5", "--window_blocks=10", "--target_batch_size=100000"]
    founder = subnet.coordinator(*rules, subnet.organiser.name_the_standby())
    first = subnet.commitment_of("owner")
    address = f"--initial_peers={first['addresses'][0]}/p2p/{first['peer']}"
    standby = subnet.start("coordinator", "owner", "--standby", address, folder="standby")
    standby_id = standby.expect(r"Standing by at step \d+ as (\w+)\n")[1]
    fails_with(subnet.start("trainer", "nobody"), "btcli subnets register --netuid 7 --network local --wallet mine", 2)
    doctor = subnet.start("doctor", "miner", "--trial_seconds=0")
    assert doctor.wait() == 0 and "the hotkey has uid 1" in doctor.output, doctor.output

    # Without the blocks, a window would take two minutes.
    miner = subnet.start("trainer", "miner")
    began = chain.read().block
    wait_until(lambda: next_step(founder) >= 4, 60)
    assert next_step(founder) <= (chain.read().block - began) / 10 + 1

    trial = subnet.coordinator("--dry_run", folder="trial")
    trial.expect("which are not set")
    assert subnet.commitment_of("owner") == first
    trial.kill()

    founder.kill()
    wait_until(lambda: subnet.commitment_of("owner")["peer"] == standby_id, 60)
    taken_over = len(chain.read().accepted)
    moved = subnet.start("trainer", "miner", folder="elsewhere")
    fails_with(miner, f"its hotkey now runs as {moved.expect(JOINED)[1]}")
    subnet.register("miner", uid=uid, stake=4.9)
    fails_with(moved, "less than the stake of 5")
    subnet.register("miner", uid=uid, stake=5)
    subnet.start("trainer", "miner").expect(JOINED)

    def timelocked(since=0):
        return [each.block for each in chain.read().accepted[since:] if each.function != "set_commitment"]

    wait_until(lambda: timelocked(taken_over))
    assert min(later - earlier for earlier, later in itertools.pairwise(timelocked())) >= chain.read().rate_limit
    # The SDK itself refuses weights that come too early, so those would show only in the log.
    assert chain.read().refused == [] and "Could not" not in founder.output + standby.output
