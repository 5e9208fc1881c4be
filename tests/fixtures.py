"""Small data sets and models, and comparisons of their results."""

import json
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from frida_jax import Learner, Network, Samples, TrainSettings
from frida_jax.backends.plan import ExecutionPlan
from frida_jax.models import MLP

CLASSES = 4
COMMAND = [sys.executable, "-m", "frida_jax"]


def make_case(*values, is_exhaustive, id=None):
    return pytest.param(*values, id=id, marks=[pytest.mark.exhaustive] if is_exhaustive else [])


def parametrize_names(names, *, exhaustive):
    return pytest.mark.parametrize("name", [make_case(name, is_exhaustive=name in exhaustive) for name in names])


def make_blobs(samples=1_200, features=6, classes=CLASSES):
    random = np.random.default_rng(0)
    labels = np.arange(samples + 200) % classes
    inputs = (random.normal(size=(classes, features))[labels] + random.normal(size=(len(labels), features))).astype("f")
    return {"x_train": inputs[200:], "y_train": labels[200:], "x_test": inputs[:200], "y_test": labels[:200]}


def make_blob_samples(**options):
    arrays = make_blobs(**options)
    return Samples(jnp.array(arrays["x_train"]), jnp.array(arrays["y_train"]))


def make_random_samples(count, shape, dtype=jnp.float32, seed=0):
    random = np.random.default_rng(seed)
    values = random.normal(size=(count, *shape)) if dtype == jnp.float32 else random.integers(0, 10, (count, *shape))
    return Samples(jnp.asarray(values, dtype), jnp.asarray(random.integers(0, CLASSES, count)))


NETWORK = Network(MLP(CLASSES, (8,)), (6,))


def make_cpu_network(*arguments):
    return Network(*arguments, execution_plan=ExecutionPlan.for_device(backend="cpu"))


def make_gpu_network(*arguments, convolution="matmul"):
    return Network(*arguments, execution_plan=ExecutionPlan.for_device(backend="gpu", convolution=convolution))


def make_learner(network=NETWORK, **settings):
    return Learner(network, TrainSettings(**{"batch_size": 16, **settings}))


class Normalized(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Conv(4, (3, 3), use_bias=False)(x)
        x = nn.avg_pool(nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.5)(x)), (2, 2), (2, 2))
        return nn.Dense(CLASSES)(x.reshape(len(x), -1))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, tokens, deterministic=True):
        hidden = nn.RNN(nn.GRUCell(5))(nn.Embed(10, 3)(tokens))[:, -1]
        return nn.Dense(CLASSES, use_bias=False)(nn.Dropout(0.1, deterministic=deterministic)(hidden))


class Shared(nn.Module):
    width: int = 6

    @nn.compact
    def __call__(self, x):
        shared_layer = nn.Dense(self.width)
        return nn.Dense(CLASSES)(shared_layer(jnp.tanh(shared_layer(nn.Dense(self.width)(x)))))


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_close(actual, expected, tolerance=1e-4):
    """Equal to within a fraction of each array's largest entry."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        actual_leaf, expected_leaf = np.asarray(actual_leaf, float), np.asarray(expected_leaf, float)
        np.testing.assert_allclose(
            actual_leaf, expected_leaf, rtol=0, atol=tolerance * np.nanmax(np.abs(expected_leaf), initial=0) + 1e-7
        )


def assert_same_results(actual, expected, exact=True):
    for name in ("detections", "rounds", "splits", "summary"):
        pd.testing.assert_frame_equal(
            getattr(actual, name),
            getattr(expected, name),
            check_exact=exact,
            **({} if exact else {"rtol": 1e-3, "atol": 1e-5}),
        )


def write_config_file(directory, config):
    (directory / "experiment.json").write_text(json.dumps(config))
    return f"--config={directory / 'experiment.json'}"


def read_files(directory):
    """Every stored file's content, by its name."""
    stored = (path for path in directory.rglob("*") if path.is_file() and ".staging" not in path.parts)
    return {str(path.relative_to(directory)): path.read_bytes() for path in stored}
