"""A block of each kernel, small enough to store for many rounds whatever the model's size."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, PyTree

from frida_jax.core.keys import to_unrolled_key

Block = Float[Array, "inputs outputs"]


class KernelBlocks(struct.PyTreeNode):
    """A selection of rows and columns in some kernels. Each field has one entry for each selected kernel.

    Attributes:
        leaves: The kernel's index among the leaves of the parameters.
        inputs: The indices of its selected rows.
        outputs: The indices of its selected columns.
    """

    leaves: tuple[int, ...] = struct.field(pytree_node=False)
    inputs: list[Int[Array, " inputs"]]
    outputs: list[Int[Array, " outputs"]]

    @classmethod
    def from_params(
        cls,
        params: PyTree,
        key: Array,
        width: int,
        min_entry_count: int,
        max_kernel_count: int,
        frozen: Sequence[int] = (),
    ) -> Self:
        """Select random blocks from kernels that are evenly spaced over the model.

        Args:
            params: The model's parameters. Only their shapes are used.
            key: Selects the rows and columns.
            width: The maximum number of rows, and of columns, in a block.
            min_entry_count: A kernel whose block would have fewer entries is skipped.
            max_kernel_count: The maximum number of blocks.
            frozen: The indices of leaves to skip.
        """
        shapes = {}
        for index, leaf in enumerate(jax.tree.leaves(params)):
            if leaf.ndim < 2 or index in frozen:
                continue
            shape = _to_matrix(leaf).shape
            row_count, column_count = (min(side, width) for side in shape)
            if min(row_count, column_count) > 1 and row_count * column_count >= min_entry_count:
                shapes[index] = shape
        candidates = list(shapes)
        kernel_count = min(len(candidates), max_kernel_count)
        leaves = tuple(candidates[index * len(candidates) // kernel_count] for index in range(kernel_count))
        longest_side = min(width, max((max(shapes[leaf]) for leaf in leaves), default=0))
        draws = jax.random.uniform(to_unrolled_key(key), (kernel_count, 2, longest_side))
        inputs = [sample_stratified(draws[index, 0], shapes[leaf][0]) for index, leaf in enumerate(leaves)]
        outputs = [sample_stratified(draws[index, 1], shapes[leaf][1]) for index, leaf in enumerate(leaves)]
        return cls(leaves, inputs, outputs)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The (rows, columns) of each block."""
        return [(len(rows), len(columns)) for rows, columns in zip(self.inputs, self.outputs, strict=True)]

    def take(self, params: PyTree) -> list[Block]:
        """Return the blocks, in float32.

        Args:
            params: The model's parameters, or an update of them.
        """
        leaves = jax.tree.leaves(params)
        blocks = []
        for index, rows, columns in zip(self.leaves, self.inputs, self.outputs, strict=True):
            block = _take_indices(_to_matrix(leaves[index]), rows, axis=0)
            blocks.append(_take_indices(block, columns, axis=1).astype(jnp.float32))
        return blocks


def sample_stratified(draws: Float[Array, " count"], size: int) -> Int[Array, " indices"]:
    """Return one index from each of `len(draws)` equal parts of `range(size)`, or all indices if there are no more.

    Args:
        draws: Uniform random numbers in [0, 1), one for each part.
        size: The number of indices to choose from.
    """
    if size <= len(draws):
        return jnp.arange(size)
    starts = np.arange(len(draws) + 1) * size // len(draws)
    return (draws * np.diff(starts)).astype(jnp.int32) + starts[:-1]


def pad_and_stack(matrices: Sequence[Array]) -> Float[Array, "matrices rows columns"]:
    """Return the matrices padded with zeros to one shape, so that code for all of them is compiled once.

    Args:
        matrices: Matrices of any shapes.
    """
    shape = np.max([matrix.shape for matrix in matrices], axis=0)
    return jnp.stack([jnp.pad(matrix, [(0, padding) for padding in shape - matrix.shape]) for matrix in matrices])


def _to_matrix(kernel: Array) -> Array:
    return kernel.reshape(-1, kernel.shape[-1])


def _take_indices(matrix: Array, indices: Array, axis: int) -> Array:
    return matrix if len(indices) == matrix.shape[axis] else jnp.take(matrix, indices, axis, mode="clip")
