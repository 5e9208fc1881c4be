"""The Parquet tables of a result directory.

A save adds one part to each table, with the rows that the table lacks. It holds a lock while it finds and writes them,
so no two processes write the same row. A finished part is immutable.
"""

import copy
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from frida_jax.core.errors import InputError
from frida_jax.store.history import RunHistory, assemble_history, find_detector_indices
from frida_jax.store.index import DamageHandler, TableIndex, raise_damage_error
from frida_jax.store.manifest import Manifest, PointRecord
from frida_jax.store.new_parts import encode_missing_rows, find_rounds_without_split
from frida_jax.store.parts import encode_part, get_part_name
from frida_jax.store.result_directory import ResultDirectory, WriteFunction
from frida_jax.store.run_results import RunResults, get_run_name
from frida_jax.store.schema import COLUMN_TYPES, SCHEMA_PART_NAME
from frida_jax.store.superseded import RevisionSwitch

_MAX_ROWS_PER_READ = 2**21


class Tables:
    """The tables `splits`, `detections` and `rounds`.

    Queries see the parts that existed at the first query, or at the last `refresh` or `append`.

    Args:
        directory: The result directory.
        manifest: The experiment that it holds.
        on_damage: Called for each damaged part.
    """

    def __init__(
        self, directory: ResultDirectory, manifest: Manifest, on_damage: DamageHandler = raise_damage_error
    ) -> None:
        self.directory = directory
        self.manifest = manifest
        self._on_damage = on_damage
        self._point_ids = {point.id for point in manifest.points}
        self._applied_revisions: dict[str, dict[str, int]] | None = None

    def refresh(self) -> None:
        """Verify and index the new parts."""
        for index in reversed(self._indexes.values()):
            index.refresh()

    def has_new_parts(self) -> bool:
        """Return whether a part exists that queries do not see."""
        return any(index.has_new_parts() for index in self._indexes.values())

    def with_manifest(self, manifest: Manifest) -> Tables:
        """Return tables that share these indexes, so that no part is verified again.

        Args:
            manifest: A manifest that extends `self.manifest`.
        """
        tables = copy.copy(self)
        self._point_ids.update(point.id for point in manifest.points)
        tables.manifest = manifest
        tables._indexes = self._indexes
        return tables

    def get_schema(self, table: str) -> pa.Schema:
        """Return a table's Arrow schema: the swept keys, the seed, and the table's other columns.

        Args:
            table: The table's name.
        """
        column_types = self.manifest.columns | {"seed": "int64"} | COLUMN_TYPES[table]
        return pa.schema({name: pa.type_for_alias(type_name) for name, type_name in column_types.items()})

    def create(self) -> None:
        """Write each table's schema part, so that readers can open the table before it has rows."""
        with self.directory.open_writer("tables") as write:
            for table in COLUMN_TYPES:
                if not (self.directory.path / table / SCHEMA_PART_NAME).exists():
                    write(f"{table}/{SCHEMA_PART_NAME}", encode_part(self.get_schema(table).empty_table(), []))

    def apply_revisions(self) -> bool:
        """Make `detections` hold the rows of the revisions in the directory's manifest, and of no others.

        Returns:
            Whether the table has gained rows from `superseded/`.
        """
        with self.directory.open_writer("tables") as write:
            return self._switch_revisions(write, [])

    def append(self, results: Sequence[RunResults]) -> None:
        """Add the rows that the tables lack, as one part for each table.

        Args:
            results: At most one entry for each run. They may overlap the stored rows.

        Raises:
            InputError: If another process has edited one of their detectors.
        """
        with self.directory.open_writer("tables") as write:
            self._switch_revisions(write, [run.point for run in results])
            for table, index in self._indexes.items():
                index.refresh()
                if content := encode_missing_rows(table, index, self.manifest, results):
                    write(f"{table}/{get_part_name(index.part_count + 1, content)}", content)
                    index.refresh()

    def count_written_rounds(self, point: PointRecord, seed: int, labels: Collection[str] | None = None) -> int:
        """Return how many consecutive rounds of a run, from round 1, are in every table for every detector.

        Args:
            point: The run's sweep point.
            seed: The run's seed.
            labels: The detectors to require, by default all of the point's.
        """
        run_name = get_run_name(point, seed)
        rounds = range(1, point.rounds + 1)
        gaps = find_rounds_without_split(self._indexes["splits"], run_name, rounds)
        gaps += self._indexes["rounds"].find_missing_rounds(run_name, rounds)
        revisions = {label: point.get_revision(label) for label in (point.detectors if labels is None else labels)}
        gaps += self._indexes["detections"].find_missing_detections(run_name, rounds, revisions)
        return min((gap.start - 1 for gap in gaps), default=point.rounds)

    def count_runs_with_gaps(self) -> int:
        """Return how many runs have a row of a round that follows a missing one, or that another table lacks."""
        return sum(
            self.get_last_round(point, seed) > self.count_written_rounds(point, seed)
            for point in self.manifest.points
            for seed in point.seed_range
        )

    def get_last_round(self, point: PointRecord, seed: int) -> int:
        """Return the last round of a run for which any table has a row, or 0.

        Args:
            point: The run's sweep point.
            seed: The run's seed.
        """
        run_name = get_run_name(point, seed)
        return max(
            (segment.last_round for index in self._indexes.values() for _, segment in index.get_segments(run_name)),
            default=0,
        )

    def get_last_detection_round(self, point: PointRecord, seed: int, label: str) -> int:
        """Return the last round of a run for which a detector has a row, or 0.

        Args:
            point: The run's sweep point.
            seed: The run's seed.
            label: The detector's label.
        """
        segments = self._indexes["detections"].get_segments(get_run_name(point, seed))
        return max((segment.last_round for _, segment in segments if label in segment.detectors), default=0)

    def get_execution_id(self, point: PointRecord, seed: int) -> str | None:
        """Return the key in `Manifest.executions` of how a run's last rounds were computed, or None if unknown.

        Args:
            point: The run's sweep point.
            seed: The run's seed.
        """
        segments = [segment for _, segment in self._indexes["rounds"].get_segments(get_run_name(point, seed))]
        return max(segments, key=lambda segment: segment.last_round).execution if segments else None

    def read_histories(self, runs: Iterable[tuple[PointRecord, int]]) -> Iterator[tuple[PointRecord, int, RunHistory]]:
        """Yield the point, the seed and the finished rounds of each started run. Reads are batched to bound memory.

        Args:
            runs: Each run's sweep point and seed.
        """
        batch = []
        row_count = 0
        for point, seed in runs:
            if round_count := self.count_written_rounds(point, seed):
                batch.append((point, seed, round_count))
                row_count += round_count * max(len(point.detectors), 1) * point.cohort_size
            if row_count >= _MAX_ROWS_PER_READ:
                yield from self._read_batch(batch)
                batch = []
                row_count = 0
        yield from self._read_batch(batch)

    def read_sorted(self, table: str) -> pa.Table:
        """Return all rows by run, round, detector and client, an order that does not depend on the saves.

        Args:
            table: The table's name.
        """
        schema = self.get_schema(table)
        points = sorted(self.manifest.points, key=lambda point: point.id)
        points_by_run = {get_run_name(point, seed): point for point in points for seed in point.seed_range}
        runs = [
            _sort_rows(table, pa.concat_tables(segments).cast(schema), points_by_run[run_name])
            for run_name, segments in self._indexes[table].read_runs(list(points_by_run), schema.names).items()
            if segments
        ]
        return pa.concat_tables([schema.empty_table(), *runs])

    @functools.cached_property
    def _indexes(self) -> dict[str, TableIndex]:
        indexes = {
            table: TableIndex(
                self.directory.path / table, self.get_schema(table), self._is_known_point, self._on_damage
            )
            for table in COLUMN_TYPES
        }
        for index in reversed(indexes.values()):
            index.refresh()
        return indexes

    def _switch_revisions(self, write: WriteFunction, written_points: Sequence[PointRecord]) -> bool:
        """Do `apply_revisions` under the lock, and check that `written_points` have those revisions."""
        manifest = self.directory.read_manifest() if self.directory.has_manifest() else self.manifest
        points = {point.id: point for point in manifest.points}
        for point in written_points:
            for label, revision in point.detector_revisions.items():
                if points.get(point.id, point).get_revision(label) != revision:
                    raise InputError(
                        f"another process has edited the detector {label!r} in {self.directory.path}, so this one "
                        "cannot add its rows. Stop one of them, or choose another --out."
                    )
        revisions = {point.id: point.revisions for point in manifest.points if point.former_revisions}
        if not revisions or revisions == self._applied_revisions:
            return False
        switch = RevisionSwitch(self.directory, self._indexes["detections"], points, write)
        switch.remove_superseded_rows()
        has_restored_rows = switch.restore_current_rows()
        self._applied_revisions = revisions
        return has_restored_rows

    def _is_known_point(self, point_id: str) -> bool:
        if point_id not in self._point_ids:  # Another process may have added points.
            self._point_ids.update(point.id for point in self.directory.read_manifest().points)
        return point_id in self._point_ids

    def _read_batch(self, batch: list[tuple[PointRecord, int, int]]) -> Iterator[tuple[PointRecord, int, RunHistory]]:
        run_names = [get_run_name(point, seed) for point, seed, _ in batch]
        detection_rows = self._indexes["detections"].read_runs(run_names, list(COLUMN_TYPES["detections"]))
        round_rows = self._indexes["rounds"].read_runs(run_names, list(COLUMN_TYPES["rounds"]))
        for run_name, (point, seed, round_count) in zip(run_names, batch, strict=True):
            history = assemble_history(
                detection_rows[run_name],
                round_rows[run_name],
                round_count=round_count,
                labels=point.detectors,
                cohort_size=point.cohort_size,
                is_sampled=point.cohort_size < point.settings["clients"],
            )
            yield point, seed, history


def _sort_rows(table: str, rows: pa.Table, point: PointRecord) -> pa.Table:
    """Sort one run's rows, whose segments are in the order of their first rounds. Removed detectors come last."""
    if table == "splits":
        return rows.sort_by("client")
    if table == "detections":
        labels = dict.fromkeys([*point.detectors, *sorted(revision.label for revision in point.former_revisions)])
        return rows.take(np.lexsort([find_detector_indices(rows["detector"], list(labels)), rows["round"]]))
    return rows
