"""Sweeps in subprocesses that are killed, or that run concurrently."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

import frida_jax
from frida_jax.cli.main import main
from tests.fixtures import COMMAND, assert_same_results, write_config_file

pytestmark = pytest.mark.process


@pytest.fixture
def sweep(tiny):
    return tiny | {
        "seeds": 3,
        "rounds": 60,
        "sweep": {"data.alpha": [None, 0.3]},
        "execution": {"checkpoint_seconds": 0},
    }


def count_parts(directory):
    return len(list(directory.glob("rounds/*")))


def run_command(arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores SIGINT in a background job.
    sys.exit(main(arguments))


def test_kills_and_an_interrupt_change_no_row(sweep, tmp_path):
    directory, generator = tmp_path / "out", random.Random(0)
    arguments = ["run", write_config_file(tmp_path, sweep), f"--out={directory}"]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["frida_jax.cli.run", __name__])  # Saves the imports at each start.
    for signal_number, exit_code in [(signal.SIGKILL, -9)] * 20 + [(signal.SIGINT, 130)]:
        part_count, process = count_parts(directory), context.Process(target=run_command, args=(arguments,))
        process.start()
        while count_parts(directory) <= part_count and process.is_alive():
            time.sleep(0.002)
        time.sleep(generator.uniform(0, 0.02))
        os.kill(process.pid, signal_number)
        process.join()
        assert process.exitcode == exit_code
        assert not pd.read_parquet(directory / "detections").duplicated(["data.alpha", "seed", "round", "client"]).any()
    assert main(arguments) == 0
    assert_same_results(frida_jax.load(directory), frida_jax.run(sweep, execution={"checkpoint_seconds": 60}))


@pytest.mark.parametrize(
    "shards", [("0/3", "1/3", "2/3"), ("0/1", "0/1")], ids=["three shards", "the same command twice"]
)
def test_concurrent_processes_share_a_directory(sweep, tmp_path, shards):
    command = [*COMMAND, "run", write_config_file(tmp_path, sweep), f"--out={tmp_path / 'out'}"]
    processes = [subprocess.Popen([*command, f"--shard={shard}"]) for shard in shards]
    assert [process.wait() for process in processes] == [0] * len(shards)
    expected = frida_jax.run(sweep, execution={"checkpoint_seconds": 60})
    assert_same_results(frida_jax.load(tmp_path / "out"), expected)
    assert (tmp_path / "out/summary.csv").read_bytes() == (expected.folder.path / "summary.csv").read_bytes()
