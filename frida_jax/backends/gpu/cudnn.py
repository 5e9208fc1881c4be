"""XLA's convolution, with a kernel gradient that `vmap` turns into cuDNN's grouped one.

JAX writes that gradient as a convolution over the batch. `vmap` would merge the mapped axes into the batch, and so
transpose the inputs and the output gradients. Here they are merged into the channels, where they already are.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from frida_jax.backends.windows import Kernel, Maps


def convolve_with_cudnn(inputs: Maps, kernel: Kernel, **params: Any) -> Maps:
    """Return `jax.lax.conv_general_dilated(inputs, kernel, **params)`.

    Args:
        inputs: Feature maps in Flax's layout.
        kernel: The kernel in Flax's layout.
        **params: That function's other arguments. `feature_group_count` is required.
    """
    convolve: Callable[..., Maps] = functools.partial(jax.lax.conv_general_dilated, **params)
    if params["feature_group_count"] > 1:  # Then JAX's gradient has groups, into which `vmap` merges.
        return convolve(inputs, kernel)

    def pull_back(operands: tuple[Maps, Kernel], gradients: Maps) -> tuple[Maps, Kernel]:
        inputs, kernel = operands
        (input_gradients,) = jax.linear_transpose(lambda inputs: convolve(inputs, kernel), inputs)(gradients)
        return input_gradients, _compute_kernel_gradient(convolve, kernel.shape, inputs, gradients)

    function = jax.custom_vjp(lambda *operands: convolve(*operands))
    function.defvjp(lambda *operands: (convolve(*operands), operands), pull_back)
    return function(inputs, kernel)


def _compute_kernel_gradient(
    convolve: Callable[..., Maps], kernel_shape: tuple[int, ...], inputs: Maps, gradients: Maps
) -> Kernel:
    def compute_grouped_gradient(inputs: Maps, gradients: Maps) -> Kernel:
        kernel = jax.ShapeDtypeStruct((*kernel_shape[:-1], gradients.shape[-1]), inputs.dtype)
        convolve_groups = functools.partial(convolve, inputs, feature_group_count=inputs.shape[-1] // kernel_shape[-2])
        return jax.linear_transpose(convolve_groups, kernel)(gradients)[0]

    compute_merged_gradient = custom_vmap(compute_grouped_gradient)

    @compute_merged_gradient.def_vmap
    def merge_mapped_axis(axis_size: int, mapped_flags: list[bool], *operands: Array) -> tuple[Kernel, bool]:
        stacked = (
            operand if is_mapped else jax.lax.broadcast(operand, [axis_size])
            for operand, is_mapped in zip(operands, mapped_flags, strict=True)
        )
        inputs, gradients = (jax.lax.collapse(jnp.moveaxis(operand, 0, -2), -2) for operand in stacked)
        merged = compute_merged_gradient(inputs, gradients)
        return jnp.moveaxis(merged.reshape(*merged.shape[:-1], axis_size, -1), -2, 0), True

    # `custom_vmap` has no reverse-mode derivative, which an attack that optimizes through training needs.
    function = jax.custom_vjp(lambda *operands: compute_merged_gradient(*operands))
    function.defvjp(
        lambda *operands: (function(*operands), operands),
        lambda operands, cotangent: jax.vjp(compute_grouped_gradient, *operands)[1](cotangent),
    )
    return function(inputs, gradients)
