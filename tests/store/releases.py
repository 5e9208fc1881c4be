"""What a release promises to later ones. `python -m tests.store.releases` records it, and only before that release."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import jax

import frida_jax
from frida_jax.attacks import ATTACKS
from frida_jax.config.build import build_experiment
from frida_jax.config.schema import SECTIONS, ExperimentSize, FreeRiderSettings
from frida_jax.config.validation import get_option_fields
from frida_jax.detectors import DETECTORS, CalibratedDetector
from frida_jax.federation import POLICIES
from frida_jax.models import MODELS
from frida_jax.sweep.program import get_state_shapes
from tests.numpy_federation import simulate_rounds

STORED = Path(__file__).parent / "format-1"
MONITORED = {"name": "combined", "history": 2, "horizon": 2}
_RELEASED_NAMES = {"calibration": "lesson"}  # A field that no config sets.
_INPUTS = ("data.npz", "own.py")
_KINDS = {"attack": ATTACKS, "detector": DETECTORS, "policy": POLICIES, "model": MODELS}
_CONFIG = {
    "seeds": 2,
    "rounds": 3,
    "data": {"name": "data.npz", "samples_per_client": 12},
    "model": {"name": "own.py:Net", "width": 3},
    "attack": "zhu",
    "canary": {"size": 3},
    "detectors": [{"name": "cosine", "vote": 3}, "own.py:Largest"],
    "sweep": {"data.alpha": [None, 0.5]},
}


def get_defaults():
    kinds = {"size": ExperimentSize, "attack": FreeRiderSettings, **SECTIONS}
    kinds |= {f"{category} {name}": kind for category, table in _KINDS.items() for name, kind in table.items()}
    defaults = {
        f"{title}: {_RELEASED_NAMES.get(name, name)}": field.default
        for title, kind in kinds.items()
        for name, field in get_option_fields(kind).items()
        if field.default is not dataclasses.MISSING and title != "execution"
    }
    return json.loads(json.dumps(defaults, default=lambda rule: [type(rule).__name__, rule.threshold]))


def get_checkpoint_layouts():
    """The names and shapes of what each attack, detector and policy adds to a checkpoint."""
    points = [{"name": "base"}]
    points += [{"name": f"attack {name}", "attack.name": name} for name in ATTACKS]
    uncalibrated_names = [name for name, kind in DETECTORS.items() if not issubclass(kind, CalibratedDetector)]
    points += [{"name": f"detector {name}", "detectors": [name], "canary.kind": "noise"} for name in uncalibrated_names]
    points += [{"name": f"policy {name}", "policy.name": name} for name in POLICIES]
    config = {
        "rounds": 1,
        "data": {"name": STORED / "data.npz", "samples_per_client": 12},
        "model": {"name": "mlp", "hidden": [48]},
        "attack": "zero",
        "policy": {"detector": "evicting"},
        "canary": {"size": 3},
        "detectors": [{"name": "l2", "label": "evicting"}],
    }
    layouts = {}
    for point in build_experiment(config | {"sweep": points}).points:
        leaves = jax.tree.leaves_with_path(get_state_shapes(point))
        names = (f"{jax.tree_util.keystr(path, simple=True, separator='/')} {leaf.shape}" for path, leaf in leaves)
        layouts[point.record.title] = [name for name in names if name not in layouts.get("base", ())]
    return layouts


def record_monitor():
    monitor = frida_jax.Monitor(MONITORED, secret=1)
    for model, returned in simulate_rounds()[:3]:
        monitor.observe(model, returned)
    monitor.save(STORED / "monitor.safetensors")


def record_release():
    os.chdir(STORED)
    for path in Path().iterdir():
        if path.name not in _INPUTS:
            (shutil.rmtree if path.is_dir() else Path.unlink)(path)
    frida_jax.run(_CONFIG, ".")
    shutil.rmtree(".staging")
    record_monitor()
    Path("config.json").write_text(Path("config.json").read_text().replace(f"{Path.cwd()}/", ""))
    Path("promises.json").write_text(
        json.dumps({"defaults": get_defaults(), "layouts": get_checkpoint_layouts()}, indent=1)
    )


if __name__ == "__main__":
    record_release()
