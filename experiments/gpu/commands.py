"""Starts `frida-jax run` in subprocesses, for the GPU checks."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pandas as pd

import frida_jax


def start_run(config: dict[str, Any], output_directory: Path, *arguments: str, **variables: str) -> subprocess.Popen:
    """Start the command on `config`, with further `arguments` and environment `variables`."""
    config_path = output_directory.with_suffix(".json")
    if not config_path.exists():
        config_path.write_text(json.dumps(config))
    command = [sys.executable, "-m", "frida_jax", "run", f"--config={config_path}", f"--out={output_directory}"]
    return subprocess.Popen([*command, *arguments], env=os.environ | variables, stdout=subprocess.DEVNULL)


def wait_for_success(processes: list[subprocess.Popen]) -> None:
    """Wait for all `processes`, and exit if any has failed."""
    if any(statuses := [process.wait() for process in processes]):
        sys.exit(f"frida-jax run exited with the statuses {statuses}")


def load_rows(output_directory: Path) -> list[pd.DataFrame]:
    """Return the tables `detections` and `rounds`."""
    results = frida_jax.load(output_directory)
    return [results.detections, results.rounds]
