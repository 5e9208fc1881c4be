"""A `FactoredKernel` whose steps are stored in blocks, each with its transpose."""

import math
from typing import Self, override

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from frida_jax.backends.backend import Coefficients, FactoredKernel
from frida_jax.backends.cpu.products import multiply_matrices
from frida_jax.backends.layer import Layer

Columns = Float[Array, "_width batch"]

# A kernel with fewer entries stays in the cache, where writing it is cheap.
_MIN_ENTRY_COUNT = 2**21
# The maximum size of the stored factors, as a multiple of the kernel's.
_MAX_FACTOR_RATIO = 3
_MIN_ROWS_PER_BLOCK = 192
_MAX_BLOCK_COUNT = 8


def is_worth_factoring(layer: Layer, row_count: int) -> bool:
    """Return whether reading the stored inputs and gradients at each step costs less than writing the kernel.

    Args:
        layer: A dense layer on vectors.
        row_count: The number of samples in all steps together.
    """
    if layer.dtype != jnp.float32:
        return False
    entry_count = layer.inputs[0] * layer.outputs[0]
    factor_entry_count = row_count * (layer.inputs[0] + layer.outputs[0])
    return entry_count >= _MIN_ENTRY_COUNT and factor_entry_count <= _MAX_FACTOR_RATIO * entry_count


class _MatrixPair(struct.PyTreeNode):
    """A matrix and its transpose: on a CPU, a product with a batch is fast only with the large operand on the left."""

    rows: Array
    columns: Array

    @classmethod
    def from_matrix(cls, matrix: Array) -> Self:
        return cls(rows=matrix, columns=matrix.T)

    def transpose(self) -> Self:
        return self.replace(rows=self.columns, columns=self.rows)

    def write_rows(self, start: Array, rows: Array) -> Self:
        return self.replace(
            rows=jax.lax.dynamic_update_slice_in_dim(self.rows, rows, start, axis=0),
            columns=jax.lax.dynamic_update_slice_in_dim(self.columns, rows.T, start, axis=1),
        )


class _Block(struct.PyTreeNode):
    """The inputs and output gradients of consecutive steps. Products skip a block until its first step is done."""

    steps: range = struct.field(pytree_node=False)
    inputs: _MatrixPair
    gradients: _MatrixPair

    def get_row_coefficients(self, coefficients: Coefficients) -> Float[Array, "rows 1"]:
        step_coefficients = coefficients[1 + self.steps.start : 1 + self.steps.stop]
        batch_size = len(self.inputs.rows) // len(self.steps)
        return jnp.repeat(step_coefficients, batch_size)[:, None]

    def add_product(self, outputs: Columns, coefficients: Coefficients, inputs: Columns) -> Columns:
        """Return `outputs` plus the product of this block's part of the kernel with `inputs`."""
        weights = self.get_row_coefficients(coefficients) * multiply_matrices(self.inputs.rows, inputs)
        return outputs + multiply_matrices(self.gradients.columns, weights)

    def record(self, step: Array, inputs: Array, gradients: Array) -> Self:
        """Return the block with the factors of `step` written, if it is one of `steps`."""

        def write_factors(_: Array, block: Self) -> Self:
            start = (step - self.steps.start) * len(inputs)
            return block.replace(
                inputs=block.inputs.write_rows(start, inputs), gradients=block.gradients.write_rows(start, gradients)
            )

        # A loop of one iteration or none writes in place, where a `cond` would copy the block.
        iteration_count = jnp.int32((self.steps.start <= step) & (step < self.steps.stop))
        return jax.lax.fori_loop(0, iteration_count, write_factors, self)


class BlockedKernel(FactoredKernel):
    """Stores the factors in blocks, so that early steps do not read the rows of later ones.

    Attributes:
        initial: The kernel before training.
        blocks: The factors of all steps.
        pending: A step index, with the inputs and gradients that `flush_pending` writes to its block.
    """

    initial: _MatrixPair
    blocks: list[_Block]
    pending: tuple[Array, Array, Array]

    @classmethod
    def from_matrix(cls, kernel: Float[Array, "inputs outputs"], step_count: int, batch_size: int) -> Self:
        """Return `kernel` with no steps recorded.

        Args:
            kernel: The kernel before training.
            step_count: The number of steps to allocate blocks for.
            batch_size: The number of samples in a step.
        """
        input_count, output_count = kernel.shape
        steps_per_block = max(math.ceil(_MIN_ROWS_PER_BLOCK / batch_size), math.ceil(step_count / _MAX_BLOCK_COUNT))
        blocks = []
        for first_step in range(0, step_count, steps_per_block):
            steps = range(first_step, min(first_step + steps_per_block, step_count))
            row_count = len(steps) * batch_size
            inputs = _MatrixPair.from_matrix(jnp.zeros((row_count, input_count), kernel.dtype))
            gradients = _MatrixPair.from_matrix(jnp.zeros((row_count, output_count), kernel.dtype))
            blocks.append(_Block(steps, inputs, gradients))
        pending = (
            jnp.array(-1, jnp.int32),  # No block has this step.
            jnp.zeros((batch_size, input_count), kernel.dtype),
            jnp.zeros((batch_size, output_count), kernel.dtype),
        )
        return cls(initial=_MatrixPair.from_matrix(kernel), blocks=blocks, pending=pending)

    def transpose(self) -> Self:
        """Return the transposed kernel for products. `pending` is left as it is."""
        blocks = [block.replace(inputs=block.gradients, gradients=block.inputs) for block in self.blocks]
        return self.replace(initial=self.initial.transpose(), blocks=blocks)

    @override
    def apply(self, coefficients: Coefficients, step: Array, inputs: Array) -> Array:
        return _multiply_columns(self, coefficients, step, inputs.T).T

    @override
    def record(self, step: Array, inputs: Array, gradients: Array) -> Self:
        return self.replace(pending=(jnp.int32(step), inputs, gradients))

    @override
    def flush_pending(self) -> Self:
        return self.replace(blocks=[block.record(*self.pending) for block in self.blocks])

    @override
    def expand(self, coefficients: Coefficients) -> Float[Array, "inputs outputs"]:
        blocks = self.flush_pending().blocks
        inputs = jnp.hstack([block.inputs.columns for block in blocks])
        gradients = jnp.vstack([block.get_row_coefficients(coefficients) * block.gradients.rows for block in blocks])
        return coefficients[0] * self.initial.rows + multiply_matrices(inputs, gradients)


@jax.custom_vjp
def _multiply_columns(kernel: BlockedKernel, coefficients: Coefficients, step: Array, inputs: Columns) -> Columns:
    """Return `kernelᵀ @ inputs`, for the kernel as it is before `step`."""

    def skip_block(outputs: Columns, *_: Array) -> Columns:
        return outputs

    outputs = coefficients[0] * multiply_matrices(kernel.initial.columns, inputs)
    for block in kernel.blocks:
        outputs = jax.lax.cond(step > block.steps.start, block.add_product, skip_block, outputs, coefficients, inputs)
    return outputs


_Residuals = tuple[BlockedKernel, Coefficients, Array]


def _multiply_columns_fwd(
    kernel: BlockedKernel, coefficients: Coefficients, step: Array, inputs: Columns
) -> tuple[Columns, _Residuals]:
    return _multiply_columns(kernel, coefficients, step, inputs), (kernel, coefficients, step)


def _multiply_columns_bwd(residuals: _Residuals, gradient: Columns) -> tuple[None, None, None, Columns]:
    kernel, coefficients, step = residuals
    return None, None, None, _multiply_columns(kernel.transpose(), coefficients, step, gradient)


_multiply_columns.defvjp(_multiply_columns_fwd, _multiply_columns_bwd)
