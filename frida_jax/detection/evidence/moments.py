"""The second moments of each layer's inputs and output gradients on some samples, and their principal directions."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from frida_jax.backends.backend import Backend
from frida_jax.client.trainer import Learner
from frida_jax.core import linalg
from frida_jax.core.keys import to_unrolled_key
from frida_jax.core.mapping import map_and_sum, map_blocks
from frida_jax.core.statistics import safe_divide
from frida_jax.data.samples import Samples
from frida_jax.detection.evidence.gradients import compute_gradient_factors
from frida_jax.detection.evidence.kernel_blocks import KernelBlocks, pad_and_stack, sample_stratified
from frida_jax.detection.evidence.statistics import Directions
from frida_jax.models.protocol import Model

# Of the positions at which a convolution is applied to each sample, this many are read.
_POSITION_COUNT = 8
# Each batch draws its own positions, so these sizes must not depend on the backend.
_SMALL_MODEL_BATCH_SIZE = 32
_LARGE_MODEL_BATCH_SIZE = 128
_ITERATION_COUNT = 4


class Moments(NamedTuple):
    """The second moments of one kernel block's gradient factors, each scaled to a trace of 1.

    Attributes:
        inputs: Of the layer's inputs.
        outputs: Of its output gradients.
    """

    inputs: Float[Array, "inputs inputs"]
    outputs: Float[Array, "outputs outputs"]


def compute_moments(
    kernel_blocks: KernelBlocks, learner: Learner, model: Model, samples: Samples, key: Array
) -> dict[int, Moments]:
    """Return the moments by block index. A shared or recurrent kernel, or an embedding, has none.

    Args:
        kernel_blocks: The kernels, and their rows and columns.
        learner: The network and its loss.
        model: The model at which to differentiate.
        samples: The samples to average over.
        key: Selects the positions of each convolution.
    """
    network = learner.network
    layers = [layer for layer in network.list_layers() if layer.leaf in kernel_blocks.leaves and layer.kind != "bias"]

    def compute_batch_moments(sample_indices: Array, draws: Array) -> tuple[None, dict[int, Moments]]:
        layer_factors = compute_gradient_factors(learner, model, samples.take(sample_indices), layers)
        moments = {}
        for layer, factors in zip(layers, layer_factors, strict=True):
            index = kernel_blocks.leaves.index(layer.leaf)
            positions = sample_stratified(draws, layer.position_count)
            rows, columns = kernel_blocks.inputs[index], kernel_blocks.outputs[index]
            inputs, outputs = factors.compute_moments(rows, columns, positions)
            moments[index] = Moments(inputs, outputs)
        return None, moments

    batch_size = min(_SMALL_MODEL_BATCH_SIZE if network.is_small else _LARGE_MODEL_BATCH_SIZE, len(samples))
    batch_count = math.ceil(len(samples) / batch_size)
    batches = jnp.arange(batch_count * batch_size).reshape(-1, batch_size) % len(samples)
    draws = jax.random.uniform(to_unrolled_key(key), (batch_count, _POSITION_COUNT))
    _, sums = map_and_sum(compute_batch_moments, batches, draws, block_size=learner.backend.get_block_size(batch_count))
    return jax.tree.map(lambda matrix: safe_divide(matrix, jnp.trace(matrix)), sums)


def find_top_directions(moments: PyTree[Moments], count: int, backend: Backend) -> PyTree[Directions]:
    """Approximate the top eigenvectors by subspace iteration, which is far cheaper than computing all of them.

    The tests in `statistics` are valid for any directions, so they need not be exact.

    Args:
        moments: Any pytree of `Moments`.
        count: The number of directions for each matrix.
        backend: Decides how many matrices go under one `vmap`.
    """
    matrices, structure = jax.tree.flatten(moments)
    if not matrices:
        return moments
    # The matrix of zeros pads all others to at least `count` rows.
    padded = pad_and_stack([jnp.zeros((count, count)), *matrices])[1:]
    initial_basis = jnp.asarray(np.random.default_rng(0).standard_normal((padded.shape[1], count), np.float32))

    def find_basis(matrix: Array) -> Array:
        return jax.lax.fori_loop(
            0, _ITERATION_COUNT, lambda _, basis: linalg.orthonormalize(matrix @ basis), initial_basis
        )

    bases = map_blocks(find_basis, padded, block_size=backend.get_block_size(len(padded)))
    unpadded = jax.tree.unflatten(structure, [bases[index, : len(matrix)] for index, matrix in enumerate(matrices)])
    return jax.tree.map(Directions._make, unpadded, is_leaf=lambda node: isinstance(node, Moments))
