"""Runs a traced model again, with a backend's layers or with a caller's overrides.

Working on the trace, and not on Flax's classes, lets a model's definition stay plain and a user-defined one get the
same treatment. The compiler eliminates the results that a replacement leaves unused.
"""

import abc
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, override

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jaxtyping import Array, PyTree

from frida_jax.backends.windows import Shape, Window, get_equation_shapes
from frida_jax.core.jaxpr_digest import ExternalCallError, compute_digest

# Maps an equation's first operand and its result to the result to use instead.
Override = Callable[[Array, Array], Array]

# Pooling over more taps than this is rare, and unrolling it would take long to compile.
MAX_POOL_TAP_COUNT = 64
ELEMENTWISE_PRIMITIVES = {
    "abs", "add", "and", "convert_element_type", "div", "eq", "erf", "erfc", "exp", "expm1", "ge", "gt", "integer_pow",
    "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "pow", "rsqrt", "select_n",
    "sign", "sqrt", "square", "stop_gradient", "sub", "tanh",
}  # fmt: skip


class Interpreter:
    """Evaluates a jaxpr one equation at a time.

    Args:
        overrides: Replacements, by the variable whose value they replace.
    """

    def __init__(self, overrides: Mapping[Var, Override]) -> None:
        self.overrides = overrides
        self.values: dict[Var, Any] = {}
        self.producers: dict[Var, JaxprEqn] = {}  # The equation that defines each variable, unless it is overridden.

    def run(self, jaxpr: Jaxpr, constants: Sequence[Any], *arguments: Any) -> list[Any]:
        """Return the results of `jaxpr`.

        Args:
            jaxpr: The program.
            constants: The values of its constants.
            *arguments: The values of its arguments.
        """
        self.values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))
        self.producers = {}
        for equation in jaxpr.eqns:
            operands = [self.get_value(operand) for operand in equation.invars]
            for variable, result in zip(equation.outvars, self.evaluate(equation, operands), strict=True):
                if variable in self.overrides:
                    self.values[variable] = self.overrides[variable](operands[0], result)
                else:
                    self.values[variable] = result
                    self.producers[variable] = equation
        return [self.get_value(result) for result in jaxpr.outvars]

    def get_value(self, atom: Var | Literal) -> Any:
        """Return the value of an operand.

        Args:
            atom: A literal, or a variable that has been evaluated.
        """
        return atom.val if isinstance(atom, Literal) else self.values[atom]

    def evaluate(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        """Return the results of one equation.

        Args:
            equation: The equation.
            operands: The values of its operands.
        """
        return bind_equation(equation, operands)

    def evaluate_nested(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        """Return the results of an equation whose nested code this interpreter evaluates too.

        Args:
            equation: A `jit`, a `scan` or a `remat`.
            operands: The values of its operands.
        """
        inner = equation.params["jaxpr"]

        def run_inner(*arguments: Any) -> list[Any]:
            return self.make_nested().run(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), *arguments)

        if equation.primitive.name == "scan":
            return bind_equation(equation, operands, jaxpr=jax.make_jaxpr(run_inner)(*inner.in_avals))
        if equation.primitive.name == "remat2":
            return jax.checkpoint(run_inner, policy=equation.params["policy"])(*operands)
        return run_inner(*operands)

    def make_nested(self) -> Self:
        """Return a copy that evaluates nested code."""
        return copy.copy(self)


class LayerRewriter(Interpreter, abc.ABC):
    """Replaces convolution and pooling in Flax's layout. A backend's subclass defines the replacements.

    Args:
        overrides: The caller's replacements, by the variable whose value they replace.
    """

    def __init__(self, overrides: Mapping[Var, Override]) -> None:
        super().__init__(overrides)
        self.map_shapes: set[Shape] = set()  # Of the feature maps that convolutions and pools have returned.

    @abc.abstractmethod
    def convolve(self, equation: JaxprEqn, operands: list[Any], window: Window, pool: Window | None = None) -> Array:
        """Return the result of a convolution, and of the max pool that follows it.

        Args:
            equation: The convolution.
            operands: The inputs and the kernel.
            window: The geometry of the convolution.
            pool: The geometry of the max pool, or None if there is none.
        """

    @abc.abstractmethod
    def apply_max_pool(self, maps: Array, pool: Window) -> Array:
        """Return the maximum under each position of `pool`.

        Args:
            maps: Feature maps in Flax's layout.
            pool: The geometry of the pool.
        """

    @abc.abstractmethod
    def apply_relu(self, maps: Array) -> Array:
        """Return `jax.nn.relu(maps)`.

        Args:
            maps: Feature maps in Flax's layout.
        """

    @abc.abstractmethod
    def add_bias(self, maps: Array, bias: Array) -> Array:
        """Return `maps + bias`.

        Args:
            maps: Feature maps in Flax's layout.
            bias: One value for each channel, with the rank of `maps`.
        """

    @abc.abstractmethod
    def evaluate_other(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        """Return the results of an equation that no other method covers.

        Args:
            equation: The equation.
            operands: The values of its operands.
        """

    def contains_layer(self, equation: JaxprEqn) -> bool:
        """Return whether `equation` is a layer to replace, or has one in its nested code.

        Args:
            equation: Any equation.
        """
        nested = (inner for jaxpr in jaxprs_in_params(equation.params) for inner in jaxpr.eqns)
        return _has_window(equation) or any(map(self.contains_layer, nested))

    @override
    def make_nested(self) -> Self:
        nested = super().make_nested()
        nested.map_shapes = set(self.map_shapes)
        return nested

    @override
    def evaluate(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if _has_window(equation):
            self.map_shapes.add(get_equation_shapes(equation)[-1])
            if window := Window.from_convolution(equation):
                return [self.convolve(equation, operands, window)]
            pool = Window.from_pooling(equation)
            if name == "reduce_window_max" and pool and pool.tap_count <= MAX_POOL_TAP_COUNT:
                return [self._hoist_max_pool(equation.invars[0], pool)]
        uses_maps = not self.map_shapes.isdisjoint(get_equation_shapes(equation))
        if name in ("jit", "scan", "remat2") and (self.contains_layer(equation) or (uses_maps and name == "jit")):
            return self.evaluate_nested(equation, operands)
        if uses_maps and is_relu(equation):
            return [self.apply_relu(operands[0])]
        return self.evaluate_other(equation, operands)

    def _hoist_max_pool(self, atom: Var | Literal, pool: Window) -> Array:
        """Move the pool in front of ReLU and bias, which are monotonic, and into the convolution."""
        producer = self.producers.get(atom) if isinstance(atom, Var) else None
        if producer is not None:
            operands = [self.get_value(operand) for operand in producer.invars]
            if is_relu(producer):
                return self.apply_relu(self._hoist_max_pool(producer.invars[0], pool))
            if adds_channel_vector(producer):
                return self.add_bias(self._hoist_max_pool(producer.invars[0], pool), operands[1])
            if window := Window.from_convolution(producer):
                return self.convolve(producer, operands, window, pool)
        return self.apply_max_pool(self.get_value(atom), pool)


def adds_channel_vector(equation: JaxprEqn) -> bool:
    """Return whether `equation` adds a vector along the last axis, as a bias does.

    Args:
        equation: Any equation.
    """
    if equation.primitive.name != "add":
        return False
    map_shape, vector_shape, result_shape = get_equation_shapes(equation)
    return map_shape == result_shape and vector_shape == (1,) * (len(map_shape) - 1) + map_shape[-1:]


def bind_equation(equation: JaxprEqn, operands: Sequence[Any], **changed_params: Any) -> list[Any]:
    """Return the results of the equation's primitive on `operands`.

    Args:
        equation: Supplies the primitive and its params.
        operands: The values to apply it to.
        **changed_params: Params that replace the equation's.
    """
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changed_params))
    return results if primitive.multiple_results else [results]


def is_relu(equation: JaxprEqn) -> bool:
    """Return whether `equation` has the operations of `jax.nn.relu`, both in its value and in its derivative.

    Args:
        equation: Any equation. Function names do not count: a user's `relu` may define another derivative.
    """
    if equation.primitive.name != "custom_jvp_call" or len(equation.invars) != 1 or len(equation.outvars) != 1:
        return False

    def apply_equation(inputs: Array) -> Array:
        return bind_equation(equation, [inputs])[0]

    def hash_trace(function: Callable[[Array], PyTree]) -> str:
        return compute_digest(jax.make_jaxpr(function)(equation.invars[0].aval))

    def hash_derivative(function: Callable[[Array], Array]) -> str:
        return hash_trace(lambda inputs: jax.jvp(function, (inputs,), (inputs,)))

    try:
        # The value comes first, so that the derivative of an unrelated function is never traced.
        if hash_trace(apply_equation) != hash_trace(jax.nn.relu):
            return False
        return hash_derivative(apply_equation) == hash_derivative(jax.nn.relu)
    except ExternalCallError:
        return False


def _has_window(equation: JaxprEqn) -> bool:
    return equation.primitive.name in ("conv_general_dilated", "reduce_window_max", "reduce_window_sum")
