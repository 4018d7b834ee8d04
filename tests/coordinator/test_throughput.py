import queue
from math import nan

from hivetrain.coordinator.throughput import Throughput
from hivetrain.errors import NetworkError
from hivetrain.swarm.peer.dht_metrics import PeerMetrics


class ScriptedDhtMetrics:
    """Each `read` waits for the test, as a slow lookup would."""

    def __init__(self):
        self._asked, self._answers = queue.Queue(), queue.Queue()

    def read(self):
        self._asked.put(None)
        answer = self._answers.get()
        if isinstance(answer, Exception):
            raise answer
        return {peer: record(speed) for peer, speed in answer.items()}

    def wait_for_a_read(self):
        self._asked.get(timeout=30)

    def answer(self, answer):
        self._answers.put(answer)
        self.wait_for_a_read()


def record(speed):
    return PeerMetrics(step=1, samples_per_second=speed, samples_accumulated=8, loss=1.0, mini_steps=1)


def test_sums_believable_speeds_of_members_and_never_waits_for_a_read():
    dht_metrics, members = ScriptedDhtMetrics(), {"a", "b", "nan", "negative", "silent"}
    with Throughput(dht_metrics, period=0) as throughput:
        dht_metrics.wait_for_a_read()
        assert throughput.samples_per_second(members) is None

        dht_metrics.answer(NetworkError("the DHT is down"))
        dht_metrics.answer({"a": 10.0, "b": 5.0, "nan": nan, "negative": -3.0, "stranger": 1e6})
        assert throughput.samples_per_second(members) == 15.0
        members.remove("b")
        assert throughput.samples_per_second(members) == 10.0
