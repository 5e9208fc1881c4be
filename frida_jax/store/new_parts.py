"""Encodes the rows that a table lacks as a new part."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from frida_jax.store.history import Columns, make_detection_columns, make_round_columns
from frida_jax.store.index import TableIndex
from frida_jax.store.manifest import Manifest
from frida_jax.store.parts import Segment, encode_part
from frida_jax.store.run_results import RunResults, Split
from frida_jax.store.schema import COLUMN_TYPES


class _NewSegment(NamedTuple):
    """A segment that is not yet written. `columns` lacks the swept keys and the seed."""

    results: RunResults
    rounds: range
    labels: list[str]
    columns: Columns


def encode_missing_rows(table: str, index: TableIndex, manifest: Manifest, runs: Sequence[RunResults]) -> bytes | None:
    """Return a part with the rows of `runs` that a table lacks, or None if it has them all.

    Args:
        table: The table's name.
        index: Its up-to-date index.
        manifest: The experiment, which encodes the swept values.
        runs: At most one entry for each run.
    """
    if table == "splits":
        new_segments = list(_find_new_splits(index, runs))
    else:
        find_segments = _find_new_rounds if table == "rounds" else _find_new_detections
        new_segments = list(itertools.chain.from_iterable(find_segments(index, results) for results in runs))
    return _encode_segments(table, index.schema, manifest, new_segments) if new_segments else None


def find_rounds_without_split(index: TableIndex, run_name: str, rounds: range) -> list[range]:
    """Return the intervals of rounds whose clients have no rows in `splits`. A segment of round 0 has all clients.

    Args:
        index: The index of `splits`.
        run_name: What `get_run_name` returns for the run.
        rounds: The consecutive round numbers to search.
    """
    has_all_clients = any(not segment.last_round for _, segment in index.get_segments(run_name))
    return [] if has_all_clients else index.find_missing_rounds(run_name, rounds)


def _find_new_splits(index: TableIndex, runs: Sequence[RunResults]) -> Iterator[_NewSegment]:
    sampled_names = [results.run_name for results in runs if results.split.client_ids is not None]
    stored_rows = index.read_runs(sampled_names, ["client"])
    for results in runs:
        for rounds in find_rounds_without_split(index, results.run_name, results.rounds):
            if results.split.client_ids is None:
                client_ids = np.arange(len(results.split.counts))
                yield _NewSegment(results, range(1), [], _make_split_columns(results.split, client_ids))
                continue
            segments = stored_rows[results.run_name]
            stored_ids = np.concatenate([np.zeros(0, int), *(rows["client"] for rows in segments)])
            client_ids = np.setdiff1d(results.select_history(rounds).get_client_ids(), stored_ids)
            segments.append(pa.table({"client": client_ids}))
            yield _NewSegment(results, rounds, [], _make_split_columns(results.split, client_ids))


def _find_new_rounds(index: TableIndex, results: RunResults) -> Iterator[_NewSegment]:
    for rounds in index.find_missing_rounds(results.run_name, results.rounds):
        yield _NewSegment(results, rounds, [], make_round_columns(results.select_history(rounds), rounds.start))


def _find_new_detections(index: TableIndex, results: RunResults) -> Iterator[_NewSegment]:
    revisions = results.point.detector_revisions
    for rounds, labels in index.find_missing_detections(results.run_name, results.rounds, revisions).items():
        history = results.select_history(rounds)
        columns = make_detection_columns(history, rounds.start, results.point.detectors, labels)
        yield _NewSegment(results, rounds, labels, columns)


def _encode_segments(table: str, schema: pa.Schema, manifest: Manifest, new_segments: Sequence[_NewSegment]) -> bytes:
    segments = []
    constants = []  # Of each segment: the columns that have one value in all its rows.
    first_row = 0
    for results, rounds, labels, columns in new_segments:
        segment = Segment(
            run=results.run_name,
            first_round=rounds[0],
            last_round=rounds[-1],
            detectors={label: results.point.get_revision(label) for label in labels},
            execution=results.execution_id,
            first_row=first_row,
            row_count=len(next(iter(columns.values()))),
        )
        segments.append(segment)
        constants.append(manifest.encode_swept_values(results.point) | {"seed": results.seed})
        first_row += segment.row_count

    arrays = {
        name: pa.array(np.concatenate([segment.columns[name] for segment in new_segments]), schema.field(name).type)
        for name in COLUMN_TYPES[table]
    }
    segment_indices = np.repeat(np.arange(len(segments)), [segment.row_count for segment in segments])
    for name in constants[0]:
        by_segment = pa.array([values[name] for values in constants], schema.field(name).type)
        arrays[name] = by_segment.take(segment_indices)
    return encode_part(pa.table(arrays, schema), segments)


def _make_split_columns(split: Split, client_ids: Int[np.ndarray, " clients"]) -> Columns:
    positions = client_ids if split.client_ids is None else np.searchsorted(split.client_ids, client_ids)
    client_names = np.array([str(split.client_names[position]) for position in positions], object)
    label_names = np.array([str(name) for name in split.label_names], object)
    return {
        "client": np.repeat(client_ids, len(label_names)),
        "client_name": np.repeat(client_names, len(label_names)),
        "label": np.tile(label_names, len(client_ids)),
        "samples": split.counts[positions].ravel(),
    }
