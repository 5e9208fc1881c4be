"""Validates rewards and costs, and selects the solver for them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from frida_jax.core.errors import InputError
from frida_jax.games import general, symmetric
from frida_jax.games.game import Game, parse_numbers

type RewardFunction = Callable[[int, frozenset[int]], float]
# For 0 to N participants; or a row of those for each client; or a function of a client and the set of participants.
type Rewards = ArrayLike | RewardFunction


def make_symmetric_game(rewards: ArrayLike) -> symmetric.SymmetricGame:
    """Return the solver for rewards that are the same for all clients.

    Args:
        rewards: The N + 1 rewards for 0 to N participants.

    Raises:
        InputError: If `rewards` is invalid, or has a row for each client.
    """
    table = _parse_reward_table(rewards)
    if table.ndim != 1:
        raise InputError(
            f"a sweep over costs needs one row of rewards, got shape {table.shape}; "
            "with a row for each client, specify the cost"
        )
    return symmetric.SymmetricGame(table)


def make_game(rewards: Rewards, cost: ArrayLike) -> tuple[Game, np.ndarray]:
    """Return the solver, and each client's cost. The solver is the symmetric one if the rewards and costs allow it.

    Args:
        rewards: The rewards, in any form that `solve` takes.
        cost: One number, or one for each client.

    Raises:
        InputError: If an argument has an invalid shape or is out of range, or there are too many clients.
    """
    costs = parse_numbers("cost", cost, at_least=0).ravel()
    if callable(rewards):
        costs = _broadcast_costs(costs, len(costs))
        return general.GeneralGame(_tabulate_rewards(rewards, len(costs))), costs
    table = _parse_reward_table(rewards)
    client_count = table.shape[-1] - 1
    costs = _broadcast_costs(costs, client_count)
    if table.ndim == 1 and np.ptp(costs) == 0:
        return symmetric.SymmetricGame(table), costs
    _check_general_client_count(client_count)
    participant_counts = general.list_memberships(client_count).sum(axis=1)
    return general.GeneralGame(np.broadcast_to(table, (client_count, client_count + 1))[:, participant_counts]), costs


def _broadcast_costs(costs: np.ndarray, client_count: int) -> np.ndarray:
    if len(costs) not in (1, client_count) or not client_count:
        raise InputError(
            f"expected one cost, or one for each client, got {len(costs)} costs and {client_count} clients"
        )
    return np.broadcast_to(costs, client_count)


def _check_general_client_count(client_count: int) -> None:
    if client_count > general.MAX_CLIENTS:
        raise InputError(
            f"a game with per-client costs or rewards must have <= {general.MAX_CLIENTS} clients, got {client_count}"
        )


def _tabulate_rewards(compute_reward: RewardFunction, client_count: int) -> np.ndarray:
    """Return each client's reward for each set of participants."""
    _check_general_client_count(client_count)
    participant_sets = [frozenset(np.flatnonzero(row).tolist()) for row in general.list_memberships(client_count)]
    rows = [
        [compute_reward(client, participants) for participants in participant_sets] for client in range(client_count)
    ]
    return parse_numbers("reward", rows)


def _parse_reward_table(rewards: object) -> np.ndarray:
    table = np.atleast_1d(parse_numbers("reward", rewards))
    client_count = table.shape[-1] - 1
    if client_count < 1:
        raise InputError(f"too few rewards: expected N + 1 >= 2, for 0 to N participants, got {table.shape[-1]}")
    if client_count > symmetric.MAX_CLIENTS:
        raise InputError(f"rewards must be for <= {symmetric.MAX_CLIENTS:,} clients, got {client_count:,}")
    if table.shape[:-1] not in ((), (client_count,)):
        raise InputError(f"rewards must have shape (N + 1,) or (N, N + 1), got {table.shape}")
    return table
