"""Makes Ctrl-C stop a run wherever it arrives."""

import _thread
import contextlib
import sys
import threading
from collections.abc import Iterator

_RETRY_SECONDS = 0.01


@contextlib.contextmanager
def retry_ignored_interrupts() -> Iterator[None]:
    """Deliver a `KeyboardInterrupt` again if Python ignored it, as it does in JAX's garbage collection callback."""
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(_RETRY_SECONDS, _thread.interrupt_main).start()
        else:
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook


def is_caused_by_interrupt(error: BaseException | None) -> bool:
    """Return whether `error` is a `KeyboardInterrupt`, or replaced one, as an extension module's import does.

    Args:
        error: The exception whose chain of causes and contexts is searched.
    """
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or is_caused_by_interrupt(error.__cause__ or error.__context__)
    )
