"""The game of a few clients, each with a separate cost and a separate reward for every set of participants."""

import itertools
from typing import NamedTuple, override

import numpy as np

from frida_jax.games.game import TOLERANCE, Game, compute_regrets
from frida_jax.games.symmetric import SymmetricGame

MAX_CLIENTS = 6
_INITIAL_PROBABILITIES = (0.1, 0.5, 0.9)
_MAX_NEWTON_STEPS = 30
_DUPLICATE_TOLERANCE = 1e-6
_SINGULARITY_TOLERANCE = 1e-6


class _NewtonSystems(NamedTuple):
    """Systems of equations, one in each row: vary the `mixing` clients' p until the `indifferent` have no surplus."""

    p: np.ndarray
    mixing: np.ndarray  # Client indices.
    indifferent: np.ndarray  # As many client indices. They are the same clients, except at ties.


def list_memberships(client_count: int) -> np.ndarray:
    """Return a boolean matrix with a row for each set of participants: client i is in set s if bit i of s is 1.

    Args:
        client_count: The number of clients, and of columns.
    """
    bits = (np.arange(2**client_count)[:, None] >> np.arange(client_count)) & 1
    return bits == 1


class GeneralGame(Game):
    """Enumerates the pure equilibria, and searches each support for mixed ones with Newton's method.

    Every candidate is checked against every deviation.

    Args:
        rewards: `rewards[i, s]` is client i's reward if the set s of `list_memberships` participates.
    """

    def __init__(self, rewards: np.ndarray) -> None:
        self.rewards = rewards
        self.client_count = len(rewards)
        self._memberships = list_memberships(self.client_count)
        sets = np.arange(2**self.client_count)
        client_bits = 1 << np.arange(self.client_count)[:, None]
        with_client = sets | client_bits
        without_client = sets & ~client_bits
        self._gains = np.take_along_axis(rewards, with_client, 1) - np.take_along_axis(rewards, without_client, 1)
        # At [i, j, s], the derivative of client i's gain with respect to client j's p.
        self._gain_derivatives = self._gains[:, without_client] - self._gains[:, with_client]

    @override
    def compute_gains(self, p: np.ndarray) -> np.ndarray:
        return _compute_set_probabilities(p) @ self._gains.T

    @override
    def compute_total_reward(self, p: np.ndarray) -> float:
        return float(_compute_set_probabilities(p) @ self.rewards.sum(axis=0))

    @override
    def find_equilibria(self, costs: np.ndarray) -> list[np.ndarray]:
        pure = 1.0 - self._memberships
        mixed = [self._find_mixed_candidates(count, costs) for count in range(1, self.client_count + 1)]
        candidates = np.vstack([pure, *mixed])
        regrets = compute_regrets(self.compute_gains(candidates) - costs, candidates)
        remaining = candidates[regrets.max(axis=1) <= TOLERANCE]
        equilibria = []
        while len(remaining):
            equilibria.append(remaining[0])
            remaining = remaining[np.abs(remaining - remaining[0]).max(axis=1) > _DUPLICATE_TOLERANCE]
        return equilibria

    @override
    def find_symmetric_optimum(self, costs: np.ndarray) -> np.ndarray:
        participant_counts = self._memberships.sum(axis=1)
        mean_rewards = np.bincount(participant_counts, self.rewards.mean(axis=0)) / np.bincount(participant_counts)
        return SymmetricGame(mean_rewards).find_symmetric_optimum(costs.mean(keepdims=True))

    @override
    def find_global_optimum(self, costs: np.ndarray) -> np.ndarray:
        utilities = self.rewards.sum(axis=0) - self._memberships @ costs
        return 1.0 - self._memberships[np.argmax(utilities)]

    def _find_mixed_candidates(self, mixing_count: int, costs: np.ndarray) -> np.ndarray:
        """Return profiles in which `mixing_count` clients mix, and as many are indifferent."""
        p, mixing, indifferent = self._list_newton_systems(mixing_count, costs)
        roots = [np.empty((0, self.client_count))]
        for _ in range(_MAX_NEWTON_STEPS):
            rows = np.arange(len(p))[:, None]
            probabilities = _compute_set_probabilities(p)
            residuals = (probabilities @ self._gains.T - costs)[rows, indifferent]
            derivatives = np.tensordot(probabilities, self._gain_derivatives, (1, 2))
            jacobians = derivatives[rows[..., None], indifferent[..., None], mixing[:, None]]
            is_regular = _are_nonsingular(jacobians)
            p, mixing, indifferent = p[is_regular], mixing[is_regular], indifferent[is_regular]
            steps = np.linalg.solve(jacobians[is_regular], residuals[is_regular, :, None])[..., 0]
            p[rows[: len(p)], mixing] -= steps
            has_converged = np.abs(steps).max(axis=1) < TOLERANCE
            center_distances = np.abs(p - 0.5).max(axis=1)
            roots.append(p[has_converged & (center_distances <= 0.5)])
            is_active = ~has_converged & (center_distances < 2)
            p, mixing, indifferent = p[is_active], mixing[is_active], indifferent[is_active]
        return np.vstack(roots)

    def _list_newton_systems(self, mixing_count: int, costs: np.ndarray) -> _NewtonSystems:
        """Return a grid of starting points on each face of the unit cube whose vertices allow an equilibrium."""
        grid = list(itertools.product(_INITIAL_PROBABILITIES, repeat=mixing_count))
        profiles = [np.empty((0, self.client_count))]
        mixing = [np.empty((0, mixing_count), int)]
        indifferent = [np.empty((0, mixing_count), int)]
        # A face fixes each client's p at 0 or 1, or leaves it free (NaN).
        for face in map(np.array, itertools.product((0, 1, np.nan), repeat=self.client_count)):
            is_free = np.isnan(face)
            if is_free.sum() != mixing_count:
                continue
            is_vertex = np.all(is_free | (self._memberships == (face == 0)), axis=1)
            surplus = self._gains[:, is_vertex] - costs[:, None]
            may_participate = surplus.max(axis=1) >= -TOLERANCE
            may_free_ride = surplus.min(axis=1) <= TOLERANCE
            if not np.all((may_participate | (face == 1)) & (may_free_ride | (face == 0))):
                continue
            p = np.tile(face, (len(grid), 1))
            p[:, is_free] = grid
            for clients in itertools.combinations(np.flatnonzero(may_participate & may_free_ride), mixing_count):
                profiles.append(p)
                mixing.append(np.tile(np.flatnonzero(is_free), (len(grid), 1)))
                indifferent.append(np.tile(clients, (len(grid), 1)))
        return _NewtonSystems(np.vstack(profiles), np.vstack(mixing), np.vstack(indifferent))


def _compute_set_probabilities(p: np.ndarray) -> np.ndarray:
    """Return the probability of each set of participants, for the profiles on the last axis of `p`."""
    probabilities = np.ones((*p.shape[:-1], 1))
    for client_p in np.moveaxis(p, -1, 0)[..., None]:
        probabilities = np.concatenate([probabilities * client_p, probabilities * (1 - client_p)], axis=-1)
    return probabilities


def _are_nonsingular(matrices: np.ndarray) -> np.ndarray:
    # Relative to the product of the rows' norms, the determinant measures how far they are from linearly dependent.
    max_determinants = np.prod(np.linalg.norm(matrices, axis=2) + _SINGULARITY_TOLERANCE, axis=1)
    return np.abs(np.linalg.det(matrices)) > _SINGULARITY_TOLERANCE * max_determinants
