"""Finds the uses of primitives in a traced program."""

from collections.abc import Collection, Iterator

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

# The primitives that may call Python when the compiled program runs. "check" is checkify's.
_CALLBACK_PRIMITIVES = ("pure_callback", "io_callback", "buffer_callback", "debug_callback", "debug_print", "check")


def find_equations(jaxpr: Jaxpr, primitive_names: Collection[str]) -> Iterator[JaxprEqn]:
    """Yield the matching equations in program order, including those in loops, branches and calls.

    Args:
        jaxpr: The traced program.
        primitive_names: The names of the primitives to find.
    """
    for equation in jaxpr.eqns:
        if equation.primitive.name in primitive_names:
            yield equation
        for subjaxpr in jaxprs_in_params(equation.params):
            yield from find_equations(subjaxpr, primitive_names)


def has_callback(jaxpr: Jaxpr) -> bool:
    """Return whether a program may call Python at run time.

    Args:
        jaxpr: The traced program.
    """
    return next(find_equations(jaxpr, _CALLBACK_PRIMITIVES), None) is not None
