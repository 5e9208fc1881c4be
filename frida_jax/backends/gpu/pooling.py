"""Max pooling that stores its argmax as a byte.

XLA's gradient is `select-and-scatter`, which reads the inputs again and adds with atomics.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int8

from frida_jax.backends.gpu.patches import slice_taps
from frida_jax.backends.windows import Maps, Window


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def apply_max_pool(maps: Maps, window: Window) -> Maps:
    """Return the maximum under each window. As in `nn.max_pool`, the first of equal values gets the gradient.

    Args:
        maps: Feature maps in Flax's layout.
        window: The geometry of the pool. The argmax is an int8, so it can have 128 taps at most.
    """
    return functools.reduce(jnp.maximum, slice_taps(maps, window, -jnp.inf))


def _compute_max_and_argmax(maps: Maps, window: Window) -> tuple[Maps, Int8[Array, "batch *space channels"]]:
    maximum, *candidates = slice_taps(maps, window, -jnp.inf)
    argmax = (maximum < maximum).astype(jnp.int8)  # Zeros, with the mapped axes where `maps` has them.
    for tap, candidate in enumerate(candidates, 1):
        argmax = jnp.maximum(argmax, (candidate > maximum).astype(jnp.int8) * tap)
        maximum = jnp.maximum(maximum, candidate)
    return maximum, argmax


def _route_gradient(window: Window, argmax: Array, gradient: Maps) -> tuple[Maps]:
    maps = jax.ShapeDtypeStruct((len(gradient), *window.input_shape, gradient.shape[-1]), gradient.dtype)
    sum_pads = jax.linear_transpose(functools.partial(slice_taps, window=window), maps)
    return sum_pads([gradient * (argmax == tap).astype(gradient.dtype) for tap in range(window.tap_count)])


apply_max_pool.defvjp(_compute_max_and_argmax, _route_gradient)
