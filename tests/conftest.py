"""Keeps every test, and every process that it starts, off the network and on one thread."""

import contextlib
import gc
import os
import secrets
import signal
import socket
import zlib

import pytest

from tests.support.simulated_cuda import FAULTS_VARIABLE

# Held and never listened on, so that a request that misses the fake Hub or the S3 server is refused here.
_no_hub = socket.socket()
_no_hub.bind(("127.0.0.1", 0))

for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{_no_hub.getsockname()[1]}",
    AWS_EC2_METADATA_DISABLED="true",
    HF_ENDPOINT=f"http://127.0.0.1:{_no_hub.getsockname()[1]}",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    GLOO_SOCKET_IFNAME="lo",
    # A third of a short-lived daemon's time goes to collecting garbage.
    GOGC="off",
    GOMEMLIMIT="200MiB",
    HIVETRAIN_PORT_MAPPING="false",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
# A shell starts background jobs with SIGINT ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Each full collection walks the millions of objects that torch and transformers bring.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--all_combinations", action="store_true", help="run each case of a test under every strategy")
    parser.addoption("--only_cuda", action="store_true", help="run only the cuda tests, and fail without a device")


def _has_cuda_tests(path):
    return "mark.cuda" in path.read_text()


def pytest_ignore_collect(collection_path, config):
    """A GPU machine need not have the packages that the other test files import."""
    if config.getoption("only_cuda") and collection_path.match("test_*.py") and not _has_cuda_tests(collection_path):
        return True


def _sample(name, rows):
    """Of a row of cases for each strategy: every case, under gradients and under the local strategies in turn."""
    first, *local = rows
    if len(first) == 1:
        return [*first, *local[zlib.crc32(name.encode()) % len(local)]]
    return [(row := rows[turn % len(rows)])[turn % len(row)] for turn in range(max(len(rows), *map(len, rows)))]


def _is_long(item):
    return any(marker.args and marker.args[0] >= 300 for marker in item.iter_markers("timeout"))


def pytest_collection_modifyitems(config, items):
    """Every pair of a fault and a strategy would take too long, so that is left to --all_combinations."""
    grids, spare = {}, []
    for item in items:
        if "every_strategy" in (chosen := getattr(getattr(item, "callspec", None), "params", {})):
            grids.setdefault(item.originalname, {}).setdefault(chosen["every_strategy"], []).append(item)
    for name, grid in grids.items():
        if len(grid) > 1 and not config.getoption("all_combinations"):
            kept = _sample(name, list(grid.values()))
            spare += [item for row in grid.values() for item in row if item not in kept]
    if config.getoption("only_cuda"):
        spare += [item for item in items if not item.get_closest_marker("cuda") and item not in spare]
    config.hook.pytest_deselected(items=spare)
    # The longest go first, so that no worker is left running one while the others have finished.
    items[:] = sorted((item for item in items if item not in spare), key=_is_long, reverse=True)


def pytest_collection_finish(session):
    # hivemind warns as it loads, which would fail a first test that turns warnings into errors.
    from tests.support.daemons import unpack_daemon

    if hasattr(session.config, "cache"):
        unpack_daemon(session.config.cache.mkdir("p2pd"))
    # Trainer asks for full collections, each of which would walk the millions of objects that the imports brought.
    gc.freeze()


def pytest_configure(config):
    config.addinivalue_line("markers", "internet: uses the internet fixture, and so needs root")


def pytest_itemcollected(item):
    if "internet" in item.fixturenames:
        item.add_marker("internet")
    if item.get_closest_marker("cuda"):
        if not _has_cuda_tests(item.path):
            raise pytest.UsageError(f"--only_cuda would miss {item.nodeid}; write pytest.mark.cuda in its own file")
        item.fixturenames.insert(0, "cuda_rules")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            stop = pytest.fail if item.config.getoption("only_cuda") else pytest.skip
            stop("no CUDA device; `make test-cuda` simulates one")


@pytest.fixture(scope="session", autouse=True)
def cuda_faults(tmp_path_factory):
    """The file in which the simulated device lists its broken rules, for this process and its children."""
    path = tmp_path_factory.mktemp("cuda") / "faults"
    path.touch()
    os.environ[FAULTS_VARIABLE] = str(path)
    return path


@pytest.fixture
def cuda_rules(cuda_faults):
    """Every cuda test gets this. It fails the test on a broken rule, even one whose error was swallowed."""
    import torch

    # A trainer turns TF32 on for the whole process, and this test should not inherit that.
    torch.backends.cuda.matmul.allow_tf32 = False
    cuda_faults.write_text("")
    yield
    assert cuda_faults.read_text() == ""


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """Where trainers without --output_dir keep their identities."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", autouse=True)
def reused_keys():
    from tests.support.keys import next_key, rsa_that_makes

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hivetrain.transport.libp2p.key_file.rsa", rsa_that_makes(next_key))
        yield


@pytest.fixture(autouse=True)
def same_random_numbers(request):
    """So that a test passes or fails whichever tests its worker has run before."""
    import torch

    from tests.support.keys import start_test

    torch.manual_seed(0)
    start_test(request.node.nodeid)
    yield
    start_test(None)


@pytest.fixture(autouse=True)
def lean_daemons(request):
    """The tests of the daemon, and those that have NAT, start the daemon exactly as a user's peer does."""
    from tests.support.daemons import use_lean_daemons

    is_about_the_daemon = request.path.match("transport/*") or request.path.name == "test_starting.py"
    use_lean_daemons(not is_about_the_daemon and "internet" not in request.fixturenames)
    yield
    use_lean_daemons(True)


@pytest.fixture
def internet():
    from tests.support.internet import Internet, why_unavailable

    if reason := why_unavailable():
        pytest.skip(reason)
    with Internet() as network:
        yield network


@pytest.fixture(scope="session")
def warm(tmp_path_factory, state_home):
    from tests.support.warm import warm_commands

    with warm_commands(tmp_path_factory.mktemp("logs")) as start:
        yield start


@pytest.fixture
def organiser(warm, tmp_path):
    from tests.support.organiser import Organiser

    with Organiser(warm, tmp_path) as commands:
        yield commands


@pytest.fixture(scope="session")
def s3_admin(tmp_path_factory):
    from tests.support.s3 import s3_server

    with s3_server(tmp_path_factory.mktemp("s3")) as admin:
        yield admin


@pytest.fixture
def store(s3_admin, monkeypatch):
    """Name it before `swarm`, so that the peers close while it is still there."""
    from tests.support.s3 import Store

    with contextlib.closing(Store(s3_admin, secrets.token_hex(4), monkeypatch)) as store:
        yield store


@pytest.fixture
def dataset_hub(monkeypatch, tmp_path):
    from tests.support.dataset_hub import DatasetHub, point_clients_at

    with DatasetHub() as hub:
        point_clients_at(hub.url, tmp_path / "hub-cache", monkeypatch.setattr)
        yield hub


@pytest.fixture
def pretrained(tmp_path):
    from tests.support.jobs import save_small_gpt2

    return save_small_gpt2(tmp_path / "pretrained")


@pytest.fixture
def swarm(request):
    from tests.support.swarm import Swarm

    if "internet" in request.fixturenames:
        # First, so that the peers close while their network is still there.
        request.getfixturevalue("internet")
    with Swarm() as peers:
        yield peers


@pytest.fixture(params=["gradients", "diloco", "sparse", "slices"])
def every_strategy(request, swarm):
    from tests.support.swarm import STRATEGIES

    swarm.run_settings = STRATEGIES[request.param]
    return request.param


@pytest.fixture
def backlog_of_two(monkeypatch):
    """Lets only two updates wait for a trainer's `step()`, whatever their size."""
    monkeypatch.setattr("hivetrain.protocol.commit.Update.size", 1)
    return lambda trainer: setattr(trainer.manager.inbox.updates, "backlog_budget", 2)


@pytest.fixture
def fingerprint_every_step(monkeypatch):
    monkeypatch.setattr("hivetrain.swarm.leader.commit_signer._FINGERPRINT_TIME_SHARE", 1e9)


@pytest.fixture
def unused_port():
    """A loopback port that is held, so that nothing else can listen on it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
