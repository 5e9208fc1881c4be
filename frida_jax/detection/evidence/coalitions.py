"""The players' values in a cooperative game. A coalition's utility is an array of any shape.

Each player has a term, a pytree of arrays, and the utility is a function of the sum of the members' terms. Coalitions
are evaluated sequentially with a running sum, so the time for each does not grow with the number of players.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from frida_jax.core import trees
from frida_jax.core.keys import to_unrolled_key

Utility = Callable[[PyTree], Array]
PlayerValues = Float[Array, "players *utility"]


def compute_leave_one_out_values(utility: Utility, terms: PyTree) -> PlayerValues:
    """Return v(all players) − v(all but one) for each player, from one evaluation more than there are players.

    Args:
        utility: The function v.
        terms: The players' terms, stacked on a leading axis.
    """

    # Subtracting a term from the total would not restore the others' sum if that term is far larger.
    def evaluate_without(earlier_sum: PyTree, index: Array) -> tuple[PyTree, Array]:
        result = utility(optax.tree.add(earlier_sum, _get_term(later_sums, index)))
        return optax.tree.add(earlier_sum, _get_term(terms, index)), result

    zeros = _make_empty_sum(terms)
    _, later_sums = jax.lax.scan(lambda total, term: (optax.tree.add(total, term), total), zeros, terms, reverse=True)
    # The last index excludes no player.
    _, utilities = jax.lax.scan(evaluate_without, zeros, jnp.arange(_count_players(terms) + 1))
    return utilities[-1] - utilities[:-1]


def should_enumerate(player_count: int, pair_count: int) -> bool:
    """Return whether `enumerate_shapley_values` evaluates no more coalitions than `sample_shapley_values`.

    Args:
        player_count: The number of players.
        pair_count: The number of pairs of permutations.
    """
    return 2**player_count <= 2 * pair_count * (player_count - 1) + 2


def sample_shapley_values(utility: Utility, terms: PyTree, pair_count: int, key: Array) -> PlayerValues:
    """Return each player's mean marginal utility over random permutations: an unbiased estimate of its Shapley value.

    Each permutation is paired with its reverse (antithetic sampling), which makes the estimate exact if players
    interact only in pairs. For any `pair_count`, the values sum to v(all) − v(none), and a null player's is 0.

    Args:
        utility: The function v.
        terms: The players' terms, stacked on a leading axis.
        pair_count: The number of pairs of permutations.
        key: The random key of the permutations.
    """
    player_count = _count_players(terms)
    ordered_ranks = jnp.tile(jnp.arange(player_count), (pair_count, 1))
    ranks = jax.random.permutation(to_unrolled_key(key), ordered_ranks, axis=1, independent=True)
    ranks = jnp.concatenate([ranks, player_count - 1 - ranks])
    orders = jnp.argsort(ranks, axis=1)

    # A prefix is the index of a permutation and a length. All permutations share the empty and the full prefix.
    prefix_ids = np.arange(len(ranks))[:, None] * (player_count + 1) + np.arange(player_count + 1)
    prefix_ids[:, [0, -1]] = 0, player_count
    distinct_ids, positions = np.unique(prefix_ids, return_inverse=True)

    zeros = _make_empty_sum(terms)

    def evaluate_prefix(total: PyTree, prefix_id: Array) -> tuple[PyTree, Array]:
        permutation_index, length = jnp.divmod(prefix_id, player_count + 1)
        term = _get_term(terms, orders[permutation_index, length - 1])
        total = optax.tree.add(trees.select(length > 1, total, zeros), trees.select(length > 0, term, zeros))
        return total, utility(total)

    # In the order of the ids, a prefix of several players follows the one that is shorter by one.
    _, utilities = jax.lax.scan(evaluate_prefix, zeros, jnp.asarray(distinct_ids))
    marginals = jnp.diff(utilities[positions], axis=1)
    return marginals[jnp.arange(len(ranks))[:, None], ranks].mean(axis=0)


def enumerate_shapley_values(utility: Utility, terms: PyTree) -> PlayerValues:
    """Return the exact Shapley values, from one evaluation for each subset of the players.

    Args:
        utility: The function v.
        terms: The players' terms, stacked on a leading axis.
    """
    player_count = _count_players(terms)
    # Bit i of a coalition's id is set if it contains player i.
    coalition_ids, player_bits = np.arange(2**player_count), 1 << np.arange(player_count)
    masks = coalition_ids[:, None] & player_bits > 0
    utilities = jax.lax.map(
        lambda mask: utility(jax.tree.map(lambda leaf: jnp.tensordot(mask, leaf, 1), terms)), jnp.asarray(masks)
    )
    weights_by_size = np.array([1 / (player_count * math.comb(player_count - 1, size)) for size in range(player_count)])
    ids_without_player = np.stack([coalition_ids[~is_member] for is_member in masks.T])
    marginals = utilities[ids_without_player + player_bits[:, None]] - utilities[ids_without_player]
    return jnp.einsum("pc,pc...->p...", weights_by_size[np.bitwise_count(ids_without_player)], marginals)


def _count_players(terms: PyTree) -> int:
    return len(jax.tree.leaves(terms)[0])


def _get_term(terms: PyTree, index: Array) -> PyTree:
    """Return one player's term. An index past the end gives the last."""
    return jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, index, keepdims=False), terms)


def _make_empty_sum(terms: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), terms)
