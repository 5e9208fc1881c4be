"""Contribution scores against enumerations and float64 references in NumPy."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax

from experiments import contribution
from frida_jax import InputError, Network, Samples, ServerView
from frida_jax.config.build import build_experiment
from frida_jax.detection.evidence.coalitions import (
    compute_leave_one_out_values,
    enumerate_shapley_values,
    sample_shapley_values,
    should_enumerate,
)
from frida_jax.detection.pipeline import DetectorPipeline, init_detector_states
from frida_jax.detectors import Influence, LeaveOneOut, Shapley
from frida_jax.models import MLP
from frida_jax.models.protocol import Model
from tests.fixtures import CLASSES, assert_close, make_blobs, make_learner

CLIENT_COUNT = 5
SIZES = np.int32([10, 80, 40, 20, 50])
ALL_PRESENT = np.ones(CLIENT_COUNT, bool)
BLOBS = make_blobs()
SAMPLES = Samples(BLOBS["x_train"][:202], BLOBS["y_train"][:202])
LEARNER = make_learner(Network(MLP(CLASSES, (8,)), (6,)))
DETECTORS = {
    "influence": Influence(window=2),
    "leave_one_out": LeaveOneOut(window=2, utility="loss"),
    "exact": Shapley(window=2),
    "unconfirmed": Shapley(window=2, confirm=False),
    "sampled": Shapley(window=2, pairs=1, confirm=False),
    "grouped": Shapley(window=2, pairs=2, confirm=False, utility="loss"),
}


def compute_activations(params, inputs):
    hidden = np.maximum(inputs.astype(float) @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"], 0)
    return hidden, hidden @ params["Dense_1"]["kernel"] + params["Dense_1"]["bias"]


def train_output_layer(params, inputs, labels, step_count):
    """Return the update of full-batch gradient descent on the output layer."""
    hidden, logits = compute_activations(params, inputs)
    update = jax.tree.map(np.zeros_like, params)
    layer = update["Dense_1"]
    for _ in range(step_count):
        errors = np.eye(CLASSES)[labels] - softmax(logits + hidden @ layer["kernel"] + layer["bias"], axis=1)
        layer["kernel"] += 0.05 * hidden.T @ errors / len(labels)
        layer["bias"] += 0.05 * errors.mean(axis=0)
    return update


@functools.cache
def get_params():
    """A partly trained model."""
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), LEARNER.network.shapes.params)
    params["Dense_0"]["kernel"] += np.random.default_rng(0).normal(size=(6, 8)) / 2
    return jax.tree.map(np.add, params, train_output_layer(params, BLOBS["x_train"], BLOBS["y_train"], 20))


def make_updates(params):
    """Clients 0 and 1 are IID, 2 has one label, 3 has two, and 4 has labels that are independent of its inputs."""
    inputs, labels = BLOBS["x_train"][300:].reshape(5, -1, 6), BLOBS["y_train"][300:].reshape(5, -1).copy()
    masks = [labels[0] >= 0, labels[1] >= 0, labels[2] == 0, labels[3] >= 2, labels[4] >= 0]
    np.random.default_rng(1).shuffle(labels[4])
    updates = [
        train_output_layer(params, x[mask], y[mask], 10) for x, y, mask in zip(inputs, labels, masks, strict=True)
    ]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *updates)


def make_view(params):
    return ServerView(Model(params), learner=LEARNER, samples=SAMPLES)


@jax.jit
def evaluate_round(states, view, updates, present):
    pipeline = DetectorPipeline(DETECTORS, states, view, jax.random.key(0))
    return pipeline.evaluate(jax.vmap(pipeline.measure)(updates, SIZES), present)


def run_rounds(params, *rounds):
    """Return the last verdicts, by label. Each round is a pair of the updates and the mask of present clients."""
    view = make_view(params)
    shapes = jax.eval_shape(lambda: init_detector_states(DETECTORS, view, CLIENT_COUNT))
    states = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    for updates, present in rounds:
        states, verdicts = jax.device_get(evaluate_round(states, view, updates, present))
    return verdicts


def make_utility(updates, *, centered):
    """Return the function from a tuple of client indices to each server sample's negated loss."""

    def compute_utility(members):
        params, members = get_params(), list(members)
        if members:
            mean = jax.tree.map(lambda leaf: np.average(leaf[members], axis=0, weights=SIZES[members]), updates)
            params = jax.tree.map(np.add, params, mean)
        _, logits = compute_activations(params, SAMPLES.values)
        if centered:
            logits += np.log(1 + np.bincount(SAMPLES.labels)) - logits.mean(axis=0)
        return log_softmax(logits, axis=1)[np.arange(len(logits)), SAMPLES.labels]

    return functools.cache(compute_utility)


def enumerate_marginals(utility, players):
    """Return each player's marginal utility in every permutation, with the players on the first axis."""

    def compute_marginal(order, player):
        predecessors = order[: order.index(player)]
        return utility(tuple(sorted((*predecessors, player)))) - utility(tuple(sorted(predecessors)))

    return np.array(
        [[compute_marginal(order, player) for order in itertools.permutations(players)] for player in players]
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def sample_from_table(table, player_count, pair_count):
    """The utility of a coalition is the entry of `table` at the index whose set bits are its players."""
    player_bits = 2 ** np.arange(player_count)
    return sample_shapley_values(
        lambda bits: jnp.asarray(table)[bits], jnp.asarray(player_bits), pair_count, jax.random.key(0)
    )


def make_table(utility):
    coalitions = [tuple(player for player in range(5) if index >> player & 1) for index in range(32)]
    return np.float32([utility(coalition) for coalition in coalitions])


def test_sampled_shapley_values_match_enumeration_for_five_clients():
    sample_utility = make_utility(make_updates(get_params()), centered=False)

    def compute_utility(members):
        return sample_utility(members).mean()

    marginals = enumerate_marginals(compute_utility, range(CLIENT_COUNT))
    expected = marginals.mean(axis=1)
    errors = np.abs(sample_from_table(make_table(compute_utility), CLIENT_COUNT, 10_000) - expected)
    assert (errors < 4 * marginals.std(axis=1) / 10_000**0.5).all()
    assert errors.max() < 0.02 * np.abs(expected).max()


def test_one_antithetic_pair_is_exact_for_pairwise_interactions():
    interactions = np.random.default_rng(0).normal(size=(5, 5))
    table = make_table(lambda members: interactions[np.ix_(members, members)].sum())
    assert_close(sample_from_table(table, 5, 1), (interactions + interactions.T).sum(axis=1) / 2)


def test_sampled_values_are_efficient_and_zero_for_a_null_player():
    table = np.random.default_rng(0).normal(size=32).astype(np.float32)[np.arange(32) & ~0b100]
    values = np.asarray(sample_from_table(table, 5, 1))
    assert values[2] == 0 and np.count_nonzero(values) == 4
    assert values.sum() == pytest.approx(table[-1] - table[0], abs=1e-5)


def test_leaving_out_a_huge_term_restores_the_sum_of_the_others():
    values = jax.jit(functools.partial(compute_leave_one_out_values, jnp.log))(np.float32([1, 1e20, 2]))
    assert_close(values, np.array([0, np.log(1e20 / 3), 0]))


@pytest.mark.parametrize(("player_count", "expected_count"), [(1, 2), (5, 32), (6, 42), (100, 794)])
def test_evaluation_count_is_linear_in_the_player_count(player_count, expected_count):
    def compute_values(key):
        if should_enumerate(player_count, 4):
            return enumerate_shapley_values(jnp.square, jnp.ones(player_count))
        return sample_shapley_values(jnp.square, jnp.ones(player_count), 4, key)

    equations = jax.make_jaxpr(compute_values)(jax.random.key(0)).eqns
    (length,) = [equation.params["length"] for equation in equations if equation.primitive.name == "scan"]
    assert length == expected_count


@pytest.mark.parametrize("clients", [(0, 1, 2, 3, 4), (0, 2, 4), (3,)])
def test_detectors_match_fedavg_on_the_present_clients(clients):
    updates, present = make_updates(get_params()), np.isin(np.arange(CLIENT_COUNT), clients)
    verdicts = run_rounds(get_params(), (updates, present))
    assert all((np.isnan(verdict.score) == ~present).all() for verdict in verdicts.values())

    utility = make_utility(updates, centered=False)
    expected = [utility(clients) - utility(tuple(other for other in clients if other != client)) for client in clients]
    assert_close(verdicts["leave_one_out"].score[present], np.mean(expected, axis=1))
    assert_close(verdicts["grouped"].score[present].sum(), np.mean(utility(clients) - utility(())))

    utility = make_utility(updates, centered=True)
    expected = enumerate_marginals(utility, clients).mean(axis=1)
    assert_close(verdicts["exact"].score[present], expected.mean(axis=1))
    z_scores = expected.mean(axis=1) / expected.std(axis=1) * len(SAMPLES) ** 0.5
    assert_close(verdicts["unconfirmed"].suspicion[present], -z_scores)
    assert_close(verdicts["sampled"].score[present].sum(), np.mean(utility(clients) - utility(())))


def test_window_averages_a_clients_own_last_rounds():
    updates = make_updates(get_params())
    rounds = [
        (jax.tree.map(functools.partial(np.roll, shift=shift, axis=0), updates), ALL_PRESENT) for shift in range(4)
    ]
    rounds[2] = rounds[2][0], np.arange(CLIENT_COUNT) != 0
    for label, factor in (("leave_one_out", 0.5), ("influence", 1)):
        scores = [run_rounds(get_params(), single_round)[label].score for single_round in rounds]
        expected = factor * (np.where(rounds[2][1], scores[2], scores[1]) + scores[3])
        assert_close(run_rounds(get_params(), *rounds)[label].score, expected)


def test_influence_matches_ridge_regression():
    updates = make_updates(get_params())
    hidden, _ = compute_activations(get_params(), SAMPLES.values)
    sample_count, indicators = len(hidden), np.eye(CLASSES)[SAMPLES.labels]
    second_moment = hidden.T @ hidden + sample_count * hidden.var(axis=0).mean() * np.eye(8)
    expected = []
    for kernel_update in updates["Dense_1"]["kernel"]:
        changes = hidden @ np.linalg.solve(second_moment, kernel_update)
        table = changes[:, SAMPLES.labels]
        table = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
        best_correlation = max(np.corrcoef(*pair)[0, 1] for pair in zip(changes.T, indicators.T, strict=True))
        z_score = np.trace(table) / np.sqrt(np.sum(table**2) / (sample_count - 1))
        expected.append(z_score + max(best_correlation * sample_count**0.5 - 2, 0))
    verdicts = run_rounds(get_params(), *[(updates, ALL_PRESENT)] * 2)
    assert_close(verdicts["influence"].score, np.array(expected), 1e-3)


def test_unrelated_labels_are_flagged_and_label_skew_is_not():
    verdicts = run_rounds(get_params(), *[(make_updates(get_params()), ALL_PRESENT)] * 2)
    assert verdicts["influence"].flagged.tolist() == verdicts["exact"].flagged.tolist() == [False] * 4 + [True]
    expected = np.minimum(verdicts["unconfirmed"].suspicion, verdicts["influence"].suspicion)
    assert_close(verdicts["exact"].suspicion, expected)


def test_overconfident_model_gives_no_flags_and_keeps_the_values():
    params = get_params()
    params = jax.tree.map(np.add, params, train_output_layer(params, BLOBS["x_train"], BLOBS["y_train"], 500))
    params["Dense_1"] = jax.tree.map(lambda leaf: 10 * leaf, params["Dense_1"])
    verdicts = run_rounds(params, *[(make_updates(params), ALL_PRESENT)] * 2)
    assert np.isnan(verdicts["influence"].score).all()
    assert np.isfinite(verdicts["exact"].score).all() and not verdicts["exact"].flagged.any()


def test_round_with_overflowing_losses_is_not_accumulated():
    updates = make_updates(get_params())
    large_updates = jax.tree.map(
        lambda leaf: leaf + np.float32(1e18) * np.cos(np.arange(leaf.shape[-1], dtype="f")), updates
    )
    assert np.isnan(run_rounds(get_params(), (large_updates, ALL_PRESENT))["exact"].score).all()
    verdicts = run_rounds(get_params(), (large_updates, ALL_PRESENT), (updates, ALL_PRESENT))
    assert_close(verdicts["exact"].score, run_rounds(get_params(), (updates, ALL_PRESENT))["exact"].score)


def test_model_without_dense_output_layer_needs_confirm_false():
    network = Network(nn.Sequential([nn.Conv(CLASSES, (3,)), lambda outputs: outputs.mean(axis=1)]), (6, 1))
    view = ServerView(network.shapes, learner=make_learner(network), samples=SAMPLES)
    with pytest.raises(InputError, match=r"detector 'shapley'.* a convolution layer .*confirm"):
        jax.eval_shape(lambda: init_detector_states({"shapley": Shapley()}, view, CLIENT_COUNT))
    jax.eval_shape(lambda: init_detector_states({"shapley": Shapley(confirm=False)}, view, CLIENT_COUNT))


@pytest.mark.usefixtures("no_downloads")
@pytest.mark.parametrize("name", ["lazy", pytest.param("honest", marks=pytest.mark.exhaustive)])
def test_experiment_part_builds_all_points(name):
    config = contribution.BASE_CONFIG | contribution.PARTS[name]
    assert len(build_experiment(config).points) == len(config["sweep"])


def test_experiment_metrics_match_a_worked_example():
    detections = pd.DataFrame(
        {
            "seed": 0,
            "round": [1] * 3 + [11] * 3 + [12] * 3,
            "free_rider": [False, False, True] * 3,
            "score": [-3, 1, 5, 4, -2, -1, np.nan, 3, -4],
            "flagged": [True, False, False, False, True, False, False, False, True],
        }
    )
    expected = {"f1": 2 / 4, "auc": 2 / 3, "fpr": 2 / 6, "abstained": 1 / 9}
    assert contribution.compute_metrics(detections).to_dict() == pytest.approx(expected)
