"""Makes untrusted strings safe for messages, terminals and tables."""

import os

_MAX_LENGTH = 80


def truncate(text: str, max_length: int = _MAX_LENGTH) -> str:
    """Return `text`, ending in "..." if it was truncated.

    Args:
        text: Any string.
        max_length: The maximum length of the result.
    """
    return text if len(text) <= max_length else text[: max_length - 3] + "..."


def quote_value(value: object) -> str:
    """Return a truncated `repr`, for a value that may have any length and hold control characters.

    Args:
        value: Any object.
    """
    return truncate(repr(value))


def escape_unprintable(text: str, allowed: str = "") -> str:
    """Return `text` with a backslash escape for each character that could move a cursor or start a line.

    Args:
        text: Any string.
        allowed: Unprintable characters to leave as they are.
    """
    return "".join(char if char.isprintable() or char in allowed else ascii(char)[1:-1] for char in text)


def decode_file_name(file_name: str) -> str:
    """Return `file_name` with escapes for the bytes that are not UTF-8, which no table could store.

    Args:
        file_name: A name as `os` returns it.
    """
    return os.fsencode(file_name).decode(errors="backslashreplace")
