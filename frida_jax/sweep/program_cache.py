"""Reuses programs: a process retains its latest executables, and exports are cached beside JAX's compiled programs."""

import functools
import logging
from collections.abc import Callable

import jax
from jax.extend.backend import register_backend_cache
from jaxtyping import PyTree

from frida_jax.core.cache import has_source_changed, load_or_compute
from frida_jax.core.runtime import get_compilation_cache_directory
from frida_jax.sweep.cache_key import UnsupportedKeyError, make_cache_key

_LOGGER = logging.getLogger(__name__)
_MAX_RETAINED_PROGRAM_COUNT = 8


def make_program_key(argument_shapes: PyTree, variant: object) -> str | None:
    """Return a cache key for a program, or None if a value has no key or this package's source has changed.

    Args:
        argument_shapes: The program's arguments, with `jax.ShapeDtypeStruct` leaves.
        variant: All that it depends on, apart from its arguments, JAX's config and this package's source.
    """
    if has_source_changed():
        return None
    shapes, structure = jax.tree.flatten(argument_shapes)
    try:
        return make_cache_key([variant, structure, shapes, sorted(jax.config.values.items())])
    except UnsupportedKeyError as error:
        _LOGGER.debug("The program is not cached: %s.", error)
        return None


@functools.lru_cache(_MAX_RETAINED_PROGRAM_COUNT)
def get_retained_executables(key: str, mesh: jax.sharding.Mesh) -> dict[str, jax.stages.Compiled]:
    """Return this process's executables of a program. On a miss the dictionary is empty, and the caller fills it.

    Args:
        key: What `make_program_key` returned.
        mesh: The devices, of which `key` has only the kind.
    """
    return {}


register_backend_cache(get_retained_executables, "frida-jax programs")  # For `jax.clear_caches`.


def cache_export(
    function: Callable[..., PyTree], argument_shapes: tuple[PyTree, ...], result_template: PyTree, key: str
) -> Callable[..., PyTree]:
    """Return an equivalent of `function` that calls its cached `jax.export` artifact, and so is not traced again.

    If the compilation cache is disabled, return `function` itself.

    Args:
        function: The function to export on a cache miss.
        argument_shapes: Its positional arguments, with `jax.ShapeDtypeStruct` leaves.
        result_template: A pytree with the structure of its result.
        key: Identifies the function and its arguments.
    """
    directory = get_compilation_cache_directory()
    if not directory or not jax.config.values["jax_enable_compilation_cache"]:
        return function
    shapes, structure = jax.tree.flatten(argument_shapes)

    def export_function() -> bytes:
        flat_function = jax.jit(lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves))))
        return bytes(jax.export.export(flat_function)(*shapes).serialize())

    exported = jax.export.deserialize(bytearray(load_or_compute(directory, key, export_function)))

    def call_exported(*arguments: PyTree) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(result_template), exported.call(*jax.tree.leaves(arguments)))

    return call_exported
