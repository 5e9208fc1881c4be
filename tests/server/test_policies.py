import jax
import numpy as np
import pytest

import frida_jax
from frida_jax.detectors import Verdict
from frida_jax.federation import RFFL, Evict, FoolsGold, Viceroy
from tests.fixtures import assert_close

RNG = np.random.default_rng(0)
# Rounds of five updates, of which the last two are nearly the same.
UPDATES = (
    RNG.normal(size=(4, 5, 30)) + RNG.normal(size=(5, 30)) + [[0], [0], [0], [3], [3]] * RNG.normal(size=30)
).astype("f")
SIZES = np.array([1, 2, 3, 4, 5])


def compute_cosine(first, second):
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


def generate_weighings(policy, updates_by_round=UPDATES, present=(True,) * 5):
    state = policy.init(30, len(present))
    for updates in updates_by_round:
        state, weighing = jax.jit(type(policy).weigh)(policy, state, updates, SIZES[: len(present)], np.array(present))
        yield jax.device_get(weighing)


def compute_reference_distances(vectors):
    cosines = np.array([[compute_cosine(a, b) for b in vectors] for a in vectors], float) * (1 - np.eye(len(vectors)))
    max_cosines = cosines.max(axis=1) + 1e-5
    for row, column in np.ndindex(cosines.shape):
        if max_cosines[row] < max_cosines[column]:
            cosines[row, column] *= max_cosines[row] / max_cosines[column]
    return np.clip(1 - cosines.max(axis=1), 0, 1)


def compute_reference_weights(vectors):
    distances = compute_reference_distances(vectors)
    distances /= distances.max()
    distances[distances == 1] = 0.99
    return np.clip(np.log(distances / (1 - distances) + 1e-5) + 0.5, 0, 1)


def test_fools_gold_matches_numpy_reference():
    *_, last = generate_weighings(FoolsGold())
    weights = compute_reference_weights(UPDATES.sum(axis=0))
    assert_close(
        (last.weights, last.trust), (weights / weights.sum(), compute_reference_distances(UPDATES.sum(axis=0)))
    )
    assert last.flagged.tolist() == [False, False, False, True, True]


def test_viceroy_matches_numpy_reference():
    sums = 0
    reputation = np.ones(5)
    for round_index, (updates, weighing) in enumerate(zip(UPDATES, generate_weighings(Viceroy()), strict=True)):
        update_weights = compute_reference_weights(updates)
        if round_index:
            disagreement = np.abs(compute_reference_weights(sums) - update_weights)
            reputation = np.clip(reputation + 0.1 * (1 - 2 * disagreement), 0, 1)
        sums = 0.525 * sums + updates
        weights = reputation * compute_reference_weights(sums) + (1 - reputation) * update_weights
        trust = reputation * compute_reference_distances(sums) + (1 - reputation) * compute_reference_distances(updates)
        assert_close(weighing.weights, weights / weights.sum())
        assert_close(weighing.trust, trust)


def test_rffl_matches_numpy_reference():
    reputation = np.zeros(5)
    fractions = SIZES / 15
    for updates, weighing in zip(UPDATES, generate_weighings(RFFL()), strict=True):
        clipped_updates = [0.15 * update / np.linalg.norm(update) for update in updates]
        aggregate = fractions @ np.array(clipped_updates)
        reputation = 0.95 * reputation + 0.05 * np.array([compute_cosine(update, aggregate) for update in updates])
        fractions = reputation = reputation / reputation.sum()
        assert_close((weighing.weights @ updates, weighing.trust), (aggregate, reputation))


@pytest.mark.parametrize("policy_class", [FoolsGold, Viceroy])
def test_absent_client_does_not_change_weights(policy_class):
    *_, masked = generate_weighings(
        policy_class(), UPDATES * np.float32([[1], [1], [1], [1], [0]]), (True,) * 4 + (False,)
    )
    *_, unmasked = generate_weighings(policy_class(), UPDATES[:, :4], (True,) * 4)
    assert_close(masked.weights, np.append(unmasked.weights, np.float32(0)))


def test_eviction_count_is_lowered_by_pass_but_not_by_abstention():
    policy = Evict()
    state = policy.init(0, 2)
    for flags in np.array([[1, 1], [0, np.nan], [1, 1], [1, 1]]):
        state = policy.review(state, {"combined": Verdict(flags, flags, flags == 1)})
    assert policy.evicted(state).tolist() == [False, True]


def test_rffl_evicts_random_attack_and_is_recorded_as_detector(tiny):
    config = tiny | {"rounds": 5, "attack": "random", "policy": {"name": "rffl", "warm_up": 3, "clip": 0.01}}
    results = frida_jax.run(config)
    assert results.summary["detector"].tolist() == ["l2", "rffl"]
    last = results.detections.query("detector == 'rffl' and round == 4")
    assert last["evicted"].tolist() == last["flagged"].tolist() == [False, False, False, True]
    assert results.evictions["rounds_to_eviction"].tolist() == [4]
