import errno
import os
import stat

import pytest

from frida_jax.core.files import write_atomically


def test_write_creates_and_replaces_file_without_leftovers(tmp_path):
    path = tmp_path / "file"
    for content in (b"first content", b"second"):
        write_atomically(path, content)
        assert path.read_bytes() == content
        assert list(tmp_path.iterdir()) == [path]


def test_failed_write_preserves_old_content_and_deletes_staging_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "file"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space left"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_staging_file_is_complete_and_synced_before_replacement(tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    staging_path = tmp_path / "staging"
    staging_path.write_bytes(b"left by a crashed write")
    contents_at_sync = []
    monkeypatch.setattr(os, "fsync", lambda _: contents_at_sync.append((path.read_bytes(), staging_path.read_bytes())))
    write_atomically(path, b"new", staging_path=staging_path)
    assert contents_at_sync == [(b"old", b"new")]
    assert path.read_bytes() == b"new"
    assert not staging_path.exists()


def test_mode_replaces_permissions_of_existing_file(tmp_path):
    path = tmp_path / "file"
    path.touch()
    path.chmod(0o644)
    write_atomically(path, b"private", mode=0o600)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
