"""Gives each client samples whose labels are distributed unlike the data set's."""

import math
from collections.abc import Sequence

import numpy as np

_MAX_WEIGHTS_PER_BLOCK = 2**20


def split_by_dirichlet(
    shuffled_indices: np.ndarray, labels: np.ndarray, sizes: Sequence[int], alpha: float, rng: np.random.Generator
) -> np.ndarray:
    """Return disjoint samples for one client after another, each client's sorted by label.

    A client that exhausts a label takes the rest from its other labels.

    Args:
        shuffled_indices: The available samples, in random order.
        labels: The labels of the whole training set.
        sizes: Each client's sample count.
        alpha: The concentration of the Dirichlet distribution of each client's label fractions.
        rng: The source of randomness.
    """
    by_label, label_starts, label_counts = _sort_by_label(shuffled_indices, labels)
    remaining_counts = label_counts
    client_indices = []
    for size in sizes:
        counts = _draw_label_counts(size, remaining_counts, alpha, rng)
        ranges = zip(label_starts + label_counts - remaining_counts, counts, strict=True)
        client_indices.append(np.concatenate([by_label[start : start + count] for start, count in ranges]))
        remaining_counts = remaining_counts - counts
    return np.concatenate(client_indices)


def draw_skewed_samples(
    shuffled_indices: np.ndarray,
    labels: np.ndarray,
    sizes: np.ndarray,
    rng: np.random.Generator,
    *,
    alpha: float | None,
    labels_per_client: int | None,
    overlap: bool,
) -> np.ndarray:
    """Return the samples of one client after another, without a loop over the clients.

    If a label is exhausted, the last clients that ask for it get samples of the labels that are left over.

    Args:
        shuffled_indices: The available samples, in random order.
        labels: The labels of the whole training set.
        sizes: Each client's sample count.
        rng: The source of randomness.
        alpha: The concentration of the Dirichlet distribution of each client's label fractions, or None.
        labels_per_client: If `alpha` is None, the number of labels of each client (McMahan et al., 2017).
        overlap: Whether to draw with replacement.
    """
    by_label, label_starts, label_counts = _sort_by_label(shuffled_indices, labels)
    label_starts, label_counts = label_starts[label_counts > 0], label_counts[label_counts > 0]
    label_count = len(label_counts)
    if alpha is not None:
        blocks = np.array_split(sizes, math.ceil(len(sizes) * label_count / _MAX_WEIGHTS_PER_BLOCK))
        requested = np.concatenate([_draw_dirichlet_labels(block, label_count, alpha, rng) for block in blocks])
    else:
        requested = _draw_label_sets(sizes, label_count, min(labels_per_client or label_count, label_count), rng)
    if overlap:
        return by_label[label_starts[requested] + rng.integers(label_counts[requested])]
    order = np.argsort(requested, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(requested[order], requested[order])
    is_available = ranks < label_counts[requested]
    positions = label_starts[requested] + ranks
    unassigned_positions = np.delete(np.arange(len(by_label)), positions[is_available])
    positions[~is_available] = np.sort(rng.permutation(unassigned_positions)[: np.sum(~is_available)])
    return by_label[positions]


def _sort_by_label(indices: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sorted indices, where each label starts in them, and each label's count."""
    counts = np.bincount(labels[indices])
    return indices[np.argsort(labels[indices], kind="stable")], np.cumsum(counts) - counts, counts


def _draw_log_weights(shape: int | tuple[int, int], alpha: float, rng: np.random.Generator) -> np.ndarray:
    """Return Dirichlet weights as logarithms, by Gamma(α) = Gamma(α + 1) · U^(1/α): at a small α they underflow."""
    return np.log(rng.gamma(alpha + 1, size=shape)) - rng.exponential(size=shape) / alpha


def _normalize_log_weights(log_weights: np.ndarray) -> np.ndarray:
    weights = np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _draw_label_counts(size: int, max_counts: np.ndarray, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """Return label counts that sum to `size`. An exhausted label's excess is redrawn among the other labels."""
    log_weights = _draw_log_weights(len(max_counts), alpha, rng)
    counts = np.zeros_like(max_counts)
    while (missing_count := size - counts.sum()) > 0:  # Each iteration but the last exhausts a label.
        fractions = _normalize_log_weights(np.where(counts < max_counts, log_weights, -np.inf))
        counts = np.minimum(counts + rng.multinomial(missing_count, fractions), max_counts)
    return counts


def _draw_dirichlet_labels(sizes: np.ndarray, label_count: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    counts = rng.multinomial(sizes, _normalize_log_weights(_draw_log_weights((len(sizes), label_count), alpha, rng)))
    return np.tile(np.arange(label_count, dtype=np.int32), len(sizes)).repeat(counts.ravel())


def _draw_label_sets(sizes: np.ndarray, label_count: int, set_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return each sample's label. The clients' sets are cut from permutations, so all labels are used equally."""
    sets_per_permutation = label_count // set_size
    shape = math.ceil(len(sizes) / sets_per_permutation), label_count
    permutations = rng.permuted(np.broadcast_to(np.arange(label_count, dtype=np.int32), shape), axis=1)
    label_sets = permutations[:, : sets_per_permutation * set_size].reshape(-1, set_size)[: len(sizes)]
    counts = (sizes[:, None] + np.arange(set_size)) // set_size
    return label_sets.ravel().repeat(counts.ravel())
