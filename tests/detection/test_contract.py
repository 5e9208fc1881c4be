"""What every detector must do."""

import functools

import jax
import numpy as np
import pytest

from frida_jax import InputError, Network, ServerView
from frida_jax.client.local_update import ClientDataset, compute_honest_update
from frida_jax.core.mapping import BlockSizes
from frida_jax.detection.evidence.base import Evidence
from frida_jax.detection.pipeline import init_detector_states
from frida_jax.detectors import DETECTORS, CalibratedDetector, Diversity, Strict
from frida_jax.models import MLP
from tests.fixtures import CLASSES, assert_close, make_blob_samples, make_learner, parametrize_names

CLIENT_COUNT = 5
SAMPLES = make_blob_samples(features=24)
SIZES = np.full(CLIENT_COUNT, 40, np.int32)
ALL_PRESENT = np.ones(CLIENT_COUNT, bool)

CASES = {name: detector_class() for name, detector_class in DETECTORS.items()}
CASES |= {"dai": Diversity(inference="dai"), "strict": Strict(control=True)}
CASES |= {name: CASES[name].replace(epochs=5) for name in ("dagmm", "std_dagmm")}
# `strict` runs all the evidence of these, and `std_dagmm` all the code of `dagmm`.
COVERED = {"combined", "structure", "probe", "alignment", "signature", "dagmm"}
# Other tests run these, and each takes seconds to compile.
SLOW = COVERED | {"delta_dagmm", "challenge", "dai", "s2_wef", "fdfl", "fgfl", "quality_inference"}
SLOW |= {"influence", "leave_one_out", "shapley", "loss_server", "orthogonality"}

init_states = jax.jit(init_detector_states, static_argnums=2)


def parametrize_detectors(*, exhaustive=(), skip=()):
    return parametrize_names([name for name in CASES if name not in skip], exhaustive=exhaustive)


@functools.cache
def get_view():
    network = Network(MLP(CLASSES, (20,)), (24,))
    return ServerView(
        network.init(jax.random.key(0)),
        round=3,
        learner=make_learner(network),
        samples=SAMPLES.take(slice(300, 350)),
        canaries=SAMPLES.take(slice(400, 410)),
        random_labels=True,
        label_counts=np.eye(CLIENT_COUNT, CLASSES, dtype=np.float32),
    )


@functools.cache
def get_updates():
    return jax.device_get(train_clients(get_view(), SIZES))


@functools.cache
def get_detector(name):
    detector = CASES[name]
    if not isinstance(detector, CalibratedDetector):
        return detector
    features = jax.vmap(lambda update: detector.measure(get_view(), update, 40))(get_updates())
    runs = features * jax.random.uniform(jax.random.key(0), (2, 6, *features.shape), minval=0.5, maxval=1.5)
    return detector.replace(steps=5).calibrate(runs, np.ones((2, 6, CLIENT_COUNT), bool), jax.random.key(0))


@jax.jit
def train_clients(view, sizes):
    """Return honest updates, from the first `sizes` of each client's samples and from the canaries."""

    def train_client(indices, size, key):
        dataset = ClientDataset(SAMPLES, indices, size)
        update = compute_honest_update(view.learner, view.model, dataset, 1, view.canaries, view.canary_epochs, key)
        return update.params

    keys = jax.random.split(jax.random.key(view.round), CLIENT_COUNT)
    indices = jax.random.permutation(jax.random.key(0), 200).reshape(CLIENT_COUNT, 40)
    return jax.vmap(train_client)(indices, sizes, keys)


def fill_updates(client_mask, value):
    return jax.tree.map(lambda leaf: np.where(client_mask, np.float32(value), leaf.T).T, get_updates())


def run_two_rounds(detector, updates, present):
    def perturb_leaf(leaf, shift):
        return 0.3 * leaf + np.roll(leaf, shift, axis=-1)

    state = init_states({"": detector}, get_view(), CLIENT_COUNT)[""]
    for shift in (1, -1):
        perturbed = jax.tree.map(functools.partial(perturb_leaf, shift=shift), updates)
        state, _ = detector(perturbed, get_view(), state, sizes=SIZES, present=present)
    return state


def run_three_rounds(detector, updates, present=ALL_PRESENT):
    state = run_two_rounds(detector, updates, present)
    _, verdict = detector(updates, get_view(), state, sizes=SIZES, present=present)
    return jax.device_get(verdict)


# `quality_inference` reads no update. No two clients' label counts are similar, so they need no permutation.
@parametrize_detectors(exhaustive=SLOW, skip={"dagmm", "quality_inference"})
def test_verdicts_are_permutation_equivariant(name):
    def permute_clients(tree):
        return jax.tree.map(lambda leaf: leaf[[3, 0, 4, 1, 2]], tree)

    verdict = run_three_rounds(get_detector(name), get_updates())
    assert verdict.score.shape == (CLIENT_COUNT,)
    assert np.isfinite([verdict.score, verdict.suspicion]).all()
    assert np.ptp(verdict.score) > 0
    assert_close(run_three_rounds(get_detector(name), permute_clients(get_updates())), permute_clients(verdict), 1e-3)


@parametrize_detectors(exhaustive=SLOW, skip={"dagmm"})
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_update_equals_absent_client(name, value):
    is_invalid = np.arange(CLIENT_COUNT) == 1
    verdict = run_three_rounds(get_detector(name), fill_updates(is_invalid, value))
    assert np.isnan(verdict.score[1]) and not verdict.flagged[1]
    assert np.isfinite(verdict.score[~is_invalid]).all()
    assert_close(verdict, run_three_rounds(get_detector(name), get_updates(), present=~is_invalid))


@parametrize_detectors(exhaustive=SLOW, skip={"dagmm"})
@pytest.mark.parametrize("present_count", [1, 2, 5])
@pytest.mark.parametrize("zero_count", [1, 5])
def test_few_clients_and_zero_updates_give_finite_scores(name, present_count, zero_count):
    present = np.arange(CLIENT_COUNT) < present_count
    verdict = run_three_rounds(get_detector(name), fill_updates(np.arange(CLIENT_COUNT) < zero_count, 0), present)
    assert np.isfinite([verdict.score[present], verdict.suspicion[present]]).all()


@parametrize_detectors(exhaustive=CASES.keys() - {"cosine", "wef"}, skip=COVERED)
def test_vmap_gives_the_same_scores(name):
    detector, updates = get_detector(name), get_updates()
    state = run_two_rounds(detector, updates, ALL_PRESENT)

    def compute_scores(updates):
        return detector(updates, get_view(), state, sizes=SIZES, present=ALL_PRESENT)[1].score

    scores = jax.vmap(compute_scores)(jax.tree.map(lambda leaf: np.stack([leaf, 2 * leaf]), updates))
    assert_close(scores[0], run_three_rounds(detector, updates).score, 1e-2)


@parametrize_detectors(exhaustive={"combined", "structure", "dagmm", "delta_dagmm", "s2_wef"}, skip={"std_dagmm"})
def test_call_without_view_gives_scores_or_names_the_missing_field(name):
    detector, updates = get_detector(name), get_updates()
    if detector.needs:
        with pytest.raises(InputError, match="it needs"):
            detector(updates)
    elif isinstance(detector, CalibratedDetector):
        # It was calibrated with the last bias, which only a learner identifies.
        view = ServerView(get_view().model, round=3, learner=get_view().learner)
        assert np.isfinite(detector(updates, view)[1].score).all()
    else:
        assert np.isfinite(detector(updates)[1].score).all()


def test_uncalibrated_detector_raises():
    with pytest.raises(InputError, match="calibration is None"):
        CASES["delta_dagmm"](get_updates())


@pytest.mark.parametrize("field", ["learner", "samples", "canaries"])
def test_view_accessor_returns_the_field_or_raises(field):
    accessor = getattr(ServerView, f"get_{field}")
    assert accessor(get_view()) is getattr(get_view(), field)
    with pytest.raises(InputError, match=f"ServerView.{field}"):
        accessor(get_view().replace(**{field: None}))


@parametrize_detectors(exhaustive={"strict"}, skip=COVERED)
def test_prepare_returns_a_pytree_of_arrays(name):
    def prepare_evidence(view):
        requested = CASES[name].evidence(view)
        return [
            evidence.prepare(view.replace(memory=evidence.init_memory(view, CLIENT_COUNT)), jax.random.key(0))
            for evidence in jax.tree.leaves(requested, is_leaf=lambda node: isinstance(node, Evidence))
        ]

    leaves = jax.tree.leaves(jax.eval_shape(prepare_evidence, get_view().replace(blocks=BlockSizes(gradients=12))))
    assert leaves and all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)


@pytest.mark.exhaustive
def test_signature_with_new_canaries_separates_clients_with_and_without_data():
    view, detector, scores = get_view(), CASES["signature"], []
    state = init_states({"": detector}, view, CLIENT_COUNT)[""]
    for round_number in range(1, 21):
        view = view.replace(round=round_number, canaries=SAMPLES.take(400 + 10 * round_number + np.arange(10)))
        updates = train_clients(view, np.int32([40, 40, 40, 40, 0]))
        state, verdict = detector(updates, view, state, sizes=SIZES, present=ALL_PRESENT)
        scores.append(verdict.score)
    assert np.min(np.array(scores)[2:, :4]) > 0.15 > np.median(np.array(scores)[2:, 4])
    with pytest.raises(InputError, match="sizes"):
        detector(updates, view, state)
