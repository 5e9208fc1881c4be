"""Count sketches of a model's tensors: small blocks in which every entry counts, whatever the model's size.

Each row of a kernel is added, with a secret sign, to one row of its block, and columns likewise. That is linear, and
maps an outer product to an outer product, so a sketched gradient is still a sum of outer products.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, PyTree

from frida_jax.core.keys import to_unrolled_key
from frida_jax.core.statistics import normalize

# One array for the narrow blocks, and one for the wide blocks if there are any. The longer side comes first.
type Sketch = list[Float[Array, "*batch blocks rows columns"]]

MAX_NARROW_COLUMNS = 16
# (rows of a narrow block, rows and columns of a wide block). A model gets the first that stays within _MAX_CELL_COUNT.
_SIZES = ((128, 80), (64, 64), (48, 48), (32, 32), (24, 24))
_MAX_CELL_COUNT = 2**17
# A long kernel is first reduced to no fewer rows than this, which costs less than a product with a dense matrix.
_MIN_REDUCED_ROWS = 256


class _Block(NamedTuple):
    leaf_indices: tuple[int, ...]  # Several leaves are concatenated into one column.
    matrix_shape: tuple[int, int]
    shape: tuple[int, int]  # After folding, with the longer side first.

    @property
    def is_tall(self) -> bool:
        return self.matrix_shape[0] >= self.matrix_shape[1]


@dataclasses.dataclass(frozen=True)
class SketchLayout:
    """Which tensors go into which block. The first block is the remainder: the vectors and the small kernels.

    Attributes:
        groups: The narrow blocks, then the wide blocks if there are any. Each group is one array of a `Sketch`.
    """

    groups: tuple[tuple[_Block, ...], ...]

    @classmethod
    def from_params(cls, params: PyTree, min_kernel_size: int) -> Self:
        """Return the layout with the largest blocks that stay within `_MAX_CELL_COUNT`, or else with the smallest.

        Args:
            params: The model's parameters. Only their shapes are used.
            min_kernel_size: A kernel with this many entries gets a block. If none has, every kernel does.
        """
        leaves = jax.tree.leaves(params)
        kernels = [index for index, leaf in enumerate(leaves) if leaf.ndim > 1 and leaf.size]
        kernels = [index for index in kernels if leaves[index].size >= min_kernel_size] or kernels
        matrices = {index: (math.prod(leaves[index].shape[:-1]), leaves[index].shape[-1]) for index in kernels}
        remainder_indices = tuple(index for index in range(len(leaves)) if index not in matrices)
        sources = [(remainder_indices, (max(1, sum(leaves[index].size for index in remainder_indices)), 1))]
        sources += [((index,), shape) for index, shape in matrices.items()]
        layouts = [cls._from_sizes(sources, narrow, wide) for narrow, wide in _SIZES]
        return next((layout for layout in layouts if layout.padded_cell_count <= _MAX_CELL_COUNT), layouts[-1])

    @classmethod
    def _from_sizes(cls, sources: list[tuple[tuple[int, ...], tuple[int, int]]], narrow: int, wide: int) -> Self:
        narrow_blocks: list[_Block] = []
        wide_blocks: list[_Block] = []
        for leaf_indices, shape in sources:
            blocks, limit = (wide_blocks, wide) if min(shape) > MAX_NARROW_COLUMNS else (narrow_blocks, narrow)
            blocks.append(_Block(leaf_indices, shape, (min(max(shape), limit), min(*shape, limit))))
        return cls(tuple(tuple(blocks) for blocks in (narrow_blocks, wide_blocks) if blocks))

    @property
    def shapes(self) -> list[tuple[int, int, int]]:
        """Each group's (blocks, rows, columns), to which its blocks are padded with zeros."""
        return [
            (len(group), max(block.shape[0] for block in group), max(block.shape[1] for block in group))
            for group in self.groups
        ]

    @property
    def padded_cell_count(self) -> int:
        """The length of a flattened sketch."""
        return sum(map(math.prod, self.shapes))

    @property
    def cell_counts(self) -> list[np.ndarray]:
        """For each group, the cells of each block, without its padding."""
        return [np.array([math.prod(block.shape) for block in group]) for group in self.groups]

    @property
    def is_wide(self) -> np.ndarray:
        """For each block of all groups, whether it is wide."""
        return np.array([group_index > 0 for group_index, group in enumerate(self.groups) for _ in group])

    @property
    def column_counts(self) -> np.ndarray:
        """For each block of all groups, its shorter side."""
        return np.array([block.shape[1] for group in self.groups for block in group])

    def make_zeros(self, *batch_shape: int) -> Sketch:
        """Return a sketch of zeros.

        Args:
            *batch_shape: The sizes of any leading axes.
        """
        return [jnp.zeros((*batch_shape, *shape)) for shape in self.shapes]


class _BlockSigns(NamedTuple):
    reduction: Float[Array, "reduced_rows group_size"]  # For each group of consecutive rows.
    rows: Float[Array, "block_side reduced_rows"]
    columns: Float[Array, "block_side columns"]


class Sketcher(struct.PyTreeNode):
    """Computes sketches.

    Attributes:
        layout: Which tensors go into which block.
        signs: For each group and block, the secret signs of its rows and columns.
    """

    layout: SketchLayout = struct.field(pytree_node=False)
    signs: list[list[_BlockSigns]]

    @classmethod
    def from_key(cls, layout: SketchLayout, key: Array) -> Self:
        """Return a sketcher with random signs.

        Args:
            layout: Which tensors go into which block.
            key: A random key that clients do not know. Only sketches with the same key are comparable.
        """
        longest_side = max(max(block.matrix_shape) for group in layout.groups for block in group)
        signs = jax.random.rademacher(to_unrolled_key(key), (3, longest_side), jnp.float32)

        def make_signs(block: _Block, padded_shape: tuple[int, ...]) -> _BlockSigns:
            row_count, column_count = block.matrix_shape
            group_size = math.gcd(row_count, 2 ** max(0, (row_count // _MIN_REDUCED_ROWS).bit_length() - 1))
            sides = list(zip(block.shape, padded_shape, strict=True))
            rows, columns = sides if block.is_tall else sides[::-1]
            return _BlockSigns(
                reduction=signs[0, :row_count].reshape(-1, group_size),
                rows=_make_folding_matrix(signs[1, : row_count // group_size], *rows),
                columns=_make_folding_matrix(signs[2, :column_count], *columns),
            )

        pairs = zip(layout.groups, layout.shapes, strict=True)
        return cls(layout, [[make_signs(block, shape[1:]) for block in group] for group, shape in pairs])

    def apply(self, params: PyTree) -> Sketch:
        """Return the sketch, in float32.

        Args:
            params: The model's parameters, or an update of them.
        """
        leaves = jax.tree.leaves(params)

        def sketch_block(block: _Block, signs: _BlockSigns) -> Array:
            parts = [leaves[index].astype(jnp.float32).ravel() for index in block.leaf_indices]
            matrix = jnp.concatenate(parts or [jnp.zeros(1)]).reshape(block.matrix_shape)
            if signs.reduction.shape[1] > 1:
                matrix = jnp.einsum("rg,rgc->rc", signs.reduction, matrix.reshape(*signs.reduction.shape, -1))
            matrix = jnp.linalg.multi_dot([signs.rows, matrix, signs.columns.T])
            return matrix if block.is_tall else matrix.T

        pairs = zip(self.layout.groups, self.signs, strict=True)
        return [jnp.stack(list(map(sketch_block, group, signs, strict=True))) for group, signs in pairs]


def flatten_sketch(sketch: Sketch) -> Float[Array, "*batch cells"]:
    """Return the cells of all blocks on one axis, including the padding.

    Args:
        sketch: A sketch with any batch axes.
    """
    return jnp.concatenate([jax.lax.collapse(group, -3) for group in sketch], axis=-1)


def unflatten_sketch(cells: Float[Array, "*batch cells"], layout: SketchLayout) -> Sketch:
    """Return the sketch from which `flatten_sketch` gives `cells`.

    Args:
        cells: A flattened sketch with any batch axes.
        layout: The layout of the sketch.
    """
    parts = jnp.split(cells, np.cumsum([math.prod(shape) for shape in layout.shapes])[:-1], axis=-1)
    return [part.reshape(*cells.shape[:-1], *shape) for part, shape in zip(parts, layout.shapes, strict=True)]


def project_blockwise(directions: Array, blocks: Array) -> Array:
    """Return the projection of each block on the corresponding direction.

    Args:
        directions: Blocks of any norm, which broadcast against `blocks`.
        blocks: The blocks to project, on the last two axes.
    """
    directions = normalize(directions, (-2, -1))
    return jnp.sum(directions * blocks, axis=(-2, -1), keepdims=True) * directions


def compute_energies(sketch: Sketch) -> Float[Array, "*batch blocks"]:
    """Return the squared norm of each block of all groups.

    Args:
        sketch: A sketch with any batch axes.
    """
    return jnp.concatenate([jnp.sum(group**2, axis=(-2, -1)) for group in sketch], axis=-1)


def _make_folding_matrix(signs: Array, size: int, padded_size: int) -> Array:
    """Return the matrix that adds index `i`, times its sign, to index `i % size`."""
    return jnp.where(jnp.arange(padded_size)[:, None] == jnp.arange(len(signs)) % size, signs, 0)
