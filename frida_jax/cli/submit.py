"""The command `frida-jax submit`."""

import argparse
import importlib.util

from frida_jax.cli.printing import print_results
from frida_jax.config.build import build_experiment
from frida_jax.config.loader import parse_values
from frida_jax.core.errors import InputError
from frida_jax.report.results import Results
from frida_jax.store.result_directory import ResultDirectory


def main(options: argparse.Namespace) -> None:
    """Submit a sweep as a job array, and with `--wait` print its results.

    Args:
        options: The parsed `config`, `overrides`, `out`, `shards`, `job`, `cluster` and `wait`.
    """
    if importlib.util.find_spec("submitit") is None:
        raise InputError("submit needs the slurm extra: in a clone of frida-jax, pip install '.[slurm]'")
    from frida_jax.integrations import slurm

    experiment = build_experiment(options.config, parse_values(options.overrides))
    assignments = (assignment.partition("=") for assignment in options.job)
    parameters = parse_values({key: value for key, _, value in assignments})
    directory = ResultDirectory(options.out)
    jobs = slurm.submit_shards(experiment, directory, options.shards, options.cluster, parameters)
    job_ids = ", ".join(job.job_id for job in jobs)
    log_directory = directory.path / "jobs"
    print(f"Submitted the jobs {job_ids}. Their logs are in {log_directory}", flush=True)
    if options.wait:
        for job in jobs:
            job.wait()
        results = Results(directory.path)
        print_results(results)
        if len(results.missing):
            raise ChildProcessError(f"a job ended before its runs did; see the logs in {log_directory}")
