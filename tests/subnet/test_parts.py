import json

import pytest
from bittensor import Wallet
from bittensor.sp_core import Keypair

from hivetrain.config.arguments import CoordinatorArguments, TrainerArguments
from hivetrain.config.peer import PeerSettings
from hivetrain.config.run import RunSettings
from hivetrain.config.sources import parse_arguments
from hivetrain.config.subnet import ChainSettings
from hivetrain.errors import ConfigError
from hivetrain.subnet.block_clock import BlockClock
from hivetrain.subnet.commitment import Commitment
from hivetrain.subnet.wallet import load_hotkey, not_registered
from hivetrain.swarm import with_defaults
from tests.support.strangers import identity, manifest_of

PEER = "QmSV8CiCiqqUFuT8XASovv45c1R7oz2UhE5imeoAMAn3Pe"
STORED = (
    f'{{"hivetrain":1,"run":"abababababababab","peer":"{PEER}","founder":"{PEER}",'
    '"addresses":["/ip4/11.77.1.2/tcp/31337"],"bucket":"s3://bees/run"}'
)


def commitment(*addresses, **settings):
    return Commitment.of(manifest_of(identity("founder")), PEER, PeerSettings(**settings), addresses)


def test_a_published_commitment_is_read_and_any_other_text_is_not():
    assert Commitment.read(STORED).initial_peers == [f"/ip4/11.77.1.2/tcp/31337/p2p/{PEER}"]
    assert Commitment.read(STORED).text == STORED
    for text in ("", "0xff", "[]", STORED[:-1], STORED.replace(":1,", ":2,"), STORED.replace("/tcp/31337", "/x")):
        assert Commitment.read(text) is None


def test_a_commitment_fits_the_chain_and_holds_nothing_private(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
    public = [f"/ip4/11.77.1.{host}/tcp/31337" for host in range(1, 30)]
    full = commitment("/ip4/192.168.1.2/tcp/1", *public, bucket="s3://bees/тест")
    assert 350 < len(full.text.encode()) <= 384 and "hush" not in full.text and Commitment.read(full.text) == full
    assert list(full.addresses) == public[: len(full.addresses)] and full.bucket == "s3://bees/тест"
    assert commitment(public[0], bucket="s3://bees/" + "a" * 300).text == commitment(public[0]).text
    assert json.loads(commitment(bucket="/home/ann/parts").text).keys() == {"hivetrain", "run", "peer"}
    assert commitment(bucket="s3://bees", bucket_links="https://bees.example").bucket == "https://bees.example"


def test_a_window_ends_at_a_multiple_of_its_blocks_even_while_the_chain_is_silent():
    now = 500.0
    clock = BlockClock(lambda: now)
    assert clock.window_left(10, otherwise=77) == 77
    clock.seen(1003, block_seconds=12)
    # At block 1009.5 the boundary is too near, so that window runs on to 1020.
    for now, left in ((500, 84), (506, 78), (578, 126), (584, 120), (500 + 1200, 84)):  # noqa: B007
        assert clock.window_left(10, otherwise=77) == pytest.approx(left)


def test_the_flags_are_those_that_miners_know():
    flags = "--netuid 7 --wallet.name a --wallet.hotkey=b --subtensor.network Local --subtensor.chain_endpoint"
    arguments = parse_arguments(TrainerArguments, [*flags.split(), "wss://node.example/secret-key"])
    assert (arguments.netuid, arguments.wallet_name, arguments.wallet_hotkey) == (7, "a", "b")
    assert arguments.network == "wss://node.example/secret-key"
    assert "on node.example;" in (text := str(not_registered("5F", arguments))) and "secret-key" not in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--wallet.name a", "give --netuid too"),
        ("--window_blocks 5", "give --netuid too"),
        ("--admission metagraph", "give its --netuid"),
        ("--netuid 7 --admission invite", "set admission to metagraph"),
        ("--netuid 7 --validators none", "follow verified work"),
        ("--netuid 7 --subtensor.network mainnet", "--subtensor.network: give one of finney"),
        ("--netuid 7 --window_blocks 5 --strategy auto", "auto decides window_blocks"),
    ],
)
def test_settings_that_cannot_work_are_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        parse_arguments(CoordinatorArguments, ["--config", "tiny", *flags.split()])


def test_a_subnet_gets_the_defences_and_keeps_them_at_a_restart():
    first = with_defaults(RunSettings(run_id="x", netuid=7, min_stake=5), None, trains=False, can_validate=True)
    assert (first.admission, first.validators, first.reducers) == ("metagraph", ["coordinator"], "trusted")
    assert with_defaults(RunSettings(run_id="x", netuid=7), first, trains=False, can_validate=True) == first
    for other in ({}, {"netuid": 8}):
        with pytest.raises(ConfigError, match="pass --netuid 7"):
            with_defaults(RunSettings(run_id="x", **other), first, trains=False)


def test_a_hotkey_that_cannot_sign_is_named_and_never_quoted(tmp_path):
    settings, key = ChainSettings(netuid=7, wallet_path=tmp_path), Keypair.create_from_uri("//ann")
    with pytest.raises(ConfigError, match="btcli wallet create --wallet default --wallet-hotkey default --wallet-path"):
        load_hotkey(settings)
    Wallet(path=str(tmp_path)).hotkey_file.set_keypair(key, encrypt=False)
    assert load_hotkey(settings).ss58_address == key.ss58_address
    file = tmp_path / "default" / "hotkeys" / "default"
    for text in ("", file.read_text()[:-20], "hush hush", json.dumps({"ss58Address": key.ss58_address})):
        file.write_text(text)
        with pytest.raises(
            ConfigError, match=r"^cannot sign with the hotkey 'default' of the wallet 'default' \(\w+\);"
        ):
            load_hotkey(settings)
