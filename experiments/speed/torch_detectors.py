"""FRIDA's six detectors in PyTorch. Updates are one [clients, ...] tensor for each parameter."""

import collections
import math
import time
from collections.abc import Iterable
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import scipy.stats
import torch
from torch import Tensor, func, nn
from torch.nn.functional import cross_entropy, one_hot

from experiments.speed.torch_training import Batch
from experiments.speed.workload import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY

COSINE_WINDOW = 10
NOISE_SAMPLES_PER_CLASS = 20


class _GradientStrategy(NamedTuple):
    method: Literal["loop", "vmap"]
    block_size: int


class CosineDetector:
    """The first instance in a process autotunes the computation of per-sample gradients on `tuning_samples`."""

    _strategy: ClassVar[_GradientStrategy | None] = None

    def __init__(self, model: nn.Module, updates: list[Tensor], tuning_samples: Batch) -> None:
        self._model = model.eval()
        self._history: collections.deque[Tensor] = collections.deque(maxlen=COSINE_WINDOW)
        if CosineDetector._strategy is None:
            CosineDetector._strategy = self._select_fastest_strategy(updates, tuning_samples)

    def flag_clients(self, updates: list[Tensor], norms: Tensor, canaries: Batch, non_members: Batch) -> np.ndarray:
        cosines = [self._project_updates(self._strategy, updates, batch) / norms for batch in (canaries, non_members)]
        self._history.append(torch.stack(cosines))
        return compare_cosines(self._history)

    def _select_fastest_strategy(self, updates: list[Tensor], samples: Batch) -> _GradientStrategy:
        is_small = sum(weight.numel() for weight in self._model.parameters()) < 2**22
        block_sizes = (10, 25, 100) if is_small else (4, 10, 20)
        batch = samples[0][: max(block_sizes)], samples[1][: max(block_sizes)]

        def time_strategy(strategy: _GradientStrategy) -> float:
            started_at = time.perf_counter()
            self._project_updates(strategy, updates, batch).cpu()
            return time.perf_counter() - started_at

        strategies = [_GradientStrategy(method, size) for method in ("loop", "vmap") for size in block_sizes]
        return min(strategies, key=lambda strategy: min(time_strategy(strategy) for _ in range(2)))

    def _project_updates(self, strategy: _GradientStrategy, updates: list[Tensor], samples: Batch) -> Tensor:
        """Return the inner product of each update with each sample's normalized gradient, [samples, clients]."""
        compute_gradients = self._compute_loop_gradients if strategy.method == "loop" else self._compute_vmap_gradients
        projections = []
        for inputs, labels in zip(*(tensor.split(strategy.block_size) for tensor in samples), strict=True):
            gradients = [gradient.flatten(1) for gradient in compute_gradients(inputs, labels)]
            products = sum(gradient @ update.flatten(1).T for gradient, update in zip(gradients, updates, strict=True))
            projections.append(products / compute_norms(gradients)[:, None])
        return torch.cat(projections)

    def _compute_loop_gradients(self, inputs: Tensor, labels: Tensor) -> list[Tensor]:
        weights = list(self._model.parameters())
        sample_gradients = [
            torch.autograd.grad(cross_entropy(self._model(x[None]), y[None]), weights)
            for x, y in zip(inputs, labels, strict=True)
        ]
        return [torch.stack(gradients) for gradients in zip(*sample_gradients, strict=True)]

    def _compute_vmap_gradients(self, inputs: Tensor, labels: Tensor) -> list[Tensor]:
        def compute_loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
            return cross_entropy(func.functional_call(self._model, weights, x[None]), y[None])

        weights = {name: weight.detach() for name, weight in self._model.named_parameters()}
        return list(func.vmap(func.grad(compute_loss), (None, 0, 0))(weights, inputs, labels).values())


def compare_cosines(history: Iterable[Tensor]) -> np.ndarray:
    """Return the flags of a t-test. Each round's cosines are [2, ..., samples, clients]: canaries, then non-members."""
    members, non_members = torch.stack(list(history)).mean(0).cpu().numpy()
    return scipy.stats.ttest_ind(members, non_members, axis=-2).pvalue >= 0.05


def compute_norms(stacked: list[Tensor]) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(tensor.flatten(1), dim=1) for tensor in stacked]).norm(dim=0)


def compute_stds(stacked: list[Tensor], norms: Tensor) -> Tensor:
    entry_count = sum(tensor[0].numel() for tensor in stacked)
    means = sum(tensor.flatten(1).sum(1) for tensor in stacked) / entry_count
    return (norms**2 / entry_count - means**2).sqrt()


@torch.no_grad()
def compute_canary_losses(model: nn.Module, updates: list[Tensor], canaries: Batch) -> Tensor:
    inputs, labels = canaries
    losses = []
    for client_index in range(len(updates[0])):
        weights = {
            name: weight + update[client_index]
            for (name, weight), update in zip(model.named_parameters(), updates, strict=True)
        }
        losses.append(cross_entropy(func.functional_call(model, weights, inputs), labels, reduction="sum"))
    return torch.stack(losses)


@torch.no_grad()
def compute_label_fractions(
    model: nn.Sequential, updates: list[Tensor], input_template: Tensor, sample_count: int, batch_size: int
) -> Tensor:
    """Apply `infer_label_fractions` to noise with the sample shape and the device of `input_template`."""
    head = model[-1]
    noise_count = NOISE_SAMPLES_PER_CLASS * head.out_features
    noise = torch.randn(noise_count, *input_template.shape[1:], device=input_template.device)
    hidden = model[:-1](noise.contiguous(memory_format=torch.channels_last))
    return infer_label_fractions(
        hidden, head(hidden), head.weight, updates[-2], sample_count=sample_count, batch_size=batch_size
    )


def infer_label_fractions(
    hidden: Tensor, logits: Tensor, kernel: Tensor, kernel_updates: Tensor, *, sample_count: int, batch_size: int
) -> Tensor:
    """Return Wainakh's estimate, [clients, classes], from the last layer's input `hidden` and `logits` on noise."""
    class_count = len(kernel)
    labels = torch.arange(class_count, device=kernel.device).repeat_interleave(NOISE_SAMPLES_PER_CLASS)
    # The last layer's gradient has a closed form, so it needs no backward pass.
    mean_gradient = (((1 - logits.softmax(1)) * one_hot(labels, class_count)).sum(1) * hidden.sum(1)).mean()
    step_count = math.ceil(sample_count / batch_size)
    displacement = (
        LEARNING_RATE * (step_count - MOMENTUM * (1 - MOMENTUM**step_count) / (1 - MOMENTUM)) / (1 - MOMENTUM)
    )
    impact_per_sample = (1 + 1 / class_count) * displacement / step_count * mean_gradient / batch_size
    impacts = (kernel_updates + displacement * WEIGHT_DECAY * kernel).sum(2) / impact_per_sample
    # A label with a positive impact has at least one sample. The residuals are projected onto the simplex of the rest.
    min_counts = (impacts > 0).float()
    residuals = impacts - min_counts
    excess = residuals.sort(descending=True).values.cumsum(1) - (sample_count - min_counts.sum(1, keepdim=True))
    threshold = (excess / torch.arange(1, class_count + 1, device=kernel.device)).amax(1, keepdim=True)
    counts = min_counts + (residuals - threshold).relu()
    return counts / counts.sum(1, keepdim=True)


def compute_diversity(fractions: Tensor) -> Tensor:
    """Return the diversity scores of label `fractions`, which is [..., clients, classes]."""
    mean = fractions.mean(-2)
    basis = torch.stack([mean, torch.full_like(mean, 1 / fractions.shape[-1])], -1)
    return (fractions.mT - basis @ torch.linalg.pinv(basis, rtol=1e-5) @ fractions.mT).square().mean(-2).log()


def apply_z_test(scores: Tensor) -> np.ndarray:
    """Return where |z| > 1 along the last axis of `scores`."""
    return ((scores - scores.mean(-1, keepdim=True)).abs() > scores.std(-1, correction=0, keepdim=True)).cpu().numpy()
