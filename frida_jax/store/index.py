"""An index of the runs and rounds in a table, built from the metadata of its parts."""

import collections
import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import pyarrow as pa

from frida_jax.core.errors import InputError
from frida_jax.store.format_1 import read_format_1_segments
from frida_jax.store.parts import Segment, read_rows, read_segments
from frida_jax.store.schema import SCHEMA_PART_NAME

# Called with the path of a damaged part and the cause. If it returns, the part is excluded from the index.
DamageHandler = Callable[[Path, str], None]
# What parsing a damaged part raises. Its content is in memory, so an OSError is Arrow's for a corrupt page.
PART_ERRORS = (pa.ArrowException, OSError, KeyError, TypeError, ValueError)


def raise_damage_error(path: Path, cause: str) -> None:
    """Raise an `InputError` that says how to recover from a damaged part.

    Args:
        path: The part.
        cause: Why it failed verification.
    """
    directory = path.parents[1]
    raise InputError(
        f"{path} is damaged: {cause}. To recompute its rows, run the experiment again: "
        f"frida-jax run --config={directory / 'config.json'} --out={directory}. "
        "To read the other rows as they are, move that file out of the directory."
    )


class TableIndex:
    """The segments of a table, as of the last `refresh`.

    Args:
        directory: The table's directory.
        schema: The schema that each part must have.
        is_known_point: Returns whether a point's id belongs to the experiment.
        on_damage: Called for each damaged part.
    """

    def __init__(
        self, directory: Path, schema: pa.Schema, is_known_point: Callable[[str], bool], on_damage: DamageHandler
    ) -> None:
        self._directory = directory
        self.schema = schema
        self._is_known_point = is_known_point
        self._on_damage = on_damage
        self._paths: set[Path] = set()
        self._segments: dict[str, list[tuple[Path, Segment]]] = collections.defaultdict(list)

    @property
    def part_count(self) -> int:
        """The number of parts that have rows."""
        return len(self._paths)

    def refresh(self) -> None:
        """Verify and add the new parts. Parts are immutable, so none is read twice unless one has been removed."""
        paths = self._list_parts()
        if not self._paths <= paths:
            self._paths.clear()
            self._segments.clear()
        for path in sorted(paths - self._paths):
            try:
                content = path.read_bytes()
            except FileNotFoundError:  # Another process has moved it.
                continue
            try:
                segments = self.parse_part(path.name, content)
                self._check_segments(segments)
            except PART_ERRORS as error:
                self._on_damage(path, str(error).partition("\n")[0].rstrip("."))
                continue
            for segment in segments:
                self._segments[segment.run].append((path, segment))
            self._paths.add(path)

    def parse_part(self, file_name: str, content: bytes) -> list[Segment]:
        """Return the segments of a part in any format, or raise one of `PART_ERRORS` if it is damaged.

        Args:
            file_name: The part's file name.
            content: Its bytes.
        """
        return read_format_1_segments(file_name, content, self.schema) or read_segments(file_name, content, self.schema)

    def list_segments_by_part(self) -> dict[Path, list[Segment]]:
        """Return the segments of each part that has any."""
        segments_by_part = collections.defaultdict(list)
        for path, segment in itertools.chain.from_iterable(self._segments.values()):
            segments_by_part[path].append(segment)
        return segments_by_part

    def has_new_parts(self) -> bool:
        """Return whether a part has appeared since the last `refresh`."""
        return not self._list_parts() <= self._paths

    def get_segments(self, run_name: str) -> list[tuple[Path, Segment]]:
        """Return a run's segments, each with the path of its part.

        Args:
            run_name: What `get_run_name` returns for the run.
        """
        return self._segments.get(run_name, [])

    def find_missing_rounds(self, run_name: str, rounds: range, detector: tuple[str, int] | None = None) -> list[range]:
        """Return the intervals of rounds for which a run has no rows, in increasing order.

        Args:
            run_name: What `get_run_name` returns for the run.
            rounds: The consecutive round numbers to search.
            detector: If set, only rows with this label and revision count.
        """
        stored_intervals = sorted(
            (segment.first_round, segment.last_round + 1)
            for _, segment in self.get_segments(run_name)
            if detector is None or detector in segment.detectors.items()
        )
        gaps = []
        next_round = rounds.start
        for start, stop in [*stored_intervals, (rounds.stop, rounds.stop)]:
            if gap := range(next_round, min(start, rounds.stop)):
                gaps.append(gap)
            next_round = max(next_round, stop)
        return gaps

    def find_missing_detections(
        self, run_name: str, rounds: range, revisions: Mapping[str, int]
    ) -> dict[range, list[str]]:
        """Return each interval of rounds for which a run lacks a detector's rows, with the labels that lack it.

        Args:
            run_name: What `get_run_name` returns for the run.
            rounds: The consecutive round numbers to search.
            revisions: The revision of each label to search for.
        """
        labels_by_rounds = collections.defaultdict(list)
        for label, revision in revisions.items():
            for gap in self.find_missing_rounds(run_name, rounds, (label, revision)):
                labels_by_rounds[gap].append(label)
        return labels_by_rounds

    def read_runs(self, run_names: Sequence[str], columns: list[str]) -> dict[str, list[pa.Table]]:
        """Return the rows of each run's segments, in the order of their rounds. Each part is opened once.

        Args:
            run_names: What `get_run_name` returns for each run.
            columns: The columns to read.
        """
        segments_by_part: dict[Path, list[Segment]] = collections.defaultdict(list)
        for run_name in run_names:
            for path, segment in self.get_segments(run_name):
                segments_by_part[path].append(segment)
        rows_by_run = collections.defaultdict(list)
        for path, segments in segments_by_part.items():
            for segment, rows in zip(segments, read_rows(path, segments, columns), strict=True):
                rows_by_run[segment.run].append((segment.first_round, rows))
        return {name: [rows for _, rows in sorted(rows_by_run[name], key=operator.itemgetter(0))] for name in run_names}

    def _list_parts(self) -> set[Path]:
        return set(self._directory.glob("[!._]*.parquet")) - {self._directory / SCHEMA_PART_NAME}

    def _check_segments(self, segments: Collection[Segment]) -> None:
        for segment in segments:
            if not self._is_known_point(segment.point_id):
                raise ValueError(f"the run {segment.run} belongs to another experiment")
            for path, other in self.get_segments(segment.run):
                rounds_overlap = other.first_round <= segment.last_round and segment.first_round <= other.last_round
                if rounds_overlap and (not other.detectors or other.detectors.keys() & segment.detectors.keys()):
                    raise ValueError(f"the part duplicates rows of {path.name}")
