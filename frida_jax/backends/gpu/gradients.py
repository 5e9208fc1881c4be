"""Per-sample gradients from factors in Flax's layout, as batched products."""

from typing import override

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from frida_jax.backends.backend import GradientFactors, ParameterGradients
from frida_jax.backends.gpu.convolution import convolve_with_matmul
from frida_jax.backends.gpu.patches import extract_patches


class _FactoredGradients(ParameterGradients):
    """Each sample's gradient as `patchesᵀ @ gradients`."""

    patches: Float[Array, "samples positions features"]
    gradients: Float[Array, "samples positions outputs"]

    @override
    def compute_squared_norms(self) -> Float[Array, " samples"]:
        # ‖Aᵀ B‖² = ⟨A Aᵀ, B Bᵀ⟩, which rounding can make negative.
        gram_products = (self.patches @ self.patches.mT) * (self.gradients @ self.gradients.mT)
        return jnp.maximum(gram_products.sum(axis=(1, 2)), 0)

    @override
    def compute_inner_products(self, update: Array) -> Float[Array, " samples"]:
        return jnp.sum((self.patches @ update.reshape(-1, update.shape[-1])) * self.gradients, axis=(1, 2))


class BatchFirstFactors(GradientFactors):
    """`inputs` has the axes (samples, *space, channels), and `gradients` (samples, *space, outputs)."""

    @override
    def sum_positions(self) -> Array:
        return _flatten_space(self.gradients).sum(axis=1)

    @override
    def sum_groups(self, group_size: int) -> Array:
        inputs, gradients = (
            factor.reshape(-1, group_size, *factor.shape[1:]) for factor in (self.inputs, self.gradients)
        )
        if not (window := self.layer.window):
            return _flatten_space(inputs).mT @ _flatten_space(gradients)

        def compute_gradient(inputs: Array, gradients: Array) -> Array:
            kernel = jnp.zeros((*window.size, inputs.shape[-1], gradients.shape[-1]))
            _, pull_back = jax.vjp(lambda kernel: convolve_with_matmul(inputs, kernel, window), kernel)
            return pull_back(gradients)[0].reshape(-1, gradients.shape[-1])

        return jax.vmap(compute_gradient)(inputs, gradients)

    @override
    def pair_factors(self) -> ParameterGradients:
        patches = extract_patches(self.inputs, self.layer.window) if self.layer.window else self.inputs
        return _FactoredGradients(_flatten_space(patches), _flatten_space(self.gradients))

    @override
    def compute_moments(self, rows: Array, columns: Array, positions: Array) -> tuple[Array, Array]:
        taps, channels = jnp.divmod(rows, self.inputs.shape[-1])
        input_positions = jnp.asarray(self.layer.get_input_positions())[taps, positions[:, None]]
        patches = jnp.where(input_positions < 0, 0, _flatten_space(self.inputs)[:, input_positions, channels])
        patches = patches.reshape(-1, len(rows))
        gradients = _flatten_space(self.gradients)[:, positions[:, None], columns].reshape(-1, len(columns))
        return patches.T @ patches, gradients.T @ gradients


def _flatten_space(factor: Array) -> Float[Array, "samples positions channels"]:
    return factor.reshape(len(factor), -1, factor.shape[-1])
