"""The command `frida-jax list`."""

import argparse

from frida_jax.core.cache import get_cache_directory, load_or_compute


def main(options: argparse.Namespace) -> None:
    """Print the built-in components and the config keys, from the cache if the source code has not changed.

    Args:
        options: Unused, since the command takes no arguments.
    """
    print(load_or_compute(get_cache_directory(), "list", _render_catalog).decode())


def _render_catalog() -> bytes:
    from frida_jax.cli.catalog import generate_lines  # It imports JAX, which takes seconds.

    return "\n".join(generate_lines()).encode()
