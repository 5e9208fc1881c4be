import numpy as np
import pandas as pd
import pytest

import frida_jax
from frida_jax.config.build import build_experiment
from frida_jax.core.keys import derive_key, make_key
from tests.fixtures import assert_same_results, make_blobs

CLIENT_COUNT = 8
ROUND_COUNT = 12


@pytest.fixture
def cohorts(tiny, tmp_path):
    """A natural split whose client i is named "site-i", with more rounds than are needed to sample every client."""
    arrays = make_blobs(samples=320)
    names = [f"site-{index}" for index in np.arange(320) // 40]
    np.savez(tmp_path / "sites.npz", **arrays, client_train=names)
    overrides = {"clients_per_round": 3, "rounds": ROUND_COUNT, "attack": {"count": 3}}
    return tiny | overrides | {"data": {"name": str(tmp_path / "sites.npz")}}


def test_rows_have_the_ids_of_the_sampled_clients(cohorts):
    results = frida_jax.run(cohorts, rounds=2)
    (point,) = build_experiment(cohorts).points
    keys = [derive_key(make_key(0), "round", round_number) for round_number in (1, 2)]
    expected_ids = np.array([point.federation.sampler.sample_cohort(CLIENT_COUNT, key).client_ids for key in keys])
    detections = results.detections
    assert detections["client"].tolist() == expected_ids.ravel().tolist()
    assert detections["free_rider"].equals(detections["client"] >= CLIENT_COUNT - 3)
    ((_, history),) = results.histories(results.manifest.points[0])
    np.testing.assert_array_equal(history.client_ids, expected_ids)
    np.testing.assert_array_equal(history.score.ravel(), detections["score"])

    partition, labels = point.make_partition(0), np.asarray(point.dataset.train.labels)
    expected_rows = [
        [client, f"site-{client}", str(label), np.sum(labels[partition.clients[client, :size]] == label)]
        for client, size in enumerate(partition.sizes)
        if client in expected_ids
        for label in range(4)
    ]
    assert results.splits.drop(columns="seed").to_numpy().tolist() == expected_rows


def test_rows_are_independent_of_saves_and_damage(cohorts, tmp_path):
    expected, directory = frida_jax.run(cohorts), tmp_path / "out"
    config = cohorts | {"execution": {"checkpoint_seconds": 0, "keep_checkpoints": True, "devices": 1}}
    frida_jax.run(config, directory, rounds=4)
    for table in ("splits", "detections", "rounds"):  # These rows are restored from the checkpoint.
        max(directory.glob(f"{table}/*-*")).unlink()
    assert_same_results(frida_jax.run(config, directory), expected)
    for path in sorted(directory.glob("splits/*-*"))[:3:2]:
        path.unlink()
    assert_same_results(frida_jax.run(cohorts, directory), expected)
    assert len(pd.read_parquet(directory / "splits")) == len(expected.splits) == 4 * CLIENT_COUNT
