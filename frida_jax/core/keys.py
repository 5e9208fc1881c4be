"""Random keys, derived from their purpose and never from a position in a batch."""

import zlib

import jax
from jaxtyping import Array, ArrayLike, PyTree

from frida_jax.core.errors import InputError
from frida_jax.core.threefry import UNROLLED

# The other generators produce different numbers under vmap.
_GENERATOR = "threefry2x32"


def make_key(seed: ArrayLike) -> Array:
    """Return a Threefry key, regardless of JAX's default generator.

    Args:
        seed: An integer scalar, which may be traced.
    """
    return jax.random.key(seed, impl=_GENERATOR)


def derive_key(key: Array, *parts: str | ArrayLike) -> Array:
    """Return the key for a purpose, such as `derive_key(key, "training", round_number, client_id)`.

    Args:
        key: The parent key.
        *parts: Strings and integer scalars, which are folded in from left to right. Changing a string changes every
            result that depends on the key.
    """
    key = to_unrolled_key(key)
    for part in parts:
        key = jax.random.fold_in(key, zlib.crc32(part.encode()) if isinstance(part, str) else part)
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_GENERATOR)


def to_unrolled_key(key: Array) -> Array:
    """Return `key` for the unrolled implementation of Threefry, which draws the same numbers faster.

    User-defined code gets ordinary keys instead, since some samplers accept no others.

    Args:
        key: A Threefry key.
    """
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=UNROLLED)


def draw_schedule_uniforms(key: Array, client_count: int) -> Array:
    """Return two rows of uniform draws: those that decide each client's participation, and its free-riding.

    Args:
        key: The round's random key.
        client_count: The length of each row.
    """
    return jax.random.uniform(to_unrolled_key(derive_key(key, "schedule")), (client_count, 2)).T


def check_storable(state: PyTree) -> None:
    """Check that a component's state can be written to a checkpoint.

    Args:
        state: The state, or its shapes.

    Raises:
        InputError: If a leaf is a typed random key.
    """
    if any(jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key) for leaf in jax.tree.leaves(state)):
        raise InputError(
            "its state holds a random key, which a checkpoint cannot store; "
            "use each round's key argument, or store jax.random.key_data(key)"
        )
