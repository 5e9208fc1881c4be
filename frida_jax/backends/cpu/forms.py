"""A linear layer as one stack of matrix products, between three linear maps."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Float

from frida_jax.backends.cpu.products import compute_column_products


class MatmulForm(NamedTuple):
    """The maps that turn a layer into `kernelᵀ @ inputs`. The batch is the innermost part of the columns.

    Attributes:
        transform_inputs: Maps the layer's inputs to the right operand.
        transform_kernel: Maps the layer's kernel to the left operand.
        transform_outputs: Maps the product to the layer's outputs.
    """

    transform_inputs: Callable[[Array], Float[Array, "*stack channels columns"]]
    transform_kernel: Callable[[Array], Float[Array, "*stack channels features"]]
    transform_outputs: Callable[[Float[Array, "*stack features columns"]], Array]

    def apply(self, inputs: Array, kernel: Array) -> Array:
        """Return the layer's outputs.

        Args:
            inputs: A batch in Flax's layout.
            kernel: The kernel in Flax's layout.
        """
        products = compute_column_products(self.transform_kernel(kernel), self.transform_inputs(inputs))
        return self.transform_outputs(products)
