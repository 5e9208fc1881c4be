"""A digest of what a traced program computes: its operations, their data flow, and the values of its constants."""

import hashlib
import re
from collections.abc import Buffer, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jax.extend.linear_util import WrappedFun

# These run code that is not in the trace.
_EXTERNAL_PRIMITIVES = ("pure_callback", "io_callback", "buffer_callback", "ffi_call")


class ExternalCallError(Exception):
    """The program calls code outside JAX, so no digest can cover what it computes."""


def compute_digest(value: object) -> str:
    """Return 16 hexadecimal digits that identify `value`.

    The names of functions and variables, and their source locations, do not affect the digest.

    Args:
        value: A jaxpr, an array, or nested lists and tuples of them.

    Raises:
        ExternalCallError: If a jaxpr has a callback or a foreign function call.
    """
    return _Hasher().hash_value(value).hex()[:16]


class _Hasher:
    def __init__(self) -> None:
        # By id. The entry keeps the value alive, so that its id is not reused.
        self._cache: dict[int, tuple[object, bytes]] = {}

    def hash_value(self, value: object) -> bytes:
        if id(value) not in self._cache:
            checksum = hashlib.sha256()
            for part in self._list_parts(value):
                checksum.update(hashlib.sha256(part).digest())
            self._cache[id(value)] = value, checksum.digest()
        return self._cache[id(value)][1]

    def _list_parts(self, value: Any) -> Iterator[Buffer]:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            yield self.hash_value(list(getattr(value, "consts", ())))
            yield from self._list_equations(getattr(value, "jaxpr", value))
        elif isinstance(value, Mapping):
            yield self.hash_value(sorted(value.items(), key=lambda item: str(item[0])))
        elif isinstance(value, list | tuple):
            yield from map(self.hash_value, value)
        elif hasattr(value, "__array__") and not isinstance(value, type):
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(value) if is_key else value, order="C")
            yield f"{value.dtype}{array.shape}".encode()
            yield array.reshape(-1).view(np.uint8).data
        elif isinstance(value, WrappedFun) or (callable(value) and not isinstance(value, type)):
            yield b"function"  # A rule for a transformation. Where it applies, its operations are in the trace.
        else:
            yield re.sub(r" at 0x[0-9a-f]+", "", repr(value)).encode()

    def _list_equations(self, jaxpr: Jaxpr) -> Iterator[bytes]:
        indices: dict[Var, int] = {}  # Variables are numbered in the order of their first occurrence.

        def encode_variable(variable: Var | Literal) -> bytes:
            encoded_type = str(variable.aval).encode()
            if isinstance(variable, Literal):
                return encoded_type + self.hash_value(variable.val)
            return encoded_type + b"#%d" % indices.setdefault(variable, len(indices))

        def encode_variables(variables: Iterable[Var | Literal]) -> bytes:
            return b" ".join(map(encode_variable, variables))

        yield encode_variables([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            if equation.primitive.name in _EXTERNAL_PRIMITIVES:
                raise ExternalCallError(equation.primitive.name)
            yield equation.primitive.name.encode()
            yield encode_variables([*equation.invars, *equation.outvars])
            yield self.hash_value({key: value for key, value in equation.params.items() if key != "name"})
        yield encode_variables(jaxpr.outvars)
