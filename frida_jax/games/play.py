"""Fictitious play: each client best-responds to the others' past frequencies, and knows no other client's utility."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from frida_jax.core.errors import InputError
from frida_jax.games.game import TOLERANCE, Detection, compute_regrets, get_cost_reduction
from frida_jax.games.validation import Rewards, make_game

_MAX_ROUNDS = 100_000
_MAX_RELATIVE_REGRET = 0.01


class Play(NamedTuple):
    """The result of `fictitious_play`.

    Attributes:
        frequencies: Each client's frequency of free-riding after each round, of shape (rounds, clients).
        regret: The maximum that any client could have gained by deviating, over the last tenth of the rounds.
        converged: Whether, over that tenth, each client's regret was at most 1% of its largest absolute surplus in the
            whole play.
    """

    frequencies: np.ndarray
    regret: float
    converged: bool


def fictitious_play(rewards: Rewards, cost: ArrayLike, detection: Detection | None = None, rounds: int = 2_000) -> Play:
    """Simulate clients that best-respond to each other's past frequencies of free-riding (Brown, 1951).

    In round 1, every client assumes that the others free-ride with probability 1/2. An indifferent client repeats its
    last action, or free-rides in round 1. The frequencies need not converge; if they do, the limit is an equilibrium.

    Args:
        rewards: The rewards, in any form that `solve` takes.
        cost: The cost of participating: one number, or one for each client.
        detection: The detector and the penalty, if free-riding is penalized.
        rounds: The number of rounds, from 1 to 100,000.

    Returns:
        The frequencies after each round, and whether they converged.

    Raises:
        InputError: If an argument has an invalid shape or is out of range.
    """
    if not 1 <= rounds <= _MAX_ROUNDS:
        raise InputError(f"rounds of fictitious play must be from 1 to {_MAX_ROUNDS:,}, got {rounds:,}")
    game, costs = make_game(rewards, cost)
    costs = costs - get_cost_reduction(detection)
    frequencies = np.empty((rounds, game.client_count))
    regrets = np.zeros(game.client_count)
    is_free_riding = np.ones(game.client_count, bool)
    free_riding_counts = np.zeros(game.client_count)
    surplus = game.compute_gains(np.full(game.client_count, 0.5)) - costs
    max_abs_surplus = np.abs(surplus)
    for round_index in range(rounds):
        is_free_riding = np.where(np.abs(surplus) > TOLERANCE, surplus < 0, is_free_riding)
        free_riding_counts += is_free_riding
        frequencies[round_index] = free_riding_counts / (round_index + 1)
        surplus = game.compute_gains(frequencies[round_index]) - costs
        max_abs_surplus = np.maximum(max_abs_surplus, np.abs(surplus))
        if round_index >= 9 * rounds // 10:
            regrets = np.maximum(regrets, compute_regrets(surplus, frequencies[round_index]))
    converged = np.all(regrets <= _MAX_RELATIVE_REGRET * max_abs_surplus + TOLERANCE)
    return Play(frequencies=frequencies, regret=float(regrets.max()), converged=bool(converged))
