"""Per-tensor compression and noise, for honest clients and for forgers that imitate them."""

from collections.abc import Callable

import torch

from .harness import History, Strategy, Tensors

type Transform = Callable[[torch.Tensor], torch.Tensor]


def apply_transform(strategy: Strategy, transform: Transform, error_feedback: bool = False) -> Strategy:
    """With `error_feedback`, the difference that `transform` removes is added to the next round's update."""
    errors: Tensors = {}

    def compute_update(history: History) -> Tensors:
        corrected = {name: tensor + errors.get(name, 0.0) for name, tensor in strategy(history).items()}
        transformed = {name: transform(tensor) for name, tensor in corrected.items()}
        if error_feedback:
            errors.update({name: corrected[name] - transformed[name] for name in corrected})
        return transformed

    return compute_update


def match_norm(tensor: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    return tensor * (reference.norm() / tensor.norm().clamp(min=1e-20))


def sample_laplace_noise(reference: torch.Tensor) -> torch.Tensor:
    """Return Laplace noise with the shape and the norm of `reference`."""
    first, second = torch.empty(2, *reference.shape).exponential_()
    return match_norm(first - second, reference)


def add_laplace_noise(tensor: torch.Tensor, norm_ratio: float) -> torch.Tensor:
    return tensor + norm_ratio * sample_laplace_noise(tensor)


def quantize_stochastically(tensor: torch.Tensor, level_count: int = 4) -> torch.Tensor:
    """QSGD with the maximum norm: unbiased rounding to `level_count` nonzero magnitudes."""
    step = tensor.abs().max().clamp(min=1e-20) / level_count
    return step * (tensor / step + torch.rand_like(tensor)).floor()


def quantize_int8(tensor: torch.Tensor) -> torch.Tensor:
    step = tensor.abs().max().clamp(min=1e-20) / 127
    return step * (tensor / step).round()


def round_to_float16(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half().float()


def sparsify_randomly(tensor: torch.Tensor, density: float = 0.25) -> torch.Tensor:
    """Random-k without rescaling: keeps a uniformly sampled fraction `density` of the entries."""
    return tensor * (torch.randperm(tensor.numel()).view(tensor.shape) < density * tensor.numel())


def approximate_low_rank(tensor: torch.Tensor, rank: int = 2) -> torch.Tensor:
    """PowerSGD without warm start: two power iterations. Vectors are returned unchanged."""
    if tensor.ndim < 2:
        return tensor
    matrix = tensor.flatten(1)
    right = torch.randn(matrix.shape[1], rank)
    for _ in range(2):
        left = torch.linalg.qr(matrix @ right).Q
        right = matrix.T @ left
    return (left @ right.T).view(tensor.shape)


def shuffle_entries(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten()[torch.randperm(tensor.numel())].view(tensor.shape)


def shuffle_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[torch.randperm(len(tensor))]


def transpose_entries(tensor: torch.Tensor) -> torch.Tensor:
    """Transpose `tensor` as a matrix of `len(tensor)` rows, and reshape the result to the original shape."""
    return tensor.reshape(len(tensor), -1).T.reshape(tensor.shape)


def sample_low_rank_noise(reference: torch.Tensor) -> torch.Tensor:
    return match_norm(approximate_low_rank(torch.randn_like(reference)), reference)


def sample_row_sparse_noise(reference: torch.Tensor) -> torch.Tensor:
    """Return Gaussian noise in about 30% of the rows of a matrix, with the norm of `reference`."""
    return match_norm(torch.randn_like(reference) * (torch.rand(len(reference), 1) < 0.3), reference)


def sample_scaled_noise(reference: torch.Tensor) -> torch.Tensor:
    """Return Gaussian noise whose standard deviation per entry is the magnitude of that entry of `reference`."""
    return reference * torch.randn_like(reference)
