import collections
import copy
import inspect
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # Flower reads it on import.
pytest.importorskip("flwr")

from flwr.app import ConfigRecord, RecordDict
from flwr.client import mod as legacy_mods
from flwr.clientapp import mod as message_mods
from flwr.server import LegacyContext, ServerConfig
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow, SecAggWorkflow
from flwr.server.workflow.constant import MAIN_PARAMS_RECORD
from flwr.serverapp.strategy import FedAvg, Strategy
from flwr.supercore.privacy_accounting import NeighboringRelation, PrivacyConfig, PrivacySpent, SamplingMethod

from frida_jax import InputError, Monitor
from frida_jax.integrations.flower import Monitored
from frida_jax.monitor import Finding
from tests.fixtures import make_case
from tests.integrations.flower_federation import (
    INITIAL_MODEL,
    NODE_IDS,
    InProcessGrid,
    LegacyApi,
    MessageApi,
    encode_record,
    make_context,
    make_nodes,
    server_app_runtime,  # noqa: F401
    summarize_history,
)
from tests.monitor.network import Network
from tests.numpy_federation import add_noise

MESSAGE_API = MessageApi()
LEGACY_API = LegacyApi()
APIS = {"message": MESSAGE_API, "legacy": LEGACY_API}
MODS = {MESSAGE_API: message_mods, LEGACY_API: legacy_mods}
FIRST_NODE = NODE_IDS[0]
LAST_NODE = NODE_IDS[-1]
NODE_COUNT = len(NODE_IDS)

UNSUPPORTED_REASONS = {
    "FedXgbBagging": "XGBoost trees",
    "FedXgbCyclic": "XGBoost trees",
    "FedXgbNnAvg": "XGBoost trees",
    "FedAvgAndroid": "without their shapes",
}
# For each strategy, its options in the Message API and in the legacy API.
STRATEGY_OPTIONS = {
    **dict.fromkeys(["FedAvg", "FedAdagrad", "FedAdam", "FedYogi", "FedMedian", "FedTrimmedAvg"], ({}, {})),
    **dict.fromkeys(["FedOpt", "FaultTolerantFedAvg"], (None, {})),
    "Bulyan": ({"num_malicious_nodes": 1}, {"num_malicious_clients": 1, "to_keep": 0}),
    "FedAvgM": ({"server_momentum": 0.5},) * 2,
    "FedProx": ({"proximal_mu": 0.1},) * 2,
    "Krum": ({"num_malicious_nodes": 1}, {"num_malicious_clients": 1, "num_clients_to_keep": NODE_COUNT}),
    "MultiKrum": ({"num_nodes_to_select": 4}, None),
    "QFedAvg": ({"client_learning_rate": 0.1}, {}),
}
# For each differential privacy wrapper, its options and the mod that its clients need.
PRIVACY_OPTIONS = {
    "DifferentialPrivacyServerSideFixedClipping": ({"clipping_norm": 0.1}, None),
    "DifferentialPrivacyClientSideFixedClipping": ({"clipping_norm": 0.1}, "fixedclipping_mod"),
    "DifferentialPrivacyServerSideAdaptiveClipping": ({}, None),
    "DifferentialPrivacyClientSideAdaptiveClipping": ({}, "adaptiveclipping_mod"),
    "DPFedAvgFixed": ({"clip_norm": 0.1}, None),
    "DPFedAvgAdaptive": ({}, None),
}
# Each is a variant of a strategy outside this set.
VARIANTS = {"FedAdagrad", "FedYogi", "FedOpt", "FedProx", "FedTrimmedAvg", "MultiKrum", "FaultTolerantFedAvg"}
VARIANTS |= {
    "DifferentialPrivacyServerSideAdaptiveClipping",
    "DifferentialPrivacyClientSideFixedClipping",
    "DPFedAvgAdaptive",
}
SECURE_WORKFLOWS = {"secagg_mod": lambda: SecAggWorkflow(2), "secaggplus_mod": lambda: SecAggPlusWorkflow(3, 2)}


def parametrize_strategies(predicate):
    """Parametrize by the strategies in each package's `__all__` whose name satisfies `predicate`."""
    cases = [
        make_case(api, name, is_exhaustive=name in VARIANTS, id=f"{api_name}-{name}")
        for api_name, api in APIS.items()
        for name in api.strategies.__all__
        if name not in ("Strategy", "Result") and predicate(name)
    ]
    return pytest.mark.parametrize(("api", "name"), cases)


all_apis = pytest.mark.parametrize("api", APIS.values(), ids=APIS)
supported_strategies = parametrize_strategies(lambda name: name not in UNSUPPORTED_REASONS)
privacy_wrappers = parametrize_strategies(lambda name: name in PRIVACY_OPTIONS)
other_strategies = parametrize_strategies(lambda name: name in STRATEGY_OPTIONS)


class ScriptedMonitor(Monitor):
    """Validates the replies, and flags exactly the valid ones of `flagged_ids`."""

    def __init__(self, flagged_ids=()):
        super().__init__("l2")
        self.flagged_ids = flagged_ids

    def observe(self, *args):
        findings = super().observe(*args)
        for client in findings.keys() - findings.invalid:
            is_flagged = int(client) in self.flagged_ids
            findings[client] = Finding(0.0, is_flagged, "flagged" if is_flagged else "ok", "scripted")
        return findings


class CountingAccountant:
    """Implements what the wrappers call of Flower's `PrivacyAccountant` protocol."""

    config = PrivacyConfig(1e-5, NODE_COUNT, NeighboringRelation.ADD_OR_REMOVE_ONE, SamplingMethod.NO_AMPLIFICATION)

    def __init__(self):
        self.events = []

    def compose(self, event):
        self.events.append(event)

    def get_privacy_spent(self):
        return PrivacySpent(float(len(self.events)), 1e-5, len(self.events), "count")


def make_strategy(api, name, model=INITIAL_MODEL, inner=None, **options):
    if name not in PRIVACY_OPTIONS:
        message_options, legacy_options = STRATEGY_OPTIONS[name]
        api_options = legacy_options if api is LEGACY_API else message_options
        return api.make_strategy(name, model, **api_options, **options)
    options |= PRIVACY_OPTIONS[name][0] | {"noise_multiplier": 0.01, "num_sampled_clients": NODE_COUNT}
    return getattr(api.strategies, name)(inner or api.make_strategy("FedAvg"), **options)


def get_mods(api, name):
    _, mod_name = PRIVACY_OPTIONS.get(name, (None, None))
    return [getattr(MODS[api], mod_name)] if mod_name else []


def make_canary_monitor():
    return Monitor("l2", module=Network(), input_shape=(3, 3, 4), canary={"size": 4}, secret=0)


def assert_same_model(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], strict=True)


def assert_trained(model):
    for name, tensor in INITIAL_MODEL.items():
        assert np.isfinite(model[name]).all() and not np.allclose(model[name], tensor, atol=1e-5)


def fill_with_nan(weights):
    return weights | {"conv/bias": np.full(32, np.nan, np.float32)}


def cast_weights(weights, dtype):
    return {name: tensor.astype(dtype) for name, tensor in weights.items()}


def raise_connection_error(weights):
    raise ConnectionError("the node is offline")


def make_nodes_except(node_ids):
    return {node_id: node for node_id, node in make_nodes().items() if node_id not in node_ids}


# Transparency.


@supported_strategies
def test_honest_federation_has_same_model_and_metrics_wrapped_and_unwrapped(api, name):
    strategy = Monitored(make_strategy(api, name), Monitor("l2"))
    mods = get_mods(api, name)
    expected = api.run(make_strategy(api, name), make_nodes(), mods)
    actual = api.run(strategy, make_nodes(), mods)
    assert isinstance(strategy, api.strategies.Strategy)
    assert_trained(actual.model)
    assert_same_model(actual.model, expected.model)
    assert actual.other_metrics == expected.other_metrics and all(actual.other_metrics)
    assert actual.get_clients("invalid") == [[]] * 3 and strategy.monitor.rounds == 3


@pytest.mark.parametrize(
    "name", [name for name in STRATEGY_OPTIONS | PRIVACY_OPTIONS if name in MESSAGE_API.strategies.__all__]
)
def test_shuffled_keys_and_renamed_records_do_not_change_model(name):
    def shuffle_reply(message, context, call_next):
        """Runs after Flower's mods, which reject shuffled keys on the client."""
        reply = call_next(message, context)
        items = list(reply.content["arrays"].items())
        order = np.random.default_rng(context.node_id).permutation(len(items))
        arrays = encode_record({items[index][0]: items[index][1].numpy() for index in order})
        names = ("weights", "statistics") if context.node_id == FIRST_NODE else ("arrays", "metrics")
        reply.content = RecordDict({names[1]: reply.content["metrics"], names[0]: arrays})
        return reply

    api = MESSAGE_API
    mods = get_mods(api, name)
    actual = api.run(Monitored(make_strategy(api, name), Monitor("l2")), make_nodes(), [shuffle_reply, *mods])
    assert_same_model(actual.model, api.run(make_strategy(api, name), make_nodes(), mods).model)
    assert actual.get_clients("invalid") == [[]] * 3


@other_strategies
def test_float16_first_reply_is_aggregated_in_sent_dtype(api, name):
    nodes = make_nodes()
    widened_nodes = make_nodes()
    nodes[FIRST_NODE].edit_weights = lambda weights: cast_weights(weights, np.float16)
    widened_nodes[FIRST_NODE].edit_weights = lambda weights: cast_weights(cast_weights(weights, np.float16), np.float32)
    actual = api.run(Monitored(make_strategy(api, name), Monitor("l2")), nodes, round_count=1)
    assert_same_model(actual.model, api.run(make_strategy(api, name), widened_nodes, round_count=1).model)


@parametrize_strategies(lambda name: name in ("FedAvg", "FedAdam", "FedAvgM", "FedMedian", "Krum"))
def test_integer_counter_is_aggregated_as_without_wrapper(api, name):
    model = INITIAL_MODEL | {"num_batches_tracked": np.array(0)}
    actual = api.run(Monitored(make_strategy(api, name, model), Monitor("l2")), make_nodes(), model=model)
    assert_same_model(actual.model, api.run(make_strategy(api, name, model), make_nodes(), model=model).model)
    assert actual.get_clients("invalid") == [[]] * 3


def test_fractional_reply_to_integer_tensor_is_not_truncated():
    model = INITIAL_MODEL | {"num_batches_tracked": np.array(0)}
    nodes = make_nodes(edit_weights=lambda weights: weights | {"num_batches_tracked": np.array(2.5)})
    result = MESSAGE_API.run(Monitored(FedAvg(), Monitor("l2")), nodes, round_count=1, model=model)
    assert result.model["num_batches_tracked"] == pytest.approx(2.5)


def test_reply_that_overflows_sent_dtype_is_invalid():
    model = cast_weights(INITIAL_MODEL | {"conv/bias": np.full(32, 100)}, np.float16)
    nodes = make_nodes()
    for node in nodes.values():
        node.edit_weights = lambda weights: model
    nodes[FIRST_NODE].edit_weights = lambda weights: model | {"conv/bias": np.full(32, 9e4, np.float32)}
    with np.errstate(all="ignore"):
        result = MESSAGE_API.run(Monitored(FedAvg(), Monitor("l2")), nodes, round_count=1, model=model)
    assert result.get_clients("invalid") == [[FIRST_NODE]] and np.isfinite(result.model["conv/bias"]).all()


def test_fractional_custom_weight_is_valid():
    def add_weight(content):
        content["metrics"]["weight"] = 0.1 * content["metrics"]["train_loss"]
        return content

    options = {"weighted_by_key": "weight", "fraction_evaluate": 0}
    actual = MESSAGE_API.run(Monitored(FedAvg(**options), Monitor("l2")), make_nodes(edit_content=add_weight))
    assert_same_model(actual.model, MESSAGE_API.run(FedAvg(**options), make_nodes(edit_content=add_weight)).model)


@parametrize_strategies(lambda name: name in UNSUPPORTED_REASONS)
def test_unsupported_strategy_is_rejected_at_construction(api, name):
    strategy = getattr(api.strategies, name)()
    for outermost in (strategy, make_strategy(api, "DifferentialPrivacyServerSideFixedClipping", inner=strategy)):
        with pytest.raises(InputError, match=f"{name} cannot be monitored: .*{UNSUPPORTED_REASONS[name]}"):
            Monitored(outermost)


def test_non_strategy_and_nested_wrapper_are_rejected():
    with pytest.raises(InputError, match="must be an instance"):
        Monitored(FedAvg)
    with pytest.raises(InputError, match="already monitored"):
        Monitored(Monitored(FedAvg()))


# Invalid and flagged replies.


@pytest.mark.parametrize(
    ("api", "exclude"),
    [(MESSAGE_API, False), (MESSAGE_API, True), pytest.param(LEGACY_API, True, marks=pytest.mark.exhaustive)],
)
def test_default_monitor_flags_free_rider_and_excludes_it_on_request(api, exclude):
    def make_federation():
        nodes = make_nodes()
        nodes[LAST_NODE].edit_weights = lambda weights: add_noise(INITIAL_MODEL, 1e-3, np.random.default_rng(0))
        return nodes

    result = api.run(Monitored(api.make_strategy("FedAvg"), exclude=exclude), make_federation(), round_count=1)
    assert result.get_clients("flagged") == [[LAST_NODE]]
    aggregated_nodes = make_nodes_except([LAST_NODE]) if exclude else make_federation()
    assert_same_model(result.model, api.run(api.make_strategy("FedAvg"), aggregated_nodes, round_count=1).model)


def corrupt_array(content):
    content["arrays"]["conv/bias"].data = b"corrupt"
    return content


def make_metric_list(content):
    content["metrics"]["train_loss"] = [1.0, 2.0]
    return content


INVALID_REPLIES = {
    "nan": {"edit_weights": fill_with_nan},
    "missing tensor": {"edit_weights": lambda weights: dict(list(weights.items())[1:])},
    "sample count": {"sample_count": 10**15},
    "corrupt array": {"edit_content": corrupt_array},
    "metric length": {"edit_content": make_metric_list},
    "no records": {"edit_content": lambda content: RecordDict()},
}


@pytest.mark.parametrize(
    ("api", "defect"),
    [
        (api, defect)
        for api in APIS.values()
        for defect, options in INVALID_REPLIES.items()
        if api is MESSAGE_API or "edit_content" not in options
    ],
)
def test_invalid_reply_is_reported_and_left_out(api, defect):
    nodes = make_nodes()
    vars(nodes[FIRST_NODE]).update(INVALID_REPLIES[defect])
    nodes[LAST_NODE].edit_weights = raise_connection_error
    result = api.run(Monitored(api.make_strategy("FedAvg"), Monitor("l2")), nodes)
    assert result.get_clients("invalid") == [[FIRST_NODE]] * 3
    assert_same_model(
        result.model, api.run(api.make_strategy("FedAvg"), make_nodes_except([FIRST_NODE, LAST_NODE])).model
    )


def test_invalid_replies_do_not_determine_expected_schema():
    nodes = make_nodes(edit_weights=fill_with_nan, edit_content=make_metric_list) | make_nodes_except(NODE_IDS[2:])
    result = MESSAGE_API.run(Monitored(FedAvg(), Monitor("l2")), nodes, round_count=1)
    assert result.get_clients("invalid") == [list(NODE_IDS[2:])]
    assert_same_model(result.model, MESSAGE_API.run(FedAvg(), make_nodes_except(NODE_IDS[2:]), round_count=1).model)


def test_reply_with_savez_names_for_list_is_invalid():
    def index_weights(weights, prefix=""):
        return {f"{prefix}{index}": tensor for index, tensor in enumerate(weights.values())}

    nodes = make_nodes()
    for node_id, node in nodes.items():
        prefix = "arr_" if node_id == LAST_NODE else ""
        node.train = lambda model, canaries, prefix=prefix: index_weights(model, prefix)
    model = index_weights(INITIAL_MODEL)
    result = MESSAGE_API.run(Monitored(FedAvg(), Monitor("l2")), nodes, round_count=1, model=model)
    assert result.get_clients("invalid") == [[LAST_NODE]]


@other_strategies
def test_exclusion_does_not_stop_training(api, name):
    """Bulyan requires all 7 replies, and so does the legacy Krum."""
    parameters = inspect.signature(getattr(api.strategies, name)).parameters
    options = {"accept_failures": False} if "accept_failures" in parameters else {}
    nodes = make_nodes()
    nodes[FIRST_NODE].edit_weights = fill_with_nan
    strategy = Monitored(make_strategy(api, name, **options), ScriptedMonitor([LAST_NODE]), exclude=True)
    result = api.run(strategy, nodes)
    assert result.get_clients("flagged") == [[LAST_NODE]] * 3 and result.get_clients("invalid") == [[FIRST_NODE]] * 3
    assert_trained(result.model)


@all_apis
def test_reply_below_minimum_count_is_replaced_by_zero_update(api):
    nodes = make_nodes()
    nodes[LAST_NODE].edit_weights = lambda weights: nodes[LAST_NODE].received_models[-1]
    strategy = Monitored(make_strategy(api, "Bulyan"), ScriptedMonitor([LAST_NODE]), exclude=True)
    assert_same_model(api.run(strategy, make_nodes()).model, api.run(make_strategy(api, "Bulyan"), nodes).model)


@supported_strategies
def test_round_with_every_reply_removed_keeps_model_and_training_resumes(api, name):
    nodes = make_nodes()
    is_private = name in PRIVACY_OPTIONS
    monitor = ScriptedMonitor(() if is_private else NODE_IDS)

    def corrupt_first_round(node):
        if len(node.received_models) > 1:
            monitor.flagged_ids = ()
        return is_private and len(node.received_models) == 1

    for node in nodes.values():
        node.edit_weights = lambda weights, node=node: fill_with_nan(weights) if corrupt_first_round(node) else weights
    strategy = Monitored(make_strategy(api, name), monitor, exclude=not is_private)
    result = api.run(strategy, nodes, get_mods(api, name), round_count=2)
    assert result.get_clients("invalid" if is_private else "flagged") == [list(NODE_IDS), []]
    assert_same_model(nodes[FIRST_NODE].received_models[1], INITIAL_MODEL)
    assert_trained(result.model)


def test_client_failure_still_counts_under_accept_failures_false():
    nodes = make_nodes()
    nodes[LAST_NODE].edit_weights = raise_connection_error
    strategy = Monitored(LEGACY_API.make_strategy("FedAvg", accept_failures=False), Monitor("l2"))
    assert_same_model(LEGACY_API.run(strategy, nodes).model, INITIAL_MODEL)


# Differential privacy.


@privacy_wrappers
def test_exclude_with_privacy_wrapper_is_rejected(api, name):
    with pytest.raises(InputError, match=f"exclude=True would weaken the privacy guarantee of {name}"):
        Monitored(make_strategy(api, name), exclude=True)


def run_with_invalid_reply_and_zero_update(api, name, **options):
    """Return the strategy and result of a run with an invalid reply, and the unwrapped result with a zero update."""
    invalid_nodes = make_nodes()
    idle_nodes = make_nodes()
    invalid_nodes[FIRST_NODE].edit_weights = fill_with_nan
    idle_nodes[FIRST_NODE].edit_weights = lambda weights: idle_nodes[FIRST_NODE].received_models[-1]
    idle_nodes[FIRST_NODE].is_clipped = False
    strategy = Monitored(make_strategy(api, name, **copy.deepcopy(options)), Monitor("l2"))
    mods = get_mods(api, name)
    expected = api.run(make_strategy(api, name, **options), idle_nodes, mods)
    return strategy, api.run(strategy, invalid_nodes, mods), expected


@privacy_wrappers
def test_invalid_reply_under_privacy_wrapper_counts_as_zero_update(api, name):
    _, actual, expected = run_with_invalid_reply_and_zero_update(api, name)
    assert actual.get_clients("invalid") == [[FIRST_NODE]] * 3
    assert_trained(actual.model)
    assert_same_model(actual.model, expected.model)


@pytest.mark.parametrize("side", ["Client", "Server"])
def test_accountant_records_every_round_and_exclude_is_rejected(side):
    name = f"DifferentialPrivacy{side}SideFixedClipping"
    strategy, actual, expected = run_with_invalid_reply_and_zero_update(
        MESSAGE_API, name, accountant=CountingAccountant()
    )
    assert_same_model(actual.model, expected.model)
    assert strategy.privacy_spent().num_releases == 3
    with pytest.raises(InputError, match="exclude=True"):
        Monitored(make_strategy(MESSAGE_API, name, accountant=CountingAccountant()), exclude=True)


@privacy_wrappers
def test_privacy_wrapper_around_monitored_is_rejected_before_training(api, name):
    nodes = make_nodes()
    with pytest.raises(InputError, match=rf"Use Monitored\({name}"):
        api.run(make_strategy(api, name, inner=Monitored(api.make_strategy("FedAvg"))), nodes)
    assert not any(node.received_models for node in nodes.values())


# Canaries and mods.


@pytest.mark.parametrize(
    ("api", "mod_name"),
    [(api, name) for api in MODS for name in MODS[api].__all__ if name not in ("make_ffn", *SECURE_WORKFLOWS)],
)
def test_canaries_reach_clients_through_mod(api, mod_name):
    mod = getattr(MODS[api], mod_name)
    mods = [mod(1.0, 1e-4, 1.0, 1e-5) if mod_name == "LocalDpMod" else mod]
    name = next((name for name, (_, required) in PRIVACY_OPTIONS.items() if required == mod_name), "FedAvg")
    nodes = make_nodes()
    plain_nodes = make_nodes()
    actual = api.run(Monitored(make_strategy(api, name), make_canary_monitor()), nodes, mods, round_count=2)
    assert_trained(actual.model)
    assert_same_model(actual.model, api.run(make_strategy(api, name), plain_nodes, mods, round_count=2).model)
    assert plain_nodes[FIRST_NODE].received_canaries == [None, None]
    expected_canaries = make_canary_monitor().canaries()
    for node in nodes.values():
        first_canaries, second_canaries = node.received_canaries
        for array, expected in zip(first_canaries, expected_canaries, strict=True):
            np.testing.assert_array_equal(array, expected, strict=True)
        assert not np.array_equal(first_canaries[0], second_canaries[0])


@pytest.mark.parametrize("sensitivity", [1e-4, 1e-2, 1.0])
def test_local_privacy_noise_on_every_client_causes_no_flag(sensitivity):
    mods = [message_mods.LocalDpMod(1.0, sensitivity, 10.0, 1e-5)]
    result = MESSAGE_API.run(Monitored(FedAvg()), make_nodes(), mods)
    assert result.get_clients("flagged") == result.get_clients("invalid") == [[]] * 3


def test_canaries_do_not_modify_callers_config():
    config = ConfigRecord({"epochs": 1})
    MESSAGE_API.run(Monitored(FedAvg(), make_canary_monitor()), make_nodes(), round_count=1, train_config=config)
    assert set(config) == {"epochs", "server-round"}


def test_read_canaries_does_not_import_jax():
    script = "import sys; from frida_jax.integrations.flower import read_canaries; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def run_secure_workflow(strategy, mod_name):
    nodes = make_nodes_except(NODE_IDS[3:])
    mods = [getattr(legacy_mods, mod_name)]
    grid = InProcessGrid({node_id: LEGACY_API.make_app(node, mods) for node_id, node in nodes.items()})
    context = LegacyContext(make_context(0), ServerConfig(num_rounds=2), strategy)
    np.random.seed(0)  # The quantization is stochastic.
    DefaultWorkflow(SECURE_WORKFLOWS[mod_name]())(grid, context)
    model = dict(zip(INITIAL_MODEL, context.state[MAIN_PARAMS_RECORD].to_numpy_ndarrays(), strict=True))
    return summarize_history(context.history, model), nodes[FIRST_NODE].received_canaries


@pytest.mark.parametrize("mod_name", SECURE_WORKFLOWS)
def test_secure_aggregation_gives_no_verdict_and_same_model(mod_name):
    strategy = Monitored(LEGACY_API.make_strategy("FedAvg"), make_canary_monitor(), exclude=True)
    actual, canaries = run_secure_workflow(strategy, mod_name)
    assert actual.get_clients("no-verdict") == [list(NODE_IDS[:3])] * 2 and strategy.monitor.verdicts() == {}
    assert canaries[0] is not None and canaries[1] is None
    assert_trained(actual.model)
    assert_same_model(actual.model, run_secure_workflow(LEGACY_API.make_strategy("FedAvg"), mod_name)[0].model)
    # Without secure aggregation, the first round has no canaries and so no verdicts.
    strategy.initial_parameters = LEGACY_API.make_strategy("FedAvg").initial_parameters
    resumed = LEGACY_API.run(strategy, make_nodes(), round_count=2)
    assert resumed.get_clients("no-verdict") == [list(NODE_IDS), []] and strategy.monitor.rounds == 1


@all_apis
def test_each_client_receives_its_own_canaries(api):
    options = {"module": Network(), "input_shape": (3, 3, 4), "canary": {"size": 4, "per_client": True}, "secret": 0}
    nodes = make_nodes()
    result = api.run(Monitored(make_strategy(api, "FedAvg"), Monitor("l2", **options)), nodes, round_count=1)
    assert result.get_clients("no-verdict") == [[]]
    monitor = Monitor("l2", **options)
    for node_id, node in nodes.items():
        np.testing.assert_array_equal(node.received_canaries[0][0], monitor.canaries(node_id)[0])


def make_secure_monitor():
    return Monitor(secure_aggregation=True, module=Network(), input_shape=(3, 3, 4), secret=0)


@pytest.mark.parametrize("mod_name", SECURE_WORKFLOWS)
def test_secure_monitor_scores_the_aggregate_and_keeps_the_model(mod_name):
    strategy = Monitored(LEGACY_API.make_strategy("FedAvg"), make_secure_monitor())
    actual, _ = run_secure_workflow(strategy, mod_name)
    assert_same_model(actual.model, run_secure_workflow(LEGACY_API.make_strategy("FedAvg"), mod_name)[0].model)
    # These clients ignore their canaries, so none can pass or be flagged.
    statuses = {client: summary.sequential_status for client, summary in strategy.monitor.verdicts().items()}
    assert statuses == dict.fromkeys(map(str, NODE_IDS[:3]), "no verdict") and strategy.monitor.rounds == 2


@all_apis
def test_secure_monitor_is_rejected_without_secure_aggregation(api):
    with pytest.raises(InputError, match="SecAggPlusWorkflow"):
        api.run(Monitored(make_strategy(api, "FedAvg"), make_secure_monitor()), make_nodes(), round_count=1)
    with pytest.raises(InputError, match="exclude must be False"):
        Monitored(make_strategy(api, "FedAvg"), make_secure_monitor(), exclude=True)


# User-defined strategies.


class ExtraRoundFedAvg(FedAvg):
    def start(self, grid, initial_arrays, num_rounds, *, extra_round_count, **options):
        self.total_round_count = num_rounds + extra_round_count
        return super().start(grid, initial_arrays, self.total_round_count, **options)


class DelegatingWrapper(Strategy):
    def __init__(self, inner):
        self.inner = inner
        self.call_counts = collections.Counter()

    def configure_train(self, *args):
        return self.inner.configure_train(*args)

    def aggregate_train(self, *args):
        self.call_counts["aggregate_train"] += 1
        return self.inner.aggregate_train(*args)

    def configure_evaluate(self, *args):
        return self.inner.configure_evaluate(*args)

    def aggregate_evaluate(self, *args):
        return self.inner.aggregate_evaluate(*args)

    def summary(self):
        self.inner.summary()


class InnerLoopWrapper(DelegatingWrapper):
    def start(self, *args, **kwargs):
        return self.inner.start(*args, **kwargs)


class OuterLoopWrapper(DelegatingWrapper):
    def start(self, grid, initial_arrays, num_rounds, *, extra_round_count, **options):
        return super().start(grid, initial_arrays, num_rounds + extra_round_count, **options)


@pytest.mark.parametrize("wrap", [lambda inner: inner, InnerLoopWrapper, OuterLoopWrapper])
def test_overridden_start_runs_with_monitoring(wrap):
    inner = ExtraRoundFedAvg()
    strategy = Monitored(wrap(inner), ScriptedMonitor([LAST_NODE]), exclude=True)
    result = MESSAGE_API.run(strategy, make_nodes(), round_count=2, extra_round_count=1)
    assert result.get_clients("flagged") == [[LAST_NODE]] * 3 and strategy.monitor.rounds == 3
    assert_same_model(result.model, MESSAGE_API.run(FedAvg(), make_nodes_except([LAST_NODE])).model)
    assert "aggregate_train" not in vars(inner)


def test_start_that_bypasses_aggregate_train_logs_warning(caplog):
    class NoTraining(FedAvg):
        def start(self):
            return "result"

    assert Monitored(NoTraining()).start() == "result"
    assert "No round was monitored: NoTraining.start" in caplog.text


def test_user_defined_wrapper_around_monitored_works():
    strategy = DelegatingWrapper(Monitored(FedAvg(), ScriptedMonitor([LAST_NODE]), exclude=True))
    result = MESSAGE_API.run(strategy, make_nodes())
    assert result.get_clients("flagged") == [[LAST_NODE]] * 3 and strategy.call_counts == {"aggregate_train": 3}


@all_apis
def test_attributes_are_read_and_written_through_wrapper(api):
    inner = api.make_strategy("FedAvg", fraction_evaluate=0.5)
    strategy = Monitored(inner)
    assert strategy.fraction_evaluate == 0.5 and copy.copy(strategy).strategy is inner
    strategy.fraction_evaluate = 0.25
    assert inner.fraction_evaluate == 0.25
    with pytest.raises(AttributeError, match="missing_attribute"):
        _ = strategy.missing_attribute


def test_user_defined_strategy_receives_additional_records():
    class FirstControl(FedAvg):
        def aggregate_train(self, server_round, replies):
            self.control = replies[0].content["control"]["variate"].numpy()
            return replies[0].content["arrays"], None

    def add_control(content):
        return RecordDict({"control": encode_record({"variate": np.ones(2)}), "arrays": content["arrays"]})

    strategy = Monitored(FirstControl(), ScriptedMonitor([LAST_NODE]))
    result = MESSAGE_API.run(strategy, make_nodes(edit_content=add_control), round_count=1)
    assert result.client_lists == [{"frida-flagged": [LAST_NODE], "frida-invalid": [], "frida-no-verdict": []}]
    assert strategy.control.tolist() == [1, 1]


def test_per_client_models_give_no_verdict_and_same_model():
    class Personalized(FedAvg):
        def configure_train(self, *args):
            messages = list(super().configure_train(*args))
            messages[0].content = RecordDict({"arrays": encode_record(cast_weights(INITIAL_MODEL, np.float16))})
            return messages

    actual = MESSAGE_API.run(Monitored(Personalized(), ScriptedMonitor(NODE_IDS), exclude=True), make_nodes())
    assert actual.get_clients("no-verdict") == [list(NODE_IDS)] * 3
    assert_same_model(actual.model, MESSAGE_API.run(Personalized(), make_nodes()).model)


@pytest.mark.parametrize("name", ["flower", "flower_secure"])
def test_example_has_no_dependency_for_superlink_to_download(name):
    project = tomllib.loads((Path(__file__).parents[2] / f"examples/{name}/pyproject.toml").read_text())["project"]
    assert project["dependencies"] == []
