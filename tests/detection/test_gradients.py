import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from frida_jax import Network, ServerView
from frida_jax.core.mapping import BlockSizes
from frida_jax.detection.evidence.cosines import CanaryCosines
from frida_jax.models import MLP, LeNet, SignalCNN
from tests.fixtures import (
    Normalized,
    Recurrent,
    Shared,
    assert_close,
    make_case,
    make_gpu_network,
    make_learner,
    make_random_samples,
)
from tests.reference_training import compute_reference_cosines

WIDE = nn.Sequential(
    [nn.Conv(64, (3, 3), 2), nn.relu, nn.Conv(64, (3, 3)), lambda x: x.reshape(len(x), -1), nn.Dense(4)]
)
NETWORKS = {
    "mlp": Network(MLP(4), (6,)),
    "lenet": Network(LeNet(4), (16, 16, 3)),
    "lenet, plain": Network(LeNet(4), (16, 16, 3), form="plain"),
    "signal_cnn": Network(SignalCNN(4), (2, 16)),
    "wide": Network(WIDE, (6, 6, 3)),
    "winograd": Network(
        nn.Sequential([nn.Conv(96, (1, 1)), nn.relu, nn.Conv(96, (3, 3)), *WIDE.layers[-2:]]), (8, 7, 3)
    ),
    "batch norm": Network(Normalized(), (6, 6, 2)),
    "shared": Network(Shared(), (6,)),
    "recurrent": Network(Recurrent(), (5,), jnp.int32),
}
NETWORKS |= {
    f"{name}, gpu, {form}": make_gpu_network(NETWORKS[name].module, NETWORKS[name].input_shape, convolution=form)
    for name, form in (("lenet", "cudnn"), ("lenet", "matmul"), ("wide", "matmul"), ("batch norm", "cudnn"))
}
DEFAULT_CASES = {"batch norm, gpu, cudnn"}


@pytest.mark.parametrize(
    ("name", "block_size"),
    [
        ("shared", 3),
        *(make_case(name, None, is_exhaustive=name not in DEFAULT_CASES) for name in NETWORKS),
    ],
)
def test_cosines_match_dense_gradients(name, block_size):
    network, key = NETWORKS[name], jax.random.key(0)
    model = network.init(key)
    samples = make_random_samples(7, network.input_shape, network.input_dtype)
    generator = np.random.default_rng(0)
    update = jax.tree.map(lambda leaf: generator.normal(size=leaf.shape).astype("f"), model.params)
    view = ServerView(model, learner=make_learner(network), canaries=samples, blocks=BlockSizes(gradients=block_size))
    # Two programs, since the prepared gradients must be able to leave a jit.
    prepared = jax.jit(CanaryCosines().prepare)(view, key)
    cosines = jax.jit(CanaryCosines().measure)(prepared, update, None)
    assert_close(cosines, compute_reference_cosines(network, model, samples, update))
