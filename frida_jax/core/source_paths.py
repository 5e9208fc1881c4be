"""Distinguishes a user's source files from those of this package and of the libraries."""

import site
import sysconfig
from pathlib import Path

_LIBRARY_PREFIXES = (
    str(Path(__file__).parents[1]),
    "<",  # Generated and frozen code, such as "<string>".
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)


def is_user_file(file: str) -> bool:
    """Return whether `file` is outside this package, the standard library and the installed packages.

    Args:
        file: A source file's name, as a traceback or a code object has it.
    """
    return not file.startswith(_LIBRARY_PREFIXES)
