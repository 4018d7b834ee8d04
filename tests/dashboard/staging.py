"""A real dashboard over a run whose every overview the test writes, and a client for any dashboard."""

import contextlib

import requests

from benchmarks.dashboard import JOIN, entry_after, line_of, overview_of
from hivetrain.config.dashboard import DashboardSettings
from hivetrain.dashboard import Dashboard
from hivetrain.dashboard.recorder import Source
from hivetrain.protocol.commit import Head
from hivetrain.storage.commit_log import CommitLog
from tests.support.swarm import wait_until

GENESIS = Head(step=0, hash=bytes(32))
# Markup, a quote and a backslash for Prometheus, and a right-to-left word.
NAME = '<img src=x onerror="document.title=1"> \\ נחל &amp;'


class Client:
    def __init__(self, url):
        self.url = url

    def request(self, path, method="GET", **options):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, self.url + path, timeout=30, **options)

    def get(self, route, **parameters):
        response = self.request(f"api/v1/{route}", params=parameters)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, *kinds):
        """The oldest first."""
        return self.get("events", kind=kinds, limit=1000)["events"][::-1]

    def wait_for(self, kind, count=1):
        wait_until(lambda: len(self.events(kind)) >= count)
        return self.events(kind)[-1]


class Stage(Client, contextlib.ExitStack):
    def __init__(self, folder, steps=0, peers=0, port=0):
        contextlib.ExitStack.__init__(self)
        self.run = overview_of(steps, peers)
        self.log = self.enter_context(contextlib.closing(CommitLog(GENESIS, {})))
        self.dashboard = self.enter_context(Dashboard(DashboardSettings(dashboard_port=port), folder, "made-up"))
        self.dashboard.restore([line_of(step, peers) for step in range(1, steps + 1)])
        self.url = self.dashboard.url

    def start(self, join=JOIN, overview=None):
        source = Source("Leader", self.log, overview or (lambda: self.run), lambda: True, lambda: False)
        self.enter_context(self.dashboard.following(source, join))
        wait_until(lambda: self.get("run")["leader"])
        return self

    def change(self, **changes):
        self.run = self.run.model_copy(update=changes)

    def publish(self, **changes):
        """Return once the dashboard has seen the changes, of which the first must be a key of the API."""
        self.change(**changes)
        key, value = next(iter(changes.items()))
        wait_until(lambda: self.get("run")[key] == value)

    def change_peer(self, index, **changes):
        peers = list(self.run.peers)
        peers[index] = peers[index].model_copy(update=changes)
        self.change(peers=tuple(peers))

    def commit(self, samples):
        self.log.append(entry_after(self.log.head, samples))
