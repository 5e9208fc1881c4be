"""Local training and evaluation. Clients, attacks and the server all go through a `Learner`."""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Float, Int, PyTree

from frida_jax.backends.backend import Backend
from frida_jax.backends.interpreter import Override
from frida_jax.backends.layer import Layer
from frida_jax.backends.training import TrainingTask, run_training
from frida_jax.client.augmentation import augment_batch
from frida_jax.client.batches import Batches
from frida_jax.client.optimizers import TrainSettings
from frida_jax.client.postprocessing import UploadSettings
from frida_jax.core.keys import derive_key
from frida_jax.data.samples import Samples
from frida_jax.models.network import Network
from frida_jax.models.protocol import Model, TrainingContext

# Evaluation batches are padded to whole SIMD vectors of this many floats.
_VECTOR_LENGTH = 8

_TrainingBatch = tuple[Samples, TrainingContext]


class Learner(struct.PyTreeNode):
    """Trains and evaluates a network with the cross-entropy loss.

    Attributes:
        network: Maps inputs to logits.
        settings: The optimizer, the batch size and the number of epochs.
        upload: What a client does to its update before it sends it.
        mixes_canaries: Whether a client shuffles the canaries into its own epochs, and not trains on them afterwards.
    """

    network: Network
    settings: TrainSettings = struct.field(default_factory=TrainSettings)
    upload: UploadSettings = struct.field(default_factory=UploadSettings)
    mixes_canaries: bool = struct.field(pytree_node=False, default=False)

    def fit(
        self,
        model: Model,
        samples: Samples,
        key: Array,
        *,
        epochs: int | None = None,
        indices: Int[Array, " capacity"] | None = None,
        size: Array | int | None = None,
        correction: PyTree = None,
    ) -> Model:
        """Return `model` after minibatch training with a newly initialized optimizer.

        Args:
            model: The initial parameters and statistics.
            samples: The data.
            key: The random key for shuffling, augmentation and dropout.
            epochs: The number of passes over the data, by default `settings.epochs`.
            indices: The indices of the samples to train on, by default all.
            size: How many of `indices` are valid, by default all. The rest are padding. It may be traced.
            correction: Is added to every gradient, if it is not None.
        """
        epochs = self.settings.epochs if epochs is None else epochs
        indices = jnp.arange(len(samples)) if indices is None else indices
        size = len(indices) if size is None else size
        if epochs == 0 or len(indices) == 0:
            return model
        batch_size = min(self.settings.batch_size, len(indices))
        batches = Batches.shuffle(key, size, capacity=len(indices), batch_size=batch_size, epochs=epochs)
        if self.network.is_fast:
            return self._fit_with_backend(model, samples, indices, batches, correction)

        optimizer = self.settings.make_optimizer(model.params)
        compute_gradients = jax.grad(functools.partial(self._compute_batch_loss, correction=correction), has_aux=True)

        def train_step(step: Array, state: tuple[Model, optax.OptState]) -> tuple[Model, optax.OptState]:
            model, optimizer_state = state
            batch = self._load_batch(samples, indices, batches, step)
            gradients, statistics = compute_gradients(model.params, model.statistics, batch)
            updates, optimizer_state = optimizer.update(gradients, optimizer_state, model.params)
            return Model(optax.apply_updates(model.params, updates), statistics), optimizer_state

        model, _ = jax.lax.fori_loop(0, batches.step_count, train_step, (model, optimizer.init(model.params)))
        return model

    @staticmethod
    def loss(logits: Float[Array, "batch labels"], labels: Int[Array, " batch"]) -> Float[Array, " batch"]:
        """Return each sample's softmax cross-entropy.

        Args:
            logits: The network's outputs.
            labels: The true labels, from 0.
        """
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    def losses(self, model: Model, samples: Samples) -> Float[Array, " samples"]:
        """Return each sample's loss in evaluation mode.

        Args:
            model: The parameters and statistics.
            samples: The inputs and their labels.
        """
        return self.loss(self.logits(model, samples), samples.labels)

    def logits(self, model: Model, samples: Samples) -> Float[Array, "samples labels"]:
        """Return the logits in evaluation mode, computed in batches so that memory does not grow with the samples.

        Args:
            model: The parameters and statistics.
            samples: The inputs. Their labels are not used.
        """
        batch_count = math.ceil(len(samples) / self.evaluation_batch_size)
        batch_size = math.ceil(len(samples) / (_VECTOR_LENGTH * batch_count)) * _VECTOR_LENGTH
        padded_indices = jnp.minimum(jnp.arange(batch_count * batch_size), len(samples) - 1)

        def compute_logits(indices: Array) -> Array:
            batch = self.backend.load_batch(Samples.take, samples, indices)
            return self.network.apply(model, batch.inputs)[0]

        logits = jax.lax.map(compute_logits, padded_indices.reshape(batch_count, batch_size))
        return logits.reshape(-1, logits.shape[-1])[: len(samples)]

    @property
    def backend(self) -> Backend:
        """The backend that the network's execution plan selects."""
        return self.network.plan.backend

    @property
    def evaluation_batch_size(self) -> int:
        """The maximum number of samples in one forward pass of `logits`."""
        return self.backend.get_evaluation_batch_size(self.network.is_small)

    def _load_batch(self, samples: Samples, indices: Array, batches: Batches, step: Array) -> _TrainingBatch:
        positions, sample_mask, key = batches.get_batch(step)
        batch = self.backend.load_batch(Samples.take, samples, indices[positions])
        if self.settings.augment is not None:
            batch = self.backend.load_batch(augment_batch, batch, self.settings.augment, derive_key(key, "augment"))
        return batch, TrainingContext(key, sample_mask, self.settings.compute_dtype)

    def _compute_batch_loss(
        self,
        params: PyTree,
        statistics: PyTree,
        batch: _TrainingBatch,
        overrides: Mapping[Layer, Override] | None = None,
        correction: PyTree = None,
    ) -> tuple[Float[Array, ""], PyTree]:
        """Return the mean loss of the samples that are not padding, and the new statistics."""
        samples, training = batch
        logits, statistics = self.network.apply(Model(params, statistics), samples.inputs, training, overrides)
        loss = self.loss(logits, samples.labels).mean(where=training.sample_mask)
        return loss if correction is None else loss + optax.tree.vdot(correction, params), statistics

    def _fit_with_backend(
        self, model: Model, samples: Samples, indices: Array, batches: Batches, correction: PyTree
    ) -> Model:
        """Run the backend's equivalent of the loop in `fit`."""
        task = TrainingTask(
            load_batch=functools.partial(self._load_batch, samples, indices, batches),
            compute_loss=functools.partial(self._compute_batch_loss, correction=correction),
            make_optimizer=self.settings.make_optimizer,
            is_optimizer_linear=self.settings.optimizer == "sgd" and correction is None,
            layers=self.network.list_layers(training=True, compute_dtype=self.settings.compute_dtype),
            batch_size=batches.batch_size,
            step_count=batches.step_count,
            max_step_count=batches.max_step_count,
        )
        params, statistics = run_training(self.backend, task, model.params, model.statistics)
        return Model(params, statistics)
