"""The monitor with canaries for each client: under secure aggregation, and on single updates."""

import math

import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from frida_jax import Detector, InputError, Monitor
from frida_jax.monitor import slots
from frida_jax.monitor.findings import ClientSummary, Finding
from tests.monitor.network import Network
from tests.numpy_federation import FREE_RIDERS, HONEST, add_noise, make_samples, simulate_rounds, train_weights

CLIENTS = HONEST + FREE_RIDERS
SECURE_OPTIONS = {"secure_aggregation": True, "module": Network(), "input_shape": (3, 3, 4)}
EXPECTED_VERDICTS = dict.fromkeys(HONEST, "ok") | {"lin": "free-rider"}


class Federation:
    """FedAvg in NumPy. `lin` returns the global model with noise, and any other client trains on its canaries too."""

    def __init__(self, monitor=None):
        self.monitor = monitor or Monitor(**SECURE_OPTIONS, secret=1)
        self.model, _ = simulate_rounds()[0]
        self.generator = np.random.default_rng(0)

    def issue_canaries(self, clients=CLIENTS):
        return {client: self.monitor.canaries(client) for client in clients}

    def train_clients(self, canaries):
        returned = {}
        for seed, (client, client_canaries) in enumerate(canaries.items()):
            samples = map(np.concatenate, zip(make_samples(16, seed), client_canaries, strict=True))
            is_free_rider = client in FREE_RIDERS
            returned[client] = (
                add_noise(self.model, 1e-3, self.generator)
                if is_free_rider
                else train_weights(self.model, *samples, step_count=20)
            )
        return returned

    def run_round(self, canaries=None, sizes=None, **options):
        returned = self.train_clients(canaries or self.issue_canaries())
        model, self.model = self.model, average_weights(returned, sizes)
        if self.monitor.secure_aggregation:
            return self.monitor.observe_aggregate(model, self.model, list(returned), sizes, **options)
        return self.monitor.observe(model, returned, sizes, **options)

    def run_rounds(self, round_count, **options):
        return [self.run_round(**options) for _ in range(round_count)]

    def get_verdicts(self):
        return {client: summary.verdict for client, summary in self.monitor.verdicts().items()}


def average_weights(returned, sizes=None):
    weights = sizes and [sizes[client] for client in returned]
    return jax.tree.map(lambda *tensors: np.average(tensors, axis=0, weights=weights), *returned.values())


@pytest.fixture
def flagged_federation():
    """A federation after the rounds in which its free-rider is first flagged."""
    federation = Federation()
    federation.run_rounds(6)
    return federation


def test_aggregate_flags_only_the_free_rider():
    federation = Federation()
    round_findings = federation.run_rounds(6)
    assert list(federation.monitor.detectors) == ["challenge"] and federation.get_verdicts() == EXPECTED_VERDICTS
    assert {client for findings in round_findings for client in findings.flagged} == {"lin"}
    assert round_findings[0]["lin"].status == "no verdict" and "not conclusive" in round_findings[0]["lin"].reason
    assert "the aggregate shows no training on its own canaries" in federation.monitor.verdicts()["lin"].reason
    assert "the aggregate shows training" in round_findings[-1]["bob"].reason


def test_canaries_depend_on_secret_round_and_name_only():
    def get_inputs(secret, *clients):
        monitor = Monitor(**SECURE_OPTIONS, secret=secret)
        return [monitor.canaries(client)[0].tobytes() for client in clients]

    first, second, number, repeated = get_inputs(1, "plumless", "buckeroo", 7, "plumless")  # Two equal CRC-32s.
    assert first == repeated != second and get_inputs(1, "7", "buckeroo") == [number, second]
    assert get_inputs(1 + 2**32, "plumless") != [first]
    federation = Federation()
    federation.run_round()
    inputs, labels = federation.monitor.canaries("plumless")
    assert inputs.tobytes() != first and inputs.shape == (64, 3, 3, 4) and np.bincount(labels).max() == 7


def test_dropout_gets_no_finding_and_small_client_no_flag():
    federation = Federation()
    sizes = dict.fromkeys(CLIENTS, 100) | {"small": 1}
    for _ in range(10):
        canaries = federation.issue_canaries([*sizes, "dropout"])
        del canaries["dropout"]
        assert not federation.run_round(canaries, sizes)["small"].flagged
    assert federation.get_verdicts().items() - {("small", "no verdict"), ("small", "ok")} == EXPECTED_VERDICTS.items()


def test_evidence_outlives_a_long_absence(flagged_federation):
    for _ in range(slots.MAX_ABSENT_ROUNDS + 1):
        flagged_federation.run_round(flagged_federation.issue_canaries(HONEST[:2]))
    assert flagged_federation.run_round().flagged == FREE_RIDERS


def test_slot_table_retains_a_large_population_of_small_states():
    table = slots.SlotTable()
    for round_index in range(100):
        names = [f"{round_index} {index}" for index in range(10)]
        table = table.assign_clients(names, round_index, has_small_states=True)
    assert (len(table.indices), table.capacity, table.indices["0 3"]) == (1_000, 1_024, 3)


def test_monitor_restored_within_a_round_gives_same_findings(flagged_federation, tmp_path):
    canaries = flagged_federation.issue_canaries()
    flagged_federation.monitor.save(tmp_path / "state")
    restored = Monitor.load(tmp_path / "state", **SECURE_OPTIONS)
    assert restored.verdicts() == flagged_federation.monitor.verdicts()
    model = flagged_federation.model
    expected = flagged_federation.run_round(canaries)
    assert (
        restored.observe_aggregate(model, flagged_federation.model, CLIENTS) == expected
        and expected.flagged == FREE_RIDERS
    )
    options = SECURE_OPTIONS | {"secure_aggregation": False, "canary": {"size": 64, "epochs": 6, "per_client": True}}
    with pytest.raises(InputError, match="other arguments: secure_aggregation"):
        Monitor.load(tmp_path / "state", "challenge", **options)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e9])
def test_invalid_aggregate_gives_no_verdict_and_keeps_the_evidence(flagged_federation, value):
    inputs, _ = flagged_federation.issue_canaries()["bob"]
    aggregate = flagged_federation.model | {"conv/bias": np.full(32, value)}
    findings = flagged_federation.monitor.observe_aggregate(flagged_federation.model, aggregate, CLIENTS)
    assert findings.with_status("no verdict") == CLIENTS and "aggregate is invalid" in findings["bob"].reason
    assert flagged_federation.get_verdicts() == EXPECTED_VERDICTS
    assert not np.array_equal(flagged_federation.monitor.canaries("bob")[0], inputs)
    assert flagged_federation.run_round().flagged == FREE_RIDERS


def test_client_without_this_rounds_canaries_is_not_scored(flagged_federation):
    old_canaries = flagged_federation.issue_canaries()["bob"]
    flagged_federation.run_round()
    for _ in range(6):
        canaries = flagged_federation.issue_canaries(["alice", "carol", "lin", "Bob"])
        findings = flagged_federation.run_round({"bob": old_canaries, "misnamed": canaries.pop("Bob"), **canaries})
        assert findings.with_status("no verdict") == ["bob", "misnamed"] and findings.flagged == FREE_RIDERS
    assert "canaries was not called with its name" in findings["bob"].reason


def test_canaries_that_always_arrive_one_round_late_cause_no_flag():
    federation = Federation()
    canaries = federation.issue_canaries()
    federation.run_round(canaries)
    for _ in range(6):
        next_canaries = federation.issue_canaries()
        assert not set(federation.run_round(canaries).flagged) & set(HONEST)
        canaries = next_canaries


def test_receipts_reveal_swapped_canaries(flagged_federation):
    for _ in range(6):
        canaries = flagged_federation.issue_canaries()
        canaries["bob"], canaries["lin"] = canaries["lin"], canaries["bob"]
        receipts = {client: labels.tolist() for client, (_, labels) in canaries.items()}
        findings = flagged_federation.run_round(canaries, receipts=receipts)
        assert findings.invalid == ["bob", "lin"] and findings.with_status("ok") == ["alice", "carol"]
    assert "receipt" in findings["bob"].reason
    receipts = {"alice": [[1], [2, 3]], "bob": "text", "carol": None}
    assert flagged_federation.run_round(receipts=receipts).invalid == CLIENTS


def test_invalid_call_leaves_monitor_unchanged():
    federation = Federation()
    monitor, model = federation.monitor, federation.model
    canaries = federation.issue_canaries()
    calls_by_message = {
        "client must be a client's name": monitor.canaries,
        "call observe_aggregate": lambda: monitor.observe(model, {"bob": model}),
        r"requires Monitor\(secure_aggregation=True\)": lambda: Monitor().observe_aggregate(model, model, CLIENTS),
        "participants must be a list": lambda: monitor.observe_aggregate(model, model, "bob"),
        "same name": lambda: monitor.observe_aggregate(model, model, [7, "7"]),
        "every participant, got none for 'alice'": lambda: monitor.observe_aggregate(model, model, CLIENTS, {"bob": 1}),
        "aggregate must have the tensor names": lambda: monitor.observe_aggregate(model, {}, CLIENTS),
    }
    for message, call in calls_by_message.items():
        with pytest.raises(InputError, match=message):
            call()
    assert monitor.rounds == 0 and monitor.verdicts() == {}
    assert federation.run_round(canaries).with_status("ok") == HONEST


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"detectors": ["challenge", "combined"]}, "'combined': it needs each client's update"),
        ({"detectors": "loss"}, "'loss': it needs each client's update"),
        ({"detectors": "l2", "module": None}, "requires module, got None for the detectors l2"),
        ({"canary": {"per_client": False}}, "'challenge': .*canary.per_client"),
        ({"canary": {"size": 0}}, "'challenge': it needs canaries"),
        ({"secure_aggregation": "false"}, "must be True or False"),
    ],
)
def test_unsupported_option_is_refused_at_construction(options, message):
    with pytest.raises(InputError, match=message):
        Monitor(**SECURE_OPTIONS | options)


@pytest.mark.exhaustive
def test_single_updates_flag_only_the_free_rider():
    options = {"module": Network(), "input_shape": (3, 3, 4), "canary": {"per_client": True}}
    federation = Federation(Monitor("challenge", **options, secret=1))
    *_, findings = federation.run_rounds(4)
    assert federation.get_verdicts() == EXPECTED_VERDICTS and "its update shows no training" in findings["lin"].reason


@pytest.mark.parametrize("detectors", [["loss"], pytest.param(["loss", "cosine"], marks=pytest.mark.exhaustive)])
def test_single_update_is_measured_on_its_own_samples(detectors):
    canary = {"size": 8, "per_client": True, "kind": "noise" if "cosine" in detectors else "samples"}
    federation = Federation(Monitor(detectors, module=Network(), samples=make_samples(80, 7), canary=canary, secret=1))
    distinct_inputs = set()
    for _ in range(2):  # The pool has 5 sets, so the last 3 are blends.
        canaries = federation.issue_canaries()
        returned = federation.train_clients(canaries)
        findings = federation.monitor.observe(federation.model, returned)
        for client, (inputs, labels) in canaries.items():
            logits = jax.jit(Network().apply)({"params": unflatten_dict(returned[client], "/")}, inputs)
            expected_loss = np.sum(np.log(np.exp(logits).sum(axis=1)) - np.array(logits)[np.arange(8), labels])
            assert findings[client].score == pytest.approx(expected_loss, rel=1e-4)
            distinct_inputs |= {sample.tobytes() for sample in inputs}
        assert findings.flagged == FREE_RIDERS
    assert len(distinct_inputs) >= 62 and all(findings.by_detector[label]["bob"].status == "ok" for label in detectors)


class BlendFlag(Detector):
    """Scores 1 if the view says that the canaries are blends."""

    needs = ("canaries",)

    def prepare(self, view, key):
        return view.has_blended_canaries

    def measure(self, prepared, update, size):
        return prepared * 1.0


def test_view_reports_blends_once_the_issued_sets_exhaust_the_pool():
    samples = make_samples(2 * 8 * len(CLIENTS), 7)  # The pool has one set for each client.
    canary = {"size": 8, "per_client": True}
    federation = Federation(Monitor(BlendFlag(), module=Network(), samples=samples, canary=canary, secret=1))
    assert [findings["bob"].score for findings in federation.run_rounds(2)] == [0, 1]


@pytest.mark.parametrize(
    ("statuses", "verdict", "reason"),
    [
        (["ok"] * 100 + ["flagged"], "free-rider", "flagged"),
        (["no verdict"] * 30 + ["ok"], "ok", ""),
        (["ok"] * 9 + ["no verdict"], "no verdict", "no verdict"),
        (["flagged"] * 4 + ["ok"] * 4, "ok", "flagged in 4 of its 8 rounds, but not any more"),
        (["flagged"] * 9 + ["ok"], "free-rider", "flagged"),
    ],
)
def test_sequential_verdict_follows_the_last_status(statuses, verdict, reason):
    summary = ClientSummary()
    for status in statuses:
        summary.add(Finding(math.nan, status == "flagged", status, status), is_sequential=True)
    assert (summary.verdict, summary.reason) == (verdict, reason)
