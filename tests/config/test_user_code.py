import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import frida_jax
from frida_jax.config.build import build_experiment
from frida_jax.detectors import AtMost
from frida_jax.federation import Reweighting, Weighing
from tests.fixtures import assert_same_results

SOURCE = """
import flax.linen as nn
import jax
import jax.numpy as jnp
from frida_jax import Aggregator, Attack, Detector, option

FACTOR = 1.0

class Net(nn.Module):
    num_classes: int
    width: int = 5

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.num_classes)(nn.relu(nn.Dense(self.width)(x)))

class Constant(Attack):
    value: float = option(0.5, "every entry")

    def forge(self, state, broadcast, key):
        return state, jax.tree.map(lambda leaf: jnp.full_like(leaf, self.value), broadcast.model.params)

class Largest(Detector):
    def measure(self, view, update, size):
        return FACTOR * jnp.max(jnp.array([jnp.abs(leaf).max() for leaf in jax.tree.leaves(update)]))

class ScaledMean(Aggregator):
    factor: float = option(1.0, "the factor on the mean update", at_least=0)

    def aggregate(self, state, updates, view):
        return state, jax.tree.map(lambda leaf: self.factor * leaf.mean(axis=0), updates.stacked)

class Unreduced(Aggregator):
    def aggregate(self, state, updates, view):
        return state, updates.stacked
"""


@pytest.fixture
def user_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "user.py"
    path.write_text(SOURCE)
    return path


@pytest.fixture
def user_config(tiny, user_file):
    return tiny | {
        "model": {"name": "user.py:Net", "width": 3},
        "attack": "user.py:Constant",
        "detectors": ["user.py:Largest"],
        "sweep": {"attack.value": [2, 3]},
    }


def test_user_components_run_and_stale_results_are_not_reused(user_config, user_file, monkeypatch):
    results = frida_jax.run(user_config, "out")
    free_riders = results.detections.query("free_rider")
    assert (free_riders["score"] == free_riders["attack.value"]).all() and free_riders["flagged"].all()
    monkeypatch.chdir("out")
    assert_same_results(frida_jax.run("config.json", "."), results)
    user_file.write_text(SOURCE.replace("FACTOR = 1.0", "FACTOR = 2.0"))
    edited = frida_jax.run("config.json", ".").detections.query("free_rider")
    assert (edited["score"] == 2 * edited["attack.value"]).all()
    user_file.write_text(SOURCE.replace("leaf, self.value)", "leaf, -self.value)"))
    with pytest.raises(frida_jax.InputError, match="traced program of attack differs"):
        frida_jax.run("config.json", ".")


def test_program_digest_covers_closure_values(tiny):
    def get_digests(scale):
        def sum_biases(update):
            return scale.sum() * update["Dense_0"]["bias"].sum()

        return build_experiment(tiny, {"detectors": [sum_biases]}).points[0].record.programs

    assert get_digests(np.ones(2)) == get_digests(np.ones(2)) != get_digests(np.zeros(2))


@pytest.mark.process
def test_program_digests_ignore_script_changes_outside_components(user_config, tmp_path):
    def get_digests(source, seeds):
        overrides = f"dict(seeds={seeds}, model=Net(4), attack=Constant(), detectors=[Largest])"
        call = f"build_experiment({user_config!r}, {overrides})"
        (tmp_path / "script.py").write_text(
            f"{source}\nfrom frida_jax.config.build import build_experiment\nprint({call}.points[0].record.programs)"
        )
        return subprocess.run([sys.executable, "script.py"], check=True, capture_output=True).stdout

    user_config["model"] = {}
    assert (
        get_digests(SOURCE, 1)
        == get_digests("\n" + SOURCE, 2)
        != get_digests(SOURCE.replace("FACTOR = 1.0", "FACTOR = 2.0"), 1)
    )


def test_program_digests_ignore_config_file_changes_outside_components(user_config, tmp_path):
    def get_digests(source, seeds):
        config = f"{user_config | {'model': {}}!r} | dict(seeds={seeds}, attack=Constant(), detectors=[Largest])"
        (tmp_path / "config.py").write_text(f"{source}\ndef get_config():\n    return {config}")
        return build_experiment("config.py").points[0].record.programs

    edited_sources = (SOURCE.replace("FACTOR = 1.0", "FACTOR = 2.0"), SOURCE.replace(".max(", ".min("))
    assert (
        get_digests(SOURCE, 1)
        == get_digests("\n" + SOURCE, 2)
        not in [get_digests(source, 1) for source in edited_sources]
    )


def test_user_attack_with_options_is_swept_with_built_in(user_config):
    sweep = {"attack.name": ["lin", "user.py:Constant"]}
    built_in, user_defined = build_experiment(user_config | {"sweep": sweep}, {"attack.value": 7}).points
    assert user_defined.federation.attack.value == 7 and "attack.value" not in built_in.record.settings


def test_user_aggregator_runs_with_option(tiny, user_file):
    results = frida_jax.run(tiny, policy="user.py:ScaledMean", sweep={"policy.factor": [0, 1]})
    losses = results.rounds.groupby("policy.factor")["loss"].agg(list)
    assert len(set(losses[0.0])) == 1
    np.testing.assert_allclose(losses[1.0], frida_jax.run(tiny).rounds["loss"], rtol=1e-5)
    assert results.config["policy"]["name"] == f"{user_file}:ScaledMean"


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("user.py:Unreduced", r"the policy: Aggregator\.aggregate must return.*\(6, 8\).*got.*\(4, 6, 8\)"),
        ({"name": "user.py:ScaledMean", "factor": -1}, r"policy\.factor must be a number >= 0, got -1"),
        ({"name": "user.py:ScaledMean", "facter": 2}, r"Did you mean 'policy\.factor'"),
    ],
)
def test_invalid_user_aggregator_is_refused_by_name(tiny, user_file, policy, message):
    with pytest.raises(frida_jax.InputError, match=message):
        build_experiment(tiny, {"policy": policy})


def test_inherited_field_without_annotation_is_refused():
    with pytest.raises(frida_jax.InputError, match=r"Unannotated\.rule needs a type annotation"):

        class Unannotated(frida_jax.Detector):
            rule = AtMost(0.1)


class WrongShape(Reweighting):
    def weigh(self, state, updates, sizes, present):
        return state, Weighing(sizes[:, None], sizes, present)


class IntegerTotal(frida_jax.Detector):
    def init(self, view, clients):
        return jnp.zeros(clients, int)

    def measure(self, view, update, size):
        return update["Dense_0"]["bias"].sum()

    def score(self, state, features, present, key):
        return state + features, state + features


class ScoresWithoutState(IntegerTotal):
    def score(self, state, features, present, key):
        return features


class MisspeltScore(frida_jax.Detector):
    init, measure, scores = IntegerTotal.init, IntegerTotal.measure, IntegerTotal.score


class UpdateWithoutState(frida_jax.Attack):
    def forge(self, state, broadcast, key):
        return broadcast.last_update


class UninitializedAttack(frida_jax.Attack):
    def forge(self, state, broadcast, key):
        return broadcast.round, broadcast.last_update


class UnflattenedState(frida_jax.Aggregator):
    def init(self, parameter_count, client_count):
        return jnp.zeros(parameter_count)

    def aggregate(self, state, updates, view):
        return updates.mean, updates.mean


INTEGER_STATE_MESSAGE = r"'IntegerTotal': its state.*expected \(state: int32\[4\]\), got \(state: float32\[4\]\)"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"detectors": [IntegerTotal]}, INTEGER_STATE_MESSAGE),
        ({"detectors": [IntegerTotal], "clients": 6, "clients_per_round": 4}, INTEGER_STATE_MESSAGE),
        ({"detectors": [ScoresWithoutState]}, r"Detector\.score must return a pair \(state, scores\)"),
        ({"detectors": [MisspeltScore]}, r"init returns a state, but score\(.*\) is not defined"),
        ({"attack": UpdateWithoutState}, r"Attack\.forge must return a pair \(state, update\), got dict"),
        ({"attack": UninitializedAttack}, r"the attack: its state.*expected no arrays, got \(state: int32\[\]\)"),
        ({"policy": UnflattenedState}, r"expected \(state: float32\[92\]\), got \(state\['Dense_0'\]\['bias'\]"),
        ({"detectors": [lambda update: update["nothing"]]}, r"'<lambda>': KeyError.*test_user_code.py, line \d"),
        ({"detectors": [lambda update: update["Dense_0"]["bias"]]}, "one score for each client"),
        (
            {"attack": lambda broadcast, key: 0.0},
            r"the attack: Attack\.forge must return an update with the shapes.*got \(\)",
        ),
        ({"policy": WrongShape}, r"the policy: Weighing.weights must have shape \(4,\), got \(4, 1\)"),
        ({"detectors": ["loss"]}, "detector 'loss': it needs canaries"),
    ],
)
def test_invalid_component_is_refused_before_any_write(tiny, tmp_path, overrides, message):
    with pytest.raises(frida_jax.InputError, match=message):
        frida_jax.run(tiny, tmp_path / "out", **overrides)
    assert not (tmp_path / "out").exists()
