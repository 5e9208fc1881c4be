"""Per-sample gradients from factors that have the batch last, as in the CPU's layers."""

from collections.abc import Callable
from typing import override

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from frida_jax.backends.backend import GradientFactors, ParameterGradients
from frida_jax.backends.cpu.convolution import choose_form
from frida_jax.backends.cpu.layout import swap_batch_and_channels
from frida_jax.backends.cpu.patches import gather_unchecked
from frida_jax.backends.cpu.products import compute_column_products, compute_row_products, multiply_matrices
from frida_jax.core.mapping import map_blocks


class _FactoredGradients(ParameterGradients):
    """Factors in the layer's fastest form, so that each update costs one product."""

    transform_kernel: Callable[[Array], Array] = struct.field(pytree_node=False)
    inputs: Float[Array, "*stack features columns"]
    gradients: Float[Array, "*stack outputs columns"]
    squared_norms: Float[Array, " samples"]

    @override
    def compute_squared_norms(self) -> Float[Array, " samples"]:
        return self.squared_norms

    @override
    def compute_inner_products(self, update: Array) -> Float[Array, " samples"]:
        terms = multiply_matrices(self.transform_kernel(update), self.gradients) * self.inputs
        return terms.sum(axis=range(terms.ndim - 1)).reshape(-1, len(self.squared_norms)).sum(axis=0)


class BatchLastFactors(GradientFactors):
    """`inputs` has the axes (channels, *space, samples), and `gradients` (outputs, *space, samples)."""

    @override
    def sum_positions(self) -> Array:
        return self.gradients.sum(axis=range(1, self.gradients.ndim - 1)).T

    @override
    def sum_groups(self, group_size: int) -> Array:
        if self.inputs.ndim == 2:
            groups = (factor.reshape(len(factor), -1, group_size) for factor in (self.inputs, self.gradients))
            return jnp.einsum("fgs,ogs->gfo", *groups)
        sample_gradients = self._map_samples(compute_row_products)
        return sample_gradients.reshape(-1, group_size, *sample_gradients.shape[1:]).sum(axis=1)

    @override
    def pair_factors(self) -> ParameterGradients:
        inputs = swap_batch_and_channels(self.inputs)
        output_count = len(self.gradients)
        squared_norms = self._compute_squared_norms()
        if not self.layer.window:
            return _FactoredGradients(
                transform_kernel=jnp.asarray,
                inputs=self.inputs.reshape(len(self.inputs), -1),
                gradients=self.gradients.reshape(output_count, -1),
                squared_norms=squared_norms,
            )
        form = choose_form(self.layer.window, inputs, output_count)
        columns = form.transform_inputs(inputs)
        _, pull_back = jax.vjp(
            form.transform_outputs, jnp.zeros((*columns.shape[:-2], output_count, columns.shape[-1]))
        )
        (gradients,) = pull_back(swap_batch_and_channels(self.gradients))
        return _FactoredGradients(
            transform_kernel=form.transform_kernel, inputs=columns, gradients=gradients, squared_norms=squared_norms
        )

    @override
    def compute_moments(self, rows: Array, columns: Array, positions: Array) -> tuple[Array, Array]:
        inputs, gradients = self._flatten_space()
        taps, channels = jnp.divmod(rows[:, None], len(inputs))
        input_positions = jnp.asarray(self.layer.get_input_positions())[taps, positions]
        patches = jnp.where(input_positions[..., None] < 0, 0, inputs[channels, input_positions]).reshape(len(rows), -1)
        gradients = gradients[columns[:, None], positions].reshape(len(columns), -1)
        return compute_row_products(patches, patches), compute_row_products(gradients, gradients)

    def _flatten_space(self) -> list[Float[Array, "channels positions samples"]]:
        return [factor.reshape(len(factor), -1, factor.shape[-1]) for factor in (self.inputs, self.gradients)]

    def _compute_squared_norms(self) -> Float[Array, " samples"]:
        if self.inputs.ndim == 2:
            return jnp.square(self.inputs).sum(axis=0) * jnp.square(self.gradients).sum(axis=0)

        def compute_squared_norm(inputs: Array, gradients: Array) -> Array:
            # ‖A Bᵀ‖² = ⟨AᵀA, BᵀB⟩, which rounding can make negative.
            return jnp.vdot(compute_column_products(inputs, inputs), compute_column_products(gradients, gradients))

        return jnp.maximum(self._map_samples(compute_squared_norm), 0)

    def _map_samples(self, function: Callable[[Array, Array], Array]) -> Array:
        """Map a function of one sample's matrices: features by positions, and outputs by positions."""

        def apply_to_sample(inputs: Array, gradients: Array) -> Array:
            if window := self.layer.window:
                # Padding is position −1, which is the column of zeros added here.
                padded = jnp.pad(inputs, ((0, 0), (0, 1)))
                channel_starts = np.arange(len(padded))[:, None] * padded.shape[1]
                positions = window.get_input_positions()[:, None] % padded.shape[1]
                inputs = gather_unchecked(padded.ravel(), channel_starts + positions)
            return function(inputs.reshape(-1, gradients.shape[1]), gradients)

        inputs, gradients = (jnp.moveaxis(factor, -1, 0) for factor in self._flatten_space())
        return map_blocks(apply_to_sample, inputs, gradients, block_size=1)
