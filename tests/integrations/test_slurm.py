import os
import signal
import time

import psutil
import pytest

import frida_jax
from frida_jax.config.build import build_experiment
from frida_jax.integrations import slurm
from frida_jax.store.result_directory import ResultDirectory
from tests.fixtures import assert_same_results


@pytest.mark.process
def test_preempted_shard_is_requeued_and_finishes(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # The local executor hides the GPUs.
    config = tiny | {"seeds": 2, "rounds": 200, "execution": {"checkpoint_seconds": 0}}
    jobs = slurm.submit_shards(build_experiment(config), ResultDirectory(tmp_path), 2, "local", {})
    while not list(tmp_path.glob("checkpoints/*-s000000.*")) and not jobs[0].done():
        time.sleep(0.005)
    (task,) = psutil.Process(int(jobs[0].job_id)).children()
    for signal_number in (signal.SIGTERM, signal.SIGUSR2):  # Slurm may send these to the task's child too.
        for process in (*task.children(), task):
            os.kill(process.pid, signal_number)
            time.sleep(0.02)
    for job in jobs:
        job.wait()
    assert "preempted" in jobs[0].stderr() and "Requeued" in jobs[0].stdout()
    expected = frida_jax.run(config, execution={"checkpoint_seconds": 60})
    assert_same_results(frida_jax.load(tmp_path), expected, exact=False)


def test_unimportable_code_is_rejected_before_submission(tiny, tmp_path):
    experiment = build_experiment(tiny, {"detectors": [lambda update: update["Dense_0"]["bias"].sum()]})
    with pytest.raises(frida_jax.InputError, match=r"a job could not rebuild.*top level.*<lambda>"):
        slurm.submit_shards(experiment, ResultDirectory(tmp_path), 1, "local", {})
    assert not list(tmp_path.iterdir())
