import pytest

from frida_jax import InputError
from frida_jax.backends.memory import count_bytes, get_memory_budget
from frida_jax.config.build import build_experiment
from frida_jax.sweep.layout import compile_within_budget
from frida_jax.sweep.program import get_state_shapes
from tests.fixtures import Shared

LARGE_BUDGET = 2**34


class EstimatedProgram:
    """Replaces `Program` with a linear model of its memory, so that the search over layouts compiles nothing."""

    may_hang = False

    def __init__(self, point, layout):
        self.point, self.layout = point, layout
        sample_count = sum(getattr(detector, "samples", 0) for detector in point.federation.detectors.values())
        copies_per_client = 4 + (layout.blocks.gradients or sample_count)
        copy_count = layout.device_count * layout.runs_per_device * (2 + layout.blocks.clients * copies_per_client)
        data_bytes = count_bytes((point.dataset.train, point.dataset.test))
        self.memory_bytes = data_bytes + copy_count * count_bytes(get_state_shapes(point).model)


@pytest.fixture(params=["estimated", pytest.param("compiled", marks=pytest.mark.exhaustive)])
def memory_analysis(request, monkeypatch):
    if request.param == "estimated":
        monkeypatch.setattr("frida_jax.sweep.layout.Program", EstimatedProgram)


def build_point(config, **overrides):
    return build_experiment(config, overrides).points[0]


@pytest.mark.usefixtures("memory_analysis")
def test_chunk_size_shrinks_to_the_budget(tiny):
    point = build_point(tiny, execution={"devices": 1, "run_mapping": "vmap"})
    full = compile_within_budget(point, 64, LARGE_BUDGET)
    reduced = compile_within_budget(point, 64, full.memory_bytes // 3)
    assert full.layout.chunk_size == 64 and 4 <= reduced.layout.chunk_size < 22
    assert reduced.memory_bytes <= full.memory_bytes // 3


@pytest.mark.usefixtures("memory_analysis")
def test_client_block_shrinks_if_one_run_exceeds_the_budget(tiny):
    point = build_point(tiny, clients=16, model={"hidden": [200, 200]}, execution={"clients_at_once": 16})
    full = compile_within_budget(point, 1, LARGE_BUDGET)
    reduced = compile_within_budget(point, 1, full.memory_bytes // 2)
    assert 1 < reduced.layout.blocks.clients < 16 and reduced.memory_bytes <= full.memory_bytes // 2


@pytest.mark.usefixtures("memory_analysis")
def test_gradient_block_shrinks_last(tiny):
    detectors = [{"name": "orthogonality", "samples": 150}]
    point = build_point(tiny | {"model": Shared(200), "detectors": detectors, "execution": {"clients_at_once": 1}})
    full = compile_within_budget(point, 1, LARGE_BUDGET)
    if point.plan.platform == "cpu":  # The first reduction stops sharding the clients.
        full = compile_within_budget(point, 1, full.memory_bytes - 1)
    assert (full.layout.device_count, full.layout.blocks.gradients) == (1, None)
    reduced = compile_within_budget(point, 1, full.memory_bytes // 2)
    assert reduced.layout.blocks.gradients == 32 and reduced.memory_bytes <= full.memory_bytes // 2


def test_memory_error_states_required_and_available_bytes(tiny):
    message = r"needs at least \d+ KiB \(38 KiB of it for the data\), but 20 KiB are available"
    with pytest.raises(InputError, match=message):
        compile_within_budget(build_point(tiny), 1, get_memory_budget("20KiB"))


def test_memory_is_constant_in_rounds_and_nearly_constant_in_clients(tiny):
    def measure_memory(**overrides):
        point = build_point(
            tiny,
            model={"hidden": [200, 200]},
            data={"samples_per_client": 4},
            execution={"clients_at_once": 1, "devices": 1},
            **overrides,
        )
        return compile_within_budget(point, 1, LARGE_BUDGET).memory_bytes

    baseline_bytes = measure_memory(rounds=10)
    assert measure_memory(rounds=1_000) == baseline_bytes
    assert measure_memory(clients=200) < 1.1 * baseline_bytes
