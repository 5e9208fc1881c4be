"""DAGMM (Zong et al., 2018): an autoencoder, and a Gaussian mixture on its codes and errors."""

from typing import NamedTuple, Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from frida_jax.client.batches import Batches
from frida_jax.core import trees
from frida_jax.core.keys import derive_key, to_unrolled_key
from frida_jax.core.statistics import compute_masked_mean, safe_divide

_COMPONENT_COUNT = 2
_DROPOUT_RATE = 0.5
_ENERGY_WEIGHT = 0.1
_EPSILON = 1e-6
# An all-zero update has no relative error. This limit prevents it from dominating the covariances.
_MAX_RELATIVE_ERROR = 10


class DAGMMInputs(NamedTuple):
    """The inputs of a `DAGMMNetwork`.

    Attributes:
        vectors: What the autoencoder reconstructs.
        extra_features: Appended to the mixture's features unchanged.
    """

    vectors: Float[Array, "samples entries"]
    extra_features: Float[Array, "samples extra"]


class DAGMMOutputs(NamedTuple):
    """The outputs of a `DAGMMNetwork`.

    Attributes:
        errors: The mean squared error of each reconstruction.
        features: The code, the reconstruction's relative error and cosine, and the extra features.
        memberships: The probability of each mixture component.
    """

    errors: Float[Array, " samples"]
    features: Float[Array, "samples features"]
    memberships: Float[Array, "samples components"]


class GaussianMixture(NamedTuple):
    """A mixture of multivariate normal distributions.

    Attributes:
        weights: Each component's prior probability.
        means: Each component's mean.
        covariances: Each component's covariance matrix.
    """

    weights: Float[Array, " components"]
    means: Float[Array, "components features"]
    covariances: Float[Array, "components features features"]

    @classmethod
    def from_memberships(
        cls,
        features: Float[Array, "samples features"],
        memberships: Float[Array, "samples components"],
        sample_mask: Bool[Array, " samples"],
    ) -> Self:
        """Return the maximum-likelihood mixture for fixed memberships.

        Args:
            features: The points to fit.
            memberships: The probability that each point belongs to each component.
            sample_mask: Which points count. The others are padding.
        """
        memberships = trees.select(sample_mask, memberships + _EPSILON, 0.0)
        sample_weights = safe_divide(memberships, memberships.sum(axis=0))
        means = sample_weights.T @ features
        centered = features - means[:, None]
        covariances = jnp.einsum("sk,ksi,ksj->kij", sample_weights, centered, centered)
        # With few clients the covariances are singular, and in float32 the ridge has to grow with them.
        ridges = _EPSILON * (1 + jnp.trace(covariances, axis1=1, axis2=2))
        return cls(
            weights=compute_masked_mean(memberships, sample_mask),
            means=means,
            covariances=covariances + ridges[:, None, None] * jnp.eye(means.shape[1]),
        )

    def compute_energies(self, features: Float[Array, "samples features"]) -> Float[Array, " samples"]:
        """Return each point's negative log-likelihood.

        Args:
            features: The points to evaluate.
        """
        logpdf = jax.vmap(jax.scipy.stats.multivariate_normal.logpdf, in_axes=(None, 0, 0))
        log_densities = jnp.log(self.weights)[:, None] + logpdf(features, self.means, self.covariances)
        return -jax.nn.logsumexp(log_densities, axis=0)


class DAGMMNetwork(nn.Module):
    """The autoencoder, and the estimation network that assigns each sample to one of two components.

    Attributes:
        encoder_widths: The widths of the encoder's layers, the code's last. The decoder mirrors them.
        estimator_widths: The widths of the estimation network's hidden layers.
        covariance_weight: The weight of the penalty on small variances, which is the paper's λ₂.
    """

    encoder_widths: tuple[int, ...]
    estimator_widths: tuple[int, ...]
    covariance_weight: float

    @nn.compact
    def __call__(self, inputs: DAGMMInputs, train: bool = False) -> DAGMMOutputs:
        """Return each sample's reconstruction error, features and memberships.

        Args:
            inputs: A batch of samples.
            train: Whether to apply dropout.
        """
        vectors = inputs.vectors
        codes = self._apply_mlp(vectors, self.encoder_widths)
        reconstructions = self._apply_mlp(codes, (*self.encoder_widths[-2::-1], vectors.shape[1]))
        distances = _compute_norms(vectors - reconstructions) / _compute_norms(vectors)
        products = jnp.sum(vectors * reconstructions, axis=1)
        cosines = products / (_compute_norms(vectors) * _compute_norms(reconstructions))
        distances = jnp.minimum(distances, _MAX_RELATIVE_ERROR)
        features = jnp.column_stack([codes, distances, cosines, inputs.extra_features])
        hidden = nn.tanh(self._apply_mlp(features, self.estimator_widths))
        hidden = nn.Dropout(_DROPOUT_RATE, deterministic=not train)(hidden)
        return DAGMMOutputs(
            errors=jnp.mean((vectors - reconstructions) ** 2, axis=1),
            features=features,
            memberships=nn.softmax(nn.Dense(_COMPONENT_COUNT)(hidden)),
        )

    @nn.nowrap
    def fit(self, inputs: DAGMMInputs, batches: Batches, learning_rate: ArrayLike) -> PyTree:
        """Return new variables, trained with Adam on the reconstruction error, the energy and the variance penalty.

        Args:
            inputs: All samples.
            batches: The rows of `inputs` for each step. Its key also initializes the variables.
            learning_rate: Adam's step size.
        """
        optimizer = optax.adam(learning_rate)

        def compute_loss(variables: PyTree, step: Array) -> Array:
            rows, sample_mask, key = batches.get_batch(step)
            batch = jax.tree.map(lambda leaf: leaf[rows], inputs)
            outputs = self.apply(variables, batch, train=True, rngs={"dropout": to_unrolled_key(key)})
            errors, features, memberships = cast(DAGMMOutputs, outputs)
            mixture = GaussianMixture.from_memberships(features, memberships, sample_mask)
            penalty = jnp.sum(1 / jnp.diagonal(mixture.covariances, axis1=1, axis2=2))
            losses = errors + _ENERGY_WEIGHT * mixture.compute_energies(features)
            return compute_masked_mean(losses, sample_mask) + self.covariance_weight * penalty

        def run_step(step: Array, state: tuple[PyTree, optax.OptState]) -> tuple[PyTree, optax.OptState]:
            variables, optimizer_state = state
            updates, optimizer_state = optimizer.update(jax.grad(compute_loss)(variables, step), optimizer_state)
            return optax.apply_updates(variables, updates), optimizer_state

        variables = self.init(to_unrolled_key(derive_key(batches.key, "init")), inputs)
        variables, _ = jax.lax.fori_loop(0, batches.step_count, run_step, (variables, optimizer.init(variables)))
        return variables

    @nn.nowrap
    def encode(self, variables: PyTree, inputs: DAGMMInputs) -> DAGMMOutputs:
        """Return the outputs without dropout.

        Args:
            variables: What `fit` returned.
            inputs: A batch of samples.
        """
        return cast(DAGMMOutputs, self.apply(variables, inputs))

    @nn.nowrap
    def _apply_mlp(self, values: Array, widths: tuple[int, ...]) -> Array:
        for width in widths[:-1]:
            values = nn.tanh(nn.Dense(width)(values))
        return nn.Dense(widths[-1])(values)


def _compute_norms(rows: Array) -> Array:
    return jnp.sqrt(jnp.sum(rows**2, axis=1) + _EPSILON)
