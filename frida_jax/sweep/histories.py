"""Converts what a compiled program returns to what the result directory stores."""

import numpy as np
from jaxtyping import ArrayLike, PyTree

from frida_jax.data.dataset import Dataset
from frida_jax.data.partition import Partition
from frida_jax.simulation.metrics import RoundMetrics
from frida_jax.simulation.state import State
from frida_jax.store.history import RunHistory
from frida_jax.store.run_results import Split
from frida_jax.sweep.experiment import Point


def make_history(metrics: RoundMetrics, point: Point) -> RunHistory:
    """Return one run's rounds, with the detectors in the config's order. A policy's verdict is last.

    Args:
        metrics: The results of consecutive rounds, stacked on the host.
        point: The point that they were computed with.
    """
    sorted_labels = sorted(point.federation.detectors)
    order = [sorted_labels.index(label) if label in sorted_labels else -1 for label in point.record.detectors]
    round_count, client_count = metrics.present.shape

    def reorder_detectors(values: ArrayLike) -> np.ndarray:
        return np.asarray(values)[:, np.array(order, int)]

    def broadcast_to_detectors(values: ArrayLike) -> np.ndarray:
        return np.broadcast_to(np.asarray(values)[:, None], (round_count, len(order), client_count))

    return RunHistory(
        score=reorder_detectors(metrics.score),
        suspicion=reorder_detectors(metrics.suspicion),
        flagged=reorder_detectors(metrics.flagged),
        free_rider=broadcast_to_detectors(metrics.free_rider),
        valid=broadcast_to_detectors(metrics.valid),
        present=broadcast_to_detectors(metrics.present),
        evicted=broadcast_to_detectors(metrics.evicted),
        accuracy=np.asarray(metrics.accuracy),
        loss=np.asarray(metrics.loss),
        diverged=np.asarray(metrics.diverged),
        client_ids=np.asarray(metrics.client_ids) if client_count < point.federation.client_count else None,
    )


def get_detector_fields(state: State) -> dict[str, PyTree]:
    """Return the fields of a state that a checkpoint needs, to continue with that state's detectors.

    Args:
        state: The state after a partial pass.
    """
    return {"detectors": state.detectors, "slots": state.slots}


class SplitCounter:
    """Counts the labels of the clients that appear in a history, in a time that does not grow with the population.

    Args:
        dataset: The data of the runs.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._labels = np.asarray(dataset.train.labels)
        self._label_names = dataset.label_names
        self._client_names = list(dataset.client_sample_counts or ())

    def make_split(self, partition: Partition, history: RunHistory) -> Split:
        """Return the label distribution of the clients in some rounds.

        Args:
            partition: The run's partition, on the host.
            history: The rounds.
        """
        client_ids = np.unique(history.get_client_ids())
        selected = partition.replace(clients=partition.clients[client_ids], sizes=partition.sizes[client_ids])
        return Split(
            counts=selected.count_labels(self._labels, len(self._label_names)),
            client_names=[self._client_names[index] if self._client_names else index for index in client_ids.tolist()],
            label_names=self._label_names,
            client_ids=None if history.client_ids is None else client_ids,
        )
