"""Converts the weights of any framework to a flat dict of NumPy arrays."""

import collections
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from frida_jax.core.errors import InputError
from frida_jax.core.strings import quote_value

Tensors = dict[str, np.ndarray]

# What DataParallel, DistributedDataParallel and torch.compile insert, around a model or one of its submodules.
_WRAPPER_PREFIX = re.compile(r"(?<![^./])(?:module|_orig_mod)[./]")
# Numeric parts of a name are padded to this width, so that 2 sorts before 10.
_INDEX_WIDTH = 20


def to_tensors(weights: Any) -> Tensors:
    """Flatten weights, and join nested names with "/". The arrays may share memory with `weights`.

    Args:
        weights: A dict, nested or not, or a list, of NumPy arrays, PyTorch tensors or JAX arrays.

    Returns:
        The tensors by name. Their order depends only on the names, and for a nested dict is JAX's leaf order.

    Raises:
        InputError: If `weights` has another type, a duplicate name, or values that are not real numbers.
    """
    if not isinstance(weights, Mapping | list | tuple):
        raise InputError(f"the weights must be a dict or a list of arrays, got {type(weights).__name__}")
    pairs = sorted(_iterate_leaves(weights, ""), key=lambda pair: _get_sort_key(pair[0]))
    tensors = {name: _to_numpy(name, leaf) for name, leaf in pairs}
    if len(tensors) < len(pairs):
        raise InputError("two tensors have the same name")
    return tensors


def remove_wrapper_prefixes(name: str) -> str:
    """Remove the `module.` and `_orig_mod.` components that PyTorch's wrappers add to a name.

    Args:
        name: A tensor name, or a pattern for tensor names.

    Returns:
        The name in the unwrapped model.
    """
    return _WRAPPER_PREFIX.sub("", name)


def align_names(tensors: Tensors, expected_names: Collection[str]) -> Tensors:
    """Rename the tensors whose names differ from an expected name only in wrapper prefixes.

    Args:
        tensors: The tensors to rename.
        expected_names: The names in the reference model, with or without prefixes.

    Returns:
        The renamed tensors; or `tensors` itself, if renaming would give two of them the same name.
    """
    candidates = collections.defaultdict(list)
    for name in expected_names:
        candidates[remove_wrapper_prefixes(name)].append(name)
    renamed = {}
    for name, tensor in tensors.items():
        matches = candidates[remove_wrapper_prefixes(name)]
        renamed[matches[0] if len(matches) == 1 else name] = tensor
    return renamed if len(renamed) == len(tensors) else tensors


def split_name(name: str) -> list[str]:
    """Return the parts of a tensor's name.

    Args:
        name: A name with the separator "/", as in Flax and Keras, or ".", as in PyTorch.
    """
    return re.split(r"[/.]", name)


def is_floating(array: np.ndarray) -> bool:
    """Return whether an array has a floating-point dtype. Unlike in NumPy, bfloat16 is one.

    Args:
        array: Any array.
    """
    return jnp.issubdtype(array.dtype, jnp.floating)


def _get_sort_key(name: str) -> list[str]:
    return [part.zfill(_INDEX_WIDTH) if part.isdigit() else part for part in split_name(name)]


def _iterate_leaves(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            # `numpy.savez` names the arrays of a list arr_0, arr_1 and so on.
            child_name = f"{name}/{key}" if name else re.sub(r"^arr_(?=\d+$)", "", str(key))
            yield from _iterate_leaves(child, child_name)
    else:
        yield name, node


def _to_numpy(name: str, leaf: Any) -> np.ndarray:
    if (torch := sys.modules.get("torch")) and isinstance(leaf, torch.Tensor):
        leaf = leaf.detach().cpu()
        if leaf.dtype == torch.bfloat16:  # `Tensor.numpy` does not support it.
            leaf = leaf.view(torch.int16).numpy().view(jnp.bfloat16)
    array = np.asarray(leaf.numpy() if hasattr(leaf, "numpy") else leaf)
    if not is_floating(array) and array.dtype.kind not in "biu":
        raise InputError(f"tensor {quote_value(name)} holds {quote_value(array.dtype.name)} values, not real numbers")
    return array
