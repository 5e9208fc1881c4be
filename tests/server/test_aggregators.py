"""Compares the robust aggregators and the server optimizers with Flower's, on the same updates."""

import functools

import jax
import numpy as np
import optax
import pytest
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import FedAdam, FedAvgM, FedYogi, aggregate

from frida_jax import ServerView
from frida_jax.federation import CohortUpdates, FLTrust, Krum, Median, TrimmedMean
from frida_jax.server.optimizer import ServerOptimizer
from tests.fixtures import assert_close, flatten_tree, make_blob_samples, make_learner
from tests.reference_training import fit_reference

CLIENT_COUNT = 9


@jax.jit
def aggregate_vectors(aggregator, vectors, sizes, present, view=None):
    vectors = vectors * present[:, None]
    return aggregator.aggregate(None, CohortUpdates(vectors, vectors[0], sizes, present), view)[1]


def make_round(seed, client_count=CLIENT_COUNT, parameter_count=12):
    """Updates with ties, of which at least three are present."""
    random = np.random.default_rng(seed)
    vectors = random.normal(size=(client_count, parameter_count)).astype("f") * random.uniform(
        0.1, 3, (client_count, 1)
    )
    vectors[:, :3] = vectors[:, :3].round()
    present = random.permutation(client_count) < random.integers(3, client_count + 1)
    return vectors.astype("f"), random.integers(1, 50, client_count), present


@pytest.mark.parametrize(
    ("aggregator", "reference", "client_count"),
    [
        (Median(), aggregate.aggregate_median, CLIENT_COUNT),
        (Median(), aggregate.aggregate_median, 40),
        (TrimmedMean(0.2), functools.partial(aggregate.aggregate_trimmed_avg, proportiontocut=0.2), CLIENT_COUNT),
        (TrimmedMean(0.35), functools.partial(aggregate.aggregate_trimmed_avg, proportiontocut=0.35), 40),
        (Krum(0), functools.partial(aggregate.aggregate_krum, num_malicious=0, to_keep=0), CLIENT_COUNT),
        (Krum(2, 3), functools.partial(aggregate.aggregate_krum, num_malicious=2, to_keep=3), 40),
    ],
)
def test_aggregator_matches_flower(aggregator, reference, client_count):
    for seed in range(25):
        vectors, sizes, present = make_round(seed, client_count)
        results = [([vector], int(size)) for vector, size in zip(vectors[present], sizes[present], strict=True)]
        assert_close(aggregate_vectors(aggregator, vectors, sizes, present), reference(results)[0])


@pytest.mark.parametrize("aggregator", [Median(), TrimmedMean(0.2), Krum(0)])
def test_single_present_client_is_the_aggregate(aggregator):
    vectors, sizes, _ = make_round(0)
    assert_close(aggregate_vectors(aggregator, vectors, sizes, np.arange(CLIENT_COUNT) == 4), vectors[4])


@pytest.mark.parametrize("settings", [{"epochs": 2}, {"steps": 2}])
def test_fltrust_matches_plain_loop(settings):
    # With one batch, the server's update does not depend on the order of its samples.
    learner, samples = make_learner(**settings), make_blob_samples(samples=16)
    if "steps" in settings:  # Each step draws its own batch.
        samples = samples.take(np.zeros(16, int))
    model = learner.network.init(jax.random.key(0))
    trained = fit_reference(learner, model, samples, jax.random.key(0), 2)
    server_update = flatten_tree(trained.params) - flatten_tree(model.params)
    vectors, sizes, present = make_round(1, parameter_count=len(server_update))
    total, trust_sum = 0, 0
    for vector in vectors[present]:
        trust = max(0, vector @ server_update / np.linalg.norm(vector) / np.linalg.norm(server_update))
        total += trust * vector * np.linalg.norm(server_update) / np.linalg.norm(vector)
        trust_sum += trust
    view = ServerView(model, learner=learner, samples=samples)
    assert_close(aggregate_vectors(FLTrust(), vectors, sizes, present, view), total / trust_sum, 1e-3)


@pytest.mark.parametrize("name", ["sgd", "adam", "yogi"])
def test_server_optimizer_matches_flower(name):
    random = np.random.default_rng(0)
    weights = expected = random.normal(size=20).astype("f")
    parameters = ndarrays_to_parameters([weights])
    if name == "sgd":
        strategy = FedAvgM(initial_parameters=parameters, server_learning_rate=0.1, server_momentum=0.8)
    else:
        strategy = {"adam": FedAdam, "yogi": FedYogi}[name](initial_parameters=parameters, beta_1=0.8, beta_2=0.95)
    optimizer = ServerOptimizer(name, learning_rate=0.1, momentum=0.8, beta2=0.95, epsilon=0.01)
    state, compute_step = optimizer.init(weights), jax.jit(optimizer.compute_step)
    for round_number in range(1, 9):
        # Optax's bias correction is equivalent to a rate and a τ that depend on the round.
        def compute_correction(step_count):
            return np.sqrt(1 - 0.95**step_count) / (1 - 0.8**step_count)

        strategy.tau = 0.01 * np.sqrt(1 - 0.95**round_number)
        strategy.eta = 0.1 * compute_correction(round_number)
        if name == "adam":  # Flower corrects Adam's rate itself, one round ahead.
            strategy.eta /= compute_correction(round_number + 1)
        update = random.normal(size=20).astype("f")
        reply = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([expected + update]), 1, {})
        (expected,) = parameters_to_ndarrays(strategy.aggregate_fit(round_number, [(None, reply)], [])[0])
        step, state = compute_step(state, update, weights)
        weights = optax.apply_updates(weights, step)
        assert_close(weights, expected, 1e-3)
