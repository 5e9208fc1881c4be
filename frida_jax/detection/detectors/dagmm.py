"""DAGMM as a free-rider detector, and its two variants."""

from typing import NamedTuple, Self, override

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, PyTree

from frida_jax.client.batches import Batches
from frida_jax.core import trees
from frida_jax.core.errors import InputError
from frida_jax.core.options import option
from frida_jax.core.statistics import compute_masked_mean, compute_z_scores, safe_divide
from frida_jax.detection.calibration import CalibratedDetector
from frida_jax.detection.detector import Detector
from frida_jax.detection.evidence.autoencoder import DAGMMInputs, DAGMMNetwork, GaussianMixture
from frida_jax.detection.rules import AtLeast, ClientMask, Rule, Scores
from frida_jax.detection.view import ServerView

# FRIDA's sizes.
_ROUND_NETWORK = DAGMMNetwork(encoder_widths=(100, 10, 1), estimator_widths=(8, 4), covariance_weight=0.005)
_CALIBRATED_NETWORK = DAGMMNetwork(encoder_widths=(128, 32, 4), estimator_widths=(10,), covariance_weight=0.01)
_SKIPPED_ROUND_COUNT = 2
_THRESHOLD_PERCENTILE = 95
_THRESHOLD_MARGIN = 0.2


class DAGMM(Detector):
    """The energy of the last layer's update, under a DAGMM fitted to this round's updates (Lin et al., 2019)."""

    epochs: int = option(100, "epochs of each round's fit", at_least=1, at_most=10_000)
    batch_size: int = option(16, "updates in each step", at_least=2, at_most=10_000)
    learning_rate: float = option(1e-3, "Adam's step size", above=0)

    @override
    def measure(self, view: ServerView, update: PyTree, size: Array | None) -> DAGMMInputs:
        return DAGMMInputs(view.last_kernel(update).ravel(), jnp.zeros(0))

    @override
    def score(self, state: None, features: DAGMMInputs, present: ClientMask, key: Array) -> tuple[None, Scores]:
        mean_squares = jnp.mean(features.vectors**2, axis=1)
        # Sorted by norm, the updates get the same batches and dropout masks under any permutation of the clients.
        order = jnp.argsort(jnp.where(present, mean_squares, jnp.inf))
        # Unscaled updates are too small to train the autoencoder, and their std is below the covariances' ridge.
        vectors = safe_divide(features.vectors, jnp.sqrt(compute_masked_mean(mean_squares, present)))
        extra_features = safe_divide(features.extra_features, compute_masked_mean(features.extra_features, present))
        inputs = DAGMMInputs(vectors[order], extra_features[order])
        batches = Batches.shuffle(key, present.sum(), len(present), self.batch_size, self.epochs)
        outputs = _ROUND_NETWORK.encode(_ROUND_NETWORK.fit(inputs, batches, self.learning_rate), inputs)
        mixture = GaussianMixture.from_memberships(outputs.features, outputs.memberships, present[order])
        return state, mixture.compute_energies(outputs.features)[jnp.argsort(order)]


class StdDAGMM(DAGMM):
    """`dagmm`, with the standard deviation of the whole update as a further feature (Lin et al., 2019).

    Only a high energy is suspect, so the score is its z-score among the round's clients, with its sign.
    """

    # Of two clients, one always has a z of 1.
    rule: Rule = struct.field(default=AtLeast(1.01), kw_only=True)

    @override
    def measure(self, view: ServerView, update: PyTree, size: Array | None) -> DAGMMInputs:
        return super().measure(view, update, size)._replace(extra_features=trees.compute_std(update)[None])

    @override
    def score(self, state: None, features: DAGMMInputs, present: ClientMask, key: Array) -> tuple[None, Scores]:
        _, energies = super().score(state, features, present, key)
        return state, jnp.sign(energies - compute_masked_mean(energies, present)) * compute_z_scores(energies, present)


class _Calibration(NamedTuple):
    scale: Array  # The root mean square of the honest updates' entries.
    variables: PyTree
    mixture: GaussianMixture
    energy_threshold: Array

    def compute_energies(self, vectors: Array) -> Array:
        outputs = _CALIBRATED_NETWORK.encode(self.variables, _make_delta_inputs(vectors, self.scale))
        return self.mixture.compute_energies(outputs.features)


class DeltaDAGMM(CalibratedDetector):
    """The energy of the last layer's update, under a DAGMM trained beforehand on honest runs (Huang et al., 2022).

    The threshold is on the energy minus 1.2 times the 95th percentile of a held-out run. Rounds 1 and 2 get no verdict.
    """

    steps: int = option(20, "steps of Adam, each on all the honest updates; many overfit", at_least=1, at_most=100_000)
    learning_rate: float = option(1e-3, "Adam's step size", above=0)
    rule: Rule = struct.field(default=AtLeast(0.0), kw_only=True)

    @override
    def measure(self, view: ServerView, update: PyTree, size: Array | None) -> Array:
        return jnp.concatenate([leaf.ravel() for leaf in view.last_layer(update)])

    @override
    @jax.jit
    def calibrate(self, features: Array, present: Array, key: Array) -> Self:
        features, present = features[:, _SKIPPED_ROUND_COUNT:], present[:, _SKIPPED_ROUND_COUNT:]
        vectors, sample_mask = jax.lax.collapse(features[:-1], 0, 3), present[:-1].ravel()
        scale = jnp.sqrt(compute_masked_mean(jnp.mean(vectors**2, axis=1), sample_mask))
        # `Batches` draws from the leading rows, so the present clients go first.
        inputs = _make_delta_inputs(vectors[jnp.argsort(~sample_mask)], scale)
        batches = Batches.shuffle(key, sample_mask.sum(), len(sample_mask), len(sample_mask), self.steps)
        variables = _CALIBRATED_NETWORK.fit(inputs, batches, self.learning_rate)
        outputs = _CALIBRATED_NETWORK.encode(variables, _make_delta_inputs(vectors, scale))
        mixture = GaussianMixture.from_memberships(outputs.features, outputs.memberships, sample_mask)
        calibration = _Calibration(scale, variables, mixture, energy_threshold=jnp.zeros(()))

        # The last run is held out, and sets the threshold.
        held_out_mask = present[-1].ravel()
        energies = calibration.compute_energies(jax.lax.collapse(features[-1], 0, 2))
        percentile = jnp.nanpercentile(jnp.where(held_out_mask, energies, jnp.nan), _THRESHOLD_PERCENTILE)
        energy_threshold = percentile + _THRESHOLD_MARGIN * jnp.abs(percentile)
        return self.replace(calibration=calibration._replace(energy_threshold=energy_threshold))

    @override
    def init(self, view: ServerView, clients: int) -> None:
        if self.calibration is None:
            raise InputError("calibration is None: run the detector from a config, or call its calibrate method first")

    @override
    def score(self, state: None, features: Array, present: ClientMask, key: Array) -> tuple[None, Scores]:
        return state, self.calibration.compute_energies(features)

    @override
    def statistic(self, scores: Scores, features: Array, view: ServerView) -> Scores:
        has_verdict = jnp.greater(view.round, _SKIPPED_ROUND_COUNT)
        return jnp.where(has_verdict, scores - self.calibration.energy_threshold, jnp.nan)


def _make_delta_inputs(vectors: Array, scale: Array) -> DAGMMInputs:
    scaled = safe_divide(vectors, scale)
    # The mean of n uncorrelated entries is of order 1/√n.
    return DAGMMInputs(scaled, scaled.mean(axis=1, keepdims=True) * scaled.shape[1] ** 0.5)
