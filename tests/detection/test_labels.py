import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import nnls

from frida_jax import Model, Network, Samples, ServerView
from frida_jax.client.local_update import ClientDataset, compute_honest_update
from frida_jax.core.keys import derive_key
from frida_jax.data.partition import make_partition
from frida_jax.detection.evidence.labels import LABEL_INFERENCE, extract_counts
from frida_jax.detection.evidence.noise import make_white_noise
from frida_jax.models import LSTM, MLP
from tests.fixtures import make_blob_samples, make_learner


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("wainakh", {}),
        pytest.param("dai", {}, marks=pytest.mark.exhaustive),
        pytest.param(
            "wainakh",
            {"steps": 3, "schedule": "cosine", "schedule_rounds": 10, "learning_rate": 0.02},
            marks=pytest.mark.exhaustive,
        ),
        pytest.param("dai", {"steps": 20}, marks=pytest.mark.exhaustive),
        pytest.param("dai", {"optimizer": "adamw", "weight_decay": 5.0}, marks=pytest.mark.exhaustive),
    ],
)
def test_inferred_distributions_match_skewed_partition(name, settings):
    samples, key = make_blob_samples(samples=6_000, features=30, classes=10), jax.random.key(0)
    samples = samples.replace(values=samples.values / np.sqrt(2))
    learner = make_learner(Network(MLP(10, (64,)), (30,)), batch_size=32, learning_rate=0.001, weight_decay=5e-4)
    learner = learner.replace(settings=learner.settings.replace(**settings).apply_schedule(9))
    view = ServerView(learner.network.init(key), learner=learner)
    partition = make_partition(np.array(samples.labels), [200] * 8, 0.3, 0, seed=0)

    def infer_distribution(indices):
        update = compute_honest_update(
            learner, view.model, ClientDataset(samples, indices, 200), 1, None, 0, key
        ).params
        return LABEL_INFERENCE[name].measure(LABEL_INFERENCE[name].prepare(view, key), update, jnp.array(200))

    inferred = np.asarray(jax.jit(jax.vmap(infer_distribution))(partition.clients))
    expected = partition.count_labels(np.array(samples.labels), 10) / 200
    np.testing.assert_allclose(inferred.sum(axis=1), 1, rtol=1e-5)
    assert np.corrcoef(inferred.ravel(), expected.ravel())[0, 1] > 0.9
    assert np.abs(inferred - expected).mean() < 0.4 * np.abs(0.1 - expected).mean()


def test_inference_removes_the_weight_decay_of_adamw():
    key, evidence = jax.random.key(0), LABEL_INFERENCE["wainakh"]

    @jax.jit
    def infer_distribution(weight_decay, assumed_decay, samples):
        learner = make_learner(optimizer="adamw", learning_rate=1e-4, weight_decay=weight_decay)
        model = learner.network.init(key)
        update = optax.tree.sub(learner.fit(model, samples, key).params, model.params)
        view = ServerView(model, learner=learner.replace(settings=learner.settings.replace(weight_decay=assumed_decay)))
        return evidence.measure(evidence.prepare(view, key), update, jnp.array(len(samples)))

    samples = make_blob_samples(samples=64)
    expected = infer_distribution(0.0, 0.0, samples)
    np.testing.assert_allclose(infer_distribution(5.0, 5.0, samples), expected, atol=0.01)
    assert np.abs(infer_distribution(5.0, 0.0, samples) - expected).max() > 0.05


@pytest.mark.parametrize("name", ["wainakh", pytest.param("dai", marks=pytest.mark.exhaustive)])
def test_inference_uses_samples_per_round(name):
    key, evidence = jax.random.key(0), LABEL_INFERENCE[name]
    learner = make_learner(batch_size=32, weight_decay=0.01)

    def infer_distribution(model, update, size, samples_per_round):
        settings = learner.settings.replace(samples_per_round=samples_per_round)
        view = ServerView(model, learner=learner.replace(settings=settings))
        distribution = evidence.measure(evidence.prepare(view, key), update, jnp.array(size))
        return distribution, settings.count_steps(size)

    @jax.jit
    def infer_both(samples):
        model = learner.network.init(key)
        update = optax.tree.sub(learner.fit(model, samples, key).params, model.params)
        return infer_distribution(model, update, 4_000, 256), infer_distribution(model, update, 256, None)

    (subsampled, subsampled_step_count), (expected, step_count) = infer_both(make_blob_samples(samples=256))
    assert subsampled_step_count == step_count == 8
    np.testing.assert_allclose(subsampled, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("labels", "nonzero_count"),
    [pytest.param([0, 1, 2] * 7, 3, marks=pytest.mark.exhaustive), ([0] * 12 + [1] * 8 + [2], 2)],
)
def test_dai_matches_scipy_nnls(labels, nonzero_count):
    network, key, dai = Network(MLP(4, (32,)), (6,)), jax.random.key(0), LABEL_INFERENCE["dai"]
    view, samples = ServerView(network.init(key), learner=make_learner(network)), make_blob_samples()

    @jax.jit
    def compute_update(inputs, labels):
        def compute_log_likelihood(params):
            logits = network.module.apply({"params": params}, inputs)
            return jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels].mean()

        return jax.grad(compute_log_likelihood)(view.model.params)

    update = compute_update(samples.inputs[: len(labels)], jnp.array(labels))
    bases = [
        compute_update(make_white_noise(network, derive_key(key, label), 20), jnp.full(20, label))
        for label in np.arange(3)
    ]
    weights, _ = nnls(np.stack([view.last_kernel(base).ravel() for base in bases], 1), view.last_kernel(update).ravel())
    distribution = jax.jit(lambda: dai.measure(dai.prepare(view, key), update, jnp.array(20)))()
    assert np.count_nonzero(weights) == nonzero_count
    np.testing.assert_allclose(distribution, [*weights / weights.sum(), 0], atol=1e-4)


@given(arrays("f", 6, elements=st.floats(-50, 50, width=32, allow_subnormal=False)), st.integers(6, 200))
def test_extract_counts_matches_published_loop_within_one(impacts, sample_count):
    counts = (impacts > 0).astype(float)
    while counts.sum() < sample_count:
        counts[np.argmax(impacts - counts)] += 1
    assert np.abs(jax.jit(extract_counts)(impacts, sample_count) - counts).max() <= 1.001


def test_impact_with_thousands_of_labels():
    network, key = Network(MLP(3_000, (4,)), (2,)), jax.random.key(0)
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, "f"), jax.eval_shape(network.init, key).params)
    hidden, _ = params.values()
    hidden["bias"] += 0.5  # So each label's column has the gradient 4 · 0.5 · (1/3,000 − 1).
    view = ServerView(Model(params), learner=make_learner(network))
    prepared = jax.jit(LABEL_INFERENCE["wainakh"].prepare)(view, key)
    assert prepared.unit_impact == pytest.approx(2 * (1 - 1 / 3_000))


def test_token_noise_comes_from_samples_or_vocabulary():
    network, key = Network(LSTM(2, vocabulary=5), (3,), jnp.int32), jax.random.key(0)
    assert np.unique(make_white_noise(network, key, 40)).tolist() == [0, 1, 2, 3, 4]
    samples = Samples(jnp.array([[1, 3, 3]]), jnp.zeros(1, int))
    assert np.unique(make_white_noise(network, key, 40, token_source=samples)).tolist() == [1, 3]
