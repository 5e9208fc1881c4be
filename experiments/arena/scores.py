"""A part's results as a table."""

import numpy as np
import pandas as pd

from experiments.arena.switch import UNUSUAL_CLIENTS
from frida_jax import Results
from frida_jax.monitor.findings import meets_free_rider_rule
from frida_jax.report import metrics
from frida_jax.store.history import RunHistory

_METRICS = ("f1", "fpr", "abstained", "cleared", "false_verdicts")


def compute_score_table(results: Results, scored_rounds: slice) -> pd.DataFrame:
    """Return a row for each point and detector, with means over the seeds. A run counts until it diverges."""
    records = []
    for point in results.manifest.points:
        row, *tags, split = point.title.split(" | ")
        for _, run in results.histories(point):
            if row in UNUSUAL_CLIENTS:
                run = run._replace(free_rider=np.zeros_like(run.free_rider))
            window = _select_rounds(_flag_evicted_clients(run), scored_rounds)
            values = metrics.compute_run_metrics(window) | _count_outcomes(window)
            for index, detector in enumerate(point.detectors):
                records.append(
                    {"row": row, "tag": " ".join(tags), "split": split, "detector": detector}
                    | {name: values[name][index] for name in _METRICS}
                    | {"accuracy": run.accuracy[-1], "diverged": run.diverged.any()}
                )
    return pd.DataFrame(records).groupby(["row", "tag", "split", "detector"], sort=False).mean().reset_index()


def _select_rounds(run: RunHistory, rounds: slice) -> RunHistory:
    """Return those of `rounds` that precede the run's divergence."""
    stop = np.argmax(run.diverged) if run.diverged.any() else len(run.loss)
    start, end, _ = rounds.indices(len(run.loss))
    return run.slice_rounds(start, max(start, min(stop, end)))


def _count_outcomes(run: RunHistory) -> dict[str, np.ndarray]:
    """Return by detector the fraction of forgeries that pass, and the honest clients with a free-rider verdict."""
    forged = run.free_rider & run.is_evaluated
    passed = forged & ~run.flagged & ~np.isnan(run.suspicion)
    client_ids = run.get_client_ids().ravel()

    def count_by_client(mask: np.ndarray) -> np.ndarray:
        return np.array([np.bincount(client_ids, rows.ravel()) for rows in mask.swapaxes(0, 1)])

    false_verdicts = np.vectorize(meets_free_rider_rule, otypes=[bool])(
        count_by_client(run.flagged), count_by_client(run.is_evaluated)
    )
    false_verdicts &= count_by_client(run.free_rider) == 0
    cleared = passed.sum(axis=(0, 2)) / np.where(forged.any(axis=(0, 2)), forged.sum(axis=(0, 2)), np.nan)
    return {"cleared": cleared, "false_verdicts": false_verdicts.sum(axis=1)}


def _flag_evicted_clients(run: RunHistory) -> RunHistory:
    """Return `run` with an evicted client flagged in every later round."""
    client_ids = run.get_client_ids()
    return run._replace(
        flagged=run.flagged | run.evicted,
        present=run.present | run.evicted,
        free_rider=run.free_rider
        | (run.evicted & np.isin(client_ids, client_ids[run.free_rider.any(axis=1)])[:, None]),
    )


def select_worst_split(table: pd.DataFrame) -> pd.DataFrame:
    """Return the lowest F1 and the maximum of each other metric over the splits, with a column for each detector."""
    # In the arena, a tag only says which runs a detector needs.
    index = ["row"] if table.groupby("detector")["tag"].nunique().max() == 1 else ["row", "tag"]
    reductions = dict.fromkeys(_METRICS, "max") | {"f1": "min"}
    return table.pivot_table(values=list(_METRICS), index=index, columns="detector", aggfunc=reductions, sort=False)
