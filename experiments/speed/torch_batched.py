"""The round of `torch_loop`, with all seeds and clients batched by `torch.func`.

Global weights are [seeds, ...] and updates are [seeds, clients, ...], in the layout of `torch_stacked`.
"""

import collections
import functools

import numpy as np
import torch
from torch import Tensor, func, nn

from experiments.speed import torch_detectors as detectors
from experiments.speed.implementation import Serve
from experiments.speed.torch_models import build_model
from experiments.speed.torch_stacked import (
    StackedModel,
    StackedTrainer,
    compute_losses,
    extract_patches,
    gather_batch,
    select_fastest_model,
    shuffle_rows,
    split_blocks,
    to_stacked_layout,
)
from experiments.speed.torch_training import DEVICE, configure_torch, summarize_workload, to_device_batch
from experiments.speed.workload import (
    CANARY_COUNT,
    CANARY_EPOCHS,
    CANARY_POOL_SIZE,
    Workload,
    WorkloadSummary,
    make_partition,
    read_split,
)


def start_worker(workload: Workload, serve: Serve, seed_count: int) -> None:
    configure_torch(torch.get_num_threads())
    federation = BatchedFederation(workload, seed_count)
    serve(federation.run_round, federation.get_summary)


class BatchedFederation:
    """Independent runs, each with the data split and the initial weights that `torch_loop` has for its seed."""

    def __init__(self, workload: Workload, seed_count: int) -> None:
        if workload.part not in ("round", "training"):
            raise ValueError(f"workload.part must be 'round' or 'training', got {workload.part!r}")
        self.workload = workload
        self.seed_count = seed_count
        self.round_number = 0
        self.trained_sample_count = 0
        self.honest_count = workload.client_count - 1 if workload.part == "round" else workload.client_count
        train_inputs, train_labels = read_split(workload.data_path, "train")
        self.dataset = to_device_batch((train_inputs, train_labels))
        indexed_set = np.arange(len(train_labels)), train_labels
        partitions = [
            [indices for indices, _ in make_partition(workload, indexed_set, seed)] for seed in range(seed_count)
        ]
        *client_indices, self.server_indices, self.pool_indices = (
            torch.from_numpy(np.stack(indices)).to(DEVICE) for indices in zip(*partitions, strict=True)
        )
        self.client_indices = torch.stack(client_indices[: self.honest_count], 1).flatten(0, 1)

        class_count = int(train_labels.max()) + 1
        layers, self.weights = _initialize_weights(workload.model, self.dataset[0].shape[1:], class_count, seed_count)
        self.local_weights = [weight.repeat_interleave(self.honest_count, 0) for weight in self.weights]
        self.model = select_fastest_model(layers, self.local_weights, self.dataset, workload.batch_size)
        self.trainer = StackedTrainer(self.model, self.local_weights, self.dataset)
        self.updates = [
            weight.new_zeros(seed_count, workload.client_count, *weight.shape[1:]) for weight in self.weights
        ]
        self.mean_updates = [torch.zeros_like(weight) for weight in self.weights]
        self.cosine_history: collections.deque[Tensor] = collections.deque(maxlen=detectors.COSINE_WINDOW)
        self.label_fractions: Tensor | None = None

    def run_round(self) -> dict[str, np.ndarray] | None:
        """Return each detector's flags, [seeds, clients], or None if `workload.part` is "training"."""
        self.round_number += 1
        local_weights = [weight.unflatten(0, (self.seed_count, -1)) for weight in self.local_weights]
        for local, weight in zip(local_weights, self.weights, strict=True):
            local.copy_(weight[:, None])
        self.trained_sample_count = self.trainer.fit(self.client_indices, self.workload.batch_size)
        if self.workload.part == "round":
            canary_indices = self._get_canary_indices().repeat_interleave(self.honest_count, 0)
            self.trained_sample_count += self.trainer.fit(canary_indices, self.workload.batch_size, CANARY_EPOCHS)
        for update, local, weight in zip(self.updates, local_weights, self.weights, strict=True):
            torch.sub(local, weight[:, None], out=update[:, : self.honest_count])
        flags = None
        if self.workload.part == "round":
            self._forge_updates()
            flags = self._run_detectors()
        for weight, mean_update, update in zip(self.weights, self.mean_updates, self.updates, strict=True):
            weight += torch.mean(update, 1, out=mean_update)
        self.mean_updates[-1].cpu()  # Synchronizes with a GPU.
        return flags

    @torch.no_grad()
    def get_summary(self) -> WorkloadSummary:
        """Return the summary of seed 0."""
        layers = self.model.layers.to(DEVICE)
        for parameter, weight in zip(layers.parameters(), self.weights, strict=True):
            to_stacked_layout(parameter).copy_(weight[0])
        return summarize_workload(layers, self.workload, self.trained_sample_count // self.seed_count)

    def _get_canary_indices(self) -> Tensor:
        offset = self.round_number * CANARY_COUNT % CANARY_POOL_SIZE
        return self.pool_indices[:, offset : offset + CANARY_COUNT]

    def _forge_updates(self) -> None:
        """Set the last client's update to the previous mean update plus decaying noise, as Lin's free-rider does."""
        if self.round_number == 1:
            stds = torch.full((self.seed_count,), 1e-3, device=DEVICE)
        else:
            norms = detectors.compute_norms(self.mean_updates)
            stds = detectors.compute_stds(self.mean_updates, norms) / self.round_number
        for update, mean_update in zip(self.updates, self.mean_updates, strict=True):
            mean = mean_update.flatten(1)
            torch.addcmul(mean, torch.randn_like(mean), stds[:, None], out=update.flatten(2)[:, -1])

    def _run_detectors(self) -> dict[str, np.ndarray]:
        canary_indices = self._get_canary_indices()
        flat_updates = [update.flatten(0, 1) for update in self.updates]
        norms = detectors.compute_norms(flat_updates)
        indices = torch.cat([canary_indices, shuffle_rows(self.server_indices)[:, :CANARY_COUNT]], 1)
        blocks = split_blocks(*gather_batch(self.dataset, indices))
        projections = torch.cat(
            [project_updates(self.model, self.weights, self.updates, *block) for block in blocks], 1
        )
        self.cosine_history.append(torch.stack((projections / norms.view(self.seed_count, 1, -1)).chunk(2, 1)))
        fractions = self._infer_label_fractions()
        previous_fractions = fractions if self.label_fractions is None else self.label_fractions
        self.label_fractions = fractions
        scores = {
            "loss": self._compute_canary_losses(canary_indices),
            "consistency": (fractions - previous_fractions).norm(dim=2),
            "diversity": detectors.compute_diversity(fractions),
            "l2": norms,
            "std": detectors.compute_stds(flat_updates, norms),
        }
        flags = detectors.apply_z_test(torch.stack([score.view(self.seed_count, -1) for score in scores.values()]))
        return {"cosine": detectors.compare_cosines(self.cosine_history)} | dict(zip(scores, flags, strict=True))

    def _compute_canary_losses(self, canary_indices: Tensor) -> Tensor:
        weights = [
            (weight[:, None] + update).flatten(0, 1) for weight, update in zip(self.weights, self.updates, strict=True)
        ]
        inputs, labels = gather_batch(self.dataset, canary_indices.repeat_interleave(self.workload.client_count, 0))
        return compute_losses(self.model.run_inference(weights, inputs)[1], labels).sum(1)

    def _infer_label_fractions(self) -> Tensor:
        kernel = self.weights[-2].mT
        kernel_updates = self.updates[-2].mT
        sample_count = detectors.NOISE_SAMPLES_PER_CLASS * kernel.shape[1]
        noise = torch.randn(self.seed_count, sample_count, *self.dataset[0].shape[1:], device=DEVICE)
        hidden, logits = self.model.run_inference(self.weights, noise)
        infer_fractions = functools.partial(
            detectors.infer_label_fractions,
            sample_count=self.workload.samples_per_client,
            batch_size=self.workload.batch_size,
        )
        return func.vmap(infer_fractions)(hidden, logits, kernel, kernel_updates)


def _initialize_weights(
    name: str, input_shape: tuple[int, ...], class_count: int, seed_count: int
) -> tuple[nn.Sequential, list[Tensor]]:
    """Return the architecture, and the stacked initial weights of every seed."""
    parameters = []
    for seed in range(seed_count):
        torch.manual_seed(seed)
        layers = build_model(name, input_shape, class_count)
        if any(True for _ in layers.buffers()):
            raise ValueError(f"workload.model {name!r} has BatchNorm buffers, which are not supported")
        parameters.append([to_stacked_layout(parameter.detach().to(DEVICE)) for parameter in layers.parameters()])
    return layers, [torch.stack(stack).contiguous() for stack in zip(*parameters, strict=True)]


def project_updates(
    model: StackedModel, weights: list[Tensor], updates: list[Tensor], inputs: Tensor, labels: Tensor
) -> Tensor:
    """Return the inner product of each update with each sample's normalized gradient, [seeds, samples, clients].

    A sample's kernel gradient is `deltas.mT @ patches`, from the layer's output gradients and inputs. It is
    materialized only where that is cheaper than the Gram matrices of those two factors.
    """
    calls = list(model.trace_layers([weight.detach().requires_grad_() for weight in weights], inputs))
    output_gradients = torch.autograd.grad(
        compute_losses(calls[-1].outputs, labels).sum(), [call.outputs for call in calls]
    )
    products = squared_norms = 0
    for call, deltas, kernels, biases in zip(calls, output_gradients, updates[::2], updates[1::2], strict=True):
        # `patches` and `deltas` become [seeds, samples, positions, fan-in or fan-out].
        if isinstance(call.layer, nn.Conv2d):
            patches = extract_patches(call.layer, call.inputs.detach()).flatten(2, 3)
            deltas = deltas.flatten(3).mT
            kernels = kernels.flatten(3)
        else:
            patches = call.inputs.detach()[:, :, None]
            deltas = deltas[:, :, None]
            kernels = kernels.mT
        position_count, fan_in = patches.shape[2:]
        fan_out = deltas.shape[3]
        if position_count * (fan_in + fan_out) < fan_in * fan_out:
            squared_norms += ((patches @ patches.mT) * (deltas @ deltas.mT)).sum((2, 3))
            responses = (patches.flatten(1, 2)[:, None] @ kernels.mT).unflatten(2, (-1, position_count))
            products += (responses * deltas[:, None]).sum((3, 4)).mT
        else:
            gradients = (deltas.mT @ patches).flatten(2)
            squared_norms += torch.linalg.vector_norm(gradients, dim=2).square()
            products += gradients @ kernels.flatten(2).mT
        bias_gradients = deltas.sum(2)
        squared_norms += bias_gradients.square().sum(2)
        products += bias_gradients @ biases.mT
    return products / squared_norms.sqrt()[:, :, None]
