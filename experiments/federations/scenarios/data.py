"""Synthetic non-IID datasets. Each generator returns one shard per client and uses the global torch generator."""

from typing import NamedTuple

import torch
from torch.nn import functional


class Shard(NamedTuple):
    inputs: torch.Tensor
    targets: torch.Tensor


def sample_skewed_indices(category_count: int, sample_count: int) -> torch.Tensor:
    """Sample from a categorical distribution with standard normal logits."""
    return torch.multinomial(torch.randn(category_count).softmax(0), sample_count, replacement=True)


def generate_markov_text(shard_count: int, sample_count: int = 256) -> list[Shard]:
    """Next-token prediction: 12 positions, 48 tokens. Each shard perturbs the common transition logits."""
    common_logits = 3 * torch.randn(48, 48)
    shards = []
    for _ in range(shard_count):
        transitions = (common_logits + torch.randn(48, 48)).softmax(1)
        tokens = [torch.randint(48, (sample_count, 1))]
        for _ in range(12):
            tokens.append(torch.multinomial(transitions[tokens[-1][:, 0]], 1))
        sequences = torch.cat(tokens, 1)
        shards.append(Shard(sequences[:, :-1], sequences[:, 1:]))
    return shards


def generate_time_series(shard_count: int, sample_count: int = 256) -> list[Shard]:
    """Forecasting: 12 steps of 8 sensors that mix 4 sinusoids. The amplitudes depend on the shard."""
    mixing = torch.randn(4, 8) / 2
    frequencies = 0.2 + torch.rand(4)
    shards = []
    for _ in range(shard_count):
        phases = torch.arange(13)[:, None] * frequencies + 2 * torch.pi * torch.rand(sample_count, 1, 4)
        series = (phases.sin() * (0.5 + torch.rand(4))) @ mixing + 0.1 * torch.randn(sample_count, 13, 8)
        shards.append(Shard(series[:, :-1], series[:, -1]))
    return shards


def generate_images(shard_count: int, sample_count: int = 256) -> list[Shard]:
    """Classification with label skew: 3×12×12 images of 8 class templates plus smooth and white noise."""
    templates = torch.randn(8, 3, 4, 4)
    shards = []
    for _ in range(shard_count):
        labels = sample_skewed_indices(8, sample_count)
        coarse = templates[labels] + torch.randn(sample_count, 3, 4, 4)
        images = functional.interpolate(coarse, size=12, mode="bilinear")
        shards.append(Shard(images + 0.3 * torch.randn_like(images), labels))
    return shards


def generate_manifold(shard_count: int, sample_count: int = 256) -> list[Shard]:
    """Reconstruction: 64 features that are a nonlinear function of 10 latent variables with a mean per shard."""
    projection = torch.randn(10, 64) / 3
    shards = []
    for _ in range(shard_count):
        latents = torch.randn(sample_count, 10) + 0.5 * torch.randn(10)
        features = (latents @ projection).tanh() + 0.1 * torch.randn(sample_count, 64)
        shards.append(Shard(features, features))
    return shards


def generate_regression(shard_count: int, sample_count: int = 256) -> list[Shard]:
    """Regression with covariate shift: a random two-layer network maps 40 correlated features to 4 targets."""
    mixing = torch.randn(16, 40) / 4
    hidden = torch.randn(40, 24) / 5
    output = torch.randn(24, 4) / 3
    shards = []
    for _ in range(shard_count):
        latents = torch.randn(sample_count, 16) + 0.4 * torch.randn(16)
        features = latents @ mixing + 0.3 * torch.randn(sample_count, 40)
        shards.append(Shard(features, (features @ hidden).tanh() @ output + 0.1 * torch.randn(sample_count, 4)))
    return shards


def generate_ratings(shard_count: int, sample_count: int = 2000) -> list[Shard]:
    """Rank-4 ratings of 200 items. Each shard has 30 distinct users, so `shard_count` × 30 users in total."""
    user_factors = 0.5 + torch.randn(30 * shard_count, 4)
    item_factors = 0.5 + torch.randn(200, 4)
    shards = []
    for index in range(shard_count):
        users = 30 * index + torch.randint(30, (sample_count,))
        items = sample_skewed_indices(200, sample_count)
        ratings = (user_factors[users] * item_factors[items]).sum(1) / 2 + 0.1 * torch.randn(sample_count)
        shards.append(Shard(torch.stack([users, items], 1), ratings))
    return shards
