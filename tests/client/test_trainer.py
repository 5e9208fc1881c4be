import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from frida_jax import Learner, Network
from frida_jax.client.batches import Batches
from tests.fixtures import NETWORK, Recurrent, assert_close, make_learner, make_random_samples
from tests.reference_training import fit_reference

KEY = jax.random.key(0)
NETWORKS = {"fast": NETWORK, "plain": dataclasses.replace(NETWORK, form="plain")}
fit = jax.jit(Learner.fit, static_argnames="epochs")


@jax.jit(static_argnames="capacity")
def stack_batches(size, capacity):
    batches = Batches.shuffle(KEY, size, capacity=capacity, batch_size=16, epochs=2)
    indices, sample_masks, _ = jax.vmap(batches.get_batch)(jnp.arange(batches.max_step_count))
    return indices, sample_masks, batches.step_count


def list_batch_indices(size, capacity):
    indices, sample_masks, step_count = jax.device_get(stack_batches(size, capacity))
    return [indices[step][sample_masks[step]].tolist() for step in range(step_count)]


@pytest.mark.parametrize("size", [1, 5, 16, 17, 40])
def test_batches_use_each_sample_once_per_epoch_for_any_capacity(size):
    batches = list_batch_indices(size, capacity=40)
    assert all(batches)
    assert batches == list_batch_indices(size, capacity=100)
    assert [sorted(epoch) for epoch in np.concatenate(batches).reshape(2, -1)] == [list(range(size))] * 2


@pytest.mark.parametrize("form", NETWORKS)
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
@pytest.mark.parametrize(("size", "proximal"), [(5, 0.0), (37, 0.0), (37, 5.0)])
def test_fit_matches_reference(form, optimizer, size, proximal):
    learner = make_learner(optimizer=optimizer, weight_decay=0.01, proximal=proximal, epochs=2)
    samples = make_random_samples(64, (6,))
    model = NETWORK.init(KEY)
    trained = fit(learner.replace(network=NETWORKS[form]), model, samples, KEY, indices=np.arange(64), size=size)
    assert_close(trained, fit_reference(learner, model, samples.take(slice(size)), KEY, epochs=2))


@pytest.mark.parametrize("form", NETWORKS)
def test_small_client_takes_no_extra_step_under_vmap(form):
    learner = make_learner(NETWORKS[form], weight_decay=0.1)
    samples = make_random_samples(64, (6,))
    model = NETWORK.init(KEY)
    trained = jax.jit(jax.vmap(lambda size: learner.fit(model, samples, KEY, size=size)))(np.array([5, 64]))
    expected = fit_reference(learner.replace(network=NETWORK), model, samples.take(slice(5)), KEY, epochs=1)
    assert_close(jax.tree.map(lambda leaf: np.asarray(leaf)[0], trained), expected)


@pytest.mark.exhaustive
def test_recurrent_model_with_embedding_and_dropout_converges():
    network = Network(Recurrent(), (5,), jnp.int32)
    learner = make_learner(network, learning_rate=0.1)
    samples = make_random_samples(64, (5,), jnp.int32)
    samples = samples.replace(labels=np.asarray(samples.values)[:, -1] % 4)
    trained = fit(learner, network.init(KEY), samples, KEY, epochs=30)
    assert np.mean(jax.jit(Learner.losses)(learner, trained, samples)) < 0.3
