import jax
import numpy as np
import pytest

from frida_jax.core.mapping import map_and_sum


@pytest.mark.parametrize("block_size", [1, 2, 3, 5, 9])
def test_map_and_sum_covers_each_item_once(block_size):
    rows = np.arange(10.0).reshape(5, 2)

    @jax.jit
    def map_rows(rows, factors):
        return map_and_sum(lambda row, factor: (row * factor, row**2), rows, factors, block_size=block_size)

    outputs, total = map_rows(rows, np.arange(5))
    np.testing.assert_array_equal(outputs, rows * np.arange(5)[:, None])
    np.testing.assert_array_equal(total, (rows**2).sum(axis=0))
