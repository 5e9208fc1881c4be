"""The two attacks of the FRIDA paper, which add Gaussian noise that decays over the rounds."""

from typing import override

import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from frida_jax.attacks.attack import Attack, Broadcast
from frida_jax.core import trees
from frida_jax.core.options import option


class Fraboni(Attack):
    """Sends noise of std `noise_scale · std(last update) · round^−noise_decay` (Fraboni et al., 2021)."""

    noise_scale: float = option(1.0, "factor of the noise's std", at_least=0)
    noise_decay: float = option(1.0, "exponent of the noise's decay over the rounds", at_least=0)
    initial_std: float = option(1e-3, "replaces the last update's std in round 1", at_least=0)

    @override
    def forge(self, state: None, broadcast: Broadcast, key: Array) -> tuple[None, PyTree]:
        update_std = jnp.where(broadcast.round == 1, self.initial_std, trees.compute_std(broadcast.last_update))
        noise_std = self.noise_scale * update_std * jnp.asarray(broadcast.round, float) ** -self.noise_decay
        return state, trees.scale(noise_std, trees.random_like(key, broadcast.model.params))


class Lin(Fraboni):
    """Sends the last global update plus Fraboni's noise (Lin et al., 2019)."""

    @override
    def forge(self, state: None, broadcast: Broadcast, key: Array) -> tuple[None, PyTree]:
        state, noise = super().forge(state, broadcast, key)
        return state, optax.tree.add(broadcast.last_update, noise)
