"""The advanced free-rider of Zhu et al. (2021)."""

from typing import NamedTuple, override

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from frida_jax.attacks.attack import Attack, Broadcast
from frida_jax.core import trees
from frida_jax.core.keys import derive_key
from frida_jax.core.options import option
from frida_jax.core.statistics import safe_divide


class _ZhuState(NamedTuple):
    """The norms of the first global update that the free-rider saw, and of the one before the last. 0 if unseen."""

    first: Array
    previous: Array


class Zhu(Attack):
    """Replays the last global update, scaled by its trend, with sparse noise that raises it to an honest norm.

    The trend is the ratio of the last two global updates' norms, and λ is the rate at which those norms decay. If the
    updates of n clients have pairwise cosine c, each has √(n / (1 + (n − 1)·c)) times the norm of their mean. The
    noise supplies the difference. Until the attack has seen two global updates, it sends the last one plus dense noise
    of `initial_std`.
    """

    similarity: float = option(0.5, "C in the expected cosine of honest updates, C²/(C² + exp(2λt))", above=0)
    density: float = option(0.7, "fraction of the entries that get noise", above=0, at_most=1)
    initial_std: float = option(1e-3, "std of the noise in rounds 1 and 2", at_least=0)

    @override
    def init(self, params: PyTree) -> _ZhuState:
        return _ZhuState(first=jnp.zeros(()), previous=jnp.zeros(()))

    @override
    def forge(self, state: _ZhuState, broadcast: Broadcast, key: Array) -> tuple[_ZhuState, PyTree]:
        last_update = broadcast.last_update
        round_number = jnp.asarray(broadcast.round)
        client_count = broadcast.clients
        norm = optax.tree.norm(last_update)
        has_trend = (state.previous > 0) & (norm > 0)
        trend = jnp.where(has_trend, norm / state.previous, 1)
        decay_rate = jnp.log(state.first / norm) / (round_number - 1)
        cosine = jax.nn.sigmoid(2 * (jnp.log(self.similarity) - decay_rate * round_number))
        noise_norm = trend * norm * jnp.sqrt(jnp.maximum(client_count / (1 + (client_count - 1) * cosine) - 1, 0))
        noise_std = safe_divide(noise_norm, jnp.sqrt(self.density * optax.tree.size(last_update)))
        noise_std = jnp.where(has_trend, noise_std, self.initial_std)
        density = jnp.where(has_trend, self.density, 1)

        def sample_sparse_noise(key: Array, shape: tuple[int, ...]) -> Array:
            dense_noise = noise_std * jax.random.normal(key, shape)
            return dense_noise * jax.random.bernoulli(derive_key(key, "mask"), density, shape)

        replay = trees.scale(trend, last_update)
        update = optax.tree.add(replay, trees.random_like(key, last_update, sample_sparse_noise))
        return _ZhuState(first=jnp.where(state.first > 0, state.first, norm), previous=norm), update
