"""A white-box attack: gradient ascent on this package's test statistics."""

from typing import override

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from frida_jax.attacks.attack import Broadcast
from frida_jax.attacks.norm_matched import NormMatchingAttack
from frida_jax.core import trees
from frida_jax.core.keys import derive_key
from frida_jax.core.options import option
from frida_jax.core.statistics import normalize
from frida_jax.detection.evidence import statistics
from frida_jax.detection.evidence.kernel_blocks import KernelBlocks
from frida_jax.detection.evidence.moments import compute_moments, find_top_directions
from frida_jax.detection.evidence.noise import make_noise_samples
from frida_jax.detection.evidence.subspace import normalize_rms

_UNLIMITED = 2**30  # As a limit of `KernelBlocks`, it selects whole kernels.
_SAMPLE_COUNT = 128
_ROUGHNESS = 0.3
_PROBE_DIRECTION_COUNT = 8
_ALIGNMENT_DIRECTION_COUNT = 16
# The objective saturates at about this z-score, so that the test with the lower z dominates the gradient.
_SATURATION_Z = 100.0
# A gradient with a smaller norm may be rounding error, and is not scaled up to a full step.
_MIN_GRADIENT_NORM = 1e-3


class Optimised(NormMatchingAttack):
    """Sends the last global update, plus noise that is optimized to pass `probe` and `alignment`.

    It knows neither the server's samples nor its blocks, so it optimizes whole kernels against noise inputs. Its state
    is the last round's optimized noise, from which the next round starts. That also gives it a `signature`.
    """

    steps: int = option(4, "number of gradient ascent steps in a round", at_least=1, at_most=1_000)
    step_size: float = option(0.2, "norm of a step, relative to that of the noise", above=0)

    @override
    def init(self, params: PyTree) -> PyTree:
        return optax.tree.zeros_like(params)

    @override
    def forge(self, state: PyTree, broadcast: Broadcast, key: Array) -> tuple[PyTree, PyTree]:
        learner = broadcast.learner
        assert learner is not None
        kernels = KernelBlocks.from_params(broadcast.model.params, key, _UNLIMITED, 0, _UNLIMITED)
        samples = make_noise_samples(learner.network, derive_key(key, "samples"), _SAMPLE_COUNT, None, _ROUGHNESS)
        moments = compute_moments(kernels, learner, broadcast.model, samples, key)
        probe_directions = find_top_directions(list(moments.values()), _PROBE_DIRECTION_COUNT, learner.backend)
        alignment_directions = find_top_directions(list(moments.values()), _ALIGNMENT_DIRECTION_COUNT, learner.backend)

        def compute_objective(noise: PyTree) -> Array:
            blocks = [normalize_rms(kernels.take(noise)[index]) for index in moments]
            probe_z = statistics.pool_z_score(map(statistics.measure_probe, blocks, probe_directions, strict=True))
            alignment_z = statistics.measure_alignment(blocks, alignment_directions)
            return -jnp.exp(-jnp.array([probe_z, alignment_z]) / _SATURATION_Z).sum()

        def update_leaf(leaf: Array, gradient: Array) -> Array:
            direction = normalize(leaf, axis=None)
            return direction + self.step_size * gradient / jnp.maximum(optax.tree.norm(gradient), _MIN_GRADIENT_NORM)

        def apply_ascent_step(_: Array, noise: PyTree) -> PyTree:
            return jax.tree.map(update_leaf, noise, jax.grad(compute_objective)(noise))

        # Fresh noise keeps the update from becoming a replay of its contribution to the global updates.
        fresh_noise = trees.random_like(derive_key(key, "noise"), state)
        noise = jax.tree.map(lambda old, new: normalize(old, axis=None) + normalize(new, axis=None), state, fresh_noise)
        noise = jax.tree.map(lambda leaf: normalize(leaf, axis=None), noise)
        noise = jax.lax.fori_loop(0, self.steps, apply_ascent_step, noise)
        return noise, self.add_matched_noise(broadcast, noise)
