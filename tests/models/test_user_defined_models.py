import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import frida_jax
from frida_jax import InputError, Network
from frida_jax.config.build import build_experiment
from frida_jax.detectors import DETECTORS, L2
from frida_jax.models.protocol import TrainingContext
from frida_jax.sweep.layout import compile_within_budget
from tests.architectures import make_random_model
from tests.fixtures import CLASSES, assert_same_results

KEY = jax.random.key(0)


class Unusual(nn.Module):
    """Half precision, a sown value, a custom random stream, and a kernel that is stored flat."""

    @nn.compact
    def __call__(self, x, train=False):
        x = x @ self.param("flat", nn.initializers.normal(1), (36,)).reshape(6, 6)
        x = nn.Dense(8, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)(x)
        self.sow("penalties", "activity", jnp.abs(x).mean())
        x = nn.Dropout(0.1, deterministic=not train, rng_collection="drop_path")(nn.relu(x))
        return nn.Dense(CLASSES, dtype=jnp.bfloat16)(x)


class WeightNormHead(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.WeightNorm(nn.Dense(CLASSES))(nn.Dense(CLASSES)(x))


class TimeMajor(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.BatchNorm(use_running_average=not train, momentum=0)(x.swapaxes(0, 1)).mean(axis=0)


class KeyInState(frida_jax.Attack):
    def init(self, params):
        return jax.random.key(0)


class RegisteredDetector(L2):
    pass


@pytest.mark.exhaustive
def test_unusual_model_trains_and_is_scored(tiny):
    results = frida_jax.run(tiny | {"model": Unusual}, canary={"size": 8}, detectors=["cosine", "diversity"])
    assert np.isfinite(results.detections["score"]).all() and results.rounds["loss"].is_monotonic_decreasing


def test_label_inference_rejects_model_without_linear_output_layer(tiny):
    with pytest.raises(InputError, match="ends in a plain Dense"):
        frida_jax.run(tiny | {"model": WeightNormHead}, detectors=["diversity"])


@pytest.mark.parametrize("sequence_length", [4, 6, 8])
def test_batch_norm_ignores_padding_on_any_axis(sequence_length):
    network = Network(TimeMajor(), (sequence_length, 2))
    inputs = np.broadcast_to(np.arange(4, dtype=np.float32)[:, None, None], (4, sequence_length, 2))
    training = TrainingContext(KEY, sample_mask=np.arange(4) < 2)
    _, statistics = jax.jit(network.apply)(make_random_model(network), inputs, training)
    assert statistics["batch_stats"]["BatchNorm_0"]["mean"].tolist() == [0.5, 0.5]


def test_random_key_in_attack_state_is_rejected(tiny):
    with pytest.raises(InputError, match=r"the attack: .*random key"):
        frida_jax.run(tiny, attack=KeyInState)


def test_registered_class_is_identified_as_user_defined(tiny, monkeypatch):
    monkeypatch.setitem(DETECTORS, "registered", RegisteredDetector)
    (point,) = build_experiment(tiny, {"detectors": ["registered"]}).points
    assert "detectors.registered" in point.record.programs


def test_program_with_callback_is_not_sharded_over_clients(tiny):
    def sum_in_callback(update):
        return jax.pure_callback(np.sum, jnp.zeros(()), update["Dense_0"]["bias"], vmap_method="sequential")

    (point,) = build_experiment(tiny, {"detectors": [sum_in_callback]}).points
    assert compile_within_budget(point, 1, 2**30).layout.device_count == 1


def test_enable_x64_does_not_change_results(tiny):
    with jax.enable_x64(True):
        results = frida_jax.run(tiny)
    assert_same_results(results, frida_jax.run(tiny))
