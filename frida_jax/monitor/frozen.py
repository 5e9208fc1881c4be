"""Finds the parameters that no client trains, so that the detectors do not test them."""

from collections.abc import Iterable, Sequence

import numpy as np

from frida_jax.detection.evidence.assessment import get_quorum_size
from frida_jax.detection.evidence.data_signature import MAX_KERNELS
from frida_jax.monitor.config import MonitorConfig
from frida_jax.monitor.validation import GlobalModelSnapshot


def find_frozen_indices(
    config: MonitorConfig, snapshot: GlobalModelSnapshot, updates: Iterable[list[np.ndarray]]
) -> Sequence[int] | None:
    """Return the indices of the parameters that match the setting `frozen`, or else that a quorum leaves unchanged.

    Args:
        config: The monitor's arguments.
        snapshot: The round's global model.
        updates: The round's valid updates. They are read only if the result depends on them.

    Returns:
        Indices into `snapshot.parameters` in increasing order, or None if they depend on `updates` and all are zero.
    """
    if config.settings.frozen is not None:
        return snapshot.layout.match_patterns(config.settings.frozen)
    parameters = snapshot.parameters
    kernel_indices = [index for index, parameter in enumerate(parameters) if parameter.ndim > 1]
    if len(kernel_indices) <= MAX_KERNELS or config.server.learner is None:
        return ()  # Only `alignment` and `signature`, which need a learner, select among the kernels.

    change_masks = ([tensor.any() for tensor in update] for update in updates)
    is_changed = np.array([mask for mask in change_masks if any(mask)])
    client_count = len(is_changed)
    if not client_count:
        return None
    unchanged_counts = (~is_changed).sum(axis=0)
    quorum_size = min(client_count, get_quorum_size(client_count))
    # The `MAX_KERNELS` kernels that most clients change are never frozen, so that a quorum cannot disable all tests
    # by changing almost nothing.
    ranking = sorted(kernel_indices, key=lambda index: (unchanged_counts[index], -parameters[index].size))
    return sorted(index for index in ranking[MAX_KERNELS:] if unchanged_counts[index] >= quorum_size)
