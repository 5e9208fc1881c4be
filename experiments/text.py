"""Evaluates the detectors on next-character prediction: `python -m experiments.text`."""

import argparse
import shutil
from pathlib import Path

import frida_jax

# Debian's `fortunes` has a file for each topic.
_TOPICS = ("computers", "definitions", "law", "literature", "politics", "science")
_NO_CANARY_DETECTORS = ["combined", "strict"]
_DETECTORS = [*_NO_CANARY_DETECTORS, "loss", "cosine", "orthogonality", "consistency", "diversity", "l2", "std"]
_ATTACKS = ("lin", "norm_matched", "low_rank")
# At the default learning rate, an LSTM learns only the character frequencies in so few steps.
_LEARNING_RATES = {"lstm": 0.1, "transformer": 0.01}
_CONFIG = {
    "rounds": 20,
    "data": {"samples_per_client": 256, "context": 16, "test_samples": 1_000},
    "canary": {"size": 64},
    "detectors": _DETECTORS,
    "execution": {"keep_checkpoints": False},
    "sweep": [
        {"name": "honest", "attack.count": 0},
        {"name": "no canaries", "attack.count": 0, "canary.size": 0, "detectors": _NO_CANARY_DETECTORS},
        *({"name": attack, "attack.name": attack} for attack in _ATTACKS),
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fortunes", type=Path, default="/usr/share/games/fortunes", help="the package's directory")
    parser.add_argument(
        "--out", type=Path, default="results/text", help="the output directory; a second run resumes it"
    )
    parser.add_argument("--models", nargs="+", choices=_LEARNING_RATES, default=list(_LEARNING_RATES))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if not (arguments.fortunes / _TOPICS[0]).is_file():
        parser.error(f"{arguments.fortunes} lacks the texts: install the package fortunes, or pass --fortunes")
    text_directory = arguments.out / "texts"
    text_directory.mkdir(parents=True, exist_ok=True)
    for topic in _TOPICS:
        shutil.copy(arguments.fortunes / topic, text_directory)
    frida_jax.configure()
    for model in arguments.models:
        overrides = {
            "data.name": text_directory,
            "model": model,
            "train.learning_rate": _LEARNING_RATES[model],
            "seeds": arguments.seeds,
        }
        _print_table(model, frida_jax.run(_CONFIG, arguments.out / model, **overrides))


def _print_table(model: str, results: frida_jax.Results) -> None:
    summary = results.summary.set_index(["point", "detector"])
    honest = summary.loc["honest"]
    no_canaries = summary.loc["no canaries"]
    print(
        f"\n{model}: accuracy {honest['accuracy'].mean():.2f} with no free-rider, "
        f"and {no_canaries['accuracy'].mean():.2f} with no canaries either"
    )
    character_counts = results.splits.groupby("label")["samples"].sum()
    print(f"The most common character has a frequency of {character_counts.max() / character_counts.sum():.2f}.\n")
    print("| Detector |", " | ".join(f"`{attack}`" for attack in _ATTACKS), "| False flags |")
    print("|---|" + "--:|" * (len(_ATTACKS) + 1))
    for detector in _DETECTORS:
        scores = ("{f1:.2f} ± {f1_std:.2f}".format(**summary.loc[attack, detector]) for attack in _ATTACKS)
        no_canary_fpr = f" ({no_canaries['fpr'][detector]:.1%})" if detector in _NO_CANARY_DETECTORS else ""
        print(f"| `{detector}` |", " | ".join(scores), f"| {honest['fpr'][detector]:.1%}{no_canary_fpr} |")


if __name__ == "__main__":
    main()
