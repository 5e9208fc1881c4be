"""A model, an attack, a detector and a policy, outside the package."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

import frida_jax
from frida_jax.detectors import AtMost, Rule
from frida_jax.federation import Reweighting, Weighing


class Small(nn.Module):
    num_classes: int  # Set from the data.
    width: int = 16  # The config key model.width.

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(self.width)(x.reshape(len(x), -1)))
        return nn.Dense(self.num_classes)(nn.relu(x))


class Echo(frida_jax.Attack):
    gain: float = frida_jax.option(1.0, "multiplies the last global update", above=0)

    def forge(self, state, broadcast, key):
        return state, jax.tree.map(lambda leaf: self.gain * leaf, broadcast.last_update)


def largest_entry(update):
    return jnp.max(jnp.array([jnp.abs(leaf).max() for leaf in jax.tree.leaves(update)]))


class Novelty(frida_jax.Detector):
    """The fraction of an update's squared norm that is orthogonal to the last global update."""

    rule: Rule = AtMost(0.01)

    def measure(self, view, update, size):
        flat_update, _ = ravel_pytree(update)
        direction, _ = ravel_pytree(view.last_update)
        residual = flat_update - direction * (flat_update @ direction) / (direction @ direction + 1e-30)
        return (residual @ residual) / (flat_update @ flat_update + 1e-30)


class DropShortest(Reweighting):
    def weigh(self, state, updates, sizes, present):
        norms = jnp.linalg.norm(updates, axis=1)
        dropped = present & (norms == norms.min(where=present, initial=jnp.inf))
        counts = jnp.where(present & ~dropped, sizes, 0)
        return state, Weighing(weights=counts / jnp.maximum(counts.sum(), 1), trust=norms, flagged=dropped)
