import jax.numpy as jnp
import pytest

from frida_jax.core.statistics import compute_masked_mean


def test_shape_annotations_are_enforced():
    assert compute_masked_mean(jnp.ones((3, 2)), jnp.ones(3, bool)).tolist() == [1, 1]
    with pytest.raises(TypeError, match=r"compute_masked_mean: present must be .*clients"):
        compute_masked_mean(jnp.ones((3, 2)), jnp.ones(1, bool))  # It would broadcast.
