"""The game in which the reward depends on the number of participants, and all clients have the same cost."""

import functools
import math
from typing import override

import numpy as np
from numpy.polynomial import Chebyshev
from scipy.optimize.elementwise import find_root
from scipy.special import gammaln, xlog1py, xlogy

from frida_jax.games.game import TOLERANCE, Game

MAX_CLIENTS = 1_000
# A tie over a wider interval of p is a continuum. A narrower interval is one root, widened by the tolerance.
_MIN_CONTINUUM_WIDTH = 1e-3


class SymmetricGame(Game):
    """Finds the symmetric equilibria as roots of a polynomial in the common p, and the pure ones by enumeration.

    `compute_gains` takes only a symmetric profile, and `compute_total_reward` a symmetric or a pure one.
    `find_equilibria` returns the symmetric equilibria, then one pure one for each other stable number of participants.

    Args:
        rewards: The N + 1 rewards for 0 to N participants.
    """

    def __init__(self, rewards: np.ndarray) -> None:
        self.rewards = rewards
        self.client_count = len(rewards) - 1
        self._expected_gain = _fit_binomial_expectation(np.diff(rewards))
        self._expected_reward = _fit_binomial_expectation(rewards)

    @override
    def compute_gains(self, p: np.ndarray) -> np.ndarray:
        return np.full(self.client_count, self._expected_gain(p[0]))

    @override
    def compute_total_reward(self, p: np.ndarray) -> float:
        is_pure = np.isin(p, (0, 1)).all()
        return self.client_count * (self.rewards[np.sum(p == 0)] if is_pure else self._expected_reward(p[0]))

    @override
    def find_equilibria(self, costs: np.ndarray) -> list[np.ndarray]:
        surplus = np.diff(self.rewards) - costs[0]
        stable_counts = 1 + np.flatnonzero((surplus[:-1] >= -TOLERANCE) & (surplus[1:] <= TOLERANCE))
        symmetric = [np.full(self.client_count, p) for p in self.sweep_equilibria(costs[:1])[0]]
        return symmetric + [self._make_pure_profile(count) for count in stable_counts]

    @override
    def find_symmetric_optimum(self, costs: np.ndarray) -> np.ndarray:
        return np.full(self.client_count, self.sweep_optima(costs[:1])[0])

    @override
    def find_global_optimum(self, costs: np.ndarray) -> np.ndarray:
        utilities = self.client_count * self.rewards - costs[0] * np.arange(self.client_count + 1)
        return self._make_pure_profile(np.argmax(utilities))

    def sweep_equilibria(self, costs: np.ndarray) -> list[np.ndarray]:
        """Return, for each cost, the p of every symmetric equilibrium. A continuum is represented by its endpoints.

        Args:
            costs: The costs to solve for. Each applies to all clients.
        """
        first_gain, last_gain = np.diff(self.rewards)[[0, -1]]
        equilibria = []
        for cost, points in zip(costs, self._find_indifference_points(costs), strict=True):
            if last_gain > cost:
                points.append(0.0)
            if first_gain < cost:
                points.append(1.0)
            equilibria.append(np.unique(points))
        return equilibria

    def sweep_optima(self, costs: np.ndarray) -> np.ndarray:
        """Return, for each cost, the p that maximizes the total utility if all clients play it.

        Args:
            costs: The costs to solve for. Each applies to all clients.
        """
        # The total utility is stationary where the gain equals cost / N.
        candidates = [np.array([0, *roots, 1]) for roots in self._find_crossings(costs / self.client_count)]
        utilities = self.compute_utilities(candidates, costs)
        return np.array([p[utility.argmax()] for p, utility in zip(candidates, utilities, strict=True)])

    def compute_utilities(self, candidates: list[np.ndarray], costs: np.ndarray) -> list[np.ndarray]:
        """Return the total utility of symmetric profiles, in the shapes of `candidates`.

        Args:
            candidates: For each cost, a vector of values of the common p.
            costs: The costs. Each applies to all clients.
        """
        counts = [len(p) for p in candidates]
        p = np.concatenate(candidates)
        utilities = self.client_count * (self._expected_reward(p) - (1 - p) * costs.repeat(counts))
        return np.split(utilities, np.cumsum(counts)[:-1])

    def _find_indifference_points(self, costs: np.ndarray) -> list[list[float]]:
        """Return, for each cost, representatives of the intervals of p where the gain is within `TOLERANCE` of it."""
        _, knot_gains = self._knots
        lower = costs - TOLERANCE
        upper = costs + TOLERANCE
        is_tied_at_zero = (knot_gains[0] > lower) & (knot_gains[0] <= upper)
        crossings = zip(self._find_crossings(lower), self._find_crossings(upper), strict=True)
        points_by_cost = []
        for starts_tied, roots in zip(is_tied_at_zero, crossings, strict=True):
            # Edges alternately open and close an interval. The final 1 closes one that is still open.
            edges = [*np.sort(np.concatenate(roots)), 1.0]
            if starts_tied:
                edges.insert(0, 0.0)
            tied_intervals = zip(edges[::2], edges[1::2], strict=False)
            points_by_cost.append([p for low, high in tied_intervals for p in _select_representatives(low, high)])
        return points_by_cost

    def _find_crossings(self, levels: np.ndarray) -> list[np.ndarray]:
        """Return, for each level, the values of p at which the gain crosses it."""
        knots, knot_gains = self._knots
        level_indices, knot_indices = np.nonzero(np.diff(knot_gains > levels[:, None], axis=1))
        roots = find_root(
            lambda p, level: self._expected_gain(p) - level,
            (knots[knot_indices], knots[knot_indices + 1]),
            args=(levels[level_indices],),
            tolerances={"xatol": 1e-15},
        ).x
        return np.split(roots, np.searchsorted(level_indices, np.arange(1, len(levels))))

    @functools.cached_property
    def _knots(self) -> tuple[np.ndarray, np.ndarray]:
        """Points between which the gain is monotonic, and its values there. A redundant point is harmless."""
        derivative = self._expected_gain.deriv()
        stationary_points = derivative.trim(1e-14 * np.abs(derivative.coef).max()).roots().real
        knots = np.unique([0, *np.clip(stationary_points, 0, 1), 1])
        return knots, self._expected_gain(knots)

    def _make_pure_profile(self, participant_count: np.integer) -> np.ndarray:
        return (np.arange(self.client_count) >= participant_count).astype(float)


def _fit_binomial_expectation(values: np.ndarray) -> Chebyshev:
    """Return E[values[K]] as a polynomial in p, for K ~ Binomial(n, 1 − p).

    Its Chebyshev coefficients decay like exp(−k²/2n), so a degree of 10√n is exact to rounding error.
    """
    n = len(values) - 1
    k = np.arange(len(values))
    log_binomials = gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)

    def compute_expectation(p: np.ndarray) -> np.ndarray:
        probabilities = np.exp(log_binomials + xlog1py(k, -p[:, None]) + xlogy(n - k, p[:, None]))
        return probabilities @ values / probabilities.sum(axis=1)

    return Chebyshev.interpolate(compute_expectation, min(n, math.ceil(10 * math.sqrt(n))), domain=[0, 1])


def _select_representatives(low: float, high: float) -> list[float]:
    """Return the endpoints of a continuum, or the one root in a narrow interval."""
    if high - low > _MIN_CONTINUUM_WIDTH:
        return [low, high]
    if low == 0:
        return [0.0]
    if high == 1:
        return [1.0]
    return [(low + high) / 2]
