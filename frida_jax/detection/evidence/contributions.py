"""Each client's contribution to the loss of FedAvg's aggregate on the server's samples."""

from typing import NamedTuple, override

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Float, PyTree

from frida_jax.core.keys import derive_key
from frida_jax.core.mapping import map_blocks
from frida_jax.core.statistics import MovingMean, safe_divide
from frida_jax.data.samples import Samples
from frida_jax.detection.evidence.base import Evidence
from frida_jax.detection.evidence.coalitions import (
    Utility,
    compute_leave_one_out_values,
    enumerate_shapley_values,
    sample_shapley_values,
    should_enumerate,
)
from frida_jax.detection.rules import ClientMask, Scores
from frida_jax.detection.view import ServerView

UTILITIES = ("loss", "centered_loss")
# `centered_loss` estimates the mean logits from the samples of one group.
_MIN_GROUP_SIZE = 50


class Contribution(NamedTuple):
    """Means over each client's last rounds. Both are NaN until the client has a round with finite losses.

    Attributes:
        value: The client's value, in nats per sample. It is positive if the client lowers the loss.
        standard_error: The standard error of one round's value, over the server's samples.
    """

    value: Scores
    standard_error: Scores


class _Prepared(NamedTuple):
    view: ServerView
    samples: Samples
    key: Array


class Contributions(Evidence):
    """A `Contribution` for each of `UTILITIES`, by name. All of a round's updates are in memory together.

    Attributes:
        sample_count: The maximum number of server samples. They are drawn again in each round.
        window: The number of a client's rounds that are averaged.
        pair_count: The number of pairs of permutations for Shapley values, or None for leave-one-out values.
    """

    needs = ("learner", "samples")
    sample_count: int = struct.field(pytree_node=False)
    window: int = struct.field(pytree_node=False)
    pair_count: int | None = struct.field(pytree_node=False)

    @override
    def init_memory(self, view: ServerView, clients: int) -> MovingMean:
        return MovingMean.make_empty(clients, self.window, (len(UTILITIES), len(Contribution._fields)))

    @override
    def prepare(self, view: ServerView, key: Array) -> _Prepared:
        samples = view.get_samples().draw(derive_key(key, "samples"), self.sample_count)
        return _Prepared(view, samples, derive_key(key, "permutations"))

    @override
    def measure(self, prepared: _Prepared, update: PyTree, size: Array | None) -> tuple[PyTree, Array]:
        weight = jnp.float32(1 if size is None else size)
        return jax.tree.map(lambda leaf: weight * leaf.astype(jnp.float32), update), weight

    @override
    def review(
        self, prepared: _Prepared, features: tuple[PyTree, Array], present: ClientMask
    ) -> tuple[MovingMean, dict[str, Contribution]]:
        view, samples, key = prepared
        if self.pair_count is None:
            values = compute_leave_one_out_values(_make_utility(view, samples), features)
        elif should_enumerate(len(present), self.pair_count):
            values = enumerate_shapley_values(_make_utility(view, samples), features)
        else:
            values = _sample_values_by_group(view, samples, features, self.pair_count, key)
        moments = jnp.stack([values.mean(axis=-1), values.std(axis=-1) / values.shape[-1] ** 0.5], axis=-1)
        memory = view.memory.push(moments, present & jnp.isfinite(moments).all(axis=(1, 2)))
        means = jnp.where(memory.counts[:, None, None] > 0, memory.mean(), jnp.nan)
        return memory, {
            name: Contribution(value=means[:, index, 0], standard_error=means[:, index, 1])
            for index, name in enumerate(UTILITIES)
        }


def _sample_values_by_group(
    view: ServerView, samples: Samples, terms: PyTree, pair_count: int, key: Array
) -> Float[Array, "clients utilities samples"]:
    """Divide the samples and the pairs of permutations into equal groups, and evaluate each pair on its group only.

    The mean still covers all samples and all permutations, so its error is nearly that of evaluating every combination.
    """
    max_group_count = max(1, len(samples) // _MIN_GROUP_SIZE)
    group_count = max(count for count in range(1, max_group_count + 1) if pair_count % count == 0)
    group_size = len(samples) // group_count

    def sample_group(index: Array) -> Array:
        utility = _make_utility(view, samples.take(index * group_size + jnp.arange(group_size)))
        return sample_shapley_values(utility, terms, pair_count // group_count, derive_key(key, index))

    values = map_blocks(sample_group, jnp.arange(group_count), block_size=view.get_client_block_size(group_count))
    return jnp.concatenate(values, axis=-1)


def _make_utility(view: ServerView, samples: Samples) -> Utility:
    def evaluate_coalition(sums: tuple[PyTree, Array]) -> Array:
        # An absent client's size is 0, so it is a null player. The empty coalition leaves the model unchanged.
        weighted_sum, total_weight = sums
        params = optax.tree.add_scale(view.model.params, safe_divide(1, total_weight), weighted_sum)
        return _compute_utilities(view, params, samples)

    return evaluate_coalition


def _compute_utilities(view: ServerView, params: PyTree, samples: Samples) -> Float[Array, "utilities samples"]:
    """Return each sample's negated losses, in the order of `UTILITIES`, with the global running statistics."""
    learner = view.get_learner()
    logits = learner.logits(view.model.replace(params=params), samples)
    # Label skew shifts each label's mean logit. The samples' own log prior replaces that mean.
    log_prior = jnp.log1p(jnp.bincount(samples.labels, length=logits.shape[1]))
    centered_logits = logits - logits.mean(axis=0) + log_prior
    return -jnp.stack([learner.loss(logits, samples.labels), learner.loss(centered_logits, samples.labels)])
