"""Reads and writes tables of rewards as CSV."""

import csv
import io
import itertools
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frida_jax.core.errors import InputError, error_context

_MAX_BYTES = 16 * 2**20
_MAX_HEADER_LINE = 20
_DELIMITERS = ",;\t"
_NO_CLIENT = -1


class _RewardKey(NamedTuple):
    seed: str  # Empty if the file has no such column.
    client: int  # `_NO_CLIENT` if the file has no such column.
    participant_count: int

    def __str__(self) -> str:
        parts = [f"participants {self.participant_count}"]
        if self.client != _NO_CLIENT:
            parts.append(f"client {self.client}")
        if self.seed:
            parts.append(f"seed {self.seed}")
        return ", ".join(parts)


def read_rewards(path: str | os.PathLike[str]) -> np.ndarray:
    """Read a table of rewards from a CSV file.

    The file has the columns `participants` and `reward`, and optionally `seed` and `client`. Other columns, and title
    lines before the header, are ignored. The delimiter is a comma, a semicolon or a tab.

    Args:
        path: A UTF-8 file of at most 16 MiB.

    Returns:
        The rewards for 0 to N participants, of shape (seeds, N + 1), or (seeds, clients, N + 1) if there is a `client`
        column. Without a `seed` column, there is one seed. `intervals` takes this array, and `solve` its mean over
        axis 0.

    Raises:
        InputError: If the file is unreadable, or a reward is invalid, duplicated or missing.
    """
    with error_context(f"rewards {os.fspath(path)}"):
        file = Path(path).expanduser()
        if not file.is_file():
            raise InputError(f"there is no file {file.absolute()}")
        if file.stat().st_size > _MAX_BYTES:
            raise InputError(f"the file must have <= {_MAX_BYTES:,} bytes, got {file.stat().st_size:,}")
        with error_context("the file must be encoded as UTF-8"):
            lines = file.read_text("utf-8-sig").splitlines()
        return _build_table(_parse_rewards(lines))


def format_rewards_csv(by_seed: dict[int, np.ndarray]) -> bytes:
    """Return the content of a CSV file that `read_rewards` reads.

    Args:
        by_seed: For each seed, the rewards for 0 to N participants.
    """
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(("seed", "participants", "reward"))
    for seed, rewards in by_seed.items():
        writer.writerows((seed, participant_count, reward) for participant_count, reward in enumerate(rewards))
    return text.getvalue().encode()


def _parse_rewards(lines: list[str]) -> dict[_RewardKey, float]:
    header_index, delimiter = _find_header(lines)
    # Blank lines replace any title, so that the reader's line numbers are the file's.
    lines = [""] * header_index + lines[header_index:]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    stripped_rows = ([cell.strip() for cell in cells] for cells in reader)
    rows = filter(any, stripped_rows)
    column_names = [name.lower() for name in next(rows)]
    rewards = {}
    for cells in rows:
        with error_context(f"line {reader.line_num}"):
            # The first column may be unnamed, as the index that pandas writes is.
            for name, cell in itertools.zip_longest(column_names[1:], cells[1:]):
                if cell and not name:
                    raise InputError(f"the value {cell!r} has no column name")
            row = dict(itertools.zip_longest(column_names, cells, fillvalue=""))
            key = _RewardKey(
                seed=row.get("seed", ""),
                client=_parse_integer(row, "client") if "client" in row else _NO_CLIENT,
                participant_count=_parse_integer(row, "participants"),
            )
            if key in rewards:
                raise InputError(f"{key} already has a reward")
            rewards[key] = _parse_number(row, "reward")
    return rewards


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Return the index of the line that names the columns, and its delimiter."""
    for index, line in enumerate(lines[:_MAX_HEADER_LINE]):
        for delimiter in _DELIMITERS:
            names = [name.strip(' "').lower() for name in line.split(delimiter)]
            if names.count("participants") == names.count("reward") == 1:
                return index, delimiter
    raise InputError(
        f"one of the first {_MAX_HEADER_LINE} lines must name the columns participants and reward, once each"
    )


def _parse_number(row: dict[str, str], column: str) -> float:
    cell = row[column]
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell):
        raise InputError(f"{column}={cell!r} is ambiguous: the comma may separate thousands or decimals; remove it")
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{column} must be a finite number, got {cell!r}")
    return value


def _parse_integer(row: dict[str, str], column: str) -> int:
    value = _parse_number(row, column)
    if value < 0 or not value.is_integer():
        raise InputError(f"{column} must be an integer >= 0, got {row[column]!r}")
    return int(value)


def _build_table(rewards: dict[_RewardKey, float]) -> np.ndarray:
    if not rewards:
        raise InputError("the file has no rewards")
    seeds = sorted({key.seed for key in rewards})
    clients = sorted({key.client for key in rewards})
    max_participant_count = max(key.participant_count for key in rewards)
    values = []
    for seed, client in itertools.product(seeds, clients):
        # The range is lazy, so the first gap ends the loop, however large a number in the file is.
        for participant_count in range(max_participant_count + 1):
            key = _RewardKey(seed, client, participant_count)
            if key not in rewards:
                raise InputError(f"the file has no reward for {key}")
            values.append(rewards[key])
    table = np.reshape(values, (len(seeds), len(clients), -1))
    return table[:, 0] if clients == [_NO_CLIENT] else table
