import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from frida_jax.sweep.jaxpr_search import has_callback


def trace_nested(function):
    @jax.jit
    def run_step(index, value):
        jax.lax.cond(index > 0, lambda: (function(value), None)[1], lambda: None)
        return value

    return jax.make_jaxpr(lambda value: jax.lax.fori_loop(0, 2, run_step, value))(np.float32(1))


@pytest.mark.parametrize(
    "function",
    [
        lambda value: jax.pure_callback(np.sin, value, value),
        lambda value: io_callback(print, None, value),
        lambda value: jax.debug.callback(print, value),
        lambda value: jax.debug.print("{}", value),
    ],
    ids=["pure_callback", "io_callback", "debug_callback", "debug_print"],
)
def test_callback_is_found_in_nested_jaxprs(function):
    assert has_callback(trace_nested(function))


def test_function_named_callback_is_not_a_callback():
    @jax.jit
    def pure_callback(value):
        return jnp.sin(value)

    assert not has_callback(trace_nested(pure_callback))
