import jax
import jax.numpy as jnp
import numpy as np
import pytest

from frida_jax.detection.evidence.bounds import BoundState, Residuals, select_reference
from frida_jax.detection.evidence.kronecker import Covariances, KroneckerProbe, ProbeValue
from frida_jax.detection.evidence.rearrangement import is_rearranged
from frida_jax.detection.evidence.regressors import Projector
from frida_jax.detection.evidence.residuals import ClientBlock, measure_block
from frida_jax.detection.evidence.uniformity import measure_entry_spread
from frida_jax.detection.evidence.z_scores import ZScoreAccumulator, ZScores

measure_entry_spreads = jax.jit(jax.vmap(measure_entry_spread))


def make_gradients(generator, count, shape=(40, 24), rank=3):
    """Return blocks that share their row and column spaces."""
    left, right = generator.normal(size=(shape[0], rank)), generator.normal(size=(rank, shape[1]))
    return (left @ generator.normal(size=(count, rank, rank)) @ right).astype("f")


@jax.jit
def sum_covariances(blocks):
    return jax.tree.map(lambda terms: terms.sum(axis=0), Covariances.from_blocks(blocks))


def test_kronecker_probe_matches_definition_and_row_flip_variance():
    generator = np.random.default_rng(0)
    block, *peers = make_gradients(generator, 5)
    probe = jax.jit(KroneckerProbe.from_covariances)(sum_covariances(np.stack(peers)))
    assert not np.diagonal(probe.rows).any() and not np.diagonal(probe.columns).any()
    value = jax.jit(probe.measure)(block)
    assert value.signal == pytest.approx(np.einsum("ij,kl,ik,jl", *probe, block, block), rel=1e-4)
    draws = jax.jit(jax.vmap(probe.measure))(block * generator.choice(np.float32([-1, 1]), (4_000, 40, 1))).signal
    z = draws / value.row_variance**0.5
    assert abs(z.mean()) < 0.05 and z.std() == pytest.approx(1, abs=0.06)


def test_wild_bootstrap_removes_regression_bias():
    generator = np.random.default_rng(1)
    gradients = make_gradients(generator, 12)
    projector = jax.jit(Projector.from_vectors)(gradients[:6].reshape(6, -1), np.ones(6, bool))
    covariances = sum_covariances(gradients[6:])

    def compute_signal(noise, flips):
        client = ClientBlock(projector.remove(noise), jnp.zeros(()), jnp.zeros((3, 40, 24)), covariances, covariances)
        return measure_block(client, projector, 40 * 24, flips).public.signal

    noise, flips = generator.normal(size=(1_000, 40, 24)), generator.choice([-1.0, 1.0], (1_000, 40, 24))
    compute_signals = jax.jit(jax.vmap(compute_signal))
    refilled, biased = np.asarray(compute_signals(noise, flips)), np.asarray(compute_signals(noise, 0 * flips))
    assert abs(refilled.mean()) < 0.15 * refilled.std() and biased.mean() < -0.5 * refilled.std()


def test_accumulator_sums_low_z_scores_and_resets_on_high_z():
    accumulator = ZScoreAccumulator.make_empty(3)
    for z in ([3.0, 100.0, 10.0], [3.0, 100.0, 10.0], [3.0, 2.0, 1.0]):
        accumulator, max_z = jax.jit(ZScoreAccumulator.add)(
            accumulator, ZScores._make(np.array([z] * 5)), resets_public=True
        )
    assert max_z.novel.tolist() == pytest.approx([3 * (1 + 0.8 + 0.64) / np.sqrt(1 + 0.64 + 0.64**2), 2, 1])


def test_bound_shrinks_with_fourth_root_of_round_count():
    # Two quorum clients with a signal of 0.5, and noise of 100 times their energy with a standard error of 0.002.
    variances, present = jnp.full((3, 1), 0.002**2), jnp.ones(3, bool)
    probe = ProbeValue(jnp.array([[0.5], [0.5], [0.0]]), variances, variances)
    z = jnp.array([250.0, 250.0, 0.0])
    residuals = Residuals(probe, jnp.array([[1.0], [1.0], [100.0]]), z, z > 6, present[:, None])
    state, bounds = BoundState.make_empty(3, 1), []
    for _ in range(16):
        state, bound = jax.jit(BoundState.update)(state, residuals, present, jnp.ones(3), 2, np.array([100]))
        bounds.append(bound.value)
    assert np.isinf(np.array(bounds)[:, :2]).all()
    assert np.array(bounds)[[0, 15], 2] == pytest.approx(np.sqrt(np.array([3, 5 / 4]) * 0.002 * 100 / 0.5))
    _, bound = jax.jit(BoundState.update)(state, residuals, present, jnp.ones(3), 3, np.array([100]))
    assert not bound.has_quorum and np.isinf(bound.value).all()


def test_one_quorum_client_cannot_raise_reference():
    assert jax.jit(select_reference)(np.array([1e9, 2.0, 0.0]), np.array([True, True, False])) == 2


@pytest.mark.parametrize("signal_std", [0, 0.003, 0.03])
def test_uniform_noise_bound_covers_signal(signal_std):
    generator = np.random.default_rng(2)
    updates = generator.uniform(0, 2, (50, 30_000)) + signal_std * generator.normal(size=(50, 30_000))
    bounds = np.asarray(measure_entry_spreads(updates).hidden_std)
    assert (bounds >= signal_std).all() and (signal_std or (bounds < 0.012).all())


@pytest.mark.parametrize("distribution", ["normal", "laplace", "ternary"])
def test_non_uniform_noise_has_no_bound(distribution):
    generator = np.random.default_rng(3)
    ternary = generator.choice([-1.0, 0, 0, 0, 0, 1.0], 30_000)
    update = ternary if distribution == "ternary" else getattr(generator, distribution)(size=30_000)
    assert np.isinf(measure_entry_spreads(update[None]).hidden_std).all()


def test_is_rearranged_rejects_honest_updates():
    generator = np.random.default_rng(4)
    last, honest = make_gradients(generator, 2)
    scales = generator.lognormal(0, 0.5, last.shape).astype("f")
    one_label = np.abs(last) * np.sign(last[0])
    jitted_is_rearranged = jax.jit(is_rearranged)
    assert jitted_is_rearranged(3 * generator.permutation(last), last) and jitted_is_rearranged(scales * last, last)
    assert not jitted_is_rearranged(honest, last) and not jitted_is_rearranged(last * 1.0001, last)
    assert not jitted_is_rearranged(scales * one_label, one_label)
    assert not jitted_is_rearranged(generator.permutation(np.sign(last)), np.sign(last))
