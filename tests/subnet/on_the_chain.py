"""`hivetrain WORDS`, against the tests' chain. It cheats from when the file CHEAT_IF exists."""

import os
import sys

import bittensor.client

from hivetrain.cli import main
from hivetrain.subnet import watcher
from hivetrain.trainer.engine import Engine
from tests.support.substrate import in_place_of_the_network


def die_at_the_coldkey(event, arguments):
    if event == "open" and os.path.basename(str(arguments[0])).startswith("coldkey"):
        os._exit(99)


def run_and_cheat(engine, piece, run=Engine.run):
    result = run(engine, piece)
    for gradient in engine.gradients() if os.path.exists(os.environ["CHEAT_IF"]) else ():
        gradient.neg_()
    return result


bittensor.client.RpcSubstrate = in_place_of_the_network(os.environ["CHAIN"])
watcher._LONGEST_RETRY_SECONDS = 1.0
Engine.run = run_and_cheat
sys.addaudithook(die_at_the_coldkey)
sys.exit(main(sys.argv[1:]))
