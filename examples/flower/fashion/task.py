"""The model and its training: plain PyTorch."""

import numpy as np
import torch
from torch import nn

BATCH_SIZE = 32
LEARNING_RATE = 0.05


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 5),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 5),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(256, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def read_samples(path: str) -> tuple[torch.Tensor, torch.Tensor]:
    with np.load(path) as arrays:
        return torch.tensor(arrays["images"]).reshape(-1, 1, 28, 28) / 255, torch.tensor(arrays["labels"]).long()


def train_epoch(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    model.train()
    for batch in torch.randperm(len(labels)).split(BATCH_SIZE):
        model.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= LEARNING_RATE * parameter.grad


@torch.no_grad()
def compute_accuracy(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    return (model.eval()(images).argmax(dim=1) == labels).float().mean().item()
