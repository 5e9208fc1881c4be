import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax.traverse_util import unflatten_dict

from frida_jax import Detector, InputError, Monitor
from frida_jax.core.client_state import ClientAxes
from frida_jax.detection.evidence.data_signature import MAX_KERNELS
from frida_jax.monitor import slots, stages
from frida_jax.monitor.config import MonitorSettings
from frida_jax.monitor.findings import ClientSummary, Finding
from frida_jax.monitor.frozen import find_frozen_indices
from frida_jax.monitor.layout import ParameterLayout
from frida_jax.monitor.tensors import to_tensors
from frida_jax.monitor.validation import GlobalModelSnapshot
from tests.monitor.network import Network
from tests.numpy_federation import FREE_RIDERS, HONEST, add_noise, make_samples, simulate_rounds, train_weights

# Flags exactly the zero updates, and has 4 kB of state for each slot.
ZERO_NORM_DETECTOR = {"name": "l2", "rule": "at_most", "threshold": 0, "vote": 1_000}


def observe_rounds(history, convert=lambda weights: weights, monitor=None):
    monitor = monitor or Monitor(secret=1)
    return [
        monitor.observe(convert(model), {name: convert(weights) for name, weights in returned.items()})
        for model, returned in history
    ]


@functools.cache
def get_reference_findings(detector="combined"):
    return observe_rounds(simulate_rounds(), monitor=Monitor(detector, secret=1))


def get_scores(round_findings):
    return np.array([[findings[name].score for name in HONEST + FREE_RIDERS] for findings in round_findings])


def get_flagged(round_findings):
    return [findings.flagged for findings in round_findings]


def get_program_counts():
    return stages.prepare_stages._cache_size(), stages.run_stage._cache_size()


def cast_weights(weights, dtype):
    return {name: tensor.astype(dtype) for name, tensor in weights.items()}


def to_pytorch_layout(weights):
    return {
        "conv.weight": weights["conv/kernel"].transpose(3, 2, 0, 1),
        "conv.bias": weights["conv/bias"],
        "head.weight": weights["head/kernel"].T,
        "norm.running_var": np.full(32, 1e5 * np.abs(weights["conv/bias"]).sum()),
        "norm.num_batches_tracked": np.array(int(1e4 * np.abs(weights["conv/bias"]).sum())),
    }


def test_free_rider_is_flagged_with_reason():
    monitor = Monitor()
    round_findings = observe_rounds(simulate_rounds(), monitor=monitor)
    assert get_flagged(round_findings) == [FREE_RIDERS] * 4
    assert "noise" in round_findings[-1]["lin"].reason and round_findings[-1]["bob"].status == "ok"
    verdicts = {name: summary.verdict for name, summary in monitor.verdicts().items()}
    assert verdicts == dict.fromkeys(HONEST, "ok") | {"lin": "free-rider"}


# Frameworks and dtypes.


@pytest.mark.parametrize("detector", ["l2", pytest.param("combined", marks=pytest.mark.exhaustive)])
def test_pytorch_layout_gives_same_scores(detector):
    actual = observe_rounds(simulate_rounds(), to_pytorch_layout, Monitor(detector, secret=1))
    np.testing.assert_allclose(get_scores(actual), get_scores(get_reference_findings(detector)), rtol=1e-3, atol=1e-3)


def test_pytorch_kernels_are_transposed_to_flax_order():
    model, _ = simulate_rounds()[0]
    tensors = to_tensors(to_pytorch_layout(model))
    layout = ParameterLayout.from_tensors(tensors, "auto", None)
    tree = jax.jit(layout.make_tree)([tensors[name] for name in layout.parameter_names])
    np.testing.assert_array_equal(tree["conv.weight"], model["conv/kernel"])
    np.testing.assert_array_equal(tree["head.weight"], model["head/kernel"])


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float64])
def test_other_dtypes_give_same_flags(dtype):
    round_findings = observe_rounds(simulate_rounds(), functools.partial(cast_weights, dtype=dtype))
    assert get_flagged(round_findings) == [FREE_RIDERS] * 4


def test_jax_arrays_give_same_findings():
    assert observe_rounds(simulate_rounds(), jax.device_put) == get_reference_findings()


def test_replay_rounded_to_bfloat16_does_not_pass():
    history = [simulate_rounds()[0]]
    for model, returned in simulate_rounds()[1:]:
        previous_model, _ = history[-1]
        replay = {name: 2 * model[name] - previous_model[name] for name in model}
        history.append((model, returned | {"lin": replay}))
    round_findings = observe_rounds(history, functools.partial(cast_weights, dtype=jnp.bfloat16))
    assert all(findings["lin"].status != "ok" for findings in round_findings)


def test_pytorch_tensors_are_read_and_copied():
    torch = pytest.importorskip("torch")
    initial_model, _ = simulate_rounds()[0]
    parameters = {name: torch.tensor(tensor, requires_grad=True) for name, tensor in initial_model.items()}
    monitor = Monitor(secret=1)
    for (model, returned), expected in zip(simulate_rounds(), get_reference_findings(), strict=True):
        for name, parameter in parameters.items():
            parameter.data.copy_(torch.tensor(model[name]))
        assert monitor.observe(parameters, returned) == expected
    assert to_tensors([torch.tensor([1.5], dtype=torch.bfloat16)])["0"].tolist() == [1.5]


@pytest.mark.parametrize(
    ("shapes", "outputs_first"),
    [
        ([(4, 1, 5, 5), (4,), (10, 64), (10,)], True),
        ([(5, 5, 1, 4), (4,), (64, 10), (10,)], False),
        ([(64, 3, 7, 7), (64, 64, 1, 1)], True),
        ([(3, 64, 128), (128,)], False),
        ([(128, 784), (128,), (10, 128), (10,)], True),
        ({"a.weight": (8, 8)}, True),
        ({"a/kernel:0": (8, 8)}, False),
    ],
)
def test_axis_order_is_inferred_from_shapes_or_names(shapes, outputs_first):
    model = to_tensors(jax.tree.map(np.zeros, shapes, is_leaf=lambda node: isinstance(node, tuple)))
    assert ParameterLayout.from_tensors(model, "auto", None).outputs_first == outputs_first


def test_statistics_counters_and_masks_are_not_parameters():
    model = {"w": np.ones((2, 2)), "bn/moving_mean:0": np.ones(2), "steps": np.array(1), "mask": np.full(2, -np.inf)}
    assert ParameterLayout.from_tensors(to_tensors(model), "auto", None).parameter_names == ("w",)


# Slots.


@pytest.mark.parametrize("new_client_counts", [(3, 0, 7, 2), pytest.param((3, 0, 7, 9), marks=pytest.mark.exhaustive)])
def test_joining_clients_change_no_score_and_compile_only_above_capacity(new_client_counts):
    expected_scores = get_scores(get_reference_findings())
    program_counts = get_program_counts()
    monitor = Monitor(secret=1)
    for index, (model, returned) in enumerate(simulate_rounds()):
        new_clients = {f"new {index} {number}": model for number in range(new_client_counts[index])}
        findings = monitor.observe(model, new_clients | dict(reversed(returned.items())))
        np.testing.assert_allclose(get_scores([findings])[0], expected_scores[index], rtol=1e-3, atol=1e-3)
        if len(monitor.verdicts()) <= slots.SlotTable().capacity:
            assert get_program_counts() == program_counts
    assert monitor.observe(model, {}) == {}


@pytest.mark.parametrize(
    "detector", [pytest.param(ZERO_NORM_DETECTOR, id="l2"), pytest.param("combined", marks=pytest.mark.exhaustive)]
)
def test_absent_client_releases_its_slot_and_keeps_its_verdict(detector, tmp_path):
    monitor = Monitor(detector, secret=1)
    model, returned = simulate_rounds()[0]
    idle_clients = {f"idle {index}": model for index in range(40)}
    for _ in range(3):
        monitor.observe(model, idle_clients | returned)
    monitor.save(tmp_path / "before")
    for _ in range(slots.MAX_ABSENT_ROUNDS + 1):
        monitor.observe(model, {"alice": returned["alice"]})
    monitor.save(tmp_path / "after")
    assert (tmp_path / "after").stat().st_size < 0.5 * (tmp_path / "before").stat().st_size
    assert Monitor.load(tmp_path / "after", detector).verdicts()["idle 39"].verdict == "free-rider"


def test_slot_count_is_bounded_when_every_round_has_new_clients():
    table = slots.SlotTable()
    for round_index in range(100):
        old_table = table
        table = table.assign_clients(["regular", *(f"{round_index} {index}" for index in range(10))], round_index)
        old_slots = table.find_moves(old_table)
        assert old_slots is None or old_slots[table.indices["regular"]] == old_table.indices["regular"]
    assert (len(table.indices), table.capacity) == (11 + slots.MAX_ABSENT_CLIENTS, 128)


def test_move_slots_preserves_client_rows_and_shared_state():
    def init_states(slot_count):
        return {
            "per client": np.zeros(slot_count, int),
            "with control": np.zeros((slot_count + 1, 2), int),
            "shared": np.zeros(4, int),
        }

    states = {
        "per client": np.array([1, 2]),
        "with control": np.array([[1, 1], [2, 2], [9, 9]]),
        "shared": np.arange(4),
    }
    axes = ClientAxes.from_initializer(init_states, 2)
    moved = jax.device_get(stages.move_slots(states, axes, init_states(4), np.array([1, -1, -1, -1])))
    assert moved["per client"].tolist() == [2, 0, 0, 0]
    assert moved["with control"][:, 1].tolist() == [2, 0, 0, 0, 9]
    assert moved["shared"].tolist() == [0, 1, 2, 3]


# Saving and restoring.


def test_monitor_that_starts_late_flags_replay_from_its_second_round():
    assert get_flagged(observe_rounds(simulate_rounds()[1:])) == [[], FREE_RIDERS, FREE_RIDERS]


def test_restored_monitor_gives_same_findings(tmp_path):
    monitor = Monitor()
    path = tmp_path / "state"
    observe_rounds(simulate_rounds()[:2], monitor=monitor)
    monitor.save(path)
    restored = Monitor.load(path)
    later_rounds = simulate_rounds()[2:]
    assert observe_rounds(later_rounds, monitor=restored) == observe_rounds(later_rounds, monitor=monitor)
    assert restored.verdicts() == monitor.verdicts()
    assert path.stat().st_mode & 0o077 == 0


def test_load_rejects_other_arguments(tmp_path):
    options = {"module": Network(), "samples": make_samples(80, 7)}
    Monitor(**options, train={"learning_rate": 0.5}).save(tmp_path / "state")
    with pytest.raises(InputError, match=r"saved with other arguments: train\.learning_rate.*0\.5.*0\.01"):
        Monitor.load(tmp_path / "state", **options)
    with pytest.raises(InputError, match=r"saved with other arguments: detectors\."):
        Monitor.load(tmp_path / "state", "l2", **options, train={"learning_rate": 0.5})


def test_load_rejects_other_safetensors_file(tmp_path):
    safetensors.numpy.save_file({"kernel": np.ones(2)}, tmp_path / "model")
    with pytest.raises(InputError, match=r"expected a file that Monitor\.save wrote"):
        Monitor.load(tmp_path / "model")


def test_default_secret_is_random():
    assert Monitor()._state.secret != Monitor()._state.secret


def test_secret_that_lost_digits_as_float_is_rejected():
    assert Monitor(secret=2**60 + 1).settings.secret == 2**60 + 1
    with pytest.raises(InputError, match="secret"):
        Monitor(secret=float(2**60 + 1))


# Untrusted clients.


def test_invalid_reply_has_reason_and_changes_no_other_finding():
    monitor = Monitor(secret=1)
    for (model, returned), expected in zip(simulate_rounds(), get_reference_findings(), strict=True):
        valid = returned["alice"]
        replies_by_reason = {
            "holds NaN": valid | {"conv/bias": np.full(32, np.nan)},
            "holds inf": valid | {"conv/bias": np.full(32, -np.inf)},
            "the limit is": valid | {"head/kernel": valid["head/kernel"] * 1e6},
            "has the shape": valid | {"head/kernel": valid["head/kernel"].T},
            "lacks tensor 'conv/bias' and 2 more": {},
            "has the extra tensor": valid | {"extra": np.ones(1)},
            "not real numbers": valid | {"conv/bias": np.array([None] * 32)},
            "not floating-point": valid | {"head/kernel": np.ones((32, 10), int)},
            "must be a dict or a list": None,
            "ZeroDivisionError": lambda: 1 / 0,
        }
        findings = monitor.observe(model, replies_by_reason | returned)
        for name in returned:
            assert findings[name]._replace(score=expected[name].score) == expected[name]
        np.testing.assert_allclose(get_scores([findings]), get_scores([expected]), atol=1e-4)
        assert findings.invalid == list(replies_by_reason)
        assert all(reason in findings[reason].reason and not findings[reason].flagged for reason in replies_by_reason)


@pytest.mark.parametrize("sample_count", [0, -1, 1.5, 10**12, np.nan, np.inf, "5", None, True, [1]])
def test_invalid_sample_count_makes_client_invalid(sample_count):
    model, returned = simulate_rounds()[0]
    findings = Monitor("l2").observe(model, returned, dict.fromkeys(returned, np.int64(16)) | {"bob": sample_count})
    assert findings.invalid == ["bob"] and "samples" in findings["bob"].reason


def test_one_client_cannot_cause_flags_on_noisy_honest_clients():
    generator = np.random.default_rng(1)
    model, returned = simulate_rounds()[0]
    noisy_replies = {name: add_noise(returned[name], 1.0, generator) for name in HONEST}
    findings = Monitor(secret=1).observe(model, noisy_replies | {"hostile": returned["alice"], "idle": model})
    assert [finding.status for finding in findings.values()] == ["no verdict"] * 3 + ["ok", "flagged"]


# Frozen parameters.


@pytest.mark.exhaustive
@pytest.mark.parametrize("layer_count", [2, 30])
def test_only_changed_tensors_are_tested(layer_count):
    generator = np.random.default_rng(1)
    backbone = {f"backbone/{layer}": generator.normal(size=(16, 16)) for layer in range(layer_count)}
    model, returned = simulate_rounds()[0]
    model = backbone | model
    returned = {name: backbone | weights for name, weights in returned.items()}
    returned["lin"] = add_noise(model, 1e-3, generator)
    assert Monitor().observe(model, returned).flagged == FREE_RIDERS
    bias_only_replies = {name: model | {"conv/bias": returned[name]["conv/bias"]} for name in HONEST}
    assert not Monitor().observe(model, returned | bias_only_replies).flagged


def test_frozen_kernels_are_inferred_from_quorum_and_leave_enough_to_test():
    kernel_count = MAX_KERNELS + 2
    model = to_tensors([np.ones((2, 2))] * kernel_count)
    snapshot = GlobalModelSnapshot(model, ParameterLayout.from_tensors(model, "flax", None))
    config = types.SimpleNamespace(settings=MonitorSettings(), server=types.SimpleNamespace(learner=object()))

    def find_frozen(*unchanged_indices_by_client):
        updates = [
            [np.full((2, 2), index not in unchanged_indices) for index in range(kernel_count)]
            for unchanged_indices in unchanged_indices_by_client
        ]
        return find_frozen_indices(config, snapshot, updates)

    assert find_frozen([0, 1], [0], [], []) == [0]
    assert len(find_frozen(*[range(1, kernel_count)] * 4)) == kernel_count - MAX_KERNELS
    assert find_frozen(range(kernel_count)) is None


# Modules, user-defined detectors and errors.


@pytest.mark.parametrize("detectors", [["loss"], pytest.param(["combined", "loss"], marks=pytest.mark.exhaustive)])
def test_monitor_with_module_scores_loss_on_new_canaries(detectors):
    monitor = Monitor(detectors, module=Network(), samples=make_samples(80, 7), canary={"size": 16}, secret=1)
    generator = np.random.default_rng(1)
    model, _ = simulate_rounds()[0]
    distinct_canaries = set()

    @jax.jit
    def compute_loss(weights, inputs, labels):
        logits = Network().apply({"params": unflatten_dict(weights, "/")}, inputs)
        return -jax.nn.log_softmax(logits)[np.arange(len(labels)), labels].sum()

    for _ in range(2):
        inputs, labels = monitor.canaries()
        distinct_canaries |= {canary.tobytes() for canary in inputs}
        returned = {
            name: train_weights(train_weights(model, *make_samples(16, seed)), inputs, labels)
            for seed, name in enumerate(HONEST)
        }
        returned["lin"] = add_noise(model, 1e-3, generator)
        variables = {name: {"params": weights} for name, weights in returned.items()}
        findings = monitor.observe({"params": model}, variables)
        loss_findings = findings.by_detector["loss"]
        assert findings.flagged == FREE_RIDERS and loss_findings["lin"].flagged
        assert "above 1 is flagged" in loss_findings["lin"].reason
        expected_loss = float(compute_loss(returned["bob"], inputs, labels))
        assert loss_findings["bob"].score == pytest.approx(expected_loss, rel=1e-4)
        model = returned["alice"]
    assert len(distinct_canaries) == 32


def test_canaries_continue_with_blends_after_the_pool():
    inputs, labels = make_samples(80, 7)
    monitor = Monitor("loss", module=Network(), samples=(inputs, labels), canary={"size": 16}, secret=1)
    model, _ = simulate_rounds()[0]
    for _ in range(3):
        monitor.observe(model, {})
    blends = (inputs[:, None] + inputs[None]) / 2
    is_blend = []
    for canary, label in zip(*monitor.canaries(), strict=True):
        pair = np.argwhere(np.isclose(blends, canary, atol=1e-6).all(axis=(2, 3, 4)))[0]
        assert label in labels[pair]
        is_blend.append(pair[0] != pair[1])
    assert sum(is_blend) >= 14


def test_detectors_receive_the_scheduled_learning_rate_and_the_steps():
    class Displacement(Detector):
        def measure(self, view, update, size):
            return view.get_train_settings().compute_sgd_displacement(100)

    train = {"steps": 5, "momentum": 0, "schedule": "exponential", "schedule_rounds": 3}
    monitor = Monitor(Displacement(), module=Network(), input_shape=(3, 3, 4), train=train)
    scores = [findings["bob"].score for findings in observe_rounds(simulate_rounds(), monitor=monitor)]
    assert scores == pytest.approx([0.05, 0.005, 0.0005, 0.0005], rel=1e-4)


@pytest.mark.parametrize(
    ("detector", "train", "message"),
    [
        ("l2", {"steps": 5, "epochs": 2}, "train.epochs must be 1"),
        ("l2", {"schedule": "cosine"}, "train.schedule_rounds must be set"),
        ("l2", {"scaffold": True, "optimizer": "adamw"}, "train.optimizer must be sgd"),
        ("diversity", {"scaffold": True}, "'diversity': .*train.scaffold must be false"),
    ],
)
def test_unsupported_train_settings_are_refused_at_construction(detector, train, message):
    with pytest.raises(InputError, match=message):
        Monitor(detector, module=Network(), samples=make_samples(80, 7), train=train)


def test_prepare_may_return_closure_over_each_rounds_model():
    class ModelProduct(Detector):
        def prepare(self, view, key):
            return lambda update: optax.tree.vdot(view.model.params, update)

        def measure(self, prepared, update, size):
            return prepared(update)

    monitor = Monitor(ModelProduct())
    for model, returned in simulate_rounds()[:2]:
        expected = sum(np.vdot(model[name], returned["bob"][name] - model[name]) for name in model)
        assert monitor.observe(model, returned)["bob"].score == pytest.approx(expected, abs=1e-5)


def test_invalid_round_leaves_monitor_unchanged():
    class SampleCount(Detector):
        def measure(self, prepared, update, size):
            return size

    monitor = Monitor(SampleCount())
    model, returned = simulate_rounds()[0]
    assert monitor.observe(model, {7: returned["bob"]}, {7: 40})[7].score == 40
    with pytest.raises(InputError, match="names and shapes of the earlier rounds"):
        monitor.observe({"w": np.ones(2)}, {})
    with pytest.raises(InputError, match=r"returned must be a dict .* got list"):
        monitor.observe(model, list(returned.values()))
    assert "diverged" in monitor.observe(model | {"conv/bias": np.full(32, np.nan)}, returned)["bob"].reason
    assert monitor.rounds == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"detectors": "cosine"}, "need the model's code"),
        ({"frozn": []}, "Did you mean 'frozen'"),
        ({"frozen": "bakbone/*"}, "matches no parameter"),
        ({"module": Network(), "samples": (make_samples(8, 0)[0], np.arange(3, 11))}, "labels from 0 to 9"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    model, _ = simulate_rounds()[0]
    with pytest.raises(InputError, match=message):
        Monitor(**options).observe(model, {})


@pytest.mark.parametrize(
    ("status_counts", "verdict"),
    [
        ({"flagged": 2, "ok": 8}, "ok"),
        ({"flagged": 2}, "no verdict"),
        ({"flagged": 3, "ok": 27}, "free-rider"),
        ({"flagged": 3, "ok": 28}, "ok"),
        ({"flagged": 3, "invalid": 50}, "free-rider"),
        ({"invalid": 2, "ok": 2}, "invalid"),
        ({"no verdict": 5, "ok": 5}, "no verdict"),
    ],
)
def test_summary_verdict_follows_status_counts(status_counts, verdict):
    summary = ClientSummary()
    for status, count in status_counts.items():
        for _ in range(count):
            summary.add(Finding(0.0, status == "flagged", status, "reason"))
    assert summary.verdict == verdict and summary.reason
