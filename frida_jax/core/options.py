"""Dataclass fields that a config may set, with their bounds and their one line of documentation."""

from typing import Any

from flax import struct


def option(default: Any, doc: str, *, traced: bool = False, **bounds: float) -> Any:
    """Declare a field of an attack, detector or policy that a config may set.

    A config's value is validated against the field's type annotation and `bounds`. The constructor validates nothing.

    A field with a float default is a pytree leaf: a sweep over it compiles once, and methods see a traced scalar. Any
    other field is static: methods see the Python value, and each new value compiles again.

    Example:
        ```python
        class Amplified(frida_jax.Attack):
            gain: float = frida_jax.option(2.0, "multiplies the last global update", above=0)
        ```

    Args:
        default: The value if the config sets none.
        doc: A one-line description. `frida-jax list` prints those of the built-in components.
        traced: Whether the field is a pytree leaf even though `default` is not a float.
        **bounds: Any of `above` (>), `at_least` (>=), `below` (<) and `at_most` (<=), and for a list `longest`, its
            maximum length.

    Returns:
        A dataclass field, to assign to an annotated class attribute.
    """
    metadata = {"doc": doc, "bounds": bounds}
    return struct.field(pytree_node=traced or isinstance(default, float), default=default, metadata=metadata)
