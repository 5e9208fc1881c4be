"""An honest client's round: training on its data, then on the canaries, then postprocessing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Int, PyTree

from frida_jax.client.batches import draw_permutation
from frida_jax.client.postprocessing import UploadSettings
from frida_jax.client.scaffold import estimate_variate
from frida_jax.client.trainer import Learner
from frida_jax.core.errors import error_context
from frida_jax.core.keys import derive_key
from frida_jax.data.samples import Samples
from frida_jax.models.protocol import Model

_FIBONACCI_HASH_MULTIPLIER = 2_654_435_769  # 2³² divided by the golden ratio.


class ClientDataset(NamedTuple):
    """A client's samples, as indices into the data of all clients.

    Attributes:
        data: The samples of all clients.
        indices: The indices of this client's samples, followed by padding.
        size: How many of `indices` are valid.
    """

    data: Samples
    indices: Int[Array, " capacity"]
    size: Array | int

    def select_window(self, window_index: ArrayLike, length: int) -> ClientDataset:
        """Return one of the consecutive windows over a fixed permutation of the samples, wrapping at `size`.

        Args:
            window_index: The index of the window, from 0.
            length: The maximum number of samples in a window.
        """
        capacity = len(self.indices)
        length = min(length, capacity)
        # A partition is sorted by label, so windows follow the order of a fixed hash, with padding last.
        hashes = jnp.arange(capacity, dtype=jnp.uint32) * jnp.uint32(_FIBONACCI_HASH_MULTIPLIER) >> 1
        order = jnp.argsort(jnp.where(jnp.arange(capacity) < self.size, hashes, jnp.uint32(2**31)))
        positions = order[(jnp.multiply(window_index, length) + jnp.arange(length)) % self.size]
        size = min(self.size, length) if isinstance(self.size, int) else jnp.minimum(self.size, length)
        return ClientDataset(self.data, self.indices[positions], size)

    def draw(self, key: Array, count: int) -> ClientDataset:
        """Return `count` samples, by repeating a random permutation as often as needed.

        Args:
            key: The random key.
            count: The size of the result.
        """
        order = draw_permutation(key, self.size, len(self.indices))
        return ClientDataset(self.data, self.indices[order[jnp.arange(count) % self.size]], count)

    def add_canaries(self, canaries: Samples, copy_count: int) -> ClientDataset:
        """Return these samples together with copies of the canaries.

        Args:
            canaries: Samples with inputs of the same shape.
            copy_count: How often each of them occurs.
        """
        samples = self.data.take(self.indices)
        if canaries.values.dtype != samples.values.dtype:
            canaries, samples = canaries.replace(values=canaries.inputs), samples.replace(values=samples.inputs)
        data = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), canaries, samples)
        indices = jnp.append(jnp.tile(jnp.arange(len(canaries)), copy_count), jnp.arange(len(canaries), len(data)))
        return ClientDataset(data, indices, self.size + copy_count * len(canaries))


class LocalResult(NamedTuple):
    """What a client's training gives.

    Attributes:
        update: The change of the model, before any postprocessing.
        variate: SCAFFOLD's new control variate, or None without a correction.
    """

    update: Model
    variate: PyTree


def compute_honest_update(
    learner: Learner,
    global_model: Model,
    client_data: ClientDataset,
    round_number: ArrayLike,
    canaries: Samples | None,
    canary_epochs: int,
    key: Array,
) -> Model:
    """Return the change of the model that an honest client sends.

    Args:
        learner: How the client trains, and how it postprocesses its update.
        global_model: The model that the server broadcast.
        client_data: The client's samples.
        round_number: Selects the window of samples if `train.samples_per_round` is set.
        canaries: The samples that the server asks it to train on, if any.
        canary_epochs: The number of passes over `canaries`.
        key: The client's random key for the round.
    """
    update, _ = train_locally(learner, global_model, client_data, round_number, canaries, canary_epochs, key)
    return postprocess_update(learner.upload, update, key)


def train_locally(
    learner: Learner,
    global_model: Model,
    client_data: ClientDataset,
    round_number: ArrayLike,
    canaries: Samples | None,
    canary_epochs: int,
    key: Array,
    correction: PyTree = None,
) -> LocalResult:
    """Train on a client's data, and on the canaries.

    Args:
        learner: How the client trains.
        global_model: The model that the server broadcast.
        client_data: The client's samples.
        round_number: Selects the window of samples if `train.samples_per_round` is set.
        canaries: The samples that the server asks it to train on, if any.
        canary_epochs: The number of passes over `canaries`, or if the learner mixes them in, the number of copies.
        key: The client's random key for the round.
        correction: SCAFFOLD's correction of the gradients on the client's data, if any.
    """
    settings = learner.settings
    if settings.samples_per_round:
        client_data = client_data.select_window(round_number, settings.samples_per_round)
    if settings.steps:
        client_data = client_data.draw(derive_key(key, "steps"), settings.steps * settings.batch_size)
    if canaries is not None and learner.mixes_canaries:
        client_data, canaries = client_data.add_canaries(canaries, canary_epochs), None
    data, indices, size = client_data
    with error_context("training the model"):
        model = learner.fit(
            global_model, data, derive_key(key, "own"), indices=indices, size=size, correction=correction
        )
    variate = None
    if correction is not None:
        displacement = settings.replace(steps=None, samples_per_round=None).compute_sgd_displacement(size)
        variate = estimate_variate(optax.tree.sub(model.params, global_model.params), correction, displacement)
    if canaries is not None:
        model = learner.fit(model, canaries, derive_key(key, "canaries"), epochs=canary_epochs)
    return LocalResult(optax.tree.sub(model, global_model), variate)


def postprocess_update(upload: UploadSettings, update: Model, key: Array) -> Model:
    """Return an update as the client sends it.

    Args:
        upload: The client's postprocessing.
        update: What `train_locally` returned.
        key: The client's random key for the round.
    """
    return update.replace(params=upload.apply(update.params, derive_key(key, "upload")))
