import jax
import jax.numpy as jnp
import numpy as np
import pytest

from frida_jax.detection.evidence.regressors import PROJECTION_ERROR, Projector
from frida_jax.detection.evidence.replay_buffer import ReplayBuffer
from frida_jax.detection.evidence.sketch import Sketcher, SketchLayout, compute_energies, flatten_sketch

SHAPES = [(5,), (2, 3), (3, 3, 4, 8), (1_024, 100), (30, 2_001)]


def make_params(generator):
    return [generator.normal(size=shape).astype("f") for shape in SHAPES]


@jax.jit
def compute_sketch(params, seed=0):
    return Sketcher.from_key(SketchLayout.from_params(params, 100), jax.random.key(seed)).apply(params)


def test_entry_maps_to_one_cell_with_key_dependent_sign():
    generator = np.random.default_rng(0)
    for index in [*range(len(SHAPES))] * 4:
        params = [np.zeros(shape, "f") for shape in SHAPES]
        params[index].flat[generator.integers(params[index].size)] = 3
        cells = np.asarray(flatten_sketch(compute_sketch(params)))
        assert np.abs(cells[cells != 0]).tolist() == [3]
    params = make_params(generator)
    assert not np.allclose(flatten_sketch(compute_sketch(params, 0)), flatten_sketch(compute_sketch(params, 1)))


def test_sketch_preserves_rank_and_approximate_energy():
    generator = np.random.default_rng(1)
    params = make_params(generator)
    assert compute_energies(compute_sketch(params))[-2:] == pytest.approx(
        [np.sum(leaf**2) for leaf in params[-2:]], rel=0.1
    )
    params[3] = (generator.normal(size=(1_024, 2)) @ generator.normal(size=(2, 100))).astype("f")
    assert np.linalg.matrix_rank(np.asarray(compute_sketch(params)[1][0]), rtol=1e-5) == 2


def test_sketch_size_is_bounded_for_deep_models():
    shallow, deep = ([jax.ShapeDtypeStruct((1_024, 4_096), jnp.float32)] * count for count in (20, 200))
    cell_counts = [SketchLayout.from_params(params, 100).padded_cell_count for params in (shallow, deep)]
    assert cell_counts[1] <= cell_counts[0] <= 2**17


@pytest.mark.parametrize("spread", [1, 1e-2, 1e-4, 0])
def test_projector_matches_least_squares_on_nearly_parallel_regressors(spread):
    generator = np.random.default_rng(2)
    vectors = (generator.normal(size=2_000) + spread * generator.normal(size=(40, 2_000))).astype("f")
    vectors[7] = 0
    projector = jax.jit(Projector.from_vectors)(vectors, np.ones(40, bool))
    replay = (generator.dirichlet(np.ones(40)) @ vectors).astype("f")
    assert np.linalg.norm(jax.jit(Projector.remove)(projector, replay[:, None])) < PROJECTION_ERROR * np.linalg.norm(
        replay
    )
    update, exact = generator.normal(size=2_000).astype("f"), vectors.T.astype(float)
    expected = update - exact @ np.linalg.lstsq(exact, update)[0]
    assert np.linalg.norm(
        jax.jit(Projector.remove)(projector, update[:, None])[:, 0] - expected
    ) < 0.02 * np.linalg.norm(update)


def test_replay_buffer_fits_only_retained_updates():
    generator = np.random.default_rng(3)
    updates = (generator.normal(size=(12, 3_000)) * generator.lognormal(size=3_000)).astype("f")
    replay_buffer = ReplayBuffer.make_empty(10, 3_000)
    for round_index, update in enumerate(updates):
        replay_buffer = jax.jit(ReplayBuffer.push)(replay_buffer, round_index, update)
    replays = np.stack([updates[2] - 3 * updates[11], updates[1]])
    errors = np.linalg.norm(jax.jit(ReplayBuffer.fit)(replay_buffer, replays) - replays, axis=1) / np.linalg.norm(
        replays, axis=1
    )
    assert errors[0] < 0.05 and errors[1] > 0.9
