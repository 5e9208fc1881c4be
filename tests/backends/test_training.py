"""The backends' training loops against the reference, and training in bfloat16."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from frida_jax import InputError, Learner, Network
from frida_jax.backends.cpu import factored as cpu_factored
from frida_jax.backends.gpu import backend as gpu_backend
from frida_jax.backends.gpu import factored as gpu_factored
from frida_jax.models import MLP, LeNet, SignalCNN
from frida_jax.models.layers import list_multiplications
from tests.architectures import make_random_model
from tests.fixtures import (
    Normalized,
    Recurrent,
    assert_close,
    flatten_tree,
    make_cpu_network,
    make_gpu_network,
    make_learner,
    make_random_samples,
)
from tests.reference_training import fit_reference

KEY = jax.random.key(0)
WIDE_NETWORK = Network(MLP(4, (96, 96)), (64,), form="plain")
BATCH_NORM_NETWORK = Network(Normalized(), (6, 6, 2), form="plain")
fit = jax.jit(Learner.fit)


class ScannedDense(nn.Module):
    @nn.compact
    def __call__(self, x):
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        return nn.scan(lambda dense, x, _: (dense(x), None), **options)(nn.Dense(4), x, None)[0]


class Upcasting(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(nn.LayerNorm()(nn.Dense(96)(x)).astype(jnp.float32))


@pytest.fixture
def small_factored_kernels(monkeypatch):
    monkeypatch.setattr(cpu_factored, "_MIN_ENTRY_COUNT", 1_000)
    monkeypatch.setattr(cpu_factored, "_MIN_ROWS_PER_BLOCK", 48)
    monkeypatch.setattr(gpu_factored, "_MIN_ENTRY_COUNT", 1_000)
    monkeypatch.setattr(gpu_backend, "_MIN_STEPS_PER_LOOP", 3)


def count_factored_layers(factored_module, network):
    return sum(
        factored_module.is_worth_factoring(layer, 96) for layer in network.list_layers() if layer.kind == "dense"
    )


def test_cpu_factored_kernels_match_reference(small_factored_kernels):
    network = make_cpu_network(WIDE_NETWORK.module, (64,))
    assert count_factored_layers(cpu_factored, network) == 2
    learner = make_learner(network, weight_decay=0.05, proximal=2.0, epochs=2)
    samples = make_random_samples(48, (64,))
    model = make_random_model(network)
    expected = fit_reference(learner.replace(network=WIDE_NETWORK), model, samples.take(slice(27)), KEY, epochs=2)
    assert_close(fit(learner, model, samples, KEY, size=27), expected, 1e-5)


def test_gpu_factored_kernels_match_reference_for_unequal_client_sizes(small_factored_kernels):
    network = make_gpu_network(WIDE_NETWORK.module, (64,))
    assert count_factored_layers(gpu_factored, network) == 2
    learner = make_learner(network, weight_decay=0.05, proximal=2.0, epochs=2)
    samples = make_random_samples(48, (64,))
    model = make_random_model(network)
    sizes = [16, 27, 48]
    trained = jax.device_get(
        jax.jit(jax.vmap(lambda size: learner.fit(model, samples, KEY, size=size)))(np.array(sizes))
    )
    for client, size in enumerate(sizes):
        expected = fit_reference(learner.replace(network=WIDE_NETWORK), model, samples.take(slice(size)), KEY, epochs=2)
        assert_close(jax.tree.map(lambda leaf, client=client: leaf[client], trained), expected, 1e-5)


@pytest.mark.parametrize(
    "network",
    [
        BATCH_NORM_NETWORK,
        make_cpu_network(Normalized(), (6, 6, 2)),
        make_gpu_network(Normalized(), (6, 6, 2), convolution="cudnn"),
        make_gpu_network(Normalized(), (6, 6, 2), convolution="matmul"),
    ],
    ids=["plain", "cpu", "cudnn", "matmul"],
)
def test_batch_norm_with_padding_matches_reference(network):
    learner = make_learner(network, weight_decay=0.01)
    samples = make_random_samples(48, (6, 6, 2))
    model = make_random_model(BATCH_NORM_NETWORK)
    trained = fit(learner, model, samples, KEY, size=21)
    expected = fit_reference(learner.replace(network=BATCH_NORM_NETWORK), model, samples.take(slice(21)), KEY, epochs=1)
    assert_close(trained, expected)
    assert (flatten_tree(trained.statistics) != flatten_tree(model.statistics)).all()


@pytest.mark.parametrize(("step_count", "expected_select_count"), [(4, 0), (np.array(3), 1)])
def test_gpu_steps_are_masked_only_for_dynamic_step_count(step_count, expected_select_count):
    def increment_state(step, state, kernels):
        return state + 1, kernels

    @jax.jit
    def run_loop(state):
        backend = gpu_backend.GpuBackend("cudnn")
        return backend.run_steps(increment_state, state, {}, step_count=step_count, max_step_count=4)[0]

    initial_state = np.zeros(2, np.float32)
    assert run_loop(initial_state).tolist() == [step_count] * 2
    assert str(run_loop.trace(initial_state).jaxpr).count("select_n") == expected_select_count


@pytest.mark.parametrize(
    "network",
    [
        pytest.param(
            make_gpu_network(LeNet(4), (16, 16, 3), convolution="cudnn"), id="lenet", marks=pytest.mark.exhaustive
        ),
        pytest.param(make_gpu_network(Upcasting(), (64,)), id="factored"),
        pytest.param(make_gpu_network(Normalized(), (6, 6, 2)), id="batch norm", marks=pytest.mark.exhaustive),
        pytest.param(make_gpu_network(Recurrent(), (5,), jnp.int32), id="recurrent", marks=pytest.mark.exhaustive),
        pytest.param(Network(SignalCNN(4), (2, 16)), id="default backend", marks=pytest.mark.exhaustive),
    ],
)
def test_bfloat16_multiplies_in_bfloat16_and_approximates_float32_update(network, small_factored_kernels):
    samples = make_random_samples(32, network.input_shape, network.input_dtype)
    model = make_random_model(network)
    learner = make_learner(network, compute_dtype="bfloat16")
    products = list_multiplications(fit.trace(learner, model, samples, KEY).jaxpr.jaxpr)
    assert {operand.aval.dtype.name for equation, _ in products for operand in equation.invars} == {"bfloat16"}
    actual = fit(learner, model, samples, KEY)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(actual)} == {"float32"}
    expected_params = flatten_tree(fit(make_learner(network), model, samples, KEY).params)
    error_norm = np.linalg.norm(flatten_tree(actual.params) - expected_params)
    assert 0 < error_norm < 0.2 * np.linalg.norm(expected_params - flatten_tree(model.params))


def test_bfloat16_preserves_recurrent_carry_dtype():
    network = Network(nn.Sequential([nn.RNN(nn.SimpleCell(4)), lambda x: x[:, -1]]), (3, 2))
    model = make_random_model(network)
    trained = fit(make_learner(network, compute_dtype="bfloat16"), model, make_random_samples(8, (3, 2)), KEY)
    assert 0 < np.linalg.norm(flatten_tree(trained) - flatten_tree(model)) < 1


def test_bfloat16_type_error_names_compute_dtype():
    network = Network(ScannedDense(), (4,))
    learner = make_learner(network, compute_dtype="bfloat16")
    with pytest.raises(InputError, match=r"train\.compute_dtype is bfloat16: TypeError"):
        fit.trace(learner, network.shapes, make_random_samples(8, (4,)), KEY)
