import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from frida_jax import Broadcast, Model, Network
from frida_jax.attacks import (
    ATTACKS,
    Colluding,
    Delta,
    Fraboni,
    Lin,
    LowRank,
    Plagiarist,
    Random,
    Selfish,
    Shuffled,
    SignedRoot,
    SparseNoise,
    StaleReplay,
    WEFCamouflage,
    Zero,
    Zhu,
)
from frida_jax.attacks.attack import Coalition
from frida_jax.client.local_update import ClientDataset
from frida_jax.models import MLP
from tests.fixtures import (
    CLASSES,
    NETWORK,
    assert_close,
    flatten_tree,
    make_blob_samples,
    make_learner,
    parametrize_names,
)

KEY = jax.random.key(0)
CLIENT_COUNT = 4
LINEAR_NETWORK = Network(MLP(CLASSES, ()), (6,))  # An attack's compilation time grows with the number of tensors.
# Large enough for sample statistics to be within 2% of their expectations.
LARGE_UPDATE = {
    "bias": np.linspace(-0.02, 0.04, 100, dtype=np.float32),
    "kernel": 0.02 * np.random.default_rng(1).standard_normal((200, 100), np.float32),
}


def make_large_broadcast(round_number, scale=1.0):
    last_update = jax.tree.map(lambda leaf: leaf * (scale if round_number > 1 else 0), LARGE_UPDATE)
    return Broadcast(Model(LARGE_UPDATE), last_update, round_number, CLIENT_COUNT)


@jax.jit
def forge(attack, state, broadcast):
    return attack.forge(state, broadcast, KEY)


def forge_flat_update(attack, round_number):
    _, update = forge(attack, None, make_large_broadcast(round_number))
    return flatten_tree(update)


@functools.cache
def get_model_and_samples(network):
    return jax.device_get((jax.jit(lambda key: network.init(key))(KEY), make_blob_samples()))


def make_training_broadcast(attack, round_number, network=LINEAR_NETWORK):
    """Return a broadcast with a learner, client samples and canaries, but without memory."""
    model, samples = get_model_and_samples(network)
    scale = 0.01 if round_number > 1 else 0.0
    last_update = jax.tree.map(lambda leaf: scale * np.sin(round_number * leaf + 1), model.params)
    honest_norms = jax.tree.map(lambda leaf: np.float32(0.05 * leaf.size**0.5), last_update)
    return Broadcast(
        model=model,
        last_update=last_update,
        round=np.int32(round_number),
        clients=CLIENT_COUNT,
        learner=make_learner(network),
        canaries=samples.take(100 + 8 * round_number + np.arange(8)),
        canary_epochs=1,
        own=ClientDataset(samples, np.arange(40), np.int32(40)),
        honest_norms=honest_norms if attack.knows_norms else None,
    )


def make_attack(name):
    return (
        Selfish(public_samples=make_blob_samples().take(np.arange(300, 360))) if name == "selfish" else ATTACKS[name]()
    )


def make_stacked_broadcasts(attack, network):
    broadcasts = [make_training_broadcast(attack, round_number, network) for round_number in range(1, 5)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *broadcasts)


def index_leaves(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


@jax.jit
def run_rounds(attack, broadcasts, key):
    """Return one free-rider's state and update in each round."""

    def run_round(carry, broadcast):
        state, memory = carry
        broadcast = broadcast.replace(memory=memory, compute_peer_update=lambda: broadcast.last_update)
        broadcast = broadcast.replace(memory=attack.remember(broadcast), coalition=Coalition(1, 3, KEY))
        state, update = attack.forge(state, broadcast, key)
        return (state, broadcast.memory), (state, update)

    first_broadcast = index_leaves(broadcasts, 0)
    carry = attack.init(first_broadcast.model.params), attack.init_memory(first_broadcast)
    _, results = jax.lax.scan(run_round, carry, broadcasts)
    return results


def assert_valid_updates(attack, broadcasts, updates):
    assert np.isfinite(flatten_tree(updates)).all()
    assert jax.tree.map(jnp.shape, updates) == jax.tree.map(jnp.shape, broadcasts.model.params)
    if attack.knows_norms:  # `sparse_noise` can leave a small tensor all zeros.
        honest_norms, update = index_leaves((broadcasts.honest_norms, updates), -1)
        pairs = zip(jax.tree.leaves(honest_norms), jax.tree.leaves(update), strict=True)
        expected_norm = np.linalg.norm([norm for norm, leaf in pairs if leaf.any()])
        assert np.linalg.norm(flatten_tree(update)) == pytest.approx(expected_norm, rel=0.02)


@parametrize_names(
    ATTACKS, exhaustive={"fake_data", "lazy", "optimised", "selfish", "self_replay", "hoarder", "shuffled"}
)
def test_updates_are_valid_from_round_one(name):
    attack = make_attack(name)
    broadcasts = make_stacked_broadcasts(attack, LINEAR_NETWORK)
    _, updates = jax.device_get(run_rounds(attack, broadcasts, KEY))
    assert_valid_updates(attack, broadcasts, updates)


@parametrize_names(ATTACKS, exhaustive=ATTACKS.keys() - {"lin"})
def test_vmap_over_free_riders_matches_unbatched_call(name):
    attack = make_attack(name)
    broadcasts = make_stacked_broadcasts(attack, NETWORK)
    keys = jax.random.split(KEY, 3)
    batched = jax.device_get(jax.vmap(run_rounds, (None, None, 0))(attack, broadcasts, keys))
    unbatched = jax.device_get(run_rounds(attack, broadcasts, keys[1]))
    for round_index in range(len(broadcasts.round)):
        assert_close(index_leaves(batched, (1, round_index)), index_leaves(unbatched, round_index), 1e-3)
    _, batched_updates = batched
    for client_index in range(len(keys)):
        assert_valid_updates(attack, broadcasts, index_leaves(batched_updates, client_index))


def forge_matched_kernel(attack):
    broadcast = make_large_broadcast(3).replace(honest_norms={"bias": 1.0, "kernel": 9.0})
    _, update = forge(attack, None, broadcast)
    return np.asarray(update["kernel"])


def test_sparse_noise_has_expected_density():
    assert np.mean(forge_matched_kernel(SparseNoise()) != 0) == pytest.approx(0.1, abs=0.01)


def test_low_rank_noise_has_expected_rank():
    assert np.linalg.matrix_rank(forge_matched_kernel(LowRank()) - LARGE_UPDATE["kernel"], 0.05) == 4


def test_shuffled_permutes_entries():
    kernel = LARGE_UPDATE["kernel"]
    expected = 9 * np.sort(kernel, axis=None) / np.linalg.norm(kernel)
    assert_close(np.sort(forge_matched_kernel(Shuffled(permuted=1.0)), axis=None), expected)


def test_signed_root_is_inverted_by_signed_square():
    roots = forge_matched_kernel(SignedRoot()).ravel()
    assert np.corrcoef(roots * np.abs(roots), LARGE_UPDATE["kernel"].ravel())[0, 1] == pytest.approx(1)


def test_stale_replay_sends_update_of_configured_age():
    attack = StaleReplay(oldest=3, youngest=3, noisy=0.0)
    broadcasts = [make_training_broadcast(attack, round_number) for round_number in range(1, 8)]
    memory, remember = attack.init_memory(broadcasts[0]), jax.jit(StaleReplay.remember)
    for broadcast in broadcasts:
        memory = remember(attack, broadcast.replace(memory=memory))
    _, update = forge(attack, None, broadcasts[-1].replace(memory=memory))
    assert np.corrcoef(flatten_tree(update), flatten_tree(broadcasts[-3].last_update))[0, 1] == pytest.approx(1)


def test_basic_attacks_send_zeros_last_update_and_uniform_noise():
    assert not forge_flat_update(Zero(), 3).any()
    np.testing.assert_array_equal(forge_flat_update(Delta(), 3), flatten_tree(LARGE_UPDATE))
    noise = forge_flat_update(Random(), 3)
    assert np.abs(noise).max() <= 0.01
    assert noise.std() == pytest.approx(0.01 / np.sqrt(3), rel=0.02)


@pytest.mark.parametrize(
    ("scale", "decay", "round_number"), [(1.0, 1.0, 5), (10.0, 0.0, 5), (2.0, 0.5, 4), (3.0, 1.0, 1)]
)
def test_gaussian_noise_std_matches_paper(scale, decay, round_number):
    update_std = 1e-3 if round_number == 1 else flatten_tree(LARGE_UPDATE).std()
    expected_std = scale * update_std * round_number**-decay
    noise = forge_flat_update(Fraboni(scale, decay), round_number)
    assert noise.std() == pytest.approx(expected_std, rel=0.02)
    assert abs(noise.mean()) < 0.03 * expected_std
    last_update = flatten_tree(make_large_broadcast(round_number).last_update)
    assert_close(forge_flat_update(Lin(scale, decay), round_number), noise + last_update)


def test_zhu_extrapolates_trend_and_adds_sparse_noise_to_honest_norm():
    state = Zhu().init(LARGE_UPDATE)
    for round_number, scale in ((1, 0), (2, 1.0), (3, 0.8)):
        state, update = forge(Zhu(), state, make_large_broadcast(round_number, scale))
    replay = 0.8 * 0.8 * flatten_tree(LARGE_UPDATE)
    assert np.mean(np.abs(flatten_tree(update) - replay) > 1e-6) == pytest.approx(0.7, abs=0.02)
    cosine = 0.25 / (0.25 + np.exp(2 * np.log(1 / 0.8) / 2 * 3))
    expected_norm = np.linalg.norm(replay) * np.sqrt(CLIENT_COUNT / (1 + (CLIENT_COUNT - 1) * cosine))
    assert np.linalg.norm(flatten_tree(update)) == pytest.approx(expected_norm, rel=0.02)


def test_wef_camouflage_noise_has_the_variance_of_all_epochs():
    broadcast = make_large_broadcast(3).replace(learner=make_learner(epochs=4))
    noise = flatten_tree(forge(WEFCamouflage(), None, broadcast)[1]) - flatten_tree(LARGE_UPDATE)
    assert noise.std() == pytest.approx(2e-5, rel=0.02)


def test_delayed_plagiarist_sends_scaled_update_of_previous_round():
    attack = Plagiarist(scale=2.0, delayed=True)
    broadcasts = make_stacked_broadcasts(attack, LINEAR_NETWORK)
    _, updates = run_rounds(attack, broadcasts, KEY)
    # The peer's update is `last_update`, which is zeros in round 1, so round 2 has nothing stored.
    assert_close(updates, jax.tree.map(lambda leaf: 2 * leaf[[0, 1, 1, 2]], broadcasts.last_update))


@jax.jit
def forge_as_coalition(attack, broadcast, size):
    """Return the updates of ranks 0 to 3, each with a different private key."""

    def forge_as_rank(rank):
        member_broadcast = broadcast.replace(coalition=Coalition(rank, size, KEY))
        return attack.forge(None, member_broadcast, jax.random.fold_in(KEY, rank))[1]

    return jax.vmap(forge_as_rank)(jnp.arange(4))


def forge_coalition_kernels(strategy, size):
    broadcast = make_large_broadcast(3).replace(honest_norms={"bias": 1.0, "kernel": 9.0})
    kernels = np.asarray(forge_as_coalition(Colluding(strategy), broadcast, size)["kernel"])[:size].reshape(size, -1)
    assert np.linalg.norm(kernels, axis=1) == pytest.approx(9, rel=0.02)
    return kernels


def test_split_forgeries_are_disjoint_parts_of_the_shared_one():
    shared, parts = forge_coalition_kernels("shared", 3), forge_coalition_kernels("split", 3)
    assert not np.ptp(shared, axis=0).any()
    assert (np.count_nonzero(parts, axis=0) == 1).all()
    np.testing.assert_allclose(parts.sum(axis=0), 3**0.5 * shared[0], rtol=0.03)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_cancelling_forgeries_average_to_last_update(size):
    kernels = forge_coalition_kernels("cancelling", size)
    assert_close(kernels.mean(axis=0), LARGE_UPDATE["kernel"].ravel())
    assert np.triu(np.corrcoef(kernels), 1).max() < 0.2


def test_only_free_rider_keeps_its_noise():
    (kernel,) = forge_coalition_kernels("cancelling", 1)
    assert np.corrcoef(kernel, LARGE_UPDATE["kernel"].ravel())[0, 1] < 0.4


@pytest.mark.exhaustive
def test_trained_noise_cancels():
    attack = Colluding("cancelling", steps=2)
    broadcast = make_training_broadcast(attack, 2)
    updates = jax.device_get(forge_as_coalition(attack, broadcast, 4))
    assert_close(jax.tree.map(lambda leaf: leaf.mean(axis=0), updates), broadcast.last_update)
    assert all(leaf.std(axis=0).min() > 1e-3 for leaf in jax.tree.leaves(updates))
