"""Calls a function on each of several gloo ranks, forked from one process that has imported the frameworks.

Run as a script, this is that process.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import signal
import sys
import traceback
from multiprocessing.connection import Client, Listener, wait

import psutil

from tests.support.ranks import rank_environments

_SECONDS = 60


@contextlib.contextmanager
def forked_ranks(warm, folder):
    """Gives `start(function, **arguments)`, which returns Ranks. The function is also given `pause`."""
    with warm(__file__, address := str(folder / "socket")) as server:
        server.expect("listening")
        yield lambda function, **arguments: Ranks(address, function, arguments)


class Ranks:
    """As a context manager, it kills them at the end."""

    def __init__(self, address, function, arguments):
        self._connections, self.processes = [], []
        for environment in rank_environments(2):
            self._connections.append(connection := Client(address))
            connection.send((environment, function, arguments))
            self.processes.append(psutil.Process(connection.recv()))

    def receive(self, rank):
        """What the rank has given to `pause`, returned or raised."""
        assert self._connections[rank].poll(_SECONDS), f"rank {rank} hangs"
        return self._connections[rank].recv()

    def resume(self, rank):
        self._connections[rank].send(None)

    def results(self):
        """What each rank has returned. The first error is raised."""
        results = {}
        while waiting := [each for each in self._connections if each not in results]:
            ready = wait(waiting, _SECONDS)
            assert ready, "a rank hangs"
            results[ready[0]] = result = ready[0].recv()
            if isinstance(result, Exception):
                raise result
        return [results[each] for each in self._connections]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _run_rank(connection):
    def pause(message):
        connection.send(message)
        connection.recv()

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    environment, function, arguments = connection.recv()
    connection.send(os.getpid())
    os.environ.update(environment)
    # The server's log then shows where a rank has crashed or hung.
    faulthandler.enable()
    faulthandler.dump_traceback_later(_SECONDS - 5)
    try:
        result = function(pause=pause, **arguments)
    except Exception as error:  # noqa: BLE001 - the test looks at it
        error.add_note(traceback.format_exc())
        result = error
    connection.send(result)


def _serve(address):
    importlib.import_module("tests.support.cpu_as_card").pretend()
    for name in ("lightning_ranks", "trainer_ranks"):
        importlib.import_module(f"tests.support.{name}")
    # Or each rank that needs one of these would import it.
    for name in ("bitsandbytes", "s3fs", "torch._inductor.compile_fx", "torch.distributed.checkpoint"):
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with Listener(address) as listener:
        print("listening", flush=True)
        while True:
            with listener.accept() as connection:
                if not os.fork():
                    try:
                        _run_rank(connection)
                    finally:
                        os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1])
