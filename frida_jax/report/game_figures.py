"""The game's figures: against the cost, over the rounds of fictitious play, and against the number of clients."""

import io
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from frida_jax.games import Detection, Play, sweep_costs
from frida_jax.games.solution import Sweep, get_cost_range

_NASH_STYLE = {"color": "#d55e00", "label": "Nash"}
_OPTIMUM_STYLE = {"color": "#0072b2", "label": "Optimum", "linestyle": "--"}
_MAX_GAME_COUNT = 60  # In the figure against the number of clients.


def draw_game_figures(
    rewards: np.ndarray, costs: np.ndarray, detection: Detection | None, play: Play, has_nested_rewards: bool
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each figure's PNG and PDF file.

    Only a symmetric game has the figures against the cost and the number of clients.

    Args:
        rewards: The game's rewards. With one axis, they are indexed by the number of participants.
        costs: Each client's cost of participation.
        detection: The detector's rates and the penalty, if there is one.
        play: The game's fictitious play.
        has_nested_rewards: Whether the first n + 1 rewards are those of a game of n clients.
    """
    figures = {"fictitious_play": _draw_fictitious_play(play)}
    if rewards.ndim == 1 and np.ptp(costs) == 0:
        figures["cost"] = _draw_cost_sweep(sweep_costs(rewards, get_cost_range(rewards), detection), costs[0])
        if has_nested_rewards and len(rewards) > 2:
            figures["clients"] = _draw_client_sweep(rewards, costs[0], detection)
    for name, figure in figures.items():
        for file_format in ("png", "pdf"):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=file_format, dpi=150)
            yield f"{name}.{file_format}", buffer.getvalue()


def _draw_cost_sweep(sweep: Sweep, marked_cost: float) -> Figure:
    figure = _draw_nash_and_optimum(sweep.cost, sweep, x_label="Cost of taking part", utility_label="Total utility")
    equilibrium_counts = [len(equilibria) for equilibria in sweep.equilibria]
    costs = np.repeat(sweep.cost, equilibrium_counts)
    probabilities = np.concatenate(sweep.equilibria)
    is_other = probabilities != np.repeat(sweep.nash_p, equilibrium_counts)
    if is_other.any():
        strategy_axes = figure.axes[0]
        strategy_axes.plot(costs[is_other], probabilities[is_other], ".", color="0.6", ms=1.5, label="Other equilibria")
        strategy_axes.legend()
    for axes in figure.axes:
        axes.axvline(marked_cost, color="0.8", zorder=0)
    return figure


def _draw_client_sweep(rewards: np.ndarray, cost: float, detection: Detection | None) -> Figure:
    client_counts = np.unique(np.linspace(1, len(rewards) - 1, _MAX_GAME_COUNT).round().astype(int))
    sweeps = [sweep_costs(rewards[: client_count + 1], cost, detection) for client_count in client_counts]
    totals = Sweep._make(np.hstack([np.hstack(values) for values in field]) for field in zip(*sweeps, strict=True))
    per_client = totals._replace(
        nash_utility=totals.nash_utility / client_counts, optimal_utility=totals.optimal_utility / client_counts
    )
    figure = _draw_nash_and_optimum(
        client_counts, per_client, x_label=f"Clients, at a cost of {cost:.3g}", utility_label="Utility of each client"
    )
    for axes in figure.axes:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _draw_nash_and_optimum(x_values: np.ndarray, sweep: Sweep, x_label: str, utility_label: str) -> Figure:
    figure = Figure((10.5, 3.2), layout="constrained")
    strategy_axes, utility_axes, loss_axes = figure.subplots(1, 3)
    strategy_axes.plot(x_values, sweep.nash_p, **_NASH_STYLE)
    strategy_axes.plot(x_values, sweep.optimal_p, **_OPTIMUM_STYLE)
    _label_probability_axes(strategy_axes, x_label)
    utility_axes.plot(x_values, sweep.nash_utility, **_NASH_STYLE)
    utility_axes.plot(x_values, sweep.optimal_utility, **_OPTIMUM_STYLE)
    utility_axes.set(xlabel=x_label, ylabel=utility_label)
    loss_axes.plot(x_values, 100 * sweep.loss, color="0.2")
    loss_axes.set(xlabel=x_label, ylabel="Optimality loss (%)")
    return figure


def _draw_fictitious_play(play: Play) -> Figure:
    figure = Figure((5, 3.2), layout="constrained")
    axes = figure.subplots()
    round_count, client_count = play.frequencies.shape
    round_numbers = np.arange(round_count) + 1
    if np.ptp(play.frequencies, axis=1).any():
        for client in range(client_count):
            axes.plot(round_numbers, play.frequencies[:, client], label=f"Client {client}")
    else:
        axes.plot(round_numbers, play.frequencies[:, 0], label="Each client")
    axes.set(xscale="log", title="" if play.converged else "Not converged")
    _label_probability_axes(axes, "Round of fictitious play")
    return figure


def _label_probability_axes(axes: Axes, x_label: str) -> None:
    axes.set(xlabel=x_label, ylabel="Probability of free-riding", ylim=(-0.03, 1.03))
    axes.legend()
