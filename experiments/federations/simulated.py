"""Audits the simulator's saved rounds, with arrays only: `python -m experiments.federations.simulated`."""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

import frida_jax
from experiments.arena.sweeps import (
    BASE_CONFIG,
    EXTREME_SPLITS,
    ORDINARY_ROWS,
    PLAIN_ATTACKS,
    UNUSUAL_ROWS,
    make_attack_rows,
    make_points,
)
from frida_jax.config.build import build_experiment
from frida_jax.config.overrides import apply_defaults, apply_overrides
from frida_jax.monitor.recording import write_rounds
from frida_jax.sweep.experiment import Run
from frida_jax.sweep.progress import ProgressDisplay

# Identity values, so that rows with and without these settings share a compiled program.
_IDENTITY_UPLOAD = {"upload": {"noise_ratio": 0, "top_k": 1, "bits": 32}}


def evaluate_run(run: Run) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as directory:
        write_rounds(run, Path(directory), ProgressDisplay(enabled=False))
        findings, verdicts = frida_jax.detect(directory, progress=False)
        simulated = pd.read_csv(Path(directory, "simulated.csv"))
    decisions = findings.merge(simulated, on=["round", "client"], suffixes=("", "_simulated"), validate="1:1")
    honest = decisions[~decisions["free_rider"]]
    free_riders = decisions[decisions["free_rider"]]
    return {
        "point": run.point.record.title,
        "seed": run.seed,
        "decisions": len(decisions),
        "unlike_simulator": (decisions["flagged"] != decisions["flagged_simulated"]).sum(),
        "honest_flagged": honest["flagged"].mean(),
        "honest_no_verdict": (honest["status"] == "no verdict").mean(),
        "honest_accused": verdicts.query("verdict == 'free-rider'")["client"].isin(honest["client"]).sum(),
        "riders_flagged": free_riders["flagged"].mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="a data.name, such as an .npz of CIFAR-10")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "simulated.csv")
    arguments = parser.parse_args()
    frida_jax.configure()
    rows = ORDINARY_ROWS | UNUSUAL_ROWS | make_attack_rows(PLAIN_ATTACKS, free_rider_count=2)
    overrides = {
        "seeds": arguments.seeds,
        "rounds": 20,
        "data.name": arguments.data,
        "detectors": ["structure"],
        **_IDENTITY_UPLOAD,
        "sweep": make_points(rows, EXTREME_SPLITS),
    }
    experiment = build_experiment(apply_overrides(apply_defaults(BASE_CONFIG), overrides))
    table = pd.DataFrame(map(evaluate_run, experiment.list_runs()))
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(arguments.out, index=False, float_format="%.4f")
    print(table.drop(columns="seed").groupby("point", sort=False).mean().to_string())


if __name__ == "__main__":
    main()
