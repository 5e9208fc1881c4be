"""Modules that cover each form of convolution and pooling, and helpers that compare their formulations."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from experiments.speed.resnet import ResNet
from frida_jax.models import LeNet, Model, SignalCNN
from tests.fixtures import Normalized


def make_sequential(*layers):
    return nn.Sequential([*layers, lambda x: x.reshape(len(x), -1)])


def make_pool(size, strides, padding="VALID", pool_function=nn.max_pool):
    return lambda x: pool_function(x, size, strides, padding)


class RematAndScan(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.remat(nn.Conv)(2, (3, 3))(x)
        apply_twice = nn.scan(
            lambda conv, x, _: (conv(x), None), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return apply_twice(nn.Conv(2, (3, 3)), x, None)[0].reshape(len(x), -1)


# A module and the shape of one input, by name.
CASES = {
    "lenet": (LeNet(4), (28, 28, 1)),
    "signal_cnn": (SignalCNN(4), (2, 32)),
    "batch norm": (Normalized(), (6, 6, 2)),
    "strided, overlapping pool": (
        make_sequential(nn.Conv(5, (3, 3), 2, 1), nn.relu, make_pool((3, 3), (2, 2))),
        (13, 12, 3),
    ),
    "strided, tiling pool": (make_sequential(nn.Conv(3, (3, 2), (2, 1)), make_pool((2, 3), (2, 3))), (11, 10, 2)),
    "padded pool": (make_sequential(nn.Conv(3, (2, 2)), make_pool((2, 2), (2, 2), "SAME")), (5, 7, 2)),
    "wide": (make_sequential(nn.Conv(64, (3, 3)), nn.relu, nn.Conv(48, (3, 3)), make_pool((2, 2), (2, 2))), (5, 5, 3)),
    "winograd": (
        make_sequential(nn.Conv(64, (1, 1)), nn.Conv(64, (3, 3), padding=2), nn.gelu, nn.Conv(72, (2, 3))),
        (7, 6, 3),
    ),
    "residual": (ResNet(4), (8, 8, 3)),
    "group norm": (
        make_sequential(nn.Conv(6, (3, 3)), nn.GroupNorm(2), nn.relu, nn.Conv(8, (1, 1), 2), nn.GroupNorm(2)),
        (5, 6, 2),
    ),
    "dilated": (make_sequential(nn.Conv(3, (3, 3), kernel_dilation=2), make_pool((2, 2), (2, 2))), (9, 9, 2)),
    "grouped": (
        make_sequential(
            nn.Conv(6, (3, 3), feature_group_count=2), make_pool((2, 2), (1, 1), pool_function=nn.avg_pool)
        ),
        (6, 6, 4),
    ),
    "transposed": (make_sequential(nn.ConvTranspose(3, (3, 3), (2, 2))), (4, 4, 2)),
    "volume": (
        make_sequential(nn.Conv(2, (2, 3, 2), padding="CIRCULAR"), make_pool((2, 2, 2), (2, 2, 2))),
        (4, 5, 4, 2),
    ),
    "remat and scan": (RematAndScan(), (5, 5, 2)),
}


def make_random_model(network, seed=0):
    """Return variables from NumPy, which is much faster than compiling `network.init`."""
    random = np.random.default_rng(seed)

    def draw_parameter(leaf):
        fan_in = math.prod(leaf.shape[:-1]) if leaf.ndim > 1 else 10
        return random.standard_normal(leaf.shape, np.float32) / np.float32(math.sqrt(fan_in))

    def draw_statistic(leaf):
        return random.uniform(0.5, 1.5, leaf.shape).astype(leaf.dtype)

    return Model(
        jax.tree.map(draw_parameter, network.shapes.params), jax.tree.map(draw_statistic, network.shapes.statistics)
    )


def compute_gradients(network, model, inputs):
    """Return the gradients of a nonlinear function of the outputs, and the outputs."""

    def compute_loss(params, inputs):
        outputs = network.apply(model.replace(params=params), inputs)[0]
        return jnp.sin(outputs).sum(), outputs

    argnums = (0, 1) if jnp.issubdtype(inputs.dtype, jnp.floating) else 0
    return jax.grad(compute_loss, argnums, has_aux=True)(model.params, inputs)
