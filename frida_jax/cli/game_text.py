"""Formats a game's solution as text."""

from collections.abc import Iterator
from typing import Any

_MAX_LISTED_EQUILIBRIA = 12


def describe_solution(summary: dict[str, Any], is_worst_cost: bool) -> Iterator[str]:
    """Yield the lines that `frida-jax game` prints.

    Args:
        summary: What `frida-jax game --json` prints.
        is_worst_cost: Whether the cost was chosen to maximize the optimality loss.
    """
    is_symmetric, detection, play = summary["symmetric"], summary["detection"], summary["fictitious_play"]
    cost_note = ", the one with the largest loss" if is_worst_cost else ""
    yield f"{len(play['p']):,} clients, at a cost of {_format_numbers(summary['cost'])}{cost_note}."
    yield "p is the probability of free-riding."
    if detection:
        yield "A flagged client pays {penalty:g}, at a TPR of {tpr:.3g} and an FPR of {fpr:.3g}.".format_map(detection)
    yield ""
    yield from _describe_profiles(summary)
    if is_symmetric:
        comparison = "worst symmetric equilibrium against the symmetric optimum"
    else:
        comparison = "worst equilibrium against the best profile"
    yield f"\nOptimality loss: {_format_percentage(summary['loss'])}, for the {comparison}."
    if summary["intervals"]:
        yield f"95% intervals from {summary['seeds']} seeds: {_format_intervals(summary['intervals'])}."
    if play["converged"]:
        yield f"Fictitious play converges to {_format_strategy(play['p'], is_symmetric)}."
    else:
        yield f"Fictitious play does not converge: near its end, a client could still gain {play['regret']:.3g}."
    if detection:
        yield _describe_penalties(summary["remedy"], "symmetric optimum" if is_symmetric else "best profile")


def _describe_profiles(summary: dict[str, Any]) -> Iterator[str]:
    rows = [("Nash", profile) for profile in summary["equilibria"][:_MAX_LISTED_EQUILIBRIA]]
    rows += [("Symmetric optimum", summary["optimum"]), ("Best of all profiles", summary["best"])]
    strategies = [_format_strategy(profile["p"], summary["symmetric"]) for _, profile in rows]
    width = max(map(len, strategies))
    for (name, profile), strategy in zip(rows, strategies, strict=True):
        yield f"{name:<22}{strategy:<{width}}   total utility {profile['utility']:.4f}"
    omitted_count = len(summary["equilibria"]) - _MAX_LISTED_EQUILIBRIA
    if omitted_count > 0:
        yield f"--json lists {omitted_count:,} more equilibria."


def _describe_penalties(penalties: dict[str, Any], target: str) -> str:
    if penalties["penalty"] is None:
        return f"No penalty makes the {target} an equilibrium."
    sentence = f"The smallest penalty that makes the {target} an equilibrium is {penalties['penalty']:.4g}."
    if penalties["loss"] == 0:
        return sentence
    if penalties["sufficient"] is None:
        removal = "no penalty removes it"
    else:
        removal = f"a penalty above {penalties['sufficient']:.4g} leaves none"
    return f"{sentence} A worse one remains, with a loss of {_format_percentage(penalties['loss'])}; {removal}."


def _format_intervals(intervals: dict[str, Any]) -> str:
    parts = []
    for key, name in (("nash_p", "Nash p"), ("optimal_p", "optimal p")):
        if key in intervals:
            low, high = intervals[key]
            parts.append(f"{name} {low:.3f} to {high:.3f}")
    loss = " to ".join(map(_format_percentage, intervals["loss"])) if intervals["loss"] else "undefined"
    return ", ".join([*parts, f"loss {loss}"])


def _format_strategy(probabilities: list[float], is_symmetric: bool) -> str:
    if len(set(probabilities)) == 1:
        return f"p = {probabilities[0]:.4g}"
    if is_symmetric:
        return f"any {probabilities.count(0):,} of {len(probabilities):,} take part"
    return f"p = {_format_numbers(probabilities)}"


def _format_numbers(values: list[float]) -> str:
    return ", ".join(f"{value:.4g}" for value in values)


def _format_percentage(fraction: float | None) -> str:
    return "undefined" if fraction is None else f"{fraction:.2%}"
