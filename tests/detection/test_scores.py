import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial
import scipy.stats

import frida_jax
from frida_jax.detection.detectors.labels import _ConsistencyState
from frida_jax.detection.evidence.autoencoder import GaussianMixture
from frida_jax.detectors import WEF, AtLeast, AtMost, Consistency, Diversity, MajorityVote, ZTest
from tests.fixtures import assert_close

ALL_PRESENT = np.ones(4, bool)
DISTRIBUTIONS = np.random.default_rng(0).dirichlet(np.ones(6), (2, 4)).astype("f")


@pytest.mark.parametrize(
    ("rule", "flags"),
    [(ZTest(), [0, 0, 0, 1]), (ZTest(0.5), [1, 1, 0, 1]), (AtLeast(3.0), [0, 0, 1, 1]), (AtMost(1.0), [1, 1, 0, 0])],
)
def test_rule_flags(rule, flags):
    _, decision = jax.device_get(jax.jit(rule.decide)(None, np.array([1.0, 1, 3, 9]), ALL_PRESENT))
    assert decision.flagged.tolist() == flags
    assert decision.suspicion[decision.flagged].min() > decision.suspicion[~decision.flagged].max()


def test_majority_vote_needs_more_than_half_of_window():
    rule, flags = MajorityVote(AtLeast(1.0), 4), []
    state = rule.init(1)
    for score in [1, 0, 1, 0, 1, 1, 0, 0]:
        state, decision = jax.jit(MajorityVote.decide)(rule, state, np.array([score], float), ALL_PRESENT[:1])
        flags.append(bool(decision.flagged[0]))
    assert flags == [1, 0, 1, 0, 0, 1, 0, 0]


def test_consistency_is_the_distance_to_the_last_round():
    state, first = jax.jit(Consistency.score)(
        Consistency(), _ConsistencyState(jnp.zeros((4, 6)), ~ALL_PRESENT), DISTRIBUTIONS[0], ALL_PRESENT, None
    )
    assert not first.any()
    assert_close(
        jax.jit(Consistency.score)(Consistency(), state, DISTRIBUTIONS[1], ALL_PRESENT, None)[1],
        np.linalg.norm(DISTRIBUTIONS[1] - DISTRIBUTIONS[0], axis=1),
    )


def test_diversity_is_the_log_error_of_a_least_squares_fit():
    basis = np.column_stack([DISTRIBUTIONS[0].mean(axis=0), np.full(6, 1 / 6)])
    squares = np.linalg.lstsq(basis, DISTRIBUTIONS[0].T)[1]
    assert_close(jax.jit(Diversity().score)(None, DISTRIBUTIONS[0], ALL_PRESENT, None)[1], np.log(squares / 6))


def test_mixture_energies_match_scipy():
    generator = np.random.default_rng(0)
    features, memberships = generator.normal(size=(30, 3)), generator.dirichlet([1, 1], 30)
    densities = [
        weights.mean()
        * scipy.stats.multivariate_normal(
            np.average(features, 0, weights), np.cov(features.T, aweights=weights, ddof=0)
        ).pdf(features)
        for weights in memberships.T
    ]
    mixture = jax.jit(GaussianMixture.from_memberships)(features, memberships, np.ones(30, bool))
    energies = jax.jit(GaussianMixture.compute_energies)(mixture, features)
    assert_close(energies, -np.log(sum(densities)))


def test_wef_matches_numpy_reference():
    rounds, state = np.random.default_rng(0).normal(size=(3, 4, 5, 6)).astype("f"), None
    rounds[:, 3] = np.sign(rounds[:, 3]) + 0.01 * rounds[:, 3]
    for updates in rounds:
        state, verdict = WEF()({"first": updates, "last": updates[:, :2]}, state=state)
    counts = (np.abs(rounds) > np.abs(rounds).mean(axis=(2, 3), keepdims=True)).sum(axis=0).reshape(4, -1)
    distances, cosines = (
        scipy.spatial.distance.cdist(counts, counts, name).sum(axis=1) for name in ("euclidean", "cosine")
    )
    deviations = [np.abs(values - values.mean()) for values in (distances, cosines, counts.mean(axis=1))]
    expected = sum(deviation / deviation.sum() for deviation in deviations)
    assert_close(verdict.score, expected)
    assert verdict.flagged.tolist() == (expected >= expected.max() - 0.05).tolist()


@pytest.mark.exhaustive
def test_calibrated_delta_dagmm_flags_noise(tiny):
    detector = {"name": "delta_dagmm", "rounds": 6, "steps": 100}
    attack = {"name": "random", "amplitude": 0.1}
    rows = frida_jax.run(tiny, rounds=6, clients=8, detectors=[detector], attack=attack).detections
    assert rows.query("round < 3")["score"].isna().all()
    flagged = rows.query("round >= 3").groupby("free_rider")["flagged"].mean()
    assert flagged[True] == 1 and flagged[False] < 0.2
