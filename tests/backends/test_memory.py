from types import SimpleNamespace

import jax
import pytest

from frida_jax import InputError
from frida_jax.backends import memory


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")]
)
def test_cgroup_limit_is_read(tmp_path, monkeypatch, line, file):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text("12345\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_PROCESS_CGROUPS_FILE", tmp_path / "cgroup")
    assert list(memory._list_cgroup_limits()) == [12345]


def mock_accelerators(monkeypatch, *statistics, platform_version="rocm"):
    client = SimpleNamespace(platform_version=platform_version)
    devices = [
        SimpleNamespace(platform="gpu", client=client, local_hardware_id=index, memory_stats=lambda entry=entry: entry)
        for index, entry in enumerate(statistics)
    ]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)


@pytest.mark.parametrize(
    ("statistics", "expected"),
    [
        ({"bytes_limit": 1_000, "bytes_in_use": 0}, 170),
        ({"bytes_limit": 1_000, "bytes_in_use": 100, "pool_bytes": 500}, 340),
        ({"bytes_limit": 750, "bytes_in_use": 50, "pool_bytes": 750}, 595),
        (None, 170),
    ],
    ids=["another process", "grown pool", "preallocated", "no statistics"],
)
def test_cuda_budget_excludes_memory_of_other_processes(monkeypatch, statistics, expected):
    mock_accelerators(monkeypatch, statistics, platform_version="PJRT C API\ncuda 13000")
    monkeypatch.setattr(memory, "_query_cuda_free_bytes", lambda ordinal: 200)
    assert memory.get_memory_budget(None) == expected


def test_budget_is_minimum_over_accelerators_and_limit(monkeypatch):
    mock_accelerators(monkeypatch, *({"bytes_limit": 1_000, "bytes_in_use": used} for used in (0, 600)))
    assert [memory.get_memory_budget(limit) for limit in (None, 100, 900)] == [340, 100, 340]


@pytest.mark.parametrize("statistics", [None, {"bytes_in_use": 5}, {"bytes_in_use": 5, "bytes_limit": -1}])
def test_accelerator_without_statistics_requires_limit(monkeypatch, statistics):
    mock_accelerators(monkeypatch, statistics)
    assert memory.get_memory_budget("2KiB") == 2_048 and memory.get_peak_bytes() is None
    with pytest.raises(InputError, match=r"set execution\.memory_limit"):
        memory.get_memory_budget(None)


@pytest.mark.parametrize(
    ("text", "size"), [(1000, 1000), ("8GiB", 8 * 2**30), ("1.5 gb", 15 * 10**8), ("2M", 2 * 10**6)]
)
def test_parse_bytes(text, size):
    assert memory.parse_bytes(text) == size
