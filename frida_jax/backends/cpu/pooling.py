"""Pooling as a reduction over gathered patches."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from frida_jax.backends.cpu.patches import extract_patches, to_channels_last
from frida_jax.backends.windows import Maps, Window
from frida_jax.core.fusion import call_unfused


def apply_max_pool(inputs: Maps, window: Window) -> Maps:
    """Return the maximum under each position of `window`.

    Args:
        inputs: Feature maps in Flax's layout.
        window: The geometry of the pool.
    """
    patches = extract_patches(inputs, window, padding_value=-jnp.inf)
    return to_channels_last(select_maximum(patches), window.output_shape)


def apply_sum_pool(inputs: Maps, window: Window) -> Maps:
    """Return the sum under each position of `window`.

    Args:
        inputs: Feature maps in Flax's layout.
        window: The geometry of the pool.
    """
    return to_channels_last(extract_patches(inputs, window).sum(axis=0), window.output_shape)


def select_maximum(candidates: Float[Array, "taps rows columns"]) -> Float[Array, "rows columns"]:
    """Return the maximum over the first axis. As in `nn.max_pool`, the first of equal values gets the gradient.

    Args:
        candidates: One matrix for each tap.
    """
    return _reduce_max(candidates, len(candidates))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _reduce_max(candidates: Array, tap_count: int) -> Array:
    return call_unfused(lambda candidates: functools.reduce(jnp.maximum, candidates), candidates)


def _compute_max_and_argmax(candidates: Array) -> tuple[Array, Array]:
    maximum = candidates[0]
    argmax = jnp.zeros(candidates.shape[1:], jnp.int32)
    for tap in range(1, len(candidates)):
        argmax = jnp.where(candidates[tap] > maximum, tap, argmax)
        maximum = jnp.maximum(maximum, candidates[tap])
    return maximum, argmax


def _reduce_max_fwd(candidates: Array, tap_count: int) -> tuple[Array, Array]:
    return call_unfused(_compute_max_and_argmax, candidates)


def _reduce_max_bwd(tap_count: int, argmax: Array, gradient: Array) -> tuple[Array]:
    def route_gradient(argmax: Array, gradient: Array) -> Array:
        mask = argmax == jnp.arange(tap_count)[:, None, None]
        return jax.lax.select(mask, jnp.broadcast_to(gradient, mask.shape), jnp.zeros(mask.shape, gradient.dtype))

    return (call_unfused(route_gradient, argmax, gradient),)


_reduce_max.defvjp(_reduce_max_fwd, _reduce_max_bwd)
