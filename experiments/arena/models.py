"""Models that only the arena needs."""

import flax.linen as nn
from jaxtyping import Array

from experiments.arena.datasets import VOCABULARY_SIZE
from frida_jax.models.architectures import Conv, Dense, Output


class NormalisedLeNet(nn.Module):
    """LeNet-5 with BatchNorm."""

    num_classes: int

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        for features in (6, 16):
            x = nn.max_pool(Conv(features, (5, 5), padding="VALID", use_bias=False)(x), (2, 2), (2, 2))
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        x = x.reshape(len(x), -1)
        for width in (120, 84):
            x = nn.relu(Dense(width)(x))
        return Output(self.num_classes)(x)


class BagOfTokens(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return nn.Dense(self.num_classes)(nn.Embed(VOCABULARY_SIZE, 32)(x.reshape(len(x), -1).astype(int)).sum(axis=1))
