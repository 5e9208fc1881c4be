"""Extracts a game's rewards and detection rates from simulation results."""

import numpy as np

from frida_jax.core.errors import InputError, make_unknown_name_error
from frida_jax.report.results import Results


def extract_rewards(results: Results) -> dict[int, np.ndarray]:
    """Return, by seed, the final accuracy with 0 to N participating clients.

    Args:
        results: A finished sweep of `attack.count` from 0 to N.

    Raises:
        InputError: If a run diverged.
    """
    runs = results.per_seed.drop_duplicates(["attack.count", "seed"])
    if diverged_count := runs["diverged"].sum():
        raise InputError(
            f"{diverged_count} runs in {results.folder.path} diverged, so they have no reward. "
            "Lower train.learning_rate."
        )
    table = runs.pivot(index="seed", columns="attack.count", values="accuracy").sort_index(axis=1, ascending=False)
    return {seed: row.to_numpy() for seed, row in table.iterrows()}


def extract_rates(results: Results, detector: str | None) -> tuple[float, float]:
    """Return a detector's true and false positive rates, each a mean over the counted runs in which it is defined.

    Args:
        results: Results of any sweep.
        detector: The detector's label. None selects the only detector, or "combined" if there are several.

    Raises:
        InputError: If there is no such detector, or a rate is undefined in every run.
    """
    labels = results.manifest.list_detector_labels()
    if detector is None and len(labels) == 1:
        (detector,) = labels
    detector = detector or "combined"
    if detector not in labels:
        raise make_unknown_name_error(f"detector in {results.folder.path}:", detector, labels)
    tpr, fpr = results.counted.loc[results.counted["detector"] == detector, ["recall", "fpr"]].mean()
    if np.isnan([tpr, fpr]).any():
        raise InputError(
            f"{results.folder.path} has no rates for {detector}: "
            "expected runs with honest clients, and runs with free-riders that forge updates"
        )
    return tpr, fpr
