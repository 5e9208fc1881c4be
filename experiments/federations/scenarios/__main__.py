"""Runs the default `Monitor` on the scenarios. The exit status is 1 if a client gets a verdict that is not allowed."""

import argparse
import sys
from collections import Counter
from pathlib import Path

import torch

import frida_jax

from .catalog import BUILDERS, build_scenario
from .results import ClientResult, format_scenario, format_totals, write_csv


def evaluate_scenario(name: str, seed: int) -> list[ClientResult]:
    monitor = frida_jax.Monitor(secret=seed)
    federation = build_scenario(name, seed)
    status_counts = {client_name: Counter() for client_name in federation.clients}
    for weights, replies in federation.run_rounds():
        findings = monitor.observe(weights, replies)
        for client_name in replies:
            status_counts[client_name][findings[client_name].status] += 1
    verdicts = monitor.verdicts()
    return [
        ClientResult(
            scenario=name,
            seed=seed,
            client=client_name,
            is_honest=client.is_honest,
            allowed_verdicts=client.allowed_verdicts,
            verdict=verdicts[client_name].verdict,
            round_count=status_counts[client_name].total(),
            flagged_round_count=status_counts[client_name]["flagged"],
            no_verdict_round_count=status_counts[client_name]["no verdict"],
            counts=str(verdicts[client_name].counts),
            reason=verdicts[client_name].reason,
        )
        for client_name, client in federation.clients.items()
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=BUILDERS, metavar="NAME", help="any of %(choices)s; all if omitted")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    parser.add_argument("--out", type=Path, metavar="FILE.csv", help="writes one row per scenario, seed and client")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    results = []
    for name in arguments.names or BUILDERS:
        scenario_results = [result for seed in arguments.seeds for result in evaluate_scenario(name, seed)]
        print(format_scenario(name, scenario_results), flush=True)
        results += scenario_results
    print(f"\n{format_totals(results)}")
    if arguments.out:
        write_csv(arguments.out, results)
    return 0 if all(result.is_allowed for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
