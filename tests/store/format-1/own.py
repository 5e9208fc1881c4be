# The stored results hold a fingerprint of this file, so it must not change.
import flax.linen as nn
import jax
import jax.numpy as jnp

from frida_jax import Detector, option


class Net(nn.Module):
    num_classes: int
    width: int = 5

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.num_classes)(nn.relu(nn.Dense(self.width)(x)))


class Largest(Detector):
    factor: float = option(1.0, "multiplies the score")

    def measure(self, view, update, size):
        return self.factor * jnp.max(jnp.array([jnp.abs(leaf).max() for leaf in jax.tree.leaves(update)]))
