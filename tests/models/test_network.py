import jax
import jax.numpy as jnp
import numpy as np
import pytest

from frida_jax import Learner, Model, Network
from frida_jax.models import VGG19, AlexNet, LeNet, ResNet18
from tests.fixtures import CLASSES, assert_close, make_blob_samples, make_learner


class SoftmaxRegression:
    """Plain JAX functions that implement the protocol, with a count of training samples as a statistic."""

    def init(self, key, inputs):
        params = {"kernel": 0.1 * jax.random.normal(key, (inputs.shape[1], CLASSES)), "bias": jnp.zeros(CLASSES)}
        return Model(params, statistics={"sample_count": jnp.int32(0)})

    def apply(self, model, inputs, training):
        logits = inputs @ model.params["kernel"] + model.params["bias"]
        if training is None:
            return logits, model.statistics
        return logits, {"sample_count": model.statistics["sample_count"] + training.sample_mask.sum()}


def test_plain_jax_module_trains_through_protocol():
    key = jax.random.key(0)
    samples = make_blob_samples(samples=100)
    plain = make_learner(Network(SoftmaxRegression(), (6,), form="plain"), epochs=3)
    fast = make_learner(Network(SoftmaxRegression(), (6,), form="fast"), epochs=3)
    model = plain.network.init(key)

    trained = jax.jit(Learner.fit)(plain, model, samples, key)

    compute_losses = jax.jit(Learner.losses)
    assert np.mean(compute_losses(plain, trained, samples)) < 0.7 * np.mean(compute_losses(plain, model, samples))
    assert trained.statistics["sample_count"] == 3 * len(samples)
    assert_close(jax.jit(Learner.fit)(fast, model, samples, key), trained)
    assert [layer.kind for layer in fast.network.list_layers()] == ["dense"]


@pytest.mark.parametrize(
    ("module", "expected"),
    [(LeNet(10), 62_006), (AlexNet(10), 20_126_538), (VGG19(10), 38_947_914), (ResNet18(10), 11_173_962)],
)
def test_parameter_count(module, expected):
    assert Network(module, (32, 32, 3)).parameter_count == expected
