"""The description of a linear layer, from which a backend chooses its formulation."""

import dataclasses
import math
from typing import Literal

import numpy as np
from jaxtyping import Int

from frida_jax.backends.windows import Shape, Window

LayerKind = Literal["dense", "convolution", "bias"]


@dataclasses.dataclass(frozen=True)
class Layer:
    """A parameter that is used exactly once, linearly, on a batch of samples.

    Attributes:
        leaf: The parameter's index in `jax.tree.leaves(params)`.
        kind: The operation that uses it.
        inputs: The shape of the layer's inputs, without the batch axis.
        outputs: The shape of its outputs, without the batch axis.
        dtype: The dtype of its outputs.
        window: The geometry of a convolution.
    """

    leaf: int
    kind: LayerKind
    inputs: Shape
    outputs: Shape
    dtype: np.dtype
    window: Window | None = None

    @property
    def position_count(self) -> int:
        """The number of positions at which the layer is applied to one sample."""
        return math.prod(self.outputs[:-1])

    @property
    def has_small_factors(self) -> bool:
        """Whether one sample's input patches and output gradients have fewer entries than the kernel."""
        row_count = self.inputs[-1] * (self.window.tap_count if self.window else 1)
        column_count = self.outputs[-1]
        return self.position_count * (row_count + column_count) < row_count * column_count

    def get_input_positions(self) -> Int[np.ndarray, "taps outputs"]:
        """Return the flat input position that each tap reads for each output position, or −1 for padding."""
        return self.window.get_input_positions() if self.window else np.arange(self.position_count)[None]
