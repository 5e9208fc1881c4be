import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from frida_jax.core.statistics import MovingMean, compute_student_p_value, compute_z_scores

FLOATS = st.floats(-1e4, 1e4, width=32, allow_subnormal=False)


@given(arrays("f", 7, elements=FLOATS), arrays(bool, 7))
def test_z_scores_match_scipy_over_present_clients(scores, present):
    assume(present.sum() >= 2 and scores[present].std() > 1e-3 * (1 + np.abs(scores[present]).max()))
    expected = np.abs(scipy.stats.zscore(scores[present].astype(float)))
    np.testing.assert_allclose(np.asarray(jax.jit(compute_z_scores)(scores, present))[present], expected, atol=1e-3)


@given(FLOATS, FLOATS)
def test_z_scores_of_two_clients_are_at_most_one(first, second):
    z_scores = jax.jit(compute_z_scores)(np.float32([first, second]), np.ones(2, bool))
    assert (np.asarray(z_scores) <= 1).all()


@pytest.mark.parametrize("value", [0.0, 0.1, 1e30])
def test_z_scores_of_equal_scores_are_zero(value):
    assert not np.asarray(jax.jit(compute_z_scores)(np.full(7, value, np.float32), np.ones(7, bool))).any()


@pytest.mark.parametrize(("n", "m", "shift"), [(100, 100, 0), (100, 100, 0.3), (5, 40, 1), (2, 2, 3), (100, 100, 1.5)])
def test_p_values_match_scipy(n, m, shift):
    rng = np.random.default_rng(n)
    first = 0.01 * (rng.normal(size=(20, n)) + shift)
    second = 0.01 * rng.normal(size=(20, m))
    expected = scipy.stats.ttest_ind(first, second, axis=1).pvalue
    np.testing.assert_allclose(jax.jit(compute_student_p_value)(first, second), expected, rtol=5e-3)


def test_p_values_of_constant_samples_are_zero_or_one():
    p_values = jax.jit(compute_student_p_value)(np.stack([np.zeros(5), np.ones(5)]), np.zeros((2, 5)))
    assert p_values.tolist() == [1, 0]


@given(st.lists(st.tuples(FLOATS, st.booleans()), min_size=1, max_size=8))
def test_moving_mean_covers_last_present_rounds(rounds):
    moving_mean = MovingMean.make_empty(1, 3)
    for value, present in rounds:
        moving_mean = jax.jit(MovingMean.push)(moving_mean, np.float32([value]), np.array([present]))
    window = [value for value, present in rounds if present][-3:]
    assert jax.jit(MovingMean.mean)(moving_mean).item() == pytest.approx(np.mean(window or [0]), abs=1e-2)
