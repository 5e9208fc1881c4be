import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

from frida_jax import Aggregator, Network, option
from frida_jax.attacks import Delta, FunctionAttack, Lin, SelfReplay, Silent
from frida_jax.attacks.schedule import AttackSchedule
from frida_jax.core import trees
from frida_jax.core.keys import derive_key, make_key
from frida_jax.core.mapping import BlockSizes
from frida_jax.data.partition import make_partition
from frida_jax.detectors import (
    L2,
    AtLeast,
    Cosine,
    Detector,
    Diversity,
    Loss,
    LossServer,
    MajorityVote,
    Orthogonality,
    Std,
)
from frida_jax.federation import Evict
from frida_jax.server.admission import make_policy
from frida_jax.server.canaries import CanarySettings
from frida_jax.server.optimizer import ServerOptimizer
from frida_jax.server.sampling import Cohort, IndependentSampler, Sampler
from frida_jax.simulation.federation import Federation
from frida_jax.simulation.round import run_round
from frida_jax.simulation.state import init_state, make_server_view
from tests.fixtures import Normalized, assert_close, flatten_tree, make_blob_samples, make_learner, make_random_samples
from tests.reference_training import compute_loss_and_gradient, compute_reference_cosines, fit_reference
from tests.simulation.rounds import collect_rounds

DATA = make_blob_samples()
SIZES = [37, 5, 16, 21]
# The server has 16 samples of its own, so the 16 that it draws samples round are all of them.
PARTITION = make_partition(np.array(DATA.labels), SIZES, 0.5, 32, seed=0)
FREE_RIDERS = np.array([False, False, False, True])


def run_rounds(federation, count, data=DATA, partition=PARTITION):
    states, infos = collect_rounds(federation, data, partition, count, seed=7)
    return states[-1], infos


def test_two_rounds_match_a_plain_loop_over_clients():
    trainer = make_learner(weight_decay=0.01)
    partition = PARTITION.replace(canaries=np.arange(1_100, 1_132))
    detectors = {"loss": Loss(), "cosine": Cosine(window=1), "orthogonality": Orthogonality(), "l2": L2(), "std": Std()}
    federation = Federation(trainer, Delta(), FREE_RIDERS, detectors | {"server": LossServer()}, CanarySettings(16, 2))
    state, infos = run_rounds(federation, 2, partition=partition)

    model = trainer.network.init(derive_key(make_key(7), "model"))
    last = optax.tree.zeros_like(model.params)
    for round_number in (1, 2):
        canaries, updates = DATA.take(partition.canaries[16 * (round_number - 1) : 16 * round_number]), []
        for client, size in enumerate(SIZES[:-1]):
            key = derive_key(make_key(7), "round", round_number, "training", client)
            local = fit_reference(
                trainer, model, DATA.take(partition.clients[client, :size]), derive_key(key, "own"), 1
            )
            local = fit_reference(trainer, local, canaries, derive_key(key, "canaries"), 2)
            updates.append(optax.tree.sub(local.params, model.params))
        updates.append(last)
        start, last = model, jax.tree.map(lambda *leaves: np.average(leaves, 0, SIZES).astype("f"), *updates)
        model = model.replace(params=optax.tree.add(model.params, last))
    assert_close((state.model, state.last_update), (model, last))

    def compute_canary_loss(model):
        return 16 * compute_loss_and_gradient(trainer.network, model, canaries.inputs, canaries.labels, False)[0][0]

    members, others = (
        np.array([compute_reference_cosines(trainer.network, start, samples, update) for update in updates])
        for samples in (canaries, DATA.take(partition.server))
    )
    expected = {
        "loss": np.array(
            [compute_canary_loss(start.replace(params=optax.tree.add(start.params, update))) for update in updates]
        ),
        "cosine": scipy.stats.ttest_ind(members, others, axis=1).pvalue,
        "orthogonality": others.std(axis=1),
        "l2": np.array([np.linalg.norm(flatten_tree(update)) for update in updates]),
        "std": np.array([flatten_tree(update).std() for update in updates]),
    }
    verdicts = infos[-1].verdicts
    assert_close({label: verdicts[label].score for label in expected}, expected, 1e-3)
    assert verdicts["loss"].flagged.tolist() == (np.abs(scipy.stats.zscore(expected["loss"])) > 1).tolist()
    assert verdicts["cosine"].flagged.tolist() == (expected["cosine"] >= 0.05).tolist()
    assert_close(
        verdicts["server"].suspicion,
        expected["loss"] - compute_canary_loss(fit_reference(trainer, start, canaries, key, 2)),
        1e-3,
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("block_size", [3, 1])
def test_every_mapping_and_form_gives_the_same_round(block_size):
    data = make_random_samples(200, (6, 6, 2))
    partition = make_partition(np.array(data.labels), SIZES, None, 32, seed=0)

    def run_with(form, blocks):
        trainer = make_learner(Network(Normalized(), (6, 6, 2), form=form))
        return run_rounds(
            Federation(trainer, Lin(), FREE_RIDERS, {"cosine": Cosine()}, CanarySettings(8, 1), blocks),
            2,
            data,
            partition,
        )

    expected = run_with("plain", BlockSizes(4, training_client_count=3))
    assert np.abs(flatten_tree(expected[0].model.statistics["batch_stats"]["BatchNorm_0"]["mean"])).min() > 0
    assert_close(run_with("fast", BlockSizes(block_size)), expected, 1e-3)


@pytest.mark.exhaustive
def test_adding_a_detector_changes_neither_training_nor_other_scores():
    federation = Federation(make_learner(), Lin(), FREE_RIDERS, {"cosine": Cosine()}, CanarySettings(8, 1))
    alone, with_more = (
        run_rounds(federation, 2),
        run_rounds(federation.replace(detectors={"a": Diversity(), "b": Orthogonality(), "cosine": Cosine()}), 2),
    )
    np.testing.assert_array_equal(flatten_tree(alone[0].model), flatten_tree(with_more[0].model))
    assert_close(alone[1][-1].verdicts["cosine"], with_more[1][-1].verdicts["cosine"], 1e-6)


@pytest.mark.parametrize("block", [1, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_a_client_that_returns_nan_is_as_if_absent(block):
    nan_attack = FunctionAttack(lambda broadcast, key: trees.scale(jnp.nan, broadcast.model.params))
    federation = Federation(make_learner(), nan_attack, FREE_RIDERS, {"l2": L2()}, CanarySettings(0), BlockSizes(block))
    state, infos = run_rounds(federation, 2)
    without = PARTITION.replace(clients=PARTITION.clients[:3], sizes=PARTITION.sizes[:3])
    expected_state, expected = run_rounds(federation.replace(free_riders=FREE_RIDERS[:3]), 2, partition=without)
    assert infos[-1].valid.tolist() == [True, True, True, False]
    assert_close(state.model, expected_state.model)
    assert_close(jax.tree.map(lambda leaf: leaf[:3], infos[-1]), expected[-1])


def test_new_rounds_seeds_numbers_and_free_riders_need_no_new_trace():
    traces = []

    def forge(broadcast, key):
        traces.append(1)
        return broadcast.last_update

    attack = FunctionAttack(forge)
    for rate, count in ((0.01, 0), (0.1, 1), (0.05, 4)):
        federation = Federation(
            make_learner(learning_rate=rate), attack, np.arange(4) < count, {"l2": L2()}, CanarySettings(0)
        )
        state, infos = run_rounds(federation, 3)
        assert np.isfinite([*flatten_tree(state.model), *infos[-1].verdicts["l2"].suspicion]).all()
    assert len(traces) == 1


def test_server_view_does_not_show_which_clients_train():
    federation = Federation(
        make_learner(), Lin(), FREE_RIDERS, {}, CanarySettings(0), BlockSizes(4, training_client_count=3)
    )
    state = init_state.eval_shape(federation, DATA, PARTITION, 7)
    assert jax.eval_shape(make_server_view, federation, DATA, PARTITION, state).blocks == BlockSizes(4)


def test_no_detector_can_see_the_ground_truth():
    """A free-rider that sends just what it would have sent honestly changes nothing that any detector gets or gives."""
    attack = FunctionAttack(lambda broadcast, key: broadcast.train_honestly(key))
    # One batch holds all of a client's samples, so that its update does not depend on the key.
    federation = Federation(make_learner(batch_size=64), attack, FREE_RIDERS, {"spy": Spy()}, CanarySettings(8, 1))
    with_forger, all_honest = (
        run_rounds(federation.replace(free_riders=free_riders), 2) for free_riders in (FREE_RIDERS, np.zeros(4, bool))
    )
    assert with_forger[1][-1].free_rider.tolist() == FREE_RIDERS.tolist() and not all_honest[1][-1].free_rider.any()
    assert_close(with_forger[0].detectors, all_honest[0].detectors)
    assert len(flatten_tree(with_forger[0].detectors)) > 700


class Spy(Detector):
    """Stores all of its inputs in its state."""

    def prepare(self, view, key):
        return view, jax.random.key_data(key)

    def measure(self, prepared, update, size):
        return prepared, update, size

    def score(self, state, features, present, key):
        return (features, present, jax.random.key_data(key)), jnp.zeros(len(present))


@pytest.mark.exhaustive
def test_silent_and_absent_clients_are_left_out_of_the_average_and_not_scored():
    federation = Federation(make_learner(), Silent(), FREE_RIDERS, {"l2": L2()}, CanarySettings(0))
    without = PARTITION.replace(clients=PARTITION.clients[:3], sizes=PARTITION.sizes[:3])
    expected, _ = run_rounds(federation.replace(free_riders=FREE_RIDERS[:3]), 2, partition=without)
    uninvited = federation.replace(free_riders=np.zeros(4, bool), sampler=IndependentSampler(1.0 - FREE_RIDERS))
    for state, infos in (run_rounds(federation, 2), run_rounds(uninvited, 2)):
        assert_close(state.model, expected.model)
        assert (
            infos[-1].present.tolist()
            == np.isfinite(infos[-1].verdicts["l2"].score).tolist()
            == (~FREE_RIDERS).tolist()
        )
    state_without_senders, _ = run_rounds(federation.replace(free_riders=np.ones(4, bool)), 2)
    np.testing.assert_array_equal(
        flatten_tree(state_without_senders.model), flatten_tree(init_state(federation, DATA, PARTITION, 7).model)
    )


def test_a_schedule_draws_with_its_probabilities():
    schedule, sampler = AttackSchedule(1_001, np.array([1, 0.3, 1])), IndependentSampler(np.array([0.5, 1, 1]))

    @jax.vmap
    def draw(round_number):
        key = derive_key(make_key(0), round_number)
        invited = sampler.sample_cohort(3, key).is_invited
        return invited, invited & schedule.sample_forgers(
            np.array([True, True, False]), np.arange(3), round_number, key
        )

    invited, forging = draw(jnp.arange(1, 4_001))
    assert not forging[:1_000].any()
    np.testing.assert_allclose(
        [invited.mean(axis=0), forging[1_000:].mean(axis=0)], [[0.5, 1, 1], [0.5, 0.3, 0]], atol=0.03
    )


class AlternatingSampler(Sampler):
    """Invites clients 0, 1 and 3, or 1, 2 and 3, by a coin flip."""

    is_compact: bool = option(True, "whether the cohort leaves out the other client")

    def sample_cohort(self, client_count, key):
        ids = jnp.where(jax.random.bernoulli(key), jnp.array([0, 1, 3]), jnp.array([1, 2, 3]))
        population = jnp.arange(client_count)
        return Cohort(ids, jnp.ones(3, bool)) if self.is_compact else Cohort(population, jnp.isin(population, ids))


@pytest.mark.parametrize(
    ("detector", "canary"),
    [
        (L2(rule=MajorityVote(AtLeast(0.05), 3)), CanarySettings(0)),
        pytest.param(Cosine(rule=MajorityVote(AtLeast(0.05), 3)), CanarySettings(2, 1), marks=pytest.mark.exhaustive),
    ],
)
def test_a_compact_cohort_matches_a_masked_population(detector, canary):
    federation = Federation(make_learner(), SelfReplay(), FREE_RIDERS, {"a": detector}, canary, policy=Evict("a"))
    (state, infos), (expected_state, expected_infos) = (
        run_rounds(federation.replace(sampler=AlternatingSampler(is_compact)), 6) for is_compact in (True, False)
    )
    assert {int(info.client_ids[0]) for info in infos} == {0, 1}
    assert_close(state, expected_state, 1e-3)
    assert_close(infos[-1], jax.tree.map(lambda leaf: leaf[infos[-1].client_ids], expected_infos[-1]), 1e-3)


class Median(Aggregator):
    def aggregate(self, state, updates, view):
        return state, jax.tree.map(lambda leaf: jnp.median(leaf, axis=0), updates.stacked)


class Momentum(ServerOptimizer):
    def make_optimizer(self):
        return optax.sgd(0.5, momentum=0.9)


@pytest.mark.exhaustive
def test_a_median_and_server_momentum_match_numpy():
    federation = Federation(
        make_learner(),
        Lin(),
        FREE_RIDERS,
        {"spy": Spy()},
        CanarySettings(0),
        policy=make_policy(Median()),
        server_optimizer=Momentum(),
    )
    initial = init_state(federation, DATA, PARTITION, 7)
    state, expected, velocity = initial, flatten_tree(initial.model), 0
    for _ in range(2):
        state, _ = run_round(federation, DATA, PARTITION, state.replace(detectors=initial.detectors))
        (_, updates, _), *_ = state.detectors["spy"].scores
        velocity = 0.9 * velocity + flatten_tree(jax.tree.map(lambda leaf: np.median(leaf, axis=0), updates))
        expected = expected + 0.5 * velocity
    assert_close(flatten_tree(state.model), expected)
