import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from frida_jax import Network
from frida_jax.backends.interpreter import is_relu
from tests.architectures import compute_gradients, make_random_model
from tests.fixtures import assert_close, make_random_samples


@jax.custom_jvp
@jax.jit
def relu(x):
    """The name and the values of `jax.nn.relu`, with a straight-through derivative."""
    return jnp.maximum(x, 0)


relu.defjvps(lambda tangent, *_: tangent)


@jax.custom_jvp
def call_host(x):
    return jax.pure_callback(np.abs, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


call_host.defjvps(lambda tangent, *_: tangent)


def trace_equation(function, dtype=jnp.float32):
    (equation,) = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((2, 4, 4, 3), dtype)).eqns
    return equation


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_is_relu_accepts_jax_relu(dtype):
    assert is_relu(trace_equation(jax.nn.relu, dtype))


@pytest.mark.parametrize("function", [relu, jax.nn.relu6, call_host, lambda x: jnp.maximum(x, 0)])
def test_is_relu_rejects_other_values_and_derivatives(function):
    assert not is_relu(trace_equation(function))


def test_custom_relu_derivative_is_preserved():
    module = nn.Sequential([nn.Conv(2, (3, 3)), relu])
    fast = Network(module, (4, 4, 1), form="fast")
    plain = Network(module, (4, 4, 1), form="plain")
    arguments = make_random_model(plain), make_random_samples(2, (4, 4, 1)).inputs
    compute = jax.jit(compute_gradients, static_argnums=0)
    assert_close(compute(fast, *arguments), compute(plain, *arguments))
