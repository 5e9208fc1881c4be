"""Solves the game: for one cost, for many, or for rewards that are uncertain."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from frida_jax.core.errors import InputError
from frida_jax.games.game import MAX_MAGNITUDE, TOLERANCE, Detection, Game, Profile, get_cost_reduction, parse_numbers
from frida_jax.games.symmetric import SymmetricGame
from frida_jax.games.validation import Rewards, make_game, make_symmetric_game

_DRAW_COUNT = 400
_COST_GRID_SIZE = 1_000
_MAX_COST_REDUCTION = 4 * MAX_MAGNITUDE  # Above any cost plus any gain.
_BISECTION_TOLERANCE = 1e-7


class Remedy(NamedTuple):
    """The penalties that enforce `Solution.target`, for a detector's rates.

    Attributes:
        penalty: The minimum penalty that makes the target an equilibrium, or None if none does.
        loss: The optimality loss with that penalty. It is positive if a worse equilibrium remains.
        sufficient: The minimum penalty that also leaves no worse equilibrium, or None if none does.
    """

    penalty: float | None
    loss: float | None
    sufficient: float | None


@dataclasses.dataclass(frozen=True)
class Solution:
    """The equilibria and optima of a game: the result of `solve`.

    Attributes:
        equilibria: The Nash equilibria, with a continuum represented by its extreme points. In a symmetric game: every
            symmetric one, then one pure one for each other stable number of participants.
        worst: The equilibrium with the lowest utility. In a symmetric game, only symmetric equilibria are considered.
        optimum: The profile with the highest utility among those in which all clients have the same p.
        best: The profile with the highest utility, which is pure.
        loss: The optimality loss, `(target.utility − worst.utility) / target.utility`. It is 0 if the two are equal,
            and otherwise None if `target.utility` is not positive.
        symmetric: Whether all clients have the same cost and one common row of rewards.
        remedy: The penalties that enforce `target`, or None if the game was solved without detection.
    """

    equilibria: list[Profile]
    worst: Profile
    optimum: Profile
    best: Profile
    loss: float | None
    symmetric: bool
    remedy: Remedy | None = None

    @property
    def target(self) -> Profile:
        """The reference profile of `loss` and `remedy`: `optimum` in a symmetric game, and else `best`."""
        return self.optimum if self.symmetric else self.best

    def as_json(self) -> dict[str, Any]:
        """Return the fields as dictionaries, lists and scalars, which `json.dumps` accepts."""
        return {
            "equilibria": [profile._asdict() for profile in self.equilibria],
            "worst": self.worst._asdict(),
            "optimum": self.optimum._asdict(),
            "best": self.best._asdict(),
            "loss": self.loss,
            "symmetric": self.symmetric,
            "remedy": None if self.remedy is None else self.remedy._asdict(),
        }


class Sweep(NamedTuple):
    """The result of `sweep_costs`. Every field has an entry for each cost, and utilities are sums over the clients.

    Attributes:
        cost: The costs.
        equilibria: The p of every symmetric equilibrium, in increasing order.
        nash_p: The p of the worst symmetric equilibrium.
        nash_utility: The utility at `nash_p`.
        optimal_p: The p that maximizes the utility if all clients play it.
        optimal_utility: The utility at `optimal_p`.
        loss: The optimality loss, as in `Solution`, with NaN where it is undefined.
    """

    cost: np.ndarray
    equilibria: list[np.ndarray]
    nash_p: np.ndarray
    nash_utility: np.ndarray
    optimal_p: np.ndarray
    optimal_utility: np.ndarray
    loss: np.ndarray


def solve(rewards: Rewards, cost: ArrayLike, detection: Detection | None = None) -> Solution:
    """Find the Nash equilibria, the optima and the optimality loss of the free-rider game (Sagduyu, 2023).

    A game with one row of rewards and one cost is symmetric, and may have 1,000 clients. Any other may have 6.

    Example:
        ```python
        solution = games.solve([0.5, 0.8, 0.9], cost=0.3)
        assert solution.worst.p == [1, 1] and solution.optimum.p == [0.25, 0.25]
        ```

    Args:
        rewards: For N clients, the N + 1 rewards for 0 to N participants; or a row of those for each client; or a
            function of a client's index and the frozenset of participants. Rewards must be within ±10,000.
        cost: The cost of participating, from 0 to 10,000: one number, or one for each client. If `rewards` is a
            function, the number of costs is the number of clients.
        detection: The detector and the penalty, if free-riding is penalized. The penalty changes the equilibria, but
            is a transfer, and so is not included in utilities.

    Returns:
        The solution. It has a `remedy` if `detection` is set.

    Raises:
        InputError: If an argument has an invalid shape or is out of range, or no equilibrium of a degenerate game is
            found.
    """
    game, costs = make_game(rewards, cost)
    solution = _solve_game(game, costs, get_cost_reduction(detection))
    if detection is None:
        return solution
    remedy = _find_minimum_penalty(game, costs, np.array(solution.target.p), detection.power)
    return dataclasses.replace(solution, remedy=remedy)


def sweep_costs(rewards: ArrayLike, costs: ArrayLike, detection: Detection | None = None) -> Sweep:
    """Solve a symmetric game at many costs. This is vectorized, and much faster than a loop over `solve`.

    Args:
        rewards: The N + 1 rewards for 0 to N participants.
        costs: The costs to solve for. Each applies to all clients.
        detection: The detector and the penalty, if free-riding is penalized.

    Returns:
        The worst symmetric equilibrium, the symmetric optimum and the optimality loss at each cost.

    Raises:
        InputError: If `rewards` is not one row, `costs` is empty, or a value is out of range.
    """
    game = make_symmetric_game(rewards)
    costs = parse_numbers("cost", costs, at_least=0).ravel()
    if not len(costs):
        raise InputError("costs must have at least one value, got none")
    equilibria = game.sweep_equilibria(costs - get_cost_reduction(detection))
    utilities = game.compute_utilities(equilibria, costs)
    nash_p = np.array([p[utility.argmin()] for p, utility in zip(equilibria, utilities, strict=True)])
    nash_utility = np.array([utility.min() for utility in utilities])
    optimal_p = game.sweep_optima(costs)
    optimal_utility = np.concatenate(game.compute_utilities(list(optimal_p[:, None]), costs))
    return Sweep(
        cost=costs,
        equilibria=equilibria,
        nash_p=nash_p,
        nash_utility=nash_utility,
        optimal_p=optimal_p,
        optimal_utility=optimal_utility,
        loss=_compute_loss(nash_utility, optimal_utility),
    )


def get_cost_range(rewards: ArrayLike) -> np.ndarray:
    """Return an increasing grid of costs, from 0 to well above any gain.

    It includes the first participant's gain, since the optimality loss peaks there.

    Args:
        rewards: The N + 1 rewards for 0 to N participants.
    """
    table = make_symmetric_game(rewards).rewards
    max_cost = min(max(2.5 * np.ptp(table), TOLERANCE), MAX_MAGNITUDE)
    first_gain = table[1] - table[0]
    return np.unique(np.clip([*np.linspace(0, max_cost, _COST_GRID_SIZE), first_gain], 0, max_cost))


def worst_cost(rewards: ArrayLike) -> float:
    """Return the cost at which a symmetric game has its largest optimality loss.

    The candidates are the first participant's gain, and 1,000 costs from 0 to 2.5 times the range of the rewards.

    Args:
        rewards: The N + 1 rewards for 0 to N participants.

    Raises:
        InputError: If `rewards` is not one row, or a value is out of range.
    """
    sweep = sweep_costs(rewards, get_cost_range(rewards))
    return float(sweep.cost[np.nan_to_num(sweep.loss).argmax()])


def intervals(by_seed: ArrayLike, cost: ArrayLike, detection: Detection | None = None) -> dict[str, list[float]]:
    """Return 95% confidence intervals for the solution of a game whose rewards were measured with several seeds.

    It solves the game for 400 draws of the mean rewards from a multivariate Student's t-distribution, which preserves
    their correlation. The draws use a fixed seed.

    Args:
        by_seed: The rewards, of shape (seeds, N + 1) or (seeds, N, N + 1), as `frida_jax.measure_rewards` and
            `read_rewards` return them.
        cost: The cost of participating: one number, or one for each client.
        detection: The detector and the penalty, if free-riding is penalized.

    Returns:
        `[low, high]` for `nash_utility`, `optimal_utility` and `loss`, and in a symmetric game also for `nash_p` and
        `optimal_p`. "nash" is `Solution.worst`, and "optimal" is `Solution.target`.

    Raises:
        InputError: If there are fewer than 2 seeds, or an argument has an invalid shape or is out of range.
    """
    table = np.atleast_2d(parse_numbers("reward", by_seed))
    if len(table) < 2:
        raise InputError(f"intervals need rewards from at least 2 seeds, got {len(table)}")
    cost_reduction = get_cost_reduction(detection)
    summaries = []
    for rewards in _draw_mean_rewards(table):
        game, costs = make_game(rewards, cost)
        summaries.append(_summarize_solution(_solve_game(game, costs, cost_reduction)))
    return {
        name: np.quantile([summary[name] for summary in summaries], (0.025, 0.975)).tolist() for name in summaries[0]
    }


def _draw_mean_rewards(by_seed: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(0)
    seed_count = len(by_seed)
    normals = rng.standard_normal((_DRAW_COUNT, seed_count))
    weights = normals / np.sqrt(seed_count * rng.chisquare(seed_count - 1, (_DRAW_COUNT, 1)))
    mean = by_seed.mean(axis=0)
    draws = mean + np.tensordot(weights, by_seed - mean, 1)
    # With few seeds the tails are heavy, and an accuracy must stay in [0, 1].
    are_accuracies = by_seed.min() >= 0 and by_seed.max() <= 1
    return draws.clip(0, 1) if are_accuracies else draws.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)


def _summarize_solution(solution: Solution) -> dict[str, float]:
    probabilities = {"nash_p": solution.worst.p[0], "optimal_p": solution.target.p[0]} if solution.symmetric else {}
    return probabilities | {
        "nash_utility": solution.worst.utility,
        "optimal_utility": solution.target.utility,
        "loss": np.nan if solution.loss is None else solution.loss,
    }


def _solve_game(game: Game, costs: np.ndarray, cost_reduction: float) -> Solution:
    """Return the solution without a remedy. `cost_reduction` changes the equilibria, but not the utilities."""

    def make_profile(p: np.ndarray) -> Profile:
        utility = float(game.compute_total_reward(p) - (1 - p) @ costs)
        return Profile(p=p.round(12).tolist(), utility=round(utility, 12))

    symmetric = isinstance(game, SymmetricGame)
    equilibria = [make_profile(p) for p in game.find_equilibria(costs - cost_reduction)]
    if not equilibria:
        raise InputError("no equilibrium was found, because the game is degenerate; perturb a cost slightly")
    candidates = [profile for profile in equilibria if not symmetric or len(set(profile.p)) == 1]
    worst = min(candidates, key=lambda profile: profile.utility)
    optimum = make_profile(game.find_symmetric_optimum(costs))
    best = make_profile(game.find_global_optimum(costs))
    loss = float(_compute_loss(worst.utility, (optimum if symmetric else best).utility))
    return Solution(
        equilibria=equilibria,
        worst=worst,
        optimum=optimum,
        best=best,
        loss=None if np.isnan(loss) else loss,
        symmetric=symmetric,
    )


def _compute_loss(utility: float | np.ndarray, optimal_utility: float | np.ndarray) -> np.ndarray:
    gap = np.subtract(optimal_utility, utility)
    denominator = np.where(np.greater(optimal_utility, TOLERANCE), optimal_utility, np.nan)
    return np.where(gap > TOLERANCE, gap / denominator, 0)


def _find_minimum_penalty(game: Game, costs: np.ndarray, target_p: np.ndarray, power: float) -> Remedy:
    # `target_p` is an equilibrium for cost reductions in [low, high]: no participant may lose by participating, and no
    # free-rider may gain by it.
    deficits = costs - game.compute_gains(target_p)
    has_power = power > TOLERANCE
    low = np.max(deficits[target_p < 1], initial=0)
    high = np.min(deficits[target_p > 0], initial=_MAX_COST_REDUCTION if has_power else 0)
    if low > high + TOLERANCE:
        return Remedy(penalty=None, loss=None, sufficient=None)
    penalty = float(low / power) if low > TOLERANCE and has_power else 0.0
    loss = _solve_game(game, costs, low).loss
    if loss == 0:
        return Remedy(penalty=penalty, loss=loss, sufficient=penalty)
    high -= _BISECTION_TOLERANCE
    if high <= low or _solve_game(game, costs, high).loss != 0:
        return Remedy(penalty=penalty, loss=loss, sufficient=None)
    while high - low > _BISECTION_TOLERANCE:
        middle = (low + high) / 2
        if _solve_game(game, costs, middle).loss == 0:
            high = middle
        else:
            low = middle
    return Remedy(penalty=penalty, loss=loss, sufficient=float(high / power))
