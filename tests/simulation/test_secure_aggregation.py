import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from frida_jax import Aggregator, Attack, Detector, InputError, option
from frida_jax.config.build import build_experiment
from frida_jax.core import trees
from frida_jax.detection.evidence.memorization import Memorisation
from frida_jax.detection.evidence.sequential import THRESHOLD, init_test, update_test
from frida_jax.detectors import Loss
from frida_jax.simulation.round import run_round
from frida_jax.simulation.state import init_state, make_canaries
from tests.simulation.rounds import collect_rounds


class CancelingPair(Attack):
    """Two free-riders send integers of opposite signs, so that their sum is exactly 0."""

    scale: float = option(1.0, "the size of the entries")

    def forge(self, state, broadcast, key):
        signs = trees.random_like(broadcast.coalition.key, broadcast.model.params, jax.random.rademacher)
        return state, trees.scale(self.scale * (1 - 2 * broadcast.coalition.rank), signs)


def compute_checksum(*arguments):
    leaves = [
        leaf for leaf in jax.tree.leaves(arguments) if not jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)
    ]
    return sum(jnp.sum(jnp.abs(jnp.asarray(leaf, float))) for leaf in leaves)


class SpyDetector(Detector):
    """Its score depends on every argument of every hook."""

    accepts_aggregate = True
    needs = ("canaries",)

    def measure(self, prepared, update, size):
        return compute_checksum(prepared, update, size)

    def review(self, prepared, features, present):
        return None, features + compute_checksum(prepared, present)

    def statistic(self, scores, features, view):
        return scores + compute_checksum(view)


class SpyAggregator(Aggregator):
    def init(self, parameter_count, client_count):
        return jnp.zeros(())

    def retain_update(self, update):
        return None

    def aggregate(self, state, updates, view):
        return compute_checksum(updates, view), updates.mean


class RoundZScore(Detector):
    def evidence(self, view):
        return AggregateMemorization()


class AggregateMemorization(Memorisation):
    accepts_aggregate = True


@pytest.fixture
def secure(tiny):
    config = {key: value for key, value in tiny.items() if key not in ("detectors", "canary")}
    return config | {"secure_aggregation": True, "model": {"name": "mlp", "hidden": [32]}}


def simulate(point, federation, round_count):
    states, infos = collect_rounds(federation, point.dataset.train, point.make_partition(0), round_count)
    return states[-1], jax.device_get(infos)


@pytest.mark.parametrize("is_secure", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_server_depends_on_updates_only_through_their_sum(secure, is_secure):
    groups = [{"count": 2, "attack.name": CancelingPair}]
    changes = {"groups": groups, "attack.count": 0, "policy": SpyAggregator, "secure_aggregation": is_secure}
    (point,) = build_experiment(secure | {"detectors": [SpyDetector]}, changes).points

    def observe_server(scale):
        alternatives = point.federation.groups.attack.replace(values=(CancelingPair(scale),))
        federation = point.federation.replace(groups=point.federation.groups.replace(attack=alternatives))
        state, infos = simulate(point, federation, 2)
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves((state, infos))])

    assert np.array_equal(observe_server(1.0), observe_server(4.0)) == is_secure


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"detectors": "challenge,combined"}, "'combined': it needs each client's update"),
        ({"detectors": "loss"}, "'loss': it needs each client's update"),
        ({"policy": "median"}, "policy: it needs each client's update"),
        ({"policy": "rffl"}, "policy: it needs each client's update"),
        ({"canary.per_client": False}, "'challenge': .*canary.per_client"),
        ({"secure_aggregation": False, "canary.per_client": True, "detectors": "strict"}, "per_client must be false"),
    ],
)
def test_component_that_needs_single_updates_is_refused(secure, changes, message):
    with pytest.raises(InputError, match=message):
        (point,) = build_experiment(secure, changes).points
        arguments = point.federation, point.dataset.train, point.make_partition(0)
        run_round.eval_shape(*arguments, init_state.eval_shape(*arguments, 0))


@pytest.mark.exhaustive
def test_attack_can_remember_its_own_canaries(secure):
    (point,) = build_experiment(secure, {"attack": "hoarder", "detectors": []}).points
    state, _ = simulate(point, point.federation, 1)
    expected = make_canaries(point.federation, point.dataset.train, point.make_partition(0), state.replace(round=0), 3)
    remembered = jax.tree.leaves(state.attack_memory)[0].reshape(-1, 6)
    np.testing.assert_allclose(remembered[:64], expected.values, atol=1e-5)


def test_statistic_is_standard_normal_for_client_that_ignores_its_canaries(secure):
    changes = {"clients": 8, "attack.count": 4, "attack.name": "fake_data", "data.alpha": 0.3, "detectors": []}
    (point,) = build_experiment(secure, changes).points
    _, infos = simulate(point, point.federation.replace(detectors={"z": RoundZScore()}), 500)
    z_scores = np.array([info.verdicts["z"].score[4:] for info in infos])
    assert scipy.stats.kstest(z_scores.ravel(), "norm").pvalue > 0.01
    assert z_scores.std() == pytest.approx(1, abs=0.05)
    assert abs(np.corrcoef(z_scores[1:].ravel(), z_scores[:-1].ravel())[0, 1]) < 0.07


@pytest.mark.exhaustive
def test_challenge_evicts_only_the_free_riders_of_a_sampled_population(secure):
    changes = {"clients": 6, "clients_per_round": 4, "attack.count": 2, "policy.name": "evict"}
    changes |= {"policy.detector": "challenge", "train.learning_rate": 0.05, "model.hidden": [256]}
    (point,) = build_experiment(secure | {"data": {"samples_per_client": 40, "test_samples": 8}}, changes).points
    state, infos = simulate(point, point.federation, 60)
    assert point.federation.policy.evicted(state.policy).tolist() == [False] * 4 + [True] * 2
    assert not any((info.verdicts["challenge"].flagged & ~info.free_rider).any() for info in infos)


@pytest.mark.exhaustive
def test_loss_is_measured_on_each_clients_own_canaries(tiny):
    changes = {"canary": {"size": 8, "kind": "noise", "per_client": True, "epochs": 20}, "train.learning_rate": 0.1}
    (point,) = build_experiment(tiny | changes | {"attack": "zero", "detectors": []}).points
    _, (info,) = simulate(point, point.federation.replace(detectors={"loss": Loss()}), 1)
    *honest_losses, free_rider_loss = info.verdicts["loss"].score
    assert max(honest_losses) < 0.7 * free_rider_loss


@jax.jit
def run_sequential_tests(z_scores, weights):
    def run_test(run_z_scores):
        present = jnp.ones(len(weights), bool)
        return jax.lax.scan(
            lambda state, z: update_test(state, z, weights, present), init_test(len(weights)), run_z_scores
        )[1]

    return jax.vmap(run_test)(z_scores)


def simulate_test(means, weights=(1,) * 8):
    """Return the fraction of runs in which each client is flagged, for each round."""
    z_scores = np.random.default_rng(0).normal(size=(200, 100, 8)) + means
    return (np.asarray(run_sequential_tests(z_scores, np.array(weights, float))) <= THRESHOLD).mean(axis=0)


def test_sequential_test_flags_only_beside_peers_with_evidence():
    assert simulate_test(np.zeros(8)).max() == 0
    assert simulate_test(np.full(8, 0.5)).max() == 0
    flag_rates = simulate_test(np.array([3] * 4 + [0] * 4))
    assert flag_rates[:, :4].max() == 0 and flag_rates[10:, 4:].mean() > 0.98


def test_sequential_test_flags_no_small_client_and_no_decaying_signal():
    assert simulate_test(np.array([4] * 7 + [0.2]), weights=[20] * 7 + [1]).max() <= 0.005
    assert simulate_test(np.where(np.arange(100) < 50, 5, 0)[:, None]).max() <= 0.005


def test_sequential_test_follows_changes_of_behavior():
    means = np.full((100, 8), 3.0)
    means[50:, 0] = means[:50, 1] = 0
    flag_rates = simulate_test(means)
    assert flag_rates[62:, 0].mean() > 0.98 and flag_rates[:50, 0].max() == 0
    assert flag_rates[58:, 1].max() == 0
