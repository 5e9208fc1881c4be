"""An embedding whose gradient is a matrix product. XLA's is a scatter, which takes many passes to be deterministic."""

from collections.abc import Callable

import jax
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Float, Int

from frida_jax.backends.windows import get_equation_shapes

# For a larger table, the one-hot product takes longer than the scatter.
_MAX_ROW_COUNT = 2_048


def is_small_embedding(equation: JaxprEqn) -> bool:
    """Return whether `equation` gathers whole rows of a small matrix, as `nn.Embed` does.

    Args:
        equation: Any equation.
    """
    if equation.primitive.name != "gather" or equation.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return False
    table_shape, _, result_shape = get_equation_shapes(equation)
    if len(table_shape) != 2 or table_shape[0] > _MAX_ROW_COUNT:
        return False
    row_lookup = jax.lax.GatherDimensionNumbers(
        offset_dims=(len(result_shape) - 1,), collapsed_slice_dims=(0,), start_index_map=(0,)
    )
    return equation.params["slice_sizes"] == (1, table_shape[1]) and equation.params["dimension_numbers"] == row_lookup


def gather_rows(
    gather: Callable[[Array, Array], Array], table: Float[Array, "rows width"], indices: Int[Array, "*tokens 1"]
) -> Float[Array, "*tokens width"]:
    """Return `gather(table, indices)`, with a one-hot product as the gradient of `table`.

    Args:
        gather: The model's lookup, which defines the result for indices out of bounds.
        table: The embedding matrix.
        indices: The row of each token.
    """
    row_count, width = table.shape

    def pull_back(indices: Array, gradients: Array) -> tuple[Array, None]:
        return jax.nn.one_hot(indices.ravel(), row_count, dtype=gradients.dtype).T @ gradients.reshape(-1, width), None

    function = jax.custom_vjp(gather)
    function.defvjp(lambda table, indices: (gather(table, indices), indices), pull_back)
    return function(table, indices)
