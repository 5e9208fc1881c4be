"""Keeps feature maps in the layout of a grouped convolution under `vmap`.

`vmap` turns per-client kernels into a grouped convolution, whose maps have the mapped axes just before the channels.
For an elementwise operation whose operands disagree, as with a bias, it moves them to the front, and XLA then
transposes the maps around every layer. An identity with its own batching rule makes the operands agree.
"""

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

_align_p = Primitive("align_mapped_axes")


def align_mapped_axes(maps: Array) -> Array:
    """Return `maps`. Under `vmap`, the mapped axes of the result and of its gradient precede the last axis.

    Args:
        maps: Feature maps in Flax's layout.
    """
    return _align_p.bind(maps, trailing_axis_count=1)


def _move_mapped_axis(operands: list[Array], mapped_axes: list[int], *, trailing_axis_count: int) -> tuple[Array, int]:
    (maps,) = operands
    (source,) = mapped_axes
    destination = maps.ndim - 1 - trailing_axis_count
    moved = jnp.moveaxis(maps, source, destination)
    return _align_p.bind(moved, trailing_axis_count=trailing_axis_count + 1), destination


_align_p.def_impl(lambda maps, **_: maps)
_align_p.def_abstract_eval(lambda maps, **_: maps)
mlir.register_lowering(_align_p, lambda _context, maps, **_: [maps])
ad.deflinear2(_align_p, lambda gradient, _maps, **params: [_align_p.bind(gradient, **params)])
batching.primitive_batchers[_align_p] = _move_mapped_axis
