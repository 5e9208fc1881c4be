"""Keeps the table `detections` at one revision of each detector, without rewriting or deleting a part.

A part that has rows of another revision moves to `superseded/`. Its other rows return to the table as a new part.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from frida_jax.store.history import find_detector_indices
from frida_jax.store.index import PART_ERRORS, TableIndex
from frida_jax.store.manifest import PointRecord
from frida_jax.store.parts import Segment, encode_part, get_part_name, open_part
from frida_jax.store.result_directory import ResultDirectory, WriteFunction
from frida_jax.store.schema import SUPERSEDED_DIRECTORY_NAME

_LOGGER = logging.getLogger(__name__)
_STAGED_PART_NAME = ".staging/retained-rows"


class _Selection(NamedTuple):
    """The rows of a segment that have one of these rounds and one of these labels."""

    segment: Segment
    rounds: range
    labels: list[str]


class RevisionSwitch:
    """Moves rows between `detections/` and `superseded/`. The caller must hold the lock of the tables.

    Args:
        directory: The result directory.
        index: The index of its table `detections`.
        points: By id, the points whose revisions the table must have.
        write: Writes a file under that lock.
    """

    def __init__(
        self, directory: ResultDirectory, index: TableIndex, points: Mapping[str, PointRecord], write: WriteFunction
    ) -> None:
        self._path = directory.path
        self._index = index
        self._points = points
        self._write = write

    def remove_superseded_rows(self) -> None:
        """Move each part that has rows of another revision, and replace it with a part of its other rows."""
        self._index.refresh()
        for path, segments in self._index.list_segments_by_part().items():
            selections = [_Selection(segment, segment.rounds, self._list_labels(segment)) for segment in segments]
            if all(len(selection.labels) == len(selection.segment.detectors) for selection in selections):
                continue
            content = self._copy_rows(path.read_bytes(), [selection for selection in selections if selection.labels])
            if content:  # It is staged first, so that its rows are absent only between two renames.
                self._write(_STAGED_PART_NAME, content)
            (self._path / SUPERSEDED_DIRECTORY_NAME).mkdir(exist_ok=True)
            path.rename(self._path / SUPERSEDED_DIRECTORY_NAME / path.name)
            if content:
                (self._path / _STAGED_PART_NAME).replace(self._path / self._get_new_part_name(content))
        self._index.refresh()

    def restore_current_rows(self) -> bool:
        """Copy from `superseded/` the rows that the table lacks, and return whether there were any.

        There are some after an edit is undone, and after a crash in `remove_superseded_rows`.
        """
        has_restored_rows = False
        for path in sorted(self._path.glob(f"{SUPERSEDED_DIRECTORY_NAME}/[!._]*.parquet")):
            source = path.read_bytes()
            try:
                segments = self._index.parse_part(path.name, source)
            except PART_ERRORS as error:
                _LOGGER.warning("%s is damaged (%s), so no rows are restored from it.", path, error)
                continue
            if content := self._copy_rows(source, list(self._select_missing_rows(segments))):
                self._write(str(self._get_new_part_name(content)), content)
                self._index.refresh()
                has_restored_rows = True
        return has_restored_rows

    def _list_labels(self, segment: Segment) -> list[str]:
        """Return the segment's labels whose rows are of the current revision."""
        point = self._points.get(segment.point_id)
        return [
            label for label, revision in segment.detectors.items() if point and point.get_revision(label) == revision
        ]

    def _select_missing_rows(self, segments: Sequence[Segment]) -> Iterator[_Selection]:
        for segment in segments:
            revisions = {label: segment.detectors[label] for label in self._list_labels(segment)}
            for rounds, labels in self._index.find_missing_detections(segment.run, segment.rounds, revisions).items():
                yield _Selection(segment, rounds, labels)

    def _get_new_part_name(self, content: bytes) -> Path:
        return Path("detections", get_part_name(self._index.part_count + 1, content))

    def _copy_rows(self, source: bytes, selections: Sequence[_Selection]) -> bytes | None:
        """Return the content of a part with the selected rows of the part `source`, or None without a selection."""
        if not selections:
            return None
        source_rows = open_part(source, self._index.schema).read().replace_schema_metadata()
        tables, segments = [], []
        first_row = 0
        for segment, rounds, labels in selections:
            rows = source_rows.slice(segment.first_row, segment.row_count)
            has_label = find_detector_indices(rows["detector"], labels) < len(labels)
            rows = rows.filter(has_label & np.isin(rows["round"], rounds))
            tables.append(rows)
            segments.append(
                segment._replace(
                    first_round=rounds[0],
                    last_round=rounds[-1],
                    detectors={label: segment.detectors[label] for label in labels},
                    first_row=first_row,
                    row_count=len(rows),
                )
            )
            first_row += len(rows)
        return encode_part(pa.concat_tables(tables), segments)
