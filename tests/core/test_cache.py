import os
import subprocess
import sys

import pytest

from frida_jax.core import cache
from frida_jax.core.cache import load_or_compute


def test_cache_misses_only_on_new_key_new_code_or_corrupt_entry(tmp_path, monkeypatch):
    assert load_or_compute(tmp_path, "a", lambda: b"first\n") == b"first\n"
    assert load_or_compute(tmp_path, "a", lambda: b"unused") == b"first\n"
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert load_or_compute(tmp_path, "a", lambda: b"recomputed") == b"recomputed"
    assert load_or_compute(tmp_path, "b", lambda: b"other") == b"other"
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_TIMESTAMPS_AT_IMPORT", [])
        assert load_or_compute(tmp_path, "a", lambda: b"imported before an edit") == b"imported before an edit"
    monkeypatch.setattr(cache, "VERSION_AT_IMPORT", "newer")
    assert load_or_compute(tmp_path, "a", lambda: b"upgraded") == b"upgraded"


def test_unwritable_cache_is_ignored(tmp_path):
    (tmp_path / "file").touch()
    assert load_or_compute(tmp_path / "file" / "cache", "a", lambda: b"computed") == b"computed"


@pytest.mark.process
def test_truncated_program_is_recompiled_and_cached(tmp_path):
    script = "import frida_jax, jax; frida_jax.configure(); print(jax.jit(lambda x: 2 * x)(21))"
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-W", "error::UserWarning", "-c", script]
    subprocess.run(command, env=environment, check=True)
    (path,) = tmp_path.glob("*lambda*-cache")
    size = path.stat().st_size
    os.truncate(path, size // 2)
    assert subprocess.run(command, env=environment, check=True, capture_output=True).stdout == b"42\n"
    assert path.stat().st_size > 0.9 * size
    cache.delete_truncated_programs(tmp_path)
    assert path.exists()


def test_least_recently_used_entries_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 25)
    for name, (accessed_at, modified_at) in {"read": (4, 1), "old": (2, 2), "new": (3, 3)}.items():
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (accessed_at, modified_at))
    cache.evict_old_entries(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "read"]
