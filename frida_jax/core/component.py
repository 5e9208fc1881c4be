"""The base class of the components that a config selects by name: attacks, detectors, rules and policies."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, Self, dataclass_transform

from flax import struct
from jax.tree_util import GetAttrKey, register_pytree_with_keys
from jaxtyping import PyTree

from frida_jax.core.errors import InputError


@dataclass_transform(field_specifiers=(struct.field,))
class Component:
    """A frozen dataclass and pytree node, like `flax.struct.PyTreeNode`, whose class is part of its tree structure.

    JAX compares registered dataclasses without their class, so a cache that is keyed by structure can return one
    class's program for another class with the same fields. It compares other registered nodes with their class.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        inherited_fields = getattr(cls, "__dataclass_fields__", {})
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, **options)(cls))  # type: ignore[arg-type]
        for field in fields:
            if field is inherited_fields.get(field.name) and field.name in vars(cls):
                raise InputError(
                    f"{cls.__name__}.{field.name} needs a type annotation, as in `{field.name}: TYPE = ...`; "
                    "without one, a dataclass uses the inherited default"
                )
        traced_names = [field.name for field in fields if field.metadata.get("pytree_node", True)]
        static_names = [field.name for field in fields if field.name not in traced_names]

        def flatten(node: Component) -> tuple[list[tuple[GetAttrKey, PyTree]], tuple[Hashable, ...]]:
            children = [(GetAttrKey(name), getattr(node, name)) for name in traced_names]
            return children, tuple(getattr(node, name) for name in static_names)

        def unflatten(static_values: tuple[Hashable, ...], children: Iterable[PyTree]) -> Component:
            traced_fields = dict(zip(traced_names, children, strict=True))
            static_fields = dict(zip(static_names, static_values, strict=True))
            return cls(**traced_fields, **static_fields)

        register_pytree_with_keys(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields replaced.

        Args:
            **changes: The new values, by field name.
        """
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]
