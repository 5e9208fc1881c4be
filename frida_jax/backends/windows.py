"""The geometry of a sliding window, shared by convolution and pooling."""

import dataclasses
import math
from typing import Self

import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Float, Int

Shape = tuple[int, ...]
Maps = Float[Array, "batch ... _channels"]  # A layer may change the spatial axes and the channels.
Kernel = Float[Array, "*size channels features"]


@dataclasses.dataclass(frozen=True)
class Window:
    """A window that slides over the spatial axes of a channels-last array. Each field has one entry per axis.

    A tap is one entry of the window.

    Attributes:
        input_shape: The number of input positions.
        output_shape: The number of output positions, which implies the trailing padding.
        size: The number of taps.
        strides: The distance between two positions of the window.
        leading_padding: The padding before the first input. A negative value crops.
        dilation: The distance between two taps.
        input_dilation: The distance between two inputs, as in a transposed convolution.
    """

    input_shape: Shape
    output_shape: Shape
    size: Shape
    strides: Shape
    leading_padding: Shape
    dilation: Shape
    input_dilation: Shape

    @classmethod
    def from_convolution(cls, equation: JaxprEqn) -> Self | None:
        """Return the window of a convolution in Flax's layout, or None for any other equation.

        Args:
            equation: Any equation.
        """
        if equation.primitive.name != "conv_general_dilated":
            return None
        input_shape, kernel_shape, output_shape = get_equation_shapes(equation)
        params = equation.params
        last_axis = len(input_shape) - 1
        map_axes = (0, last_axis, *range(1, last_axis))
        kernel_axes = (last_axis, last_axis - 1, *range(last_axis - 1))
        if tuple(params["dimension_numbers"]) != (map_axes, kernel_axes, map_axes) or params["batch_group_count"] != 1:
            return None
        return cls(
            input_shape=input_shape[1:-1],
            output_shape=output_shape[1:-1],
            size=kernel_shape[:-2],
            strides=params["window_strides"],
            leading_padding=tuple(low for low, _ in params["padding"]),
            dilation=params["rhs_dilation"],
            input_dilation=params["lhs_dilation"],
        )

    @classmethod
    def from_pooling(cls, equation: JaxprEqn) -> Self | None:
        """Return the window of a max or sum pool over the spatial axes only, or None for any other equation.

        Args:
            equation: Any equation.
        """
        if equation.primitive.name not in ("reduce_window_max", "reduce_window_sum"):
            return None
        input_shape, output_shape = get_equation_shapes(equation)
        params = equation.params
        if len(input_shape) < 3:
            return None
        for axis in (0, -1):
            factors = {params[name][axis] for name in ("window_dimensions", "window_strides", "base_dilation")}
            if factors != {1} or any(params["padding"][axis]):
                return None
        return cls(
            input_shape=input_shape[1:-1],
            output_shape=output_shape[1:-1],
            size=tuple(params["window_dimensions"][1:-1]),
            strides=tuple(params["window_strides"][1:-1]),
            leading_padding=tuple(low for low, _ in params["padding"][1:-1]),
            dilation=tuple(params["window_dilation"][1:-1]),
            input_dilation=tuple(params["base_dilation"][1:-1]),
        )

    @property
    def tap_count(self) -> int:
        """The number of entries in the window."""
        return math.prod(self.size)

    @property
    def is_undilated(self) -> bool:
        """Whether neither the taps nor the inputs have gaps."""
        return {*self.dilation, *self.input_dilation} == {1}

    @property
    def is_dense(self) -> bool:
        """Whether the window is undilated and has a stride of 1."""
        return self.is_undilated and set(self.strides) == {1}

    @property
    def is_tiling(self) -> bool:
        """Whether the window's positions are adjacent and disjoint, and read no padding."""
        is_adjacent = self.is_undilated and self.size == self.strides
        return is_adjacent and not any(self.leading_padding) and bool(self.get_input_positions().min() >= 0)

    def get_input_positions(self) -> Int[np.ndarray, "taps outputs"]:
        """Return the flat input position that each tap reads for each output position, or −1 for padding."""
        positions: np.ndarray = np.zeros((1, 1), np.int32)
        for axis, length in enumerate(self.input_shape):
            tap_offsets = np.arange(self.size[axis]) * self.dilation[axis]
            window_starts = np.arange(self.output_shape[axis]) * self.strides[axis] - self.leading_padding[axis]
            dilated_indices = tap_offsets[:, None] + window_starts
            indices, remainders = np.divmod(dilated_indices[None, :, None, :], self.input_dilation[axis])
            outer_positions = positions[:, None, :, None]
            is_inside = (outer_positions >= 0) & (indices >= 0) & (indices < length) & (remainders == 0)
            tap_count = len(positions) * self.size[axis]
            positions = np.where(is_inside, outer_positions * length + indices, -1).reshape(tap_count, -1)
        return positions

    def get_used_input_shape(self) -> Shape:
        """Return `input_shape` without the trailing positions that the window never reads."""
        used_lengths = []
        for axis, length in enumerate(self.input_shape):
            last_start = (self.output_shape[axis] - 1) * self.strides[axis] - self.leading_padding[axis]
            end = last_start + (self.size[axis] - 1) * self.dilation[axis] + 1
            used_lengths.append(min(length, max(1, end)))
        return tuple(used_lengths)


def get_equation_shapes(equation: JaxprEqn) -> list[Shape]:
    """Return the shapes of an equation's operands, then of its results.

    Args:
        equation: Any equation. A value that is not an array has the shape ().
    """
    return [getattr(variable.aval, "shape", ()) for variable in (*equation.invars, *equation.outvars)]
