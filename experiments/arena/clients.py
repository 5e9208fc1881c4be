"""Cheap forgeries and unusual honest clients that only the arena needs."""

from typing import override

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from frida_jax import Attack, Broadcast, option
from frida_jax.attacks.norm_matched import NormMatchingAttack
from frida_jax.client.postprocessing import UploadSettings
from frida_jax.core import linalg, trees
from frida_jax.core.keys import derive_key


class Offset(Attack):
    """Adds a constant to every weight, plus uniform noise from 0 to `spread`."""

    offset: float = option(1e-4, "the constant")
    spread: float = option(0.0, "the width of the noise", at_least=0)

    @override
    def forge(self, state: None, broadcast: Broadcast, key: Array) -> tuple[None, PyTree]:
        noise = trees.random_like(key, broadcast.model.params, jax.random.uniform)
        return state, jax.tree.map(lambda leaf: self.offset + self.spread * leaf, noise)


class Sign(NormMatchingAttack):
    """Sends the signs of the last global update."""

    @override
    def forge(self, state: None, broadcast: Broadcast, key: Array) -> tuple[None, PyTree]:
        return state, self.match_norms(broadcast, jax.tree.map(jnp.sign, broadcast.last_update))


class WeightReplay(Attack):
    """Trains once, and returns those weights in every round."""

    @override
    def init(self, params: PyTree) -> PyTree:
        return optax.tree.zeros_like(params)

    def make_weights(self, broadcast: Broadcast, key: Array) -> PyTree:
        return optax.tree.add(broadcast.model.params, broadcast.train_honestly(key))

    @override
    def forge(self, state: PyTree, broadcast: Broadcast, key: Array) -> tuple[PyTree, PyTree]:
        weights = jax.lax.cond(optax.tree.norm(state) > 0, lambda: state, lambda: self.make_weights(broadcast, key))
        return weights, optax.tree.sub(weights, broadcast.model.params)


class FirstCheckpoint(WeightReplay):
    """Returns the first global model in every round."""

    @override
    def make_weights(self, broadcast: Broadcast, key: Array) -> PyTree:
        return broadcast.model.params


class _TransformingClient(Attack):
    """Trains honestly, and then transforms its update."""

    def transform_update(self, update: PyTree, broadcast: Broadcast, key: Array) -> PyTree:
        raise NotImplementedError

    @override
    def forge(self, state: None, broadcast: Broadcast, key: Array) -> tuple[None, PyTree]:
        return state, self.transform_update(broadcast.train_honestly(key), broadcast, derive_key(key, "transform"))


class PrivacyNoise(_TransformingClient):
    """Scales its update, as clipping does, and adds Gaussian noise."""

    scale: float = option(1.0, "multiplies the update", above=0)
    noise_ratio: float = option(3.0, "norm of the noise, in norms of the scaled update", at_least=0)

    @override
    def transform_update(self, update: PyTree, broadcast: Broadcast, key: Array) -> PyTree:
        return UploadSettings(noise_ratio=self.noise_ratio).apply(trees.scale(self.scale, update), key)


class Orthogonalized(_TransformingClient):
    """Gives each kernel's update equal singular values, as Muon does."""

    @override
    def transform_update(self, update: PyTree, broadcast: Broadcast, key: Array) -> PyTree:
        def orthogonalize_kernel(leaf: Array) -> Array:
            matrix = leaf.reshape(-1, leaf.shape[-1])
            eigenvalues, eigenvectors = linalg.eigh(matrix.T @ matrix)
            whitened = matrix @ (eigenvectors * jax.lax.rsqrt(eigenvalues + 1e-5 * eigenvalues.max())) @ eigenvectors.T
            return (whitened * optax.tree.norm(leaf) / optax.tree.norm(whitened)).reshape(leaf.shape)

        return jax.tree.map(lambda leaf: orthogonalize_kernel(leaf) if leaf.ndim > 1 else leaf, update)


class BFloat16Weights(_TransformingClient):
    """Holds its weights in bfloat16, so that the smaller entries of its update vanish."""

    @override
    def transform_update(self, update: PyTree, broadcast: Broadcast, key: Array) -> PyTree:
        def round_weights(params: PyTree) -> PyTree:
            return jax.tree.map(lambda leaf: jax.lax.reduce_precision(leaf, exponent_bits=8, mantissa_bits=7), params)

        initial_params = round_weights(broadcast.model.params)
        return optax.tree.sub(round_weights(optax.tree.add(initial_params, update)), initial_params)


class HeadOnly(_TransformingClient):
    """Sends the update of the last layer alone."""

    @override
    def transform_update(self, update: PyTree, broadcast: Broadcast, key: Array) -> PyTree:
        last_layer = max(update)
        return optax.tree.zeros_like(update) | {last_layer: update[last_layer]}
