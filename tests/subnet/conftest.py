"""The SDK's default network is the main one, so whatever makes a client runs on a host that has no route out."""

import json
from pathlib import Path

import pytest

from tests.support.commands import LOOPBACK, SMALL_RUN
from tests.support.swarm import wait_until

RUN = [flag for flag in SMALL_RUN if "target_batch_size" not in flag] + ["--target_batch_size=32"]


class Subnet:
    """Real wallets, and the commands that their owners start. A hotkey's name is also its command's folder."""

    def __init__(self, organiser, host):
        from tests.support.substrate import NETUID, SharedState

        self.organiser, self.host, self.root, self.netuid = organiser, host, organiser.root, NETUID
        self.chain, self.keys = SharedState(self.root / "chain.pickle"), {}
        self.register("owner")

    def hotkey(self, name):
        import bittensor as bt

        if name not in self.keys:
            wallet = bt.Wallet("mine", name, str(self.root / "wallets"))
            self.keys[name] = bt.sp_core.Keypair.create_from_uri(f"//{name}")
            wallet.hotkey_file.set_keypair(self.keys[name], encrypt=False)
            for file in (wallet.coldkey_file, wallet.coldkeypub_file):
                Path(file.path).touch()
        return self.keys[name].ss58_address

    def register(self, name, uid=None, **more):
        """With a uid, it takes that neuron's place."""
        from tests.support.substrate import Neuron

        with self.chain.changing() as state:
            uid = len(state.neurons) if uid is None else uid
            state.neurons[uid : uid + 1] = [Neuron(self.hotkey(name), last_update=state.block, **more)]
        return uid

    def command(self, *words, cheat_if="never"):
        environment = {"CHAIN": str(self.chain.path), "CHEAT_IF": str(self.root / cheat_if)}
        environment |= {"BTCLI_TOKEN_SYMBOLS_CACHE": str(self.root / "symbols.json")}
        script = str(Path(__file__).with_name("on_the_chain.py"))
        return self.organiser.command(script, *words, host=self.host, environment=environment)

    @property
    def flags(self):
        return ["--netuid", self.netuid, "--subtensor.network", "local"]

    def start(self, command, name, *flags, folder=None, **options):
        self.hotkey(name)
        wallet = ["--wallet.name", "mine", "--wallet.hotkey", name, "--wallet.path", self.root / "wallets"]
        own = [f"--output_dir={self.root / (folder or name)}", *[LOOPBACK] * (LOOPBACK not in flags)]
        return self.command(command, *self.flags, *wallet, *own, *flags, **options)

    def coordinator(self, *flags, name="owner", folder="run"):
        return self.start("coordinator", name, *RUN, f"--data={self.root / 'text.txt'}", *flags, folder=folder)

    def output_of(self, *words):
        command = self.command(*words)
        assert command.wait() == 0, command.output
        return command.output

    def commitment_of(self, name):
        return json.loads(wait_for(lambda: self.chain.read().commitment_of(self.hotkey(name))))

    def next_weights(self, uid, such_that=bool):
        """The first that this validator sets from now on, as shares by uid, for which the condition holds."""
        before = len(self.chain.read().accepted)

        def found():
            calls = (each for each in self.chain.read().accepted[before:] if each.uid == uid and hasattr(each, "dests"))
            shares = ({to: w / sum(c.weights) for to, w in zip(c.dests, c.weights, strict=True)} for c in calls)
            return next(filter(such_that, shares), None)

        return wait_for(found)


def wait_for(find):
    wait_until(find, 60)
    return find()


@pytest.fixture
def subnet(internet, organiser):
    return Subnet(organiser, internet.public_host())
