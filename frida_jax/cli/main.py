"""The entry point of `frida-jax`: runs a command, and maps its errors to exit statuses."""

import gc
import importlib
import io
import sys
from collections.abc import Sequence

from frida_jax.cli.arguments import parse_arguments
from frida_jax.core.errors import InputError
from frida_jax.core.interrupts import is_caused_by_interrupt, retry_ignored_interrupts

_EXIT_SYSTEM_ERROR = 1
_EXIT_INPUT_ERROR = 2
_EXIT_INTERRUPTED = 130
_RESUMABLE_COMMANDS = ("run", "submit", "game")
_RESUME_HINT = " What was saved is intact, and the same command continues from it."


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        arguments: The command line without the program's name, by default `sys.argv[1:]`.

    Returns:
        The exit status: 0 for success, 1 for an operating system error, 2 for invalid input, 130 for an interrupt.
    """
    options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may not fit the terminal's encoding.
    gc.set_threshold(50_000)  # Importing and tracing make millions of objects, and almost no garbage.
    hint = _RESUME_HINT if options.command in _RESUMABLE_COMMANDS else ""
    try:
        with retry_ignored_interrupts():  # Only this command is imported, since most import JAX, which takes seconds.
            importlib.import_module(f"frida_jax.cli.{options.command}").main(options)
    except BaseException as error:
        if is_caused_by_interrupt(error):
            return _report_failure(_EXIT_INTERRUPTED, f"interrupted.{hint}")
        if isinstance(error, InputError):
            return _report_failure(_EXIT_INPUT_ERROR, f"error: {error}")
        if isinstance(error, BrokenPipeError):  # The reader, such as `head`, has closed the pipe.
            return 0
        if isinstance(error, OSError | MemoryError):
            return _report_failure(_EXIT_SYSTEM_ERROR, f"stopped: {str(error) or 'out of memory'}.{hint}")
        raise
    return 0


def _report_failure(status: int, message: str) -> int:
    print(f"frida-jax: {message}", file=sys.stderr)
    return status
