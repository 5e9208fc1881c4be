"""Attacks that make no attempt to resemble an honest update."""

import functools
from typing import override

import jax
import optax
from jaxtyping import Array, PyTree

from frida_jax.attacks.attack import Attack, Broadcast
from frida_jax.core import trees
from frida_jax.core.options import option


class Zero(Attack):
    """Returns the global model unchanged (Fraboni et al., 2021)."""

    @override
    def forge(self, state: None, broadcast: Broadcast, key: Array) -> tuple[None, PyTree]:
        return state, optax.tree.zeros_like(broadcast.model.params)


class Silent(Zero):
    """Sends nothing, and is excluded from the average (Sagduyu, 2023)."""

    sends = False


class Random(Attack):
    """Sends uniform noise (Lin et al., 2019)."""

    amplitude: float = option(0.01, "each entry is uniform in ±amplitude", at_least=0)

    @override
    def forge(self, state: None, broadcast: Broadcast, key: Array) -> tuple[None, PyTree]:
        uniform = functools.partial(jax.random.uniform, minval=-self.amplitude, maxval=self.amplitude)
        return state, trees.random_like(key, broadcast.model.params, uniform)


class Delta(Attack):
    """Sends the last global update again (Lin et al., 2019)."""

    @override
    def forge(self, state: None, broadcast: Broadcast, key: Array) -> tuple[None, PyTree]:
        return state, broadcast.last_update
