"""Finds the linear layers in a traced model: those whose gradient is a product of their input and output gradient."""

import math
from collections.abc import Iterator
from typing import cast

from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from frida_jax.backends.interpreter import adds_channel_vector
from frida_jax.backends.layer import Layer, LayerKind
from frida_jax.backends.windows import Window, get_equation_shapes

# A batch size that no other axis is likely to have, so that a trace shows which axis is the batch.
SENTINEL_BATCH_SIZE = 1009


def find_layers(jaxpr: Jaxpr, leaf_count: int) -> tuple[Layer, ...]:
    """Return the linear layers, in the order in which they run.

    Args:
        jaxpr: A forward pass on `SENTINEL_BATCH_SIZE` samples, whose first arguments are the parameters.
        leaf_count: The number of leaves in the parameters.
    """
    layers_by_equation_id = {}
    for leaf_index in range(leaf_count):
        equation = find_equation(jaxpr, leaf_index)
        if equation is not None and (layer := _make_layer(leaf_index, jaxpr.invars[leaf_index], equation)):
            layers_by_equation_id[id(equation)] = layer
    return tuple(layer for equation in jaxpr.eqns if (layer := layers_by_equation_id.get(id(equation))))


def find_equation(jaxpr: Jaxpr, leaf_index: int) -> JaxprEqn | None:
    """Return the only equation that uses a parameter, if the parameter is the second of its two operands.

    Args:
        jaxpr: A forward pass, whose first arguments are the parameters.
        leaf_index: The parameter's index among the arguments.
    """
    variable = jaxpr.invars[leaf_index]
    equation = _find_only_consumer(jaxpr, variable)
    # Flax casts a parameter to the layer's dtype, and reshapes a bias to the rank of what it is added to.
    while equation is not None and equation.primitive.name in ("convert_element_type", "reshape"):
        if equation.params.get("dimensions"):
            return None
        variable = equation.outvars[0]
        equation = _find_only_consumer(jaxpr, variable)
    return equation if equation and len(equation.invars) == 2 and equation.invars[1] is variable else None


def list_multiplications(jaxpr: Jaxpr) -> Iterator[tuple[JaxprEqn, int]]:
    """Yield every matrix product and convolution, with the number of multiplications in its direct form.

    Args:
        jaxpr: The program. Nested code is included, and the body of a `scan` counts once per iteration.
    """
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield equation, _count_multiplications(equation)
        iteration_count = equation.params.get("length", 1)
        for inner_jaxpr in jaxprs_in_params(equation.params):
            for inner_equation, multiplication_count in list_multiplications(inner_jaxpr):
                yield inner_equation, multiplication_count * iteration_count


def _count_multiplications(equation: JaxprEqn) -> int:
    _, right_shape, result_shape = get_equation_shapes(equation)
    dimension_numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        (_, contracted_axes), _ = dimension_numbers
    else:
        contracted_axes = dimension_numbers.rhs_spec[1:]
    return math.prod(result_shape) * math.prod(right_shape[axis] for axis in contracted_axes)


def _find_only_consumer(jaxpr: Jaxpr, variable: Var) -> JaxprEqn | None:
    consumers = [equation for equation in jaxpr.eqns for operand in equation.invars if operand is variable]
    return consumers[0] if len(consumers) == 1 else None


def _make_layer(leaf_index: int, parameter: Var, equation: JaxprEqn) -> Layer | None:
    """Return the layer in which `equation` applies `parameter` to a batch, or None if it is no linear layer."""
    input_shape, operand_shape, output_shape, *_ = get_equation_shapes(equation)
    if len(input_shape) < 2 or input_shape[0] != SENTINEL_BATCH_SIZE:
        return None
    is_reshaped = getattr(parameter.aval, "shape", ()) != operand_shape
    contracts_features = equation.params.get("dimension_numbers") == (((len(input_shape) - 1,), (0,)), ((), ()))
    window = Window.from_convolution(equation)
    kind: LayerKind
    if adds_channel_vector(equation):
        kind = "bias"
    elif is_reshaped:
        return None
    elif window and input_shape[-1] == operand_shape[-2]:
        kind = "convolution"
    elif len(operand_shape) == 2 and contracts_features:
        kind = "dense"
    else:
        return None
    dtype = cast(ShapedArray, equation.outvars[0].aval).dtype
    return Layer(leaf_index, kind, inputs=input_shape[1:], outputs=output_shape[1:], dtype=dtype, window=window)
