"""The exception for invalid input, and helpers that compose its messages."""

import contextlib
import difflib
import traceback
from collections.abc import Iterable, Iterator

from frida_jax.core.source_paths import is_user_file

_MIN_SIMILARITY = 0.65
# A typo rarely changes the first letter, so a candidate with another one must be more similar.
_FIRST_LETTER_PENALTY = 0.15


class InputError(ValueError):
    """A config, file, directory or user-defined component is invalid.

    The message names the parameter, the expected value and the actual one. The command prints it without a traceback,
    and exits with status 2.
    """


def make_unknown_name_error(
    kind: str, name: object, known_names: Iterable[str], also_suggest: Iterable[str] = ()
) -> InputError:
    """Return the error for an unknown name. It lists the known names, and suggests a similar one if there is one.

    Args:
        kind: What the name identifies, such as "key" or "data.name".
        name: The unknown name.
        known_names: The valid names.
        also_suggest: Further names that may be suggested, but are not listed.
    """
    names = list(known_names)
    similarities = {candidate: _compute_similarity(str(name), candidate) for candidate in (*names, *also_suggest)}
    nearest = max(similarities, key=similarities.__getitem__, default="")
    hint = f" Did you mean {nearest!r}?" if similarities.get(nearest, 0) >= _MIN_SIMILARITY else ""
    return InputError(f"unknown {kind} {name!r}.{hint} Known: {', '.join(names) or 'none'}.")


def _compute_similarity(name: str, candidate: str) -> float:
    """Return the lowest similarity among the dotted parts, from the last, so that a shared section adds nothing."""
    name_parts = reversed(name.casefold().split("."))
    candidate_parts = reversed(candidate.casefold().split("."))
    return min(map(_compute_part_similarity, name_parts, candidate_parts, strict=False))


def _compute_part_similarity(part: str, candidate_part: str) -> float:
    penalty = 0 if part[:1] == candidate_part[:1] else _FIRST_LETTER_PENALTY
    return difflib.SequenceMatcher(None, part, candidate_part).ratio() - penalty


@contextlib.contextmanager
def error_context(prefix: str) -> Iterator[None]:
    """Re-raise any exception from a user's file or code as an `InputError`.

    Args:
        prefix: The start of the message, which names the file or the component.

    Raises:
        InputError: If the block raises. For another exception type, the message has its name, its first line, and the
            innermost source location in the user's code.
    """
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from error
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
        location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise InputError(f"{prefix}: {type(error).__name__}: {first_line}{location}") from error
