"""Audits the saved rounds of a plain PyTorch loop: `python -m experiments.federations.pytorch`."""

import argparse
import copy
import itertools
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import nn

import frida_jax
from frida_jax.data import load_dataset

_ROUND_COUNT = 12
_SAMPLES_PER_CLIENT = 256
_MIN_SAMPLES_PER_CLIENT = 8
_COLUMN_NAMES = {"client_count": "clients", "free_rider_count": "riders"}


class Setting(NamedTuple):
    seed: int
    client_count: int = 8
    free_rider_count: int = 0
    attack: str = "none"
    alpha: float = 0.1
    optimizer: str = "sgd"
    dtype: str = "float32"  # Of the saved weights.


def build_model() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 5), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 10)),
    )


def make_partition(labels: np.ndarray, setting: Setting) -> list[np.ndarray]:
    """Return each client's sample indices. Each label has a Dirichlet distribution over clients, so sizes vary too."""
    generator = np.random.default_rng(setting.seed)
    client_count = setting.client_count
    indices = generator.permutation(len(labels))[: client_count * _SAMPLES_PER_CLIENT]
    probabilities = generator.dirichlet([setting.alpha] * client_count, 10)
    client_ids = np.array([generator.choice(client_count, p=probabilities[label]) for label in labels[indices]])
    client_ids[: _MIN_SAMPLES_PER_CLIENT * client_count] = np.repeat(np.arange(client_count), _MIN_SAMPLES_PER_CLIENT)
    return [indices[client_ids == client_id] for client_id in range(client_count)]


def train_model(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, optimizer_name: str) -> None:
    if optimizer_name == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for indices in torch.randperm(len(labels)).split(32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[indices]), labels[indices]).backward()
        optimizer.step()


@torch.no_grad()
def forge_weights(model: nn.Module, previous_model: nn.Module, attack: str, round_number: int) -> None:
    weights = nn.utils.parameters_to_vector(model.parameters())
    last_update = weights - nn.utils.parameters_to_vector(previous_model.parameters())
    std = 1e-3 if round_number == 1 else last_update.std() / round_number
    if attack == "lin":
        weights = weights + last_update
    nn.utils.vector_to_parameters(weights + std * torch.randn_like(weights), model.parameters())


def save_model(model: nn.Module, path: Path, dtype: str) -> None:
    weights = copy.deepcopy(model).to(getattr(torch, dtype)).state_dict()
    safetensors.torch.save_file({name: tensor.clone() for name, tensor in weights.items()}, path)


def write_rounds(setting: Setting, images: torch.Tensor, labels: torch.Tensor, output_directory: Path) -> None:
    """Run FedAvg, and save the global model and every client's model in each round."""
    torch.manual_seed(setting.seed)
    model = build_model()
    partition = make_partition(labels.numpy(), setting)
    sample_count = sum(map(len, partition))
    previous_model = copy.deepcopy(model)
    for round_number in range(1, _ROUND_COUNT + 1):
        round_directory = output_directory / f"round-{round_number}"
        round_directory.mkdir()
        save_model(model, round_directory / "global.safetensors", setting.dtype)
        average = dict.fromkeys(model.state_dict(), 0)
        for client_id, indices in enumerate(partition):
            local_model = copy.deepcopy(model)
            if client_id < setting.free_rider_count:
                forge_weights(local_model, previous_model, setting.attack, round_number)
                client_name = f"rider-{client_id}"
            else:
                train_model(local_model, images[indices], labels[indices], setting.optimizer)
                client_name = f"honest-{client_id}"
            save_model(local_model, round_directory / f"{client_name}.safetensors", setting.dtype)
            weight = len(indices) / sample_count
            average = {name: average[name] + weight * tensor for name, tensor in local_model.state_dict().items()}
        previous_model = copy.deepcopy(model)
        model.load_state_dict(average)


def evaluate_setting(setting: Setting, images: torch.Tensor, labels: torch.Tensor) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as directory:
        write_rounds(setting, images, labels, Path(directory))
        findings, verdicts = frida_jax.detect(directory, progress=False)
    is_free_rider = findings["client"].str.startswith("rider")
    flagged = findings["flagged"]
    f1 = np.nan
    if setting.free_rider_count:
        f1 = 2 * (is_free_rider & flagged).sum() / (is_free_rider.sum() + flagged.sum())
    is_true_positive = verdicts["client"][verdicts["verdict"] == "free-rider"].str.startswith("rider")
    return setting._asdict() | {
        "f1": f1,
        "fpr": flagged[~is_free_rider].mean(),
        "no_verdict": (findings["status"] == "no verdict").mean(),
        "riders_accused": is_true_positive.sum(),
        "honest_accused": (~is_true_positive).sum(),
    }


def list_settings() -> list[Setting]:
    attacks = ("lin", "fraboni")
    settings = []
    for seed, count, attack in itertools.product(range(3), (1, 4, 6), attacks):
        settings.append(Setting(seed, free_rider_count=count, attack=attack))
    for attack, dtype in itertools.product(attacks, ("float16", "bfloat16")):
        settings.append(Setting(seed=0, free_rider_count=2, attack=attack, dtype=dtype))
    honest_grid = itertools.product((100.0, 1.0, 0.3, 0.1, 0.01), ("sgd", "adam"), ("float32", "bfloat16"))
    for seed, (alpha, optimizer, dtype) in enumerate(honest_grid):
        settings.append(Setting(seed, client_count=12, alpha=alpha, optimizer=optimizer, dtype=dtype))
    return settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="DIR", help="the directory of the four Fashion-MNIST files")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "pytorch.csv")
    arguments = parser.parse_args()
    frida_jax.configure()
    torch.set_num_threads(1)
    samples = load_dataset("fashion_mnist", arguments.data).train
    images = torch.tensor(np.array(samples.values)).reshape(-1, 1, 28, 28) / 255
    labels = torch.tensor(np.array(samples.labels)).long()
    table = pd.DataFrame(evaluate_setting(setting, images, labels) for setting in list_settings())
    table = table.rename(columns=_COLUMN_NAMES)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(arguments.out, index=False, float_format="%.4f")
    print(table.to_string(index=False))


if __name__ == "__main__":
    main()
