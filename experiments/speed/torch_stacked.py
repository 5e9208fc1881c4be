"""Evaluates and trains many models of one architecture at once, with `torch.func.vmap` over stacked parameters.

Inputs are [models, samples, channels, height, width]. Stacked parameters are contiguous in the layout in which their
gradients are computed, so that autograd transposes none: [models, outputs, height, width, inputs] for a convolution,
and [models, inputs, outputs] for a linear layer. `vmap` wraps each layer instead of the whole model, because memory
formats cannot be selected inside it and its batching rule for pooling copies a grouped convolution's output.
"""

import collections
import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, func, nn
from torch.nn.functional import conv2d, cross_entropy, dropout, linear, pad

from experiments.speed.torch_training import DEVICE, Batch, GraphCache, make_sgd_optimizer

Convolution = Callable[[nn.Conv2d, Tensor, Tensor, Tensor], Tensor]

_SAMPLES_PER_BLOCK = 2**14  # Over all models. The patches of LeNet-5's first layer then take 3.9 GB.
_TIMED_STEP_COUNT = 3


def to_stacked_layout(parameter: Tensor) -> Tensor:
    """Return a view of one model's `parameter` with its axes in the stacked order."""
    return parameter.movedim(1, -1) if parameter.ndim == 4 else parameter.t()


def split_blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split [models, samples, ...] tensors along the samples, to bound the memory of activations."""
    block_size = max(1, _SAMPLES_PER_BLOCK // len(tensors[0]))
    return zip(*(tensor.split(block_size, 1) for tensor in tensors), strict=True)


def gather_batch(dataset: Batch, indices: Tensor) -> Batch:
    """Return the channels-last inputs and the labels at `indices`, which is [models, samples]."""
    return dataset[0].movedim(1, -1)[indices].movedim(-1, 2), dataset[1][indices]


def shuffle_rows(indices: Tensor) -> Tensor:
    """Permute each row independently."""
    return indices.gather(1, torch.rand(indices.shape, device=DEVICE).argsort(1))


def compute_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy of each sample, [models, samples]."""
    return cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view(labels.shape)


def extract_patches(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    """Return the patches, [models, samples, rows, columns, fan-in]."""
    # `functional.unfold` would launch one CUDA kernel per sample.
    patches = inputs.movedim(2, -1)
    if any(layer.padding):
        patches = pad(patches, (0, 0, layer.padding[1], layer.padding[1], layer.padding[0], layer.padding[0]))
    for axis, size, stride in zip((2, 3), layer.kernel_size, layer.stride, strict=True):
        patches = patches.unfold(axis, size, stride)
    return patches.movedim(4, -1).flatten(4)


def convolve_patches(layer: nn.Conv2d, inputs: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Convolve with one batched matrix product, which avoids cuDNN's grouped kernels."""
    patches = extract_patches(layer, inputs)
    outputs = func.vmap(linear)(patches.flatten(1, 3), kernel.flatten(2), bias)
    return outputs.unflatten(1, patches.shape[1:4]).movedim(-1, 2)


def convolve_channels_first(layer: nn.Conv2d, inputs: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Apply a grouped convolution on [samples, models, channels, height, width] memory."""
    inputs = inputs.transpose(0, 1).contiguous().transpose(0, 1)
    return _convolve_grouped(layer, inputs, kernel.movedim(-1, 2).contiguous(), bias)


def convolve_channels_last(layer: nn.Conv2d, inputs: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Apply a grouped convolution on [samples, height, width, models, channels] memory."""
    inputs = inputs.permute(1, 3, 4, 0, 2).contiguous().permute(3, 0, 4, 1, 2)
    return _convolve_grouped(layer, inputs, kernel.movedim(-1, 2), bias)


def _convolve_grouped(layer: nn.Conv2d, inputs: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    return func.vmap(functools.partial(conv2d, stride=layer.stride, padding=layer.padding))(inputs, kernel, bias)


CONVOLUTIONS = (convolve_patches, convolve_channels_first, convolve_channels_last)


def _apply_pooling(layer: nn.MaxPool2d, inputs: Tensor) -> Tensor:
    """Pool with the model axis merged into the channels or the samples, whichever needs no copy."""
    if inputs.stride(0) < inputs.stride(1):
        return layer(inputs.transpose(0, 1).flatten(1, 2)).unflatten(1, (len(inputs), -1)).transpose(0, 1)
    return layer(inputs.flatten(0, 1)).unflatten(0, (len(inputs), -1))


class LayerCall(NamedTuple):
    layer: nn.Conv2d | nn.Linear
    inputs: Tensor
    outputs: Tensor


class StackedModel(NamedTuple):
    """`layers` gives only the architecture, which must have no buffers or nested parameters."""

    layers: nn.Sequential
    convolve: Convolution

    def trace_layers(self, weights: list[Tensor], inputs: Tensor, training: bool = False) -> Iterator[LayerCall]:
        """Run the forward pass, and yield the call of each layer that has parameters."""
        parameters = zip(weights[::2], weights[1::2], strict=True)
        for layer in self.layers:
            match layer:
                case nn.Conv2d():
                    outputs = self.convolve(layer, inputs, *next(parameters))
                    yield LayerCall(layer, inputs, outputs)
                case nn.Linear():
                    kernel, bias = next(parameters)
                    outputs = func.vmap(linear)(inputs, kernel.mT, bias)
                    yield LayerCall(layer, inputs, outputs)
                case nn.MaxPool2d():
                    outputs = _apply_pooling(layer, inputs)
                case nn.ReLU():  # Not in place, since callers differentiate with respect to the yielded outputs.
                    outputs = inputs.relu()
                case nn.Dropout():  # One mask over the stacked tensor is independent between models.
                    outputs = dropout(inputs, layer.p, training)
                case _:
                    outputs = func.vmap(layer)(inputs)
            inputs = outputs

    def run_forward(self, weights: list[Tensor], inputs: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        """Return the last layer's inputs, and the logits."""
        call = collections.deque(self.trace_layers(weights, inputs, training), maxlen=1).pop()
        return call.inputs, call.outputs

    @torch.no_grad()
    def run_inference(self, weights: list[Tensor], inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Call `run_forward` in blocks, without dropout or gradients."""
        hidden, logits = zip(*(self.run_forward(weights, *block) for block in split_blocks(inputs)), strict=True)
        return torch.cat(hidden, 1), torch.cat(logits, 1)


class StackedTrainer:
    """Trains `weights` in place. On a GPU, each step is one CUDA graph that also gathers its batch from `dataset`."""

    def __init__(self, model: StackedModel, weights: list[Tensor], dataset: Batch) -> None:
        self._model = model
        self._dataset = dataset
        self._weights = [weight.detach().requires_grad_() for weight in weights]
        self._optimizer = make_sgd_optimizer(self._weights)
        self._graphs = GraphCache()

    def fit(self, indices: Tensor, batch_size: int, epoch_count: int = 1) -> int:
        """Train each model on its row of `indices`, from zero momentum. Return the sample count over all models."""
        for state in self._optimizer.state.values():
            state["momentum_buffer"].zero_()
        for _ in range(epoch_count):
            for batch_indices in shuffle_rows(indices).split(batch_size, 1):
                self._graphs.run_step(self._run_step, batch_indices)
        return epoch_count * indices.numel()

    def _run_step(self, indices: Tensor) -> None:
        inputs, labels = gather_batch(self._dataset, indices)
        _, logits = self._model.run_forward(self._weights, inputs, training=True)
        compute_losses(logits, labels).mean(1).sum().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


def select_fastest_model(layers: nn.Sequential, weights: list[Tensor], dataset: Batch, batch_size: int) -> StackedModel:
    """Time training with each of `CONVOLUTIONS`, which modifies `weights`."""
    if not any(isinstance(layer, nn.Conv2d) for layer in layers):
        return StackedModel(layers, CONVOLUTIONS[0])
    indices = torch.randint(len(dataset[1]), (len(weights[0]), batch_size), device=DEVICE)

    def time_step(convolve: Convolution) -> float:
        trainer = StackedTrainer(StackedModel(layers, convolve), weights, dataset)
        for epoch_count in (2, _TIMED_STEP_COUNT):  # The first iteration is the warm-up: the capture and one replay.
            started_at = time.perf_counter()
            trainer.fit(indices, batch_size, epoch_count)
            weights[-1].cpu()  # Synchronizes with a GPU.
        return (time.perf_counter() - started_at) / _TIMED_STEP_COUNT

    seconds = {convolve: time_step(convolve) for convolve in CONVOLUTIONS}
    print("Seconds per step:", {convolve.__name__: duration for convolve, duration in seconds.items()}, file=sys.stderr)
    return StackedModel(layers, min(seconds, key=seconds.__getitem__))
