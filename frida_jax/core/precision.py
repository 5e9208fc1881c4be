"""Floating-point precision, as contexts that also work as decorators."""

import contextlib
from collections.abc import Iterator

import jax

# Keeps this package's work in float32, even where the rest of the user's program has enabled 64 bits.
disable_x64 = jax.enable_x64(False)


@contextlib.contextmanager
def highest_matmul_precision() -> Iterator[None]:
    """Trace detection's matrix products in float32, since a GPU's default, TF32, is too coarse for statistics.

    The name scope "detection" marks them in compiled programs and profiles.
    """
    with jax.default_matmul_precision("highest"), jax.named_scope("detection"):
        yield
