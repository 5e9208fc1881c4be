"""The settings that the paper varies. Each is a sweep over the splits, with a separate result directory."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

SPLITS = {"IID": None, "Dirichlet 1.0": 1.0, "Dirichlet 0.1": 0.1}
SCALES: dict[str, dict[str, Any]] = {
    "paper": {},
    "cpu": {
        "model.name": "lenet",
        "data.samples_per_client": 1_000,
        "data.test_samples": 1_000,
        "rounds": 30,
        "seeds": 3,
    },
}
BASE_CONFIG_PATH = Path(__file__).parents[2] / "configs" / "paper.py"
FRIDA_DETECTORS = ("loss", "cosine", "consistency", "diversity")

_CANARY_FREE_DETECTORS = ["combined", "consistency", "diversity", "l2", "std"]
_DAI_DETECTORS = [{"name": name, "label": f"{name}_dai", "inference": "dai"} for name in ("consistency", "diversity")]
_DEFAULT_SETTING_DETECTORS = [
    "loss_server",
    "dagmm",
    *_DAI_DETECTORS,
    {"name": "experiments.paper.averaged:AveragedConsistency", "label": "consistency_averaged"},
    *({"name": name, "label": f"{name}_vote", "vote": 10} for name in FRIDA_DETECTORS),
    {"name": "experiments.paper.cosines:MeanCosine", "label": "members", "members": True},
    {"name": "experiments.paper.cosines:MeanCosine", "label": "non_members", "members": False},
]


class Setting(NamedTuple):
    """Columns of `published.csv`, with the paper's defaults. With 0 canary epochs there are no canaries."""

    model: str = "alexnet"
    data: str = "cifar10"
    clients: int = 4
    free_riders: int = 1
    attack: str = "lin"
    noise_scale: int = 1
    noise_decay: int = 1
    canary_epochs: int = 3

    @property
    def name(self) -> str:
        """The name in the paper's Table VI, followed by the canary epochs."""
        return (
            f"{self.model[0].upper()}-{self.data.removeprefix('cifar')}-{self.clients}-{self.free_riders}-"
            f"{self.attack[0].upper()}-{self.noise_scale}-{self.noise_decay}-{self.canary_epochs}"
        )

    def make_overrides(self, scale: str) -> dict[str, Any]:
        """Return the overrides of the config at `BASE_CONFIG_PATH`."""
        has_canaries = self.canary_epochs > 0
        detectors: list[str | dict[str, Any]] = list(_CANARY_FREE_DETECTORS)
        if has_canaries:
            detectors += ["loss", "cosine", "orthogonality"]
        if self._replace(free_riders=1, attack="lin") == Setting():
            detectors += _DEFAULT_SETTING_DETECTORS
        if self == Setting(canary_epochs=0):
            detectors += _DAI_DETECTORS
        noise = {"noise_scale": self.noise_scale, "noise_decay": self.noise_decay}
        overrides = {
            "model.name": self.model,
            "data.name": self.data,
            "clients": self.clients,
            "attack": {"name": self.attack, "count": self.free_riders} | noise,
            "canary": {"size": 100 if has_canaries else 0, "epochs": self.canary_epochs},
            "detectors": detectors,
        }
        if self in CONVERGENCE_SETTINGS:  # 10 clients leave too few samples for the default server_samples.
            overrides |= {"data.server_samples": 500, "data.alpha": 1.0, "detectors": ["combined"]}
        return overrides | SCALES[scale]


# The paper's text does not give the counts of its Figure 1.
CONVERGENCE_SETTINGS = [Setting(clients=10, free_riders=count, canary_epochs=0) for count in (0, 2, 5)]


def load_published_cells() -> pd.DataFrame:
    """Return a row for each cell of the paper's tables. Table "IV off" is Table IV, to be run without canaries."""
    cells = pd.read_csv(Path(__file__).with_name("published.csv"))
    table_iv = cells[(cells["table"] == "IV") & cells["detector"].isin(_CANARY_FREE_DETECTORS)]
    cells = pd.concat([cells, table_iv.assign(table="IV off", canary_epochs=0)], ignore_index=True)
    cells["setting"] = [Setting._make(row) for row in cells[list(Setting._fields)].itertuples(index=False)]
    cells["split"] = get_split_names(cells["dirichlet_alpha"])
    cells["detector"] += (cells["label_inference"] == "dai").map({True: "_dai", False: ""})
    return cells.rename(columns={"f1_mean": "paper"})[["table", "setting", "split", "detector", "paper"]]


def get_split_names(alphas: pd.Series) -> pd.Series:
    return alphas.astype(float).map({alpha: name for name, alpha in SPLITS.items()}).fillna("IID")
