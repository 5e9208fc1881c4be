import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import frida_jax
from frida_jax import Network
from frida_jax.core.branching import switch_without_broadcast
from frida_jax.models import MLP, LeNet, Transformer
from frida_jax.models.fine_tuning import Weights, flatten_variables, map_variables
from tests.architectures import CASES, compute_gradients, make_random_model
from tests.fixtures import (
    CLASSES,
    Recurrent,
    Shared,
    assert_close,
    make_cpu_network,
    make_gpu_network,
    make_random_samples,
)

RANK = 2


def adapt_all_kernels(network):
    frozen = flatten_variables(frida_jax.Model(make_random_model(network).params))
    return network.with_weights(Weights(frozen, initial={}), RANK)


def make_case(name, *arguments, make_network=make_cpu_network, is_exhaustive=True):
    return pytest.param(make_network, arguments or CASES[name], id=name, marks=[pytest.mark.exhaustive] * is_exhaustive)


@pytest.mark.parametrize(
    ("make_network", "arguments"),
    [
        make_case("batch norm", is_exhaustive=False),
        make_case("shared", Shared(), (3,), is_exhaustive=False),
        make_case("strided, overlapping pool", make_network=make_gpu_network),
        make_case("grouped"),
        make_case("transposed"),
        make_case("remat and scan"),
        make_case("recurrent", Recurrent(), (3,), jnp.int32),
        make_case("attention", Transformer(CLASSES, 10, width=6, depth=1, heads=2), (3,), jnp.int32),
    ],
)
def test_outputs_and_gradients_match_merged_kernels(make_network, arguments):
    network = adapt_all_kernels(make_network(*arguments))
    plain = Network(*arguments, form="plain")
    model = make_random_model(network, seed=1)
    inputs = make_random_samples(3, *arguments[1:]).inputs

    def compute_merged_loss(params):
        trained = flatten_variables(model.replace(params=params))

        def get_merged(name, template):
            value = (network.frozen_parameters | trained)[name]
            if f"{name}/lora_a" not in trained:
                return value
            a, b = trained[f"{name}/lora_a"], trained[f"{name}/lora_b"]
            return value + jnp.einsum("...r,ro->...o", a, b.reshape(RANK, -1)).reshape(template.shape)

        outputs, _ = plain.apply(map_variables(get_merged, plain.shapes), inputs)
        return jnp.sin(outputs).sum(), outputs

    gradients, outputs = jax.jit(compute_gradients)(network, model, inputs)

    expected = jax.jit(jax.grad(compute_merged_loss, has_aux=True))(model.params)
    assert_close((gradients if isinstance(gradients, dict) else gradients[0], outputs), expected)


def test_adapter_shapes_follow_the_input_axes():
    network = adapt_all_kernels(Network(Transformer(CLASSES, 10, width=6, depth=1, heads=2), (3,), jnp.int32))
    shapes = jax.tree.map(lambda leaf: leaf.shape, network.shapes.params)
    attention = shapes["MultiHeadDotProductAttention_0"]
    assert attention["query"] == {"kernel": {"lora_a": (6, RANK), "lora_b": (RANK, 2, 3)}}
    assert attention["out"] == {"kernel": {"lora_a": (2, 3, RANK), "lora_b": (RANK, 6)}}
    assert "Embed_0" not in shapes and "positions" not in shapes


def test_adapters_are_layers_and_never_the_output_layer():
    network = adapt_all_kernels(Network(LeNet(CLASSES), (16, 16, 1)))
    for dtype in ("float32", "bfloat16"):
        layers = network.list_layers(training=True, compute_dtype=dtype)
        assert [layer.kind for layer in layers] == ["convolution"] * 4 + ["dense"] * 6
        assert {layer.dtype.name for layer in layers} == {dtype}
    assert network.output_layer is None


def test_flop_count_omits_gradients_of_frozen_kernels():
    network = Network(MLP(CLASSES, (8, 5)), (6,))
    frozen = {"params/Dense_1/kernel": np.zeros((8, 5), np.float32)}
    assert network.with_weights(Weights(frozen, {})).training_flop_count == 2 * (
        2 * 6 * 8 + 2 * 8 * 5 + 3 * 5 * CLASSES
    )


@pytest.mark.parametrize(
    ("backend", "groups"),
    [
        ("gpu", []),
        pytest.param(
            "cpu",
            [{"count": 1, "train.epochs": 2}, {"count": 1, "attack.name": "self_replay"}],
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_frozen_kernel_is_one_argument_for_all_clients_and_seeds(backend, groups, tiny):
    text = frida_jax.lower(
        tiny | {"seeds": 2, "clients": 5, "clients_per_round": 3, "groups": groups},
        model={"hidden": [37, 41], "lora_rank": RANK},
        execution={"backend": backend, "run_mapping": "vmap"},
    ).as_text()
    signature = re.search(r"func.func public @main.*", text)[0]
    assert signature.count("37x41xf32") == 1
    assert set(re.findall(r"tensor<([\dx]*(?:37x41|41x37)[\dx]*)xf32", text)) <= {"37x41", "41x37"}


def test_switch_takes_each_items_branch():
    shared = np.arange(3.0, dtype=np.float32)

    def switch(index, value):
        return switch_without_broadcast(index, [lambda: {"x": jnp.asarray(shared)}, lambda: {"x": value * shared}])["x"]

    indices, values = np.array([1, 0, 1]), np.array([2.0, 3.0, 4.0], np.float32)
    assert jax.jit(jax.vmap(switch))(indices, values).tolist() == [[0, 2, 4], [0, 1, 2], [0, 4, 8]]
    assert jax.jit(switch)(indices[0], values[0]).tolist() == [0, 2, 4]
