"""Operations on pytrees of arrays, in addition to those of `optax.tree`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from frida_jax.core.keys import derive_key, to_unrolled_key


def sum_entries(function: Callable[[Array], Array], tree: PyTree) -> Float[Array, ""]:
    """Return the sum of `function` over all entries of all leaves, as a float.

    Args:
        function: An elementwise function.
        tree: A pytree of arrays.
    """
    return sum((jnp.sum(function(leaf)) for leaf in jax.tree.leaves(tree)), jnp.zeros(()))


def compute_std(tree: PyTree) -> Float[Array, ""]:
    """Return the population standard deviation of all entries of all leaves.

    Args:
        tree: A pytree of arrays.
    """
    entry_count = float(optax.tree.size(tree))
    mean = sum_entries(lambda leaf: leaf, tree) / entry_count
    return jnp.sqrt(sum_entries(lambda leaf: jnp.square(leaf - mean), tree) / entry_count)


def scale(factor: ArrayLike, tree: PyTree) -> PyTree:
    """Return `factor` times `tree`. Unlike `optax.tree.scale`, it preserves each leaf's dtype.

    Args:
        factor: A scalar.
        tree: A pytree of arrays.
    """
    return jax.tree.map(lambda leaf: jnp.asarray(factor * leaf, leaf.dtype), tree)


def remove_weak_types(tree: PyTree) -> PyTree:
    """Return `tree` without weak types, which would make the next round, or a resumed one, compile again.

    Args:
        tree: A pytree of arrays and Python scalars.
    """
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)


def random_like(key: Array, tree: PyTree, sample: Callable[..., Array] = jax.random.normal) -> PyTree:
    """Return a random pytree with the shapes and dtypes of `tree`.

    Unlike `optax.tree.random_like`, it derives each leaf's key with `derive_key`, and uses the unrolled generator.

    Args:
        key: The random key.
        tree: A pytree of arrays, or of their shapes and dtypes.
        sample: Draws one leaf, as `sample(key, shape)`.
    """
    leaves, structure = jax.tree.flatten(tree)
    keys = to_unrolled_key(jax.vmap(functools.partial(derive_key, key))(jnp.arange(len(leaves))))
    draws = [sample(keys[index], leaf.shape).astype(leaf.dtype) for index, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, draws)


def select(mask: Bool[Array, "*leading"], on_true: PyTree, on_false: PyTree) -> PyTree:
    """Return `jnp.where` of each pair of leaves, with `mask` aligned to their leading axes.

    Args:
        mask: A scalar, or an array with the shape of every leaf's leading axes.
        on_true: The values where `mask` is true.
        on_false: The values elsewhere, in the same structure. Its leaves may be scalars.
    """

    def select_leaf(true_leaf: Array, false_leaf: ArrayLike) -> Array:
        return jnp.where(jnp.expand_dims(mask, range(mask.ndim, true_leaf.ndim)), true_leaf, false_leaf)

    return jax.tree.map(select_leaf, on_true, on_false)
