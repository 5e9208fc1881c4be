"""Runs an app on a SuperLink with 4 SuperNodes, all on 127.0.0.1, and checks which nodes the monitor flags."""

import argparse
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil

from frida_jax import InputError
from frida_jax.data import load_dataset

HOST = "127.0.0.1"
NODE_COUNT = 4
TEST_SAMPLE_COUNT = 2_000
TIMEOUT_SECONDS = 180
DETECTION_DEADLINE_ROUND = 3
APP_DIRECTORY = Path(__file__).resolve().parent
SECURE_APP_DIRECTORY = APP_DIRECTORY.with_name("flower_secure")


def main() -> int:
    options = parse_arguments()
    # SIGTERM becomes SystemExit, so that the ExitStack kills the subprocesses.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with tempfile.TemporaryDirectory() as directory_name, contextlib.ExitStack() as stack:
        directory = Path(directory_name)
        write_partition(directory, options.data, options.samples)
        node_ids, report = run_federation(ProcessManager(directory, stack), options)
    free_rider_ids = set() if options.honest else {node_ids[-1]}
    print_report(report, node_ids, free_rider_ids)
    is_correct = is_secure_report_correct if options.secure else is_report_correct
    return 0 if is_correct(report, free_rider_ids, options.rounds) else 1


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 101), metavar="N", help="default 5")
    parser.add_argument(
        "--samples", type=int, default=2_000, choices=range(1, 15_001), metavar="N", help="per node; default 2000"
    )
    parser.add_argument("--secure", action="store_true", help="run the app in ../flower_secure, which uses SecAgg+")
    parser.add_argument("--honest", action="store_true", help="the last node does not free-ride")
    parser.add_argument("--exclude", action="store_true", help="leave flagged nodes out of the average")
    parser.add_argument("--kill", type=int, metavar="ROUND", help="kill the first node in the middle of this round")
    parser.add_argument(
        "--data", metavar="DIR", help="the directory of the four Fashion-MNIST files; by default they are downloaded"
    )
    options = parser.parse_args()
    if options.secure and (options.exclude or options.kill):
        parser.error("--secure cannot be combined with --exclude or --kill")
    return options


def write_partition(directory: Path, data_directory: str | None, samples_per_node: int) -> None:
    """Write each node's training samples to `node-<index>.npz`, and the server's test samples to `test.npz`."""
    dataset = load_dataset("fashion_mnist", data_directory)
    shards = {"test": dataset.test.take(slice(TEST_SAMPLE_COUNT))}
    for index in range(NODE_COUNT):
        shards[f"node-{index}"] = dataset.train.take(slice(index * samples_per_node, (index + 1) * samples_per_node))
    for name, shard in shards.items():
        np.savez(directory / name, images=shard.values, labels=shard.labels)


class ProcessManager:
    """Starts Flower's programs, which contact only each other and install nothing. Closing `stack` kills them."""

    def __init__(self, directory: Path, stack: contextlib.ExitStack) -> None:
        self.directory = directory
        self.servers: dict[str, subprocess.Popen] = {}
        self._stack = stack
        self._environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "FLWR_HOME": str(directory),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "UV_OFFLINE": "1",  # The SuperLink runs `uv sync` on the app's dependencies.
            "no_proxy": HOST,
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
        }

    def start_process(self, command: list[str], stdout: IO[str] | int) -> subprocess.Popen:
        process = subprocess.Popen(command, env=self._environment, stdout=stdout, stderr=subprocess.STDOUT, text=True)
        self._stack.callback(kill_process_tree, process)
        return process

    def start_server(self, name: str, program: str, port: int, *arguments: str) -> None:
        """Start `program` as `servers[name]`, with its output in `<name>.log`."""
        command = [program, "--insecure", f"--host={HOST}", f"--port={port}", *arguments]
        with (self.directory / f"{name}.log").open("w") as log_file:
            self.servers[name] = self.start_process(command, stdout=log_file)

    def wait_until(self, name: str, condition: Callable[[str], Any]) -> Any:
        """Poll the log of server `name` until `condition(log)` is truthy, and return that value."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            log = (self.directory / f"{name}.log").read_text()
            if result := condition(log):
                return result
            if self.servers[name].poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{name} exited, or was not ready within {TIMEOUT_SECONDS} s. Its log:\n{log}")
            time.sleep(0.2)


def start_servers(manager: ProcessManager, has_free_rider: bool) -> list[int]:
    """Start the SuperLink and the SuperNodes, and return the node ids. Any free-rider is the last node."""
    directory = manager.directory
    link_port, *node_ports = find_free_ports(NODE_COUNT + 1)
    (directory / "config.toml").write_text(f'[superlink.example]\naddress = "{HOST}:{link_port}"\ninsecure = true\n')
    print(f"Starting a SuperLink and {NODE_COUNT} SuperNodes", flush=True)
    manager.start_server("superlink", "flower-superlink", link_port)
    manager.wait_until("superlink", lambda _: is_listening(link_port))
    node_names = [f"node-{index}" for index in range(NODE_COUNT)]
    for name, port in zip(node_names, node_ports, strict=True):
        is_free_rider = has_free_rider and name == node_names[-1]
        config = format_config({"data": str(directory / f"{name}.npz"), "free-rides": is_free_rider})
        manager.start_server(
            name, "flower-supernode", port, f"--superlink={HOST}:{link_port}", f"--node-config={config}"
        )
    id_pattern = re.compile(r"SuperNode ID: (\d+)")
    return [int(manager.wait_until(name, id_pattern.search)[1]) for name in node_names]


def run_federation(manager: ProcessManager, options: argparse.Namespace) -> tuple[list[int], dict[str, Any]]:
    """Run the app, and return the node ids and the server's report."""
    node_ids = start_servers(manager, has_free_rider=not options.honest)
    report_path = manager.directory / "report.json"
    values = {"rounds": options.rounds, "test-data": str(manager.directory / "test.npz"), "report": str(report_path)}
    config = format_config(values if options.secure else values | {"exclude": options.exclude})
    app_directory = SECURE_APP_DIRECTORY if options.secure else APP_DIRECTORY
    command = ["flwr", "run", str(app_directory), "example", "--stream", f"--run-config={config}"]
    for line in manager.start_process(command, stdout=subprocess.PIPE).stdout or ():
        print(line, end="", flush=True)
        if f"[ROUND {options.kill}/" in line:
            manager.wait_until("node-0", lambda log: log.count("Receiving: train") >= options.kill)
            kill_process_tree(manager.servers["node-0"])
            print(f"Killed node {node_ids[0]}, which had received its task", flush=True)
    if not report_path.exists():
        sys.exit("The run failed: the ServerApp wrote no report.")
    return node_ids, json.loads(report_path.read_text())


def print_report(report: dict[str, Any], node_ids: list[int], free_rider_ids: set[int]) -> None:
    for node_id in node_ids:
        flagged_rounds = [
            round_number for round_number, flagged_ids in enumerate(report["flagged"], 1) if node_id in flagged_ids
        ]
        verdict, reply_count = report["verdicts"].get(str(node_id), ("absent", 0))
        role = "free-rides" if node_id in free_rider_ids else "is honest"
        print(
            f"Node {node_id:>20} {role:<10}  verdict: {verdict:<10}  replies: {reply_count}  "
            f"flagged in rounds: {flagged_rounds}"
        )


def is_report_correct(report: dict[str, Any], free_rider_ids: set[int], round_count: int) -> bool:
    """Return whether every round ran, each free-rider was flagged by the deadline, and no other node ever was."""
    flagged_by_round = report["flagged"]
    flagged_early = set().union(*flagged_by_round[:DETECTION_DEADLINE_ROUND])
    flagged_ever = set().union(*flagged_by_round)
    return len(flagged_by_round) == round_count and flagged_early == flagged_ever == free_rider_ids


def is_secure_report_correct(report: dict[str, Any], free_rider_ids: set[int], round_count: int) -> bool:
    """Return whether every round ran, each free-rider has that verdict, and no other node was ever flagged."""
    reported_ids = {int(node_id) for node_id, (verdict, _) in report["verdicts"].items() if verdict == "free-rider"}
    return len(report["flagged"]) == round_count and reported_ids == set().union(*report["flagged"]) == free_rider_ids


def format_config(values: dict[str, Any]) -> str:
    """Return `values` in the syntax of Flower's `--run-config` and `--node-config`."""
    return " ".join(f"{key}={json.dumps(value)}" for key, value in values.items())


def find_free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def is_listening(port: int) -> bool:
    with socket.socket() as client_socket:
        return client_socket.connect_ex((HOST, port)) == 0


def kill_process_tree(process: subprocess.Popen) -> None:
    if process.poll() is None:
        for member in (process, *psutil.Process(process.pid).children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
