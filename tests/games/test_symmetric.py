import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from frida_jax import InputError
from frida_jax.games import Detection, fictitious_play, intervals, solve, sweep_costs, worst_cost

REWARDS = [0.5, 0.8, 0.9]
GRID = np.linspace(0, 1, 2_001)


def compute_expectation(values, p):
    """Return E[values[K]] for K participants, by SciPy's binomial."""
    return scipy.stats.binom.pmf(np.arange(len(values)), len(values) - 1, 1 - np.array(p)[..., None]) @ values


@pytest.mark.parametrize(
    ("cost", "nash", "optimal", "loss"),
    [
        (0.1, 0, 0, 0),
        (0.2, 0.5, 0, 1 / 14),
        (0.25, 0.75, 0.125, 25 / 209),
        (0.3, 1, 0.25, 18 / 98),
        (0.45, 1, 0.625, 9 / 169),
        (0.6, 1, 1, 0),
    ],
)
def test_two_client_solution_matches_closed_form(cost, nash, optimal, loss):
    solution, sweep = solve(REWARDS, cost), sweep_costs(REWARDS, [0.7, cost])
    assert [*solution.worst.p, *solution.optimum.p, solution.loss] == pytest.approx(
        [nash, nash, optimal, optimal, loss], abs=1e-9
    )
    assert [sweep.nash_p[1], sweep.optimal_p[1], sweep.loss[1]] == pytest.approx([nash, optimal, loss], abs=1e-9)
    assert [profile.p for profile in solution.equilibria[1:]] == ([[0, 1]] if cost <= 0.3 else [])


@pytest.mark.parametrize(
    ("client_count", "cost", "loss"), [(2, 0.46, 18.7), (3, 0.46, 26.2), (20, 0.15, 12.4), (20, 0.25, 21.7)]
)
def test_saturating_reward_matches_closed_form(client_count, cost, loss):
    rewards = [0.5] + [0.96] * client_count
    assert 100 * solve(rewards, cost).loss == pytest.approx(loss, abs=0.05)
    assert worst_cost(rewards) == pytest.approx(0.46)
    assert solve(rewards, cost).best.p == [0] + [1] * (client_count - 1)


@pytest.mark.parametrize("client_counts", [[1, 2, 3, 7, 30, 200], pytest.param([1_000], marks=pytest.mark.exhaustive)])
@given(st.data(), st.sampled_from([0, 0.003, 0.3]), st.integers(0, 10**6))
def test_equilibria_are_valid_and_match_grid_search(client_counts, data, noise, seed):
    client_count = data.draw(st.sampled_from(client_counts))
    rng = np.random.default_rng(seed)
    rewards = np.sqrt(np.arange(client_count + 1) / client_count) + noise * rng.normal(size=client_count + 1)
    gains = np.diff(rewards)
    grid = np.union1d(GRID[:: 1 + client_count // 500], [1])
    cost = max(0, compute_expectation(gains, rng.random()) + 1e-6)
    solution = solve(rewards, cost)
    symmetric_p = np.array([profile.p[0] for profile in solution.equilibria if len(set(profile.p)) == 1])
    surplus = compute_expectation(gains, symmetric_p) - cost
    assert np.maximum(symmetric_p * surplus, (symmetric_p - 1) * surplus).max() < 2e-9
    grid_surplus = compute_expectation(gains, grid) - cost
    for index in np.flatnonzero(np.diff(grid_surplus > 0)):
        assert ((symmetric_p >= grid[index] - 1e-6) & (symmetric_p <= grid[index + 1] + 1e-6)).any()
    assert (0 in symmetric_p, 1 in symmetric_p) == (grid_surplus[0] >= -1e-9, grid_surplus[-1] <= 1e-9)
    stable_counts = [
        k for k in range(1, client_count) if rewards[k] - cost >= rewards[k - 1] and rewards[k] >= rewards[k + 1] - cost
    ]
    assert [profile.p.count(0) for profile in solution.equilibria[len(symmetric_p) :]] == stable_counts
    assert solution.best.utility + 1e-8 >= solution.optimum.utility
    assert solution.optimum.utility + 1e-8 >= client_count * np.max(
        compute_expectation(rewards, grid) - (1 - grid) * cost
    )


def test_continuum_endpoints_and_tangent_root_are_found():
    assert [profile.p for profile in solve([0.1, 0.3, 0.5], 0.2).equilibria] == [[0, 0], [1, 1], [0, 1]]
    # The gain is 0.4·p·(1 − p), which peaks at 0.1.
    assert sweep_costs([0.5, 0.5, 0.7, 0.7], 0.1).equilibria[0] == pytest.approx([0.5, 1], abs=1e-6)


def test_minimum_penalty_makes_optimum_an_equilibrium():
    remedy = solve(REWARDS, 0.3, Detection(0.9, 0.1)).remedy
    assert remedy == pytest.approx(((0.3 - 0.15) / 0.8, 0, 0.1875))
    penalized = solve(REWARDS, 0.3, Detection(0.9, 0.1, remedy.penalty))
    assert [*penalized.worst.p, penalized.worst.utility] == pytest.approx([0.25, 0.25, 1.225])
    assert solve(REWARDS, 0.3, Detection(0.9, 0.1, 0.9 * remedy.penalty)).loss > 0
    assert solve(REWARDS, 0.3, Detection(0.9, 0.1, 10)).worst.p == [0, 0]
    assert solve(REWARDS, 0.3, Detection(0.4, 0.4)).remedy.penalty is None
    assert solve(REWARDS, 0.05, Detection(0, 1)).remedy.penalty == 0
    assert solve([0.5, 0.5, 0.9], 0.2, Detection(1, 0)).remedy == pytest.approx((0, 0.4 / 1.4, 0.2), abs=1e-6)


@pytest.mark.parametrize("rewards", [REWARDS, [0.5, 0.8, 0.9, 0.93]])
@pytest.mark.parametrize("cost", [0.02, 0.1, 0.2, 0.25, 0.3, 0.5])
def test_fictitious_play_converges_to_equilibrium(rewards, cost):
    play = fictitious_play(rewards, cost)
    assert play.converged and play.frequencies[-1] == pytest.approx(solve(rewards, cost).worst.p, abs=2e-3)


@pytest.mark.parametrize("cost", [[0.005, 0.015], pytest.param(0.01, marks=pytest.mark.exhaustive)])
def test_intervals_match_student_t_for_linear_statistic(cost):
    by_seed = np.array(REWARDS) + 0.01 * np.random.default_rng(0).normal(size=(8, 3))
    totals = 2 * (by_seed[:, 2] - 0.01)
    expected = scipy.stats.t.interval(0.95, 7, totals.mean(), scipy.stats.sem(totals))
    assert intervals(by_seed, cost)["nash_utility"] == pytest.approx(expected, abs=0.15 * np.ptp(expected))


@pytest.mark.parametrize(
    ("rewards", "cost", "message"),
    [
        ([0.5, np.nan], 0.1, "reward must be in .*, got nan"),
        ([0.5], 0.1, "too few rewards"),
        (REWARDS, -0.1, r"cost must be in \[0, 10000\], got -0.1"),
        (REWARDS, [0.1] * 3, "3 costs and 2 clients"),
        (np.zeros(1_002), 0.1, "<= 1,000 clients, got 1,001"),
        (np.zeros(9), np.arange(8), "<= 6 clients, got 8"),
        ([REWARDS] * 3, 0.1, r"shape .*, got \(3, 3\)"),
    ],
)
def test_invalid_input_is_rejected(rewards, cost, message):
    with pytest.raises(InputError, match=message):
        solve(rewards, cost)
