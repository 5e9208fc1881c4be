"""Intercepts the calls that a strategy's overridden `start` makes to its methods."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock


@contextlib.contextmanager
def intercept_methods(targets: Iterable[object], handlers: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Route method calls through handlers until the context exits.

    Calls made while a handler runs are not intercepted, so a wrapper and the object that it wraps can both be targets.

    Args:
        targets: The objects to patch.
        handlers: By method name, a function that takes the original bound method and then the call's arguments.

    Yields:
        None, while the targets are patched.
    """
    is_handling = False

    def dispatch_call(handler: Callable[..., Any], method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_handling
        if is_handling:
            return method(*args, **kwargs)
        is_handling = True
        try:
            return handler(method, *args, **kwargs)
        finally:
            is_handling = False

    with contextlib.ExitStack() as stack:
        for target in targets:
            for name, handler in handlers.items():
                replacement = functools.partial(dispatch_call, handler, getattr(target, name))
                stack.enter_context(mock.patch.object(target, name, replacement))
        yield
