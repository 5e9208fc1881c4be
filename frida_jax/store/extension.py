"""Decides whether an experiment extends the one in a result directory, and which of its detectors were edited.

A detector that the policy does not read is *passive*: it cannot change training, so it may be added, edited or removed.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from frida_jax.core.errors import InputError, error_context
from frida_jax.store.manifest import (
    UNTRACEABLE,
    DetectorRevision,
    Manifest,
    PointRecord,
    check_same_settings,
    format_setting,
    get_detector_label,
)


def extend_manifest(stored: Manifest, new: Manifest) -> Manifest:
    """Return the manifest of a directory after an experiment is added to it.

    The result has the points of `new`. Those that are already stored keep their ids and their detectors' revisions.

    Args:
        stored: The directory's manifest.
        new: An experiment that contains every run of `stored`. It may have more points, seeds and rounds, and other
            passive detectors.

    Raises:
        InputError: If `new` lacks a stored run, or would train it differently. The message names the difference.
    """
    points = {point.sweep_key: point for point in new.points}
    for stored_point in stored.points:
        if stored_point.sweep_key not in points:
            raise InputError(_explain_missing_point(stored_point, new.points))
        points[stored_point.sweep_key] = _extend_point(stored_point, points[stored_point.sweep_key])
        _check_same_detector_columns(stored_point, points[stored_point.sweep_key], stored.columns)
    for point in new.points:
        stored.encode_swept_values(point)  # Raises before any training if a value does not fit.
    new_environments = [environment for environment in new.environments if environment not in stored.environments]
    return dataclasses.replace(
        stored,
        points=list(points.values()),
        environments=stored.environments + new_environments,
        executions=stored.executions | new.executions,
    )


def _explain_missing_point(stored: PointRecord, points: Sequence[PointRecord]) -> str:
    first = points[0]
    # Named points are identified by their names, so new ones may set other keys.
    has_same_keys = first.is_named if stored.is_named else stored.swept.keys() == first.swept.keys()
    if not has_same_keys:
        stored_keys = ", ".join(stored.swept) or "nothing"
        return f"the stored experiment sweeps {stored_keys}, not {', '.join(first.swept) or 'nothing'}"
    if any(point.title == stored.title for point in points):
        return f"the stored point {stored.title} has other swept values"
    return f"this sweep lacks the stored point {stored.title}"


def _extend_point(stored: PointRecord, new: PointRecord) -> PointRecord:
    labels = dict.fromkeys([*stored.detectors, *new.detectors])
    stored = dataclasses.replace(stored, reviewed_labels=new.reviewed_labels)  # The policy must be the same.
    passive_labels = [label for label in labels if stored.is_passive(label) or new.is_passive(label)]
    for check in (_check_same_settings, _check_same_programs):
        check(stored, new, label=None)
        for label in labels:
            if label not in passive_labels:
                with error_context(f"the policy depends on {label!r}, which is therefore part of training"):
                    check(stored, new, label)
    _check_contains_runs(stored, new)

    revisions, former_revisions = dict(stored.revisions), list(stored.former_revisions)
    for label in passive_labels:
        if label in stored.detectors:
            former_revisions.append(stored.describe_detector(label))
        if label in new.detectors:
            candidates = [revision for revision in former_revisions if revision.label == label]
            if match := _find_same_revision(candidates, stored, new):
                former_revisions.remove(match)
            revisions[label] = match.number if match else len(candidates) + 1
    return dataclasses.replace(
        new,
        id=stored.id,
        revisions={label: revision for label, revision in revisions.items() if revision > 1},
        former_revisions=former_revisions,
    )


def _find_same_revision(
    candidates: Sequence[DetectorRevision], stored: PointRecord, new: PointRecord
) -> DetectorRevision | None:
    """Return the one of a label's revisions that computes what `new` does under that label, if there is one."""
    matches = [revision for revision in candidates if _has_same_options(revision, new)]
    for revision in matches:
        if revision.program == new.describe_detector(revision.label).program != UNTRACEABLE:
            return revision
    for revision in matches:
        program = new.describe_detector(revision.label).program
        is_current = revision.label in stored.detectors and revision.number == stored.get_revision(revision.label)
        # For these, `sweep.continuation` compares results instead of digests.
        is_inconclusive = revision.program == program or revision.traced_with != new.traced_with
        is_refuted = new.refuted_revisions.get(revision.label) == revision.number
        if is_current and program and revision.program and (new.is_trusted or is_inconclusive) and not is_refuted:
            return revision
    return None


def _has_same_options(revision: DetectorRevision, new: PointRecord) -> bool:
    keys = revision.settings | _select_settings(new.non_default_settings, revision.label)
    has_same_settings = all(revision.settings.get(key, "unset") == new.settings.get(key, "unset") for key in keys)
    return has_same_settings and revision.method_version == new.detector_versions[revision.label]


def _select_settings(settings: Mapping[str, Any], label: str | None) -> dict[str, Any]:
    """Return one detector's settings, or for None those of no detector."""
    return {key: value for key, value in settings.items() if key != "detectors" and get_detector_label(key) == label}


def _check_same_settings(stored: PointRecord, new: PointRecord, label: str | None) -> None:
    """Compare the settings and the method version of one detector, or for None all other settings."""
    check_same_settings(
        _select_settings(stored.settings, label), new.settings, _select_settings(new.non_default_settings, label)
    )
    old_version, new_version = (point.detector_versions.get(label or "", "unset") for point in (stored, new))
    if old_version != new_version:
        raise InputError(f"it has method version {old_version} there and {new_version} here")


def _check_same_programs(stored: PointRecord, new: PointRecord, label: str | None) -> None:
    old_programs, new_programs = (_select_settings(point.program_settings, label) for point in (stored, new))
    changed_keys = [key for key in old_programs | new_programs if old_programs.get(key) != new_programs.get(key)]
    # Other package versions may trace the same code differently. Then `sweep.continuation` compares results instead.
    is_conclusive = stored.traced_with == new.traced_with or old_programs.keys() != new_programs.keys()
    if changed_keys and is_conclusive and not new.is_trusted:
        raise InputError(
            f"the traced program of {', '.join(key.removesuffix('.program') for key in changed_keys)} differs: your "
            "code or its input has changed, or it depends on the order of a set or on unseeded random numbers (then "
            "execution.trust_user_code=true continues)"
        )


def _check_contains_runs(stored: PointRecord, new: PointRecord) -> None:
    stored_seeds, new_seeds = stored.seed_range, new.seed_range
    if stored_seeds[0] < new_seeds[0] or stored_seeds[-1] > new_seeds[-1]:
        raise InputError(
            f"the seeds must include the stored seeds {stored_seeds[0]} to {stored_seeds[-1]}, "
            f"got {new_seeds[0]} to {new_seeds[-1]}"
        )
    if stored.rounds > new.rounds:
        raise InputError(f"rounds must be at least the stored {stored.rounds}, got {new.rounds}")


def _check_same_detector_columns(stored: PointRecord, new: PointRecord, columns: Collection[str]) -> None:
    for key in columns:
        old_value, new_value = stored.swept.get(key), new.swept.get(key)
        if key.partition(".")[0] == "detectors" and old_value != new_value:
            raise InputError(
                f"at the point {stored.title}, the swept key {key} is {format_setting(old_value)} there and "
                f"{format_setting(new_value)} here, and it is a column of every stored row"
            )
