"""A strategy, a codec and an outer optimizer from outside the package, and peers that lack them."""

import contextlib
import dataclasses
import json
import math
import runpy
import shutil
import subprocess
import sys

import pytest
import torch

import hivetrain
from hivetrain.audit.run import run_audit
from hivetrain.compression import get_codec
from hivetrain.config.admin import AuditArguments
from hivetrain.config.compatibility import for_other_releases
from hivetrain.config.doctor import DoctorArguments
from hivetrain.config.registry import REGISTRIES
from hivetrain.config.run import RunSettings
from hivetrain.doctor.run import run_doctor
from hivetrain.errors import ConfigError, MismatchError, ProtocolError
from hivetrain.plan.run import make_plan
from hivetrain.protocol.manifest import Manifest
from hivetrain.replica.replica import Replica
from tests.plan.test_plan import arguments as plan_arguments
from tests.strategies.test_rules import RATE, STEPS, VALUES, assert_near, flat, noise, real_round, start, weighted
from tests.support.swarm import LOOPBACK, ROOT, adamw, assert_identical, build_model, one_round

EXAMPLE = ROOT / "examples" / "own_strategy.py"
OWN = {"strategy": "fedprox", "compression": "sign", "outer_optimizer": "heavy_ball"}
ENTRY_POINTS = """
[hivetrain.strategies]
fedprox = their_methods:FedProx
gone = their_methods:Gone
misplaced = their_methods:SignCodec
[hivetrain.codecs]
sign = their_methods:SignCodec
[hivetrain.outer_optimizers]
heavy_ball = their_methods:HeavyBall
"""


@pytest.fixture(autouse=True)
def fresh_registries(monkeypatch):
    for registry in REGISTRIES.values():
        monkeypatch.setattr(registry, "_classes", {})


@pytest.fixture
def registered():
    return runpy.run_path(str(EXAMPLE))


@pytest.fixture
def importable(tmp_path, monkeypatch):
    """The example's classes, in a module that could be imported and that registers nothing by itself."""
    lines = EXAMPLE.read_text().splitlines(keepends=True)
    (tmp_path / "their_methods.py").write_text("".join(line for line in lines if not line.startswith("@")))
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("their_methods", None)


@pytest.fixture
def installed(importable):
    (record := importable / "their_methods-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: their_methods\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(ENTRY_POINTS)


@contextlib.contextmanager
def lacking(setting):
    """Within it, this process is one that never registered the example's class for that setting."""
    kind = REGISTRIES[setting]._classes.pop(OWN[setting])
    yield
    REGISTRIES[setting].add(OWN[setting], kind)


def parse(**settings):
    return RunSettings.parse({"run_id": "test", **settings})


def signs(values):
    return torch.where(values > 0, 1, -1) * values.abs().mean()


def fedprox_progress(shared, peer, round_index):
    weights = shared.clone().requires_grad_()
    inner = torch.optim.SGD([weights], lr=RATE)
    for step in range(STEPS[peer]):
        target = noise(peer, round_index * STEPS[peer] + step)
        ((weights - target).square().sum() / 2 + 0.5 * (weights - shared).square().sum() / 2).backward()
        inner.step()
        inner.zero_grad()
    return shared - weights.detach()


@pytest.mark.parametrize("source", ["registered", "installed"])
def test_two_peers_step_as_plain_pytorch_does(swarm, request, source):
    request.getfixturevalue(source)
    start(swarm, **OWN, outer_learning_rate=0.7, outer_momentum=0.5)
    shared = noise(-1)
    outer = torch.optim.SGD([shared], lr=0.7, momentum=0.5)
    for index in range(3):
        shared.grad = signs(weighted([signs(fedprox_progress(shared, peer, index)) for peer in (0, 1)]))
        outer.step()
        assert_near(real_round(swarm), shared)
        assert_near(flat(swarm.trainers[1].model), shared)
    assert [part.size for part in swarm.trainers[0].opt.last_commit.parts] == [4 + VALUES // 8]


def test_the_example_trains_one_model_in_two_processes(swarm, warm):
    with warm(EXAMPLE) as founder:
        address = founder.expect(r"(/ip4/\S+)\n")[1]
        with pytest.raises(MismatchError, match="uses the strategy 'fedprox', which is not installed"):
            swarm.add(run_id="own-strategy", initial_peers=[address])
        with warm(EXAMPLE, address) as joiner:
            assert (founder.wait(100), joiner.wait()) == (0, 0)
    answers = [example.expect(r"is about (\S+)")[1] for example in (founder, joiner)]
    assert answers[0] == answers[1]
    assert float(answers[0]) == pytest.approx(math.sin(1), abs=0.15)


def test_a_strategy_can_choose_the_values_of_each_round(swarm):
    @hivetrain.register("by_tensor")
    class ByTensor(hivetrain.LocalSteps):
        traits = dataclasses.replace(hivetrain.LocalSteps.traits, takes_turns=True)

        @classmethod
        def turn_values(cls, layout):
            return max(layout.sizes)

        @classmethod
        def pieces(cls, layout, parent, dense):
            turn = parent.step % len(layout.sizes)
            first = sum(layout.sizes[:turn])
            return layout.between(0, layout.total) if dense else layout.between(first, first + layout.sizes[turn])

    start(swarm, strategy="by_tensor", max_steps=3)
    history = torch.stack([noise(-1), *(real_round(swarm) for _ in range(3))])
    moved = [[bool(each.any()) for each in step.split([8192, 1000])] for step in history.diff(dim=0)]
    assert moved == [[True, False], [False, True], [True, True]]


def test_an_outer_optimizer_that_returns_its_step_is_refused(swarm):
    @hivetrain.register("returning")
    class Returning(hivetrain.OuterOptimizer):
        def step(self, weights, mean, state, learning_rate, momentum):
            return weights - mean

    founder = swarm.add(strategy="diloco", outer_optimizer="returning", target_batch_size=8)
    with pytest.raises(ConfigError, match="change `weights` in place"):
        one_round([founder])


def test_a_joiner_gets_the_outer_optimizers_state(swarm, registered):
    founder = swarm.add(**OWN, outer_momentum=0.5, target_batch_size=8)
    one_round([founder])
    joiner = swarm.add()
    assert joiner.opt._replica.outer_state["velocity"][0].any()
    one_round([joiner], [founder])
    assert_identical(swarm.trainers)


@pytest.mark.parametrize("setting", OWN)
def test_a_peer_that_lacks_a_name_is_told_which(swarm, registered, setting):
    swarm.add(**OWN)
    message = f"uses the {REGISTRIES[setting].noun} '{OWN[setting]}', which is not installed"
    with lacking(setting), pytest.raises(MismatchError, match=message) as caught:
        swarm.add()
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("setting", OWN)
@pytest.mark.parametrize("name", ["their_methods", "their_methods:FedProx", "their_methods.FedProx", "\x1b[2J"])
def test_a_run_cannot_make_a_peer_import_a_module(importable, setting, name):
    blueprint = {"parameters": [], "buffers": [], "optimizer": "", "optimizer_attributes": {}, "groups": []}
    fields = {"genesis": "0" * 64, "founder": "Qm", "blueprint": blueprint, "job": {}, "files": {}}
    with pytest.raises(MismatchError, match="is not installed here") as caught:
        Manifest.from_bytes(json.dumps(fields | {"settings": {"run_id": "test", setting: name}}).encode())
    assert str(caught.value).isprintable()
    assert "their_methods" not in sys.modules


def test_a_mistyped_name_lists_the_installed_ones_without_importing_them(installed):
    with pytest.raises(ConfigError, match=r"--outer_optimizer: 'heavy' will not do; .* 'nesterov' or 'heavy_ball'"):
        RunSettings.parse({"run_id": "test", "outer_optimizer": "heavy"}, {"outer_optimizer": "--outer_optimizer"})
    assert "their_methods" not in sys.modules


@pytest.mark.parametrize(("name", "message"), [("gone", "cannot load the strategy"), ("misplaced", "not a subclass")])
def test_a_broken_entry_point_is_named(installed, name, message):
    with pytest.raises(ConfigError, match=message) as caught:
        _ = parse(strategy=name).steps_locally
    assert name in str(caught.value)


def test_a_bad_registration_is_refused(registered):
    for name, kind, message in [
        ("int8", registered["SignCodec"], "exists already"),
        ("fedprox", hivetrain.LocalSteps, "exists already"),
        ("Sign", registered["SignCodec"], "lower-case"),
        ("unfinished", hivetrain.OuterOptimizer, "has no step method"),
        ("sgd", torch.optim.SGD, "subclass hivetrain.LocalSteps"),
        (registered["FedProx"], None, "takes a name"),
    ]:
        with pytest.raises(ConfigError, match=message):
            hivetrain.register(name)(kind)


def test_a_notebook_can_define_its_class_again(registered):
    again = runpy.run_path(str(EXAMPLE))
    assert type(get_codec("sign")) is again["SignCodec"]


def test_a_codec_gets_its_checks_and_its_norm_from_decoding(registered):
    codec, values = get_codec("sign"), noise(0)
    codec.check(payload := codec.encode(values), VALUES)
    assert codec.norm(payload, VALUES) == pytest.approx(float(signs(values).norm()), rel=1e-4)
    for bad in (payload[:-1], codec.encode(values * torch.nan), codec.encode(values * 1e20)):
        with pytest.raises(ProtocolError):
            codec.check(bad, VALUES)


@pytest.mark.parametrize("setting", OWN)
def test_a_validated_run_refuses_it_by_name(registered, setting):
    settings = parse(**{"strategy": "diloco", setting: OWN[setting]}, validators="coordinator")
    with pytest.raises(ConfigError, match=f"a validator cannot check .* '{OWN[setting]}'"):
        Replica(adamw(build_model(0, hidden=4))).follow(settings, trains=False)


def test_a_run_is_audited_and_resumes_only_with_the_same_outer_optimizer(swarm, registered, tmp_path, capsys):
    def coordinate(**changes):
        model = build_model(0, hidden=16)
        options = {"run_id": "test", "output_dir": tmp_path / "run", "host_maddrs": LOOPBACK, "target_batch_size": 16}
        settings = OWN | {"outer_momentum": 0.5, "max_steps": 4, "save_checkpoint_step_interval": 2} | changes
        return hivetrain.Coordinator(adamw(model), model=model, **options, **settings)

    with coordinate() as coordinator:
        swarm.add(build_model(0, hidden=16), initial_peers=coordinator.addresses, target_batch_size=None).train()
        assert coordinator.wait(60)
    audit = AuditArguments.parse({"output_dir": shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=True)})
    run_audit(audit)
    assert capsys.readouterr().out.count("is what the updates since") == 2
    with pytest.raises(MismatchError, match="outer_optimizer is 'nesterov' here and 'heavy_ball' in the run"):
        coordinate(outer_optimizer="nesterov", max_steps=8).close()
    with lacking("compression"), pytest.raises(MismatchError, match="the codec 'sign'"):
        run_audit(audit)


def test_plan_forecasts_it(installed):
    own = make_plan(plan_arguments("diloco", " ".join(f"--{setting}={name}" for setting, name in OWN.items())))
    int8 = make_plan(plan_arguments("diloco", "--compression=int8"))
    assert own.given.round.member.sent == pytest.approx(int8.given.round.member.sent / 8.25, rel=0.05)
    assert [option.arguments.strategy for option in own.others] == ["gradients", "diloco", "sparse", "slices"]


def test_doctor_forecasts_it_or_names_what_is_missing(swarm, registered, capsys, monkeypatch):
    monkeypatch.setattr("hivetrain.swarm.peer.link_probe._BURST_SECONDS", 0.02)
    flags = {"host_maddrs": LOOPBACK, "port_mapping": False, "device": "cpu", "cache_gb": 0.001, "trial_seconds": 0}
    arguments = DoctorArguments.parse(flags | {"initial_peers": swarm.add(**OWN).opt.addresses})
    run_doctor(arguments)
    assert "parameters by fedprox" in (output := capsys.readouterr().out) and "a step sends" in output
    with lacking("strategy"), pytest.raises(hivetrain.HivetrainError):
        run_doctor(arguments)
    assert "the strategy 'fedprox'" in capsys.readouterr().out


def test_the_outer_optimizer_is_stored_only_if_a_run_changes_it(registered):
    assert "outer_optimizer" not in json.dumps(for_other_releases(parse(strategy="diloco")))
    stored = for_other_releases(parse(strategy="diloco", outer_optimizer="heavy_ball"))
    assert stored["outer_optimizer"] == "heavy_ball" and "outer_optimizer" in stored["in_use"]
    assert parse(strategy="slices", outer_optimizer="heavy_ball").unread() == ["outer_optimizer"]


def test_built_in_traits_are_known_without_torch():
    script = """
import sys
from hivetrain.config.registry import STRATEGIES
from hivetrain.config.run import RunSettings
for name in STRATEGIES.built_in:
    assert not RunSettings.parse({"run_id": "test", "strategy": name}).unread()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("setting", OWN)
def test_every_built_in_name_leads_to_a_class_of_its_kind(setting):
    registry = REGISTRIES[setting]
    assert all(registry.accepts(registry.load(name)) for name in registry.built_in)
