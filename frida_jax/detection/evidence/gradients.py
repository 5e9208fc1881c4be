"""Per-sample gradients, stored as factors wherever those are smaller than the gradients themselves.

A linear layer's gradient for one sample is `inputsᵀ · gradients`, summed over the positions at which the layer is
applied. Its norm and its products product with an update follow from the two factors.
"""

import functools
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Float, PyTree

from frida_jax.backends.backend import DenseGradients, GradientFactors, ParameterGradients
from frida_jax.backends.layer import Layer
from frida_jax.client.trainer import Learner
from frida_jax.core.statistics import safe_divide
from frida_jax.data.samples import Samples
from frida_jax.models.protocol import Model


class SampleGradients(struct.PyTreeNode):
    """The gradient of each sample's loss, with dropout off.

    Attributes:
        parts: The gradients of each leaf of the parameters, dense or factored.
        norms: The norm of each sample's whole gradient.
    """

    parts: list[ParameterGradients]
    norms: Float[Array, " samples"]

    @classmethod
    @functools.partial(jax.jit, static_argnums=0)
    def from_samples(cls, learner: Learner, model: Model, samples: Samples) -> Self:
        """Return the gradients, in whichever form is smaller for each leaf.

        Args:
            learner: The network and its loss.
            model: The model at which to differentiate.
            samples: The samples, all of which are evaluated at once.
        """
        layer_factors = compute_gradient_factors(learner, model, samples, learner.network.list_layers())
        parts = {part.layer.leaf: part.compress() for part in layer_factors}
        unfactored_leaves = [leaf for leaf in range(len(jax.tree.leaves(model.params))) if leaf not in parts]
        if unfactored_leaves:
            parts |= _compute_dense_gradients(learner, model, samples, unfactored_leaves)
        ordered = [parts[leaf] for leaf in sorted(parts)]
        return cls(ordered, jnp.sqrt(sum(part.compute_squared_norms() for part in ordered)))

    def compute_cosines(self, update: PyTree) -> Float[Array, " samples"]:
        """Return each gradient's cosine with the update, or 0 where either is zero.

        Args:
            update: One client's change of the parameters.
        """
        pairs = zip(self.parts, jax.tree.leaves(update), strict=True)
        products = sum(part.compute_inner_products(leaf) for part, leaf in pairs)
        return safe_divide(products, self.norms * optax.tree.norm(update))


def compute_gradient_factors(
    learner: Learner, model: Model, samples: Samples, layers: Sequence[Layer]
) -> list[GradientFactors]:
    """Return the inputs and output gradients of each of `layers`, for each sample.

    In evaluation no sample affects another, so one pass over the batch gives what `vmap(grad)` would.

    Args:
        learner: The network and its loss.
        model: The model at which to differentiate.
        samples: The samples, all of which are evaluated at once.
        layers: Some of the network's layers.
    """
    backend = learner.backend

    def compute_total_loss(perturbations: dict[int, Array]) -> tuple[Array, dict[int, Array]]:
        layer_inputs = {}

        def perturb_outputs(leaf: int, inputs: Array, outputs: Array) -> Array:
            layer_inputs[leaf] = inputs
            return backend.swap_layout(backend.swap_layout(outputs) + perturbations[leaf])

        overrides = {layer: functools.partial(perturb_outputs, layer.leaf) for layer in layers}
        logits, _ = learner.network.apply(model, samples.inputs, overrides=overrides)
        return learner.loss(logits, samples.labels).sum(), layer_inputs

    # The gradient with respect to zeros that are added to a layer's outputs is the gradient of those outputs.
    perturbations = {
        layer.leaf: backend.swap_layout(jnp.zeros((len(samples), *layer.outputs), layer.dtype)) for layer in layers
    }
    gradients, layer_inputs = jax.grad(compute_total_loss, has_aux=True)(perturbations)
    inputs = {layer.leaf: backend.swap_layout(layer_inputs[layer.leaf]) for layer in layers}
    return [
        backend.make_gradient_factors(
            layer, inputs[layer.leaf].astype(jnp.float32), gradients[layer.leaf].astype(jnp.float32)
        )
        for layer in layers
    ]


def _compute_dense_gradients(
    learner: Learner, model: Model, samples: Samples, leaf_indices: list[int]
) -> dict[int, DenseGradients]:
    """Return the gradients of leaves that have no factors: shared, recurrent, embeddings, and normalization scales."""
    leaves, structure = jax.tree.flatten(model.params)

    def compute_loss(selected_leaves: dict[int, Array], sample: Samples) -> Array:
        params = jax.tree.unflatten(structure, [selected_leaves.get(index, leaf) for index, leaf in enumerate(leaves)])
        logits, _ = learner.network.apply(model.replace(params=params), sample.inputs[None])
        return learner.loss(logits, sample.labels[None])[0]

    gradients = jax.vmap(jax.grad(compute_loss), in_axes=(None, 0))(
        {leaf: leaves[leaf] for leaf in leaf_indices}, samples
    )
    return {leaf: DenseGradients(gradient) for leaf, gradient in gradients.items()}
