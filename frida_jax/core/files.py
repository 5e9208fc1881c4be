"""Atomic writes."""

import os
import uuid
from pathlib import Path


def write_atomically(path: Path, content: bytes, *, staging_path: Path | None = None, mode: int = 0o666) -> None:
    """Replace a file, so that after a crash it has either its old content or all of the new.

    Args:
        path: The file to write.
        content: Its new content.
        staging_path: The temporary file, on the same file system. By default it has a unique name beside `path`.
        mode: The file's permissions, before the umask.
    """
    staging_path = staging_path or path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(staging_path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        staging_path.replace(path)
    finally:
        staging_path.unlink(missing_ok=True)
