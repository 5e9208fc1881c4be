"""Runs the arena, or other parts, and writes their tables: `python -m experiments.arena`. A second run resumes."""

import argparse
import sys
from pathlib import Path
from typing import Any

import pandas as pd

import frida_jax
from experiments.arena import datasets, figure, scores
from experiments.arena.sweeps import ARENA_PARTS, BASE_CONFIG, PARTS, SCORED_ROUNDS
from frida_jax.config.overrides import apply_defaults, apply_overrides


def main() -> None:
    arguments = _parse_arguments()
    frida_jax.configure()
    names = []
    for part in arguments.parts:
        names += list(ARENA_PARTS) if part == "arena" else [part]
    configs = {name: _make_config(name, arguments) for name in dict.fromkeys(names)}
    shard_index, shard_count = arguments.shard
    tables = {}
    for name, config in configs.items():
        results = frida_jax.run(config, arguments.out / name, shard=(shard_index, shard_count))
        if shard_count == 1:
            tables[name] = scores.compute_score_table(results, SCORED_ROUNDS.get(name, slice(None)))
            tables[name].to_csv(arguments.out / f"{name}.csv", index=False, float_format="%.4f")
            _print_summary(tables[name], results)
    if tables and "arena" in arguments.parts:
        worst_scores = scores.select_worst_split(pd.concat([tables[name] for name in ARENA_PARTS]))
        figure.draw_arena(worst_scores, arguments.out / "arena.png")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parts_help = f"any of {', '.join(PARTS)}; or arena, which is the first {len(ARENA_PARTS)} and their figure"
    parser.add_argument("parts", nargs="*", default=["arena"], metavar="PART", help=parts_help)
    parser.add_argument("--out", type=Path, default=Path("results/arena"), help="the output directory of all parts")
    parser.add_argument("--data", action="append", default=[], metavar="NAME=FILE", help="an .npz for a data set")
    parser.add_argument("--seeds", type=int, help="overrides the part's seed count")
    parser.add_argument("--rounds", type=int, help="overrides the part's round count")
    parser.add_argument("--first-seed", type=int, default=10, help="thresholds were chosen on seeds 0 and from 100")
    parser.add_argument(
        "--shard", type=int, nargs=2, default=(0, 1), metavar=("I", "N"), help="run shard I of N, and write no table"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*PARTS, "arena"}:
        parser.error(f"unknown part {unknown.pop()!r}, expected arena or any of {', '.join(PARTS)}")
    return arguments


def _make_config(part: str, arguments: argparse.Namespace) -> dict[str, Any]:
    data_paths = {}
    for assignment in arguments.data:
        name, _, path = assignment.partition("=")
        data_paths[name] = path
    if part == "inputs":
        data_paths |= datasets.write_datasets(arguments.out / "data")
    overrides = {"data.name": "cifar10", "first_seed": arguments.first_seed} | PARTS[part]()
    if arguments.seeds is not None:
        overrides["seeds"] = arguments.seeds
    if arguments.rounds is not None:
        overrides["rounds"] = arguments.rounds
    for settings in (overrides, *overrides["sweep"]):
        for key in ("data.name", "attack.data"):
            if settings.get(key) in data_paths:
                settings[key] = data_paths[settings[key]]
    return apply_overrides(apply_defaults(BASE_CONFIG), overrides)


def _print_summary(table: pd.DataFrame, results: frida_jax.Results) -> None:
    print(scores.select_worst_split(table).to_string(float_format="{:.3f}".format, na_rep="–"), flush=True)
    if table["diverged"].any():
        print("Some runs diverged:", table.query("diverged > 0")[["row", "tag", "split"]].drop_duplicates(), sep="\n")
    if len(results.evictions):
        print(results.evictions.filter(regex=r"^[^.]*$").to_string(index=False))


if __name__ == "__main__":
    try:
        main()
    except frida_jax.InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
