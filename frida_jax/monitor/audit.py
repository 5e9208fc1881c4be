"""Runs a monitor on saved rounds."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from frida_jax.core.errors import error_context
from frida_jax.core.natural_sort import get_natural_sort_key
from frida_jax.monitor.findings import Finding
from frida_jax.monitor.monitor import Monitor
from frida_jax.monitor.round_files import find_rounds, get_round_labels, read_metadata
from frida_jax.monitor.tensors import Tensors, align_names
from frida_jax.sweep.progress import ProgressDisplay


class Audit(NamedTuple):
    """The result of `frida_jax.detect`.

    Attributes:
        findings: A row for each round, client and detector, with the columns `round`, `client` and `detector`, and
            the fields of `Finding`.
        verdicts: A row for each detector and client, with the columns `client`, `detector`, `verdict` and `reason`,
            and the round counts `rounds`, `flagged`, `no_verdict` and `invalid`. See `ClientSummary`.
    """

    findings: pd.DataFrame
    verdicts: pd.DataFrame


def audit_rounds(directory: Path, detectors: Any, options: dict[str, Any], display: ProgressDisplay) -> Audit:
    """Score all saved rounds in order, with one client's weights in memory at a time.

    Args:
        directory: The parent of the rounds' directories.
        detectors: The monitor's detectors.
        options: Keyword arguments of `Monitor`. They override those in `meta.json`.
        display: Shows the progress.
    """
    rounds = find_rounds(directory)
    stored_settings, counts_by_round = read_metadata(directory, rounds)
    options = stored_settings | options
    if options.get("secret") is None:
        options["secret"] = _derive_secret(rounds[-1].read_model())
    monitor = Monitor(detectors, **options)
    display.start_rounds(len(rounds))
    rows = []
    tensor_names: list[str] = []
    for saved_round, round_label, sample_counts in zip(rounds, get_round_labels(rounds), counts_by_round, strict=True):
        model = align_names(saved_round.read_model(), tensor_names)
        tensor_names = list(model)
        with error_context(f"round {str(saved_round.directory)!r}"):
            findings = monitor.observe(model, saved_round.make_loaders(model), sample_counts)
        for client in saved_round.clients:
            for label, client_findings in findings.by_detector.items():
                rows.append((round_label, client, label, *client_findings[client]))
        display.advance(1)
    findings_table = pd.DataFrame(rows, columns=["round", "client", "detector", *Finding._fields])
    return Audit(findings_table, _make_verdicts_table(monitor))


def _make_verdicts_table(monitor: Monitor) -> pd.DataFrame:
    rows = []
    for label in monitor.detectors:
        summaries = monitor.verdicts(label)
        for client in sorted(summaries, key=get_natural_sort_key):
            summary = summaries[client]
            row = {
                "client": client,
                "detector": label,
                "verdict": summary.verdict,
                "rounds": summary.rounds,
                "flagged": summary.count("flagged"),
                "no_verdict": summary.count("no verdict"),
                "invalid": summary.count("invalid"),
                "reason": summary.reason,
            }
            rows.append(row)
    return pd.DataFrame(rows)


def _derive_secret(last_model: Tensors) -> int:
    """Return a secret that makes an audit reproducible, and that no client could predict before the last round."""
    maxima = np.sort(np.array([tensor.max(initial=0) for tensor in last_model.values()], np.float32))
    return int.from_bytes(hashlib.sha256(maxima.tobytes()).digest()[:8])
