"""A `FactoredKernel` for `vmap`: all clients multiply by one initial kernel, and each by its own factors."""

from typing import Self, override

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from frida_jax.backends.backend import Coefficients, FactoredKernel
from frida_jax.backends.layer import Layer

# A smaller kernel takes less time to write than the additional products take to launch.
_MIN_ENTRY_COUNT = 2**20
# A dense step makes eight passes over the kernel. A factored one makes two, and on average one over all the factors.
_MAX_FACTOR_RATIO = 4


def is_worth_factoring(layer: Layer, row_count: int) -> bool:
    """Return whether reading the stored inputs and gradients at each step costs less than writing the kernel.

    Args:
        layer: A dense layer on vectors.
        row_count: The number of samples in all steps together.
    """
    entry_count = layer.inputs[0] * layer.outputs[0]
    factor_entry_count = row_count * (layer.inputs[0] + layer.outputs[0])
    return entry_count >= _MIN_ENTRY_COUNT and factor_entry_count <= _MAX_FACTOR_RATIO * entry_count


class GrowingKernel(FactoredKernel):
    """Grows its buffers between loops, so that early steps do not read the rows of later ones.

    Attributes:
        initial: The kernel before training.
        cast_initial: `initial` in the layer's dtype, as the factors are.
        inputs: The layer's inputs in all stored steps.
        gradients: The gradients of its outputs in those steps.
        pending: A step index, with the inputs and gradients that `flush_pending` stores.
    """

    initial: Float[Array, "inputs outputs"]
    cast_initial: Float[Array, "inputs outputs"]
    inputs: Float[Array, "rows inputs"]
    gradients: Float[Array, "rows outputs"]
    pending: tuple[Array, Array, Array]

    @classmethod
    def from_matrix(cls, kernel: Float[Array, "inputs outputs"], batch_size: int, dtype: jnp.dtype) -> Self:
        """Return `kernel` with no steps recorded, and capacity for none.

        Args:
            kernel: The kernel before training.
            batch_size: The number of samples in a step.
            dtype: The dtype in which the layer computes.
        """
        inputs, gradients = (jnp.zeros((batch_size, width), dtype) for width in kernel.shape)
        return cls(
            initial=kernel,
            cast_initial=kernel.astype(dtype),
            inputs=inputs[:0],
            gradients=gradients[:0],
            pending=(jnp.int32(0), inputs, gradients),
        )

    def grow(self, step_count: int) -> Self:
        """Return the kernel with larger buffers, padded with zeros.

        Args:
            step_count: The total number of steps that they must hold.
        """
        padding = ((0, step_count * self._batch_size - len(self.inputs)), (0, 0))
        return self.replace(inputs=jnp.pad(self.inputs, padding), gradients=jnp.pad(self.gradients, padding))

    @override
    def apply(self, coefficients: Coefficients, step: Array, inputs: Array) -> Array:
        kernel, coefficients = jax.lax.stop_gradient((self, coefficients))
        weights = (kernel._get_row_coefficients(coefficients) * (inputs @ kernel.inputs.T)).astype(inputs.dtype)
        return (coefficients[0] * (inputs @ kernel.cast_initial) + weights @ kernel.gradients).astype(inputs.dtype)

    @override
    def record(self, step: Array, inputs: Array, gradients: Array) -> Self:
        return self.replace(pending=(jnp.int32(step), inputs, gradients))

    @override
    def flush_pending(self) -> Self:
        step, inputs, gradients = self.pending
        return self.replace(
            inputs=jax.lax.dynamic_update_slice_in_dim(self.inputs, inputs, step * self._batch_size, axis=0),
            gradients=jax.lax.dynamic_update_slice_in_dim(self.gradients, gradients, step * self._batch_size, axis=0),
        )

    @override
    def expand(self, coefficients: Coefficients) -> Float[Array, "inputs outputs"]:
        kernel = self.flush_pending()
        weighted = (kernel.inputs.T * kernel._get_row_coefficients(coefficients)).astype(kernel.inputs.dtype)
        scaled_initial = coefficients[0] * self.initial
        return scaled_initial + jnp.matmul(weighted, kernel.gradients, preferred_element_type=jnp.float32)

    @property
    def _batch_size(self) -> int:
        return len(self.pending[1])

    def _get_row_coefficients(self, coefficients: Coefficients) -> Float[Array, " rows"]:
        return jnp.repeat(coefficients[1:], self._batch_size)[: len(self.inputs)]
