"""Writes synthetic result directories through the store, and compiles LaTeX."""

import itertools
import shutil
import subprocess

import numpy as np
import pytest

from frida_jax.report.results import Results
from frida_jax.store.history import RunHistory
from frida_jax.store.manifest import Manifest, PointRecord
from frida_jax.store.result_directory import ResultDirectory
from frida_jax.store.run_results import RunResults, Split
from frida_jax.store.tables import Tables

needs_pdflatex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")


def make_point(labels, swept=None, seeds=3, rounds=6, **settings):
    swept = swept or {}
    settings = {"clients": 6, "policy.name": "fedavg", "detectors": list(labels)} | settings | swept
    return PointRecord(
        swept=swept,
        settings=settings | {f"detectors.{label}.name": label for label in labels},
        first_seed=0,
        seeds=seeds,
        rounds=rounds,
        detectors=list(labels),
        detector_versions=dict.fromkeys(labels, 1),
    )


def make_grid(labels, sweep, **options):
    combinations = itertools.product(*sweep.values())
    return [make_point(labels, dict(zip(sweep, values, strict=True)), **options) for values in combinations]


def make_random_history(point, generator):
    """Every third client from client 1 free-rides. Under the policy `evict`, a client's first flag evicts it."""
    client_count, cohort_size = point.settings["clients"], point.cohort_size
    client_ids = np.sort([generator.choice(client_count, cohort_size, replace=False) for _ in range(point.rounds)])
    shape = point.rounds, len(point.detectors), cohort_size
    separations = np.linspace(5, 1, shape[1]) * generator.uniform(0.5, 1, shape[1])
    free_rider = np.broadcast_to((client_ids % 3 == 1)[:, None], shape)
    suspicion = (generator.normal(size=shape) + free_rider * separations[:, None]).astype(np.float32)
    suspicion[generator.random(shape) < 0.1 * (np.arange(shape[1])[:, None] % 3)] = np.nan
    present, evicted = np.ones(shape, bool), np.zeros(shape, bool)
    if point.settings["policy.name"] == "evict":
        evicted_ids = []
        for index, ids in enumerate(client_ids):
            present[index] = ~np.isin(ids, evicted_ids)
            evicted_ids += list(ids[suspicion[index, 0] > 1.5])
            evicted[index] = np.isin(ids, evicted_ids)
    suspicion[~present] = np.nan
    accuracy = generator.uniform(0.5, 0.9) * (1 - 0.8 * np.exp(-np.linspace(0, 4, point.rounds)))
    return RunHistory(
        score=suspicion,
        suspicion=suspicion,
        flagged=suspicion > 1.5,
        free_rider=free_rider & present,
        valid=np.ones(shape, bool),
        present=present,
        evicted=evicted,
        accuracy=accuracy.astype(np.float32),
        loss=np.ones(point.rounds, np.float32),
        diverged=np.zeros(point.rounds, bool),
        client_ids=client_ids if cohort_size < client_count else None,
    )


def write_random_results(path, points, config=None):
    directory = ResultDirectory(path)
    tables = Tables(directory, directory.write_manifest(Manifest.from_points(points, {"device": "none"}), config or {}))
    tables.create()
    generator = np.random.default_rng(0)
    runs = []
    for point in points:
        for seed in point.seed_range:
            history = make_random_history(point, generator)
            client_ids = np.unique(history.get_client_ids())
            names = [f"site-{client_id}" for client_id in client_ids]
            counts = np.ones((len(names), 1), int)
            split = Split(counts, names, ["label"], None if history.client_ids is None else client_ids)
            runs.append(RunResults(point, seed, split, 1, history))
    tables.append(runs)
    return Results(path)


def compile_latex(body, packages, directory):
    """Compile an article with pdflatex, and return the log."""
    preamble = rf"\documentclass{{article}}\usepackage{{{packages}}}\tracinglostchars=3"
    (directory / "paper.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}", "ascii")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout[-1_000:]
    return result.stdout
