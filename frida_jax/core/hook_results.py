"""Checks of what a component's hooks return. They run while a program is traced, and add nothing to it."""

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from frida_jax.core.errors import InputError


def unpack_hook_result(hook_name: str, result: object, value_name: str) -> tuple[PyTree, PyTree]:
    """Return the state and the value that a hook returned.

    Args:
        hook_name: The hook, such as "Attack.forge".
        result: What it returned.
        value_name: What the error message calls the second item.

    Raises:
        InputError: If `result` is not a pair.
    """
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError(f"{hook_name} must return a pair (state, {value_name}), got {type(result).__name__}")
    return result[0], result[1]


def check_update_shapes(hook_name: str, update: PyTree, params: PyTree) -> None:
    """Check that an update can be added to the parameters.

    Args:
        hook_name: The hook that returned `update`.
        update: A change of the parameters.
        params: Any pytree with the parameters' shapes.

    Raises:
        InputError: If the structures or the shapes differ.
    """
    expected, actual = jax.tree.map(jnp.shape, (params, update))
    if actual != expected:
        raise InputError(f"{hook_name} must return an update with the shapes {expected}, got {actual}")


def check_state_types(old_state: PyTree, new_state: PyTree) -> None:
    """Check that a state can be carried from round to round.

    Args:
        old_state: A component's state before a round.
        new_state: Its state after the round.

    Raises:
        InputError: If a leaf was added or removed, or has another shape or dtype.
    """
    expected, actual = _describe_leaves(old_state), _describe_leaves(new_state)
    if actual != expected:
        raise InputError(
            f"its state must keep its initial structure, shapes and dtypes: expected {expected}, got {actual}"
        )


def _describe_leaves(state: PyTree) -> str:
    descriptions = [
        f"state{jax.tree_util.keystr(path)}: {jnp.result_type(leaf)}{list(jnp.shape(leaf))}"
        for path, leaf in jax.tree.leaves_with_path(state)
    ]
    return f"({', '.join(descriptions)})" if descriptions else "no arrays"
