"""Times a round, or a part of one, interleaving the implementations."""

import argparse
import contextlib
import functools
import os
import subprocess
from collections.abc import Callable

from experiments.speed.comparison import print_comparison
from experiments.speed.environments import PEERS, Peer, ensure_environment
from experiments.speed.implementation import Implementation
from experiments.speed.workload import Workload

Launcher = Callable[[], Implementation]

_SECONDS_PER_TIMING = 1.5
# Small models warm up for long enough to learn, so that their accuracies are comparable.
_WARM_UP_ROUNDS = {"mlp": 10, "signal_cnn": 10, "lenet": 10}
_CONVOLUTION_FORMS = ("cudnn", "matmul")


def compare_rounds(workload: Workload, arguments: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        # The frida-jax workers compile concurrently. The baseline autotunes as it starts, so the others start serially.
        started = {
            name: stack.enter_context(launch()) for name, launch in _make_frida_launchers(workload, arguments).items()
        }
        launchers = _make_peer_launchers(workload, arguments)
        implementations = {}
        summaries = {}
        for name in [*started, *launchers]:
            try:
                implementation = started.get(name) or stack.enter_context(launchers[name]())
                summaries[name] = implementation.warm_up(_WARM_UP_ROUNDS.get(workload.model, 1))
                implementations[name] = implementation
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"{name} cannot run here: {error}", flush=True)
        timings = [
            {
                name: implementation.measure_seconds(_SECONDS_PER_TIMING)
                for name, implementation in implementations.items()
            }
            for _ in range(arguments.repeats)
        ]
        peak_bytes = {name: implementations[name].get_peak_bytes() for name in implementations if name not in PEERS}
        print_comparison(str(workload), timings, summaries, peak_bytes)


def _make_frida_launchers(workload: Workload, arguments: argparse.Namespace) -> dict[str, Launcher]:
    def launch(run_count: int, execution: dict[str, str] | None = None) -> Implementation:
        return Implementation("frida", workload, run_count=run_count, seed_count=run_count, execution=execution)

    launchers: dict[str, Launcher] = {
        f"frida-jax, {run_count} at once": functools.partial(launch, run_count) for run_count in arguments.runs
    }
    if arguments.forms:
        for form in _CONVOLUTION_FORMS:
            execution = {"backend": "gpu", "convolution": form}
            launchers[f"ours, {form}"] = functools.partial(launch, max(arguments.runs), execution)
    return launchers


def _make_peer_launchers(workload: Workload, arguments: argparse.Namespace) -> dict[str, Launcher]:
    cpu_count = os.process_cpu_count() or 1

    def launch_loop(run_count: int) -> Implementation:
        return Implementation(
            "torch_loop", workload, run_count=run_count, process_count=run_count, thread_count=cpu_count // run_count
        )

    def launch_batched(run_count: int) -> Implementation:
        return Implementation("torch_batched", workload, run_count=run_count, seed_count=run_count)

    def launch_peer(peer: Peer) -> Implementation:
        return Implementation(peer.module, workload, python=ensure_environment(peer), thread_count=cpu_count)

    launchers: dict[str, Launcher] = {}
    for run_count in arguments.runs:
        process_count = min(run_count, arguments.process_count)
        launchers[f"PyTorch, {process_count} at once"] = functools.partial(launch_loop, process_count)
    if workload.model in ("resnet", "resnet18"):  # Only the loop supports normalization layers.
        return launchers
    max_run_count = max(arguments.runs)
    if arguments.batched and workload.part in ("round", "training") and max_run_count > 1 and not workload.population:
        launchers[f"PyTorch, {max_run_count} batched"] = functools.partial(launch_batched, max_run_count)
    if workload.part == "training":
        launchers |= {name: functools.partial(launch_peer, PEERS[name]) for name in arguments.peers}
    return launchers
