"""Natural sort order, for the names of clients and rounds."""

import re


def get_natural_sort_key(name: str) -> tuple[list[int | str], str]:
    """Return a key that compares digit runs as numbers and ignores case: round-2 < round-10, and ann < Ben.

    Args:
        name: Any string. It also breaks ties, so that the order is total.
    """
    parts = re.split(r"(\d{1,1000})", name)  # Odd indices hold digits. `int` rejects a much longer run.
    return [int(part) if index % 2 else part.casefold() for index, part in enumerate(parts)], name
