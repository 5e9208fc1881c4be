"""Each backend's layers against XLA's. The GPU's run under the nested `vmap` that a sweep applies."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from frida_jax import Network
from frida_jax.backends.gpu import convolution
from frida_jax.backends.gpu.pooling import apply_max_pool
from frida_jax.backends.windows import Window
from tests.architectures import CASES, compute_gradients, make_pool, make_random_model, make_sequential
from tests.fixtures import (
    Recurrent,
    assert_close,
    make_cpu_network,
    make_gpu_network,
    make_random_samples,
    parametrize_names,
)

CONVOLUTION_FORMS = ("cudnn", "matmul")
EXHAUSTIVE_CASES = {
    "residual",
    "group norm",
    "volume",
    "wide",
    "strided, tiling pool",
    "signal_cnn",
    "remat and scan",
    "padded pool",
}
RUN_COUNT = 2
CLIENT_COUNT = 3
BATCH_SIZE = 5


def make_stacked_arguments(network):
    """Return models with the leading axes (runs, clients), and inputs that a run's clients share."""
    offsets = np.arange(RUN_COUNT * CLIENT_COUNT, dtype=np.float32).reshape(RUN_COUNT, CLIENT_COUNT) / 3_000
    models = jax.tree.map(lambda leaf: np.add.outer(offsets, leaf), make_random_model(network))
    inputs = np.asarray(make_random_samples(RUN_COUNT * BATCH_SIZE, network.input_shape, network.input_dtype).inputs)
    return models, inputs.reshape(RUN_COUNT, BATCH_SIZE, *network.input_shape)


def jit_gradients(network):
    return jax.jit(functools.partial(compute_gradients, network))


def vmap_gradients(network):
    return jax.jit(jax.vmap(jax.vmap(functools.partial(compute_gradients, network), (0, None))))


def select_first_client(tree):
    return jax.tree.map(lambda leaf: leaf[0, 0], tree)


@functools.cache
def compute_reference(plain_network):
    """Return stacked arguments, and XLA's outputs and gradients for them from a loop over runs and clients."""
    models, inputs = make_stacked_arguments(plain_network)
    compute_client_gradients = jit_gradients(plain_network)
    results = [
        compute_client_gradients(jax.tree.map(lambda leaf, index=index: leaf[index], models), inputs[index[0]])
        for index in np.ndindex(RUN_COUNT, CLIENT_COUNT)
    ]
    expected = jax.tree.map(lambda *leaves: np.reshape(leaves, (RUN_COUNT, CLIENT_COUNT, *leaves[0].shape)), *results)
    return models, inputs, expected


@functools.cache
def get_plain_network(name):
    return Network(*CASES[name], form="plain")


@functools.cache
def lower_gpu_gradients(name, form):
    models, inputs, _ = compute_reference(get_plain_network(name))
    return vmap_gradients(make_gpu_network(*CASES[name], convolution=form)).lower(models, inputs)


def make_square_window(*, input_length, size, stride=1, padding=0):
    output_length = (input_length + 2 * padding - size) // stride + 1
    return Window(
        input_shape=(input_length, input_length),
        output_shape=(output_length, output_length),
        size=(size, size),
        strides=(stride, stride),
        leading_padding=(padding, padding),
        dilation=(1, 1),
        input_dilation=(1, 1),
    )


@parametrize_names(CASES, exhaustive=EXHAUSTIVE_CASES)
def test_cpu_layers_match_xla_values_and_gradients(name):
    models, inputs, expected = compute_reference(get_plain_network(name))
    arguments = select_first_client(models), inputs[0]
    lowered = jit_gradients(make_cpu_network(*CASES[name])).lower(*arguments)
    assert "stablehlo.convolution" not in lowered.as_text()
    assert_close(lowered.compile()(*arguments), select_first_client(expected))


@pytest.mark.parametrize("form", CONVOLUTION_FORMS)
@parametrize_names(CASES, exhaustive=EXHAUSTIVE_CASES | {"winograd"})
def test_layer_forms_match_xla_values_and_gradients(name, form):
    models, inputs, expected = compute_reference(get_plain_network(name))
    lowered = lower_gpu_gradients(name, form)
    assert "scatter" not in lowered.as_text()
    assert_close(lowered.compile()(models, inputs), expected)


def test_matmul_form_has_no_convolution():
    assert "stablehlo.convolution" not in lower_gpu_gradients("lenet", "matmul").as_text()


def test_cudnn_form_has_grouped_kernel_gradients():
    text = lower_gpu_gradients("lenet", "cudnn").as_text()
    assert text.count(f"batch_group_count = {RUN_COUNT * CLIENT_COUNT}") == 2


TILED_NETWORKS = {
    name: Network(make_sequential(*layers), shape, form="plain")
    for name, layers, shape in [
        ("tiling pool", [nn.Conv(3, (5, 5), padding="VALID"), make_pool((2, 2), (2, 2))], (15, 14, 2)),
        ("overlapping pool", [nn.Conv(3, (3, 2), padding=2), make_pool((3, 3), (2, 2))], (7, 6, 2)),
        ("1-D", [nn.Conv(3, (4,)), make_pool((2,), (2,), "SAME")], (11, 2)),
        ("3-D", [nn.Conv(2, (3, 1, 2))], (5, 3, 4, 1)),
    ]
}


@pytest.mark.parametrize(
    ("name", "tile_size"),
    [("tiling pool", 1), ("tiling pool", 2), ("tiling pool", 4), ("overlapping pool", 2), ("1-D", 4), ("3-D", 2)],
)
def test_gpu_tiles_match_xla_convolution(name, tile_size, monkeypatch):
    monkeypatch.setattr(convolution, "choose_tile_size", lambda *_: tile_size)
    plain = TILED_NETWORKS[name]
    models, inputs, expected = compute_reference(plain)
    actual = jit_gradients(make_gpu_network(plain.module, plain.input_shape))(select_first_client(models), inputs[0])
    assert_close(actual, select_first_client(expected))


def test_gpu_tiles_are_chosen_for_few_channels():
    assert convolution.choose_tile_size(make_square_window(input_length=32, size=5), 32, 3, 6) == 4
    assert convolution.choose_tile_size(make_square_window(input_length=4, size=3, padding=1), 32, 256, 256) == 1


@pytest.mark.parametrize(
    ("size", "stride", "padding", "length"), [(1, 2, 0, 4), (2, 2, 0, 5), (2, 3, 1, 9), (3, 2, 1, 8), (4, 1, 0, 6)]
)
def test_gpu_max_pool_breaks_ties_as_xla_does(size, stride, padding, length):
    maps = np.random.default_rng(length).integers(0, 3, (2, length, length, 2)).astype(np.float32)
    window = make_square_window(input_length=length, size=size, stride=stride, padding=padding)

    @functools.partial(jax.jit, static_argnums=0)
    def apply_with_gradient(function, maps):
        outputs, pull_back = jax.vjp(function, maps)
        return outputs, pull_back(jnp.arange(outputs.size, dtype=jnp.float32).reshape(outputs.shape))

    actual = apply_with_gradient(lambda maps: apply_max_pool(maps, window), maps)
    expected = apply_with_gradient(make_pool(window.size, window.strides, [(padding, padding)] * 2), maps)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_gpu_embedding_gradient_has_no_scatter():
    models, inputs, expected = compute_reference(Network(Recurrent(), (5,), jnp.int32, form="plain"))
    lowered = vmap_gradients(make_gpu_network(Recurrent(), (5,), jnp.int32)).lower(models, inputs)
    assert "scatter" not in lowered.as_text()
    assert_close(lowered.compile()(models, inputs), expected)


@pytest.mark.exhaustive
def test_gpu_second_derivatives_match_xla():
    module = make_sequential(nn.Conv(2, (2, 2)), nn.tanh, nn.Conv(2, (2, 2)), make_pool((2, 2), (2, 2)))
    plain = Network(module, (4, 4, 1), form="plain")
    models, inputs = make_stacked_arguments(plain)

    def differentiate_gradient_norm(network):
        def compute_squared_norm(inputs):
            (gradients, _), _ = vmap_gradients(network)(models, inputs)
            return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(gradients))

        return jax.jit(jax.grad(compute_squared_norm))(inputs)

    expected = differentiate_gradient_norm(plain)
    for form in CONVOLUTION_FORMS:
        assert_close(differentiate_gradient_norm(make_gpu_network(module, (4, 4, 1), convolution=form)), expected)


def test_pool_with_negative_padding_matches_xla_values():
    """XLA defines no gradient for such a pool."""
    module = make_sequential(nn.Conv(2, (5, 5)), make_pool((2, 2), (2, 2), ((-1, 0), (-1, 0))))
    shape = (12, 12, 1)
    plain = Network(module, shape, form="plain")
    arguments = make_random_model(plain), make_random_samples(32, shape).inputs
    expected = jax.jit(plain.apply)(*arguments)
    for network in (make_gpu_network(module, shape), make_cpu_network(module, shape)):
        assert_close(jax.jit(network.apply)(*arguments), expected)
