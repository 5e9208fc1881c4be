import jax
import jax.numpy as jnp
import numpy as np
import pytest

from frida_jax.backends.cpu import convolution
from frida_jax.backends.cpu.patches import count_padding_outputs
from frida_jax.backends.cpu.products import compute_column_products, compute_row_products, multiply_matrices
from frida_jax.backends.cpu.winograd import choose_tile_size
from frida_jax.backends.windows import Window
from tests.fixtures import assert_close


def draw_normal_arrays(*shapes):
    return [np.random.default_rng(seed).standard_normal(shape, np.float32) for seed, shape in enumerate(shapes)]


def apply_with_gradients(function, *operands):
    def apply_function(*operands):
        result, pull_back = jax.vjp(function, *operands)
        return result, pull_back(jnp.cos(jnp.arange(result.size)).reshape(result.shape))

    return jax.jit(apply_function)(*operands)


def make_window(input_shape, size, padding):
    ones = (1,) * len(size)
    return Window(
        input_shape=input_shape,
        output_shape=tuple((np.add(input_shape, 2 * padding + 1) - size).tolist()),
        size=size,
        strides=ones,
        leading_padding=(padding,) * len(size),
        dilation=ones,
        input_dilation=ones,
    )


@pytest.mark.parametrize(("row_count", "inner_count", "column_count"), [(2, 30, 40), (40, 30, 2), (30, 2, 40)])
@pytest.mark.parametrize(
    ("function", "left", "right"),
    [(multiply_matrices, "ri", "ic"), (compute_column_products, "ir", "ic"), (compute_row_products, "ri", "ci")],
)
def test_products_match_einsum_in_either_operand_order(function, left, right, row_count, inner_count, column_count):
    sizes = {"r": row_count, "i": inner_count, "c": column_count}
    operands = draw_normal_arrays(*((3, *map(sizes.get, axes)) for axes in (left, right)))
    expected = apply_with_gradients(lambda *pair: jnp.einsum(f"s{left},s{right}->src", *pair), *operands)
    assert_close(apply_with_gradients(function, *operands), expected, 1e-5)


@pytest.mark.parametrize(
    ("input_shape", "size", "padding", "tile"),
    [
        ((7, 7), (3, 3), 2, (3, 3)),
        ((9, 6), (3, 3), 1, (4, 4)),
        ((8, 7), (5, 2), 0, (2, 4)),
        ((11,), (3,), 1, (4,)),
        ((4, 3, 5), (3, 1, 3), 1, (2, 1, 3)),
        ((32, 32), (3, 3), 1, (4, 4)),
        ((32, 32), (3, 3), 1, None),
    ],
)
def test_winograd_tiles_match_xla_convolution(input_shape, size, padding, tile, monkeypatch):
    monkeypatch.setattr(convolution, "choose_tile_size", lambda *_: tile)
    operands = draw_normal_arrays((16, *input_shape, 3), (*size, 3, 5))
    axes = "DHW"[-len(size) :]

    def convolve_with_xla(inputs, kernel):
        return jax.lax.conv_general_dilated(
            inputs,
            kernel,
            window_strides=[1] * len(size),
            padding=[(padding, padding)] * len(size),
            dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        )

    def convolve_with_tiles(inputs, kernel):
        return convolution.convolve(inputs, kernel, make_window(input_shape, size, padding))

    expected = apply_with_gradients(convolve_with_xla, *operands)
    assert_close(apply_with_gradients(convolve_with_tiles, *operands), expected, 2e-5)


def test_winograd_is_chosen_for_many_channels_and_small_kernels():
    window = make_window((32, 32), (3, 3), 1)
    assert choose_tile_size(window, 32, 64, 64) == (4, 4)
    assert choose_tile_size(window, 32, 3, 64) is None
    assert choose_tile_size(make_window((32, 32), (7, 7), 3), 32, 64, 64) is None


def test_padding_output_is_added_only_for_aliasing_row_lengths():
    assert count_padding_outputs(make_window((32, 32), (3, 3), 1), 16) == 1
    assert count_padding_outputs(make_window((30, 30), (3, 3), 1), 16) == 0
