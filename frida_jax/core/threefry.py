"""Threefry (Salmon et al., 2011) without a loop: the same numbers as JAX's implementation, from one kernel.

On a CPU, JAX runs the hash as a loop that passes over memory five times, and compiles several kernels for each draw.
Compiling the unrolled hash is slow too, so all small draws and derived keys share a few kernels.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import xla_metadata_call
from jax.extend.random import define_prng_impl
from jaxtyping import Array, ArrayLike, UInt32

_KeyData = UInt32[Array, "2"]

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
# A draw takes the first of these lengths that is sufficient. A longer draw is fused with the code that uses it.
_SHARED_KERNEL_LENGTHS = (16, 64, 256, 1_024, 4_096)


@jax.jit
def _hash_counters(key: _KeyData, counters: Array) -> tuple[Array, Array]:
    schedule = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    first = schedule[0]
    second = counters + schedule[1]
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            first = first + second
            second = (second << rotation | second >> (32 - rotation)) ^ first
        first = first + schedule[block % 3]
        second = second + schedule[(block + 1) % 3] + np.uint32(block)
    return first, second


def _make_keys(key: _KeyData, counters: Array) -> UInt32[Array, "*counters 2"]:
    first, second = _hash_counters(key, counters)
    return jnp.where(jnp.arange(2) == 0, first[..., None], second[..., None])


def _call_shared_kernel(function: Callable[..., Array], *operands: Array) -> Array:
    """Call `function` as a kernel that is compiled once, which XLA would otherwise specialize for constant operands."""
    # Unlike `call_unfused`, this leaves nested jitted functions fused. It cannot be differentiated inside a `scan`.
    return xla_metadata_call(function, inlineable="false")(*jax.lax.optimization_barrier(operands))


@jax.jit
def _fold_in(key: _KeyData, data: ArrayLike) -> UInt32[Array, "*data 2"]:
    # Fused with one another, a chain of hashes takes exponentially long to compile.
    return jax.lax.platform_dependent(
        key,
        jnp.asarray(data).astype(jnp.uint32),
        cpu=functools.partial(_call_shared_kernel, _make_keys),
        default=lambda *operands: jax.lax.optimization_barrier(_make_keys(*operands)),
    )


def _make_counters(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _make_words(key: _KeyData, shape: tuple[int, ...]) -> Array:
    first, second = _hash_counters(key, _make_counters(shape))
    return first ^ second


@functools.partial(jax.jit, static_argnames="length")
def _make_shared_words(key: _KeyData, length: int) -> UInt32[Array, " length"]:
    make_words = functools.partial(_make_words, shape=(length,))
    return jax.lax.platform_dependent(key, cpu=functools.partial(_call_shared_kernel, make_words), default=make_words)


@functools.partial(jax.jit, static_argnames=("bit_width", "shape"))
def _generate_bits(key: _KeyData, bit_width: int, shape: tuple[int, ...]) -> Array:
    if bit_width == 64:
        first, second = _hash_counters(key, _make_counters(shape))
        return first.astype(jnp.uint64) << 32 | second
    word_count = math.prod(shape)
    if word_count > _SHARED_KERNEL_LENGTHS[-1]:
        return _make_words(key, shape).astype(f"uint{bit_width}")
    length = next(length for length in _SHARED_KERNEL_LENGTHS if length >= word_count)
    return _make_shared_words(key, length)[:word_count].reshape(shape).astype(f"uint{bit_width}")


UNROLLED = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jnp.array([0, seed], jnp.uint32),
    split=lambda key, shape: _fold_in(key, _make_counters(shape)),
    random_bits=_generate_bits,
    fold_in=_fold_in,
    name="unrolled_threefry",
    tag="unrolled",
)
