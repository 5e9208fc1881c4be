"""Model architectures, with input and output sizes that match the generators in `data`."""

from itertools import pairwise

import torch
from torch import nn


class CausalTransformer(nn.Module):
    """Returns logits of shape (batch, token, position), the layout that `cross_entropy` expects."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(48, 32)
        self.positions = nn.Parameter(0.1 * torch.randn(12, 32))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True, norm_first=True) for _ in range(2)
        )
        self.head = nn.Linear(32, 48)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(inputs) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(12)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden).mT


class RecurrentForecaster(nn.Module):
    def __init__(self, layer_type: type[nn.LSTM | nn.GRU]) -> None:
        super().__init__()
        self.recurrent = layer_type(8, 40, batch_first=True)
        self.head = nn.Linear(40, 8)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.head(self.recurrent(inputs)[0][:, -1])


class MatrixFactorization(nn.Module):
    def __init__(self, user_count: int) -> None:
        super().__init__()
        self.users = nn.Parameter(0.1 * torch.randn(user_count, 16))
        self.items = nn.Parameter(0.1 * torch.randn(200, 16))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return (self.users[inputs[:, 0]] * self.items[inputs[:, 1]]).sum(1)


def build_mlp(*widths: int, activation: type[nn.Module] = nn.GELU) -> nn.Sequential:
    layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), activation())]
    return nn.Sequential(*layers[:-1])


def build_depthwise_cnn() -> nn.Sequential:
    layers = [nn.Conv2d(3, 16, 3, stride=2, padding=1), nn.GroupNorm(4, 16), nn.SiLU()]
    for channel_count, stride in ((16, 1), (32, 2)):
        layers += [
            nn.Conv2d(channel_count, channel_count, 3, stride, padding=1, groups=channel_count),
            nn.Conv2d(channel_count, 32, 1),
            nn.GroupNorm(4, 32),
            nn.SiLU(),
        ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(288, 8))


def build_patch_classifier() -> nn.Sequential:
    """A 4×4 patch embedding, a 1-D convolution over the 9 patches, and a dense head with dropout."""
    encoder = [nn.Conv2d(3, 24, 4, stride=4), nn.Flatten(2), nn.GELU(), nn.Conv1d(24, 24, 3), nn.GELU()]
    return nn.Sequential(*encoder, nn.Flatten(), nn.LayerNorm(168), nn.Dropout(0.1), *build_mlp(168, 48, 8))
