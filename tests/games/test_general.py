import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from frida_jax.games import Detection, fictitious_play, solve


def compute_utility(compute_reward, costs, p, client):
    total = 0
    for participates in itertools.product((False, True), repeat=len(p)):
        probability = math.prod(1 - p[index] if participates[index] else p[index] for index in range(len(p)))
        participants = frozenset(np.flatnonzero(participates).tolist())
        total += probability * (compute_reward(client, participants) - costs[client] * participates[client])
    return total


@given(st.integers(1, 4), st.integers(0, 10**6))
def test_generic_game_has_odd_equilibrium_count_and_no_profitable_deviation(client_count, seed):
    rng = np.random.default_rng(seed)
    table = rng.random((client_count, 2**client_count))
    costs = 0.1 * rng.random(client_count)

    def compute_reward(client, participants):
        return table[client, sum(2**index for index in participants)]

    def compute_total_utility(p):
        return sum(compute_utility(compute_reward, costs, p, client) for client in range(client_count))

    solution = solve(compute_reward, costs)
    assert len(solution.equilibria) % 2 == 1
    for p, reported_utility in solution.equilibria:
        assert reported_utility == pytest.approx(compute_total_utility(p))
        for client, deviation in itertools.product(range(client_count), (0, 1)):
            deviated = [*p[:client], deviation, *p[client + 1 :]]
            assert (
                compute_utility(compute_reward, costs, deviated, client)
                <= compute_utility(compute_reward, costs, p, client) + 1e-8
            )
    assert solution.best.utility == pytest.approx(
        max(map(compute_total_utility, itertools.product((0, 1), repeat=client_count)))
    )
    assert solution.optimum.utility + 1e-9 >= max(
        compute_total_utility([p] * client_count) for p in np.linspace(0, 1, 11)
    )


def test_per_client_costs_match_closed_form():
    # A client's gain is 0.1 + 0.2 times the other's p.
    equilibria = sorted(profile.p for profile in solve([0.5, 0.8, 0.9], [0.15, 0.25]).equilibria)
    np.testing.assert_allclose(equilibria, [[0, 1], [0.75, 0.25], [1, 0]])


def test_continuum_ends_where_another_client_is_indifferent():
    equilibria = sorted(profile.p for profile in solve([0.5, 0.8, 0.9], [0.3, 0.2]).equilibria)
    np.testing.assert_allclose(equilibria, [[0, 1], [0.5, 1], [1, 0]])


def test_general_solver_matches_symmetric_solver():
    rewards = [0.5, 0.8, 0.9, 0.93]
    general, symmetric = solve([rewards] * 3, 0.2), solve(rewards, 0.2)
    assert any(profile.p == pytest.approx(symmetric.worst.p) for profile in general.equilibria)
    assert general.optimum.p == pytest.approx(symmetric.optimum.p)


def test_remedy_for_per_client_costs():
    # At that penalty the first client is indifferent, so it may still free-ride: a utility of 1.0 instead of 1.25.
    # Up to 0.5, the second client can be the one that takes part.
    assert solve([0.5, 0.8, 0.9], [0.35, 0.5], Detection(1, 0.5)).remedy == pytest.approx((0.1, 0.2, 0.5), abs=1e-6)


def test_fictitious_play_reports_convergence_and_cycles():
    play = fictitious_play([0.5, 0.8, 0.9, 0.93], [0.05, 0.2, 0.25])
    assert play.converged and play.frequencies[-1] == pytest.approx([0, 1, 1], abs=0.01)

    def compute_jordan_reward(client, participants):
        """Jordan's game: two clients are rewarded for matching the next client, and the third for not matching."""
        same = (client in participants) == ((client + 1) % 3 in participants)
        return float(same != (client == 2))

    assert not fictitious_play(compute_jordan_reward, [0.01] * 3).converged
    assert not fictitious_play(compute_jordan_reward, [0.01, 0.01, 0.01, 200]).converged
