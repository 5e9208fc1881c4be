"""What the server knows in a round."""

from typing import Literal

import jax
import optax
from flax import struct
from jaxtyping import Array, ArrayLike, Float, PyTree

from frida_jax.backends.backend import Backend
from frida_jax.backends.plan import ExecutionPlan
from frida_jax.client.optimizers import TrainSettings
from frida_jax.client.trainer import Learner
from frida_jax.core.errors import InputError
from frida_jax.core.mapping import BlockSizes
from frida_jax.data.samples import Samples
from frida_jax.models.protocol import Model

Need = Literal["learner", "samples", "canaries", "random_labels", "label_counts"]

# Each message follows the prefix "detector 'LABEL': ".
_MISSING_FIELD_MESSAGES: dict[Need, str] = {
    "learner": "it needs the model's code: set ServerView.learner",
    "samples": "it needs server samples: set data.server_samples above 0, or set ServerView.samples",
    "canaries": "it needs canaries: set canary.size above 0, set ServerView.canaries, or remove it from detectors",
    "random_labels": "it needs canaries with random labels: set canary.kind to noise",
    "label_counts": "it needs label counts: set ServerView.label_counts, or in a simulation add them to Detector.needs",
}


class ServerView(struct.PyTreeNode):
    """All that the server has in a round. It holds no ground truth, so no detector can use any.

    Attributes:
        model: The global model that the clients received.
        last_update: The last change of its parameters, if it is known.
        round: The round's number, from 1.
        learner: The network and the clients' training settings, if the server has them.
        samples: Samples that no client has, if any.
        canaries: The samples on which every client must train in this round, if any.
        blocks: How many clients, and how many samples' gradients, to process at once.
        canary_epochs: The clients' epochs of training on the canaries.
        random_labels: Whether the canaries' labels are random.
        secret: The seed of the choices that clients must not predict. It is the same in every round.
        memory: In `Evidence.prepare`, that evidence's memory from the last round.
        frozen: The indices of the parameters' leaves that are known to be frozen. None if all leaves are trained.
        secure_aggregation: Whether the server gets only the mean of the updates.
        has_mixed_training: Whether some clients train with other settings than the learner's.
        has_cohorts: Whether each round samples a cohort from a larger population.
        has_blended_canaries: Whether most canaries are blends of two samples. None if they are not from a pool.
        label_counts: The samples of each label that each client of the round declares, if a `Detector` `needs` them.
    """

    model: Model
    last_update: PyTree = None
    round: ArrayLike = 1
    learner: Learner | None = None
    samples: Samples | None = None
    canaries: Samples | None = None
    blocks: BlockSizes = struct.field(pytree_node=False, default=BlockSizes())
    canary_epochs: int = struct.field(pytree_node=False, default=3)
    random_labels: bool = struct.field(pytree_node=False, default=False)
    secret: ArrayLike = 0
    memory: PyTree = None
    frozen: tuple[int, ...] | None = struct.field(pytree_node=False, default=None)
    secure_aggregation: bool = struct.field(pytree_node=False, default=False)
    has_mixed_training: bool = struct.field(pytree_node=False, default=False)
    has_cohorts: bool = struct.field(pytree_node=False, default=False)
    has_blended_canaries: ArrayLike | None = None
    label_counts: ArrayLike | None = None

    @property
    def has_private_canaries(self) -> bool:
        """Whether each client has its own canaries. Only evidence that `needs` canaries then gets any."""
        return self.learner is not None and self.learner.mixes_canaries

    @property
    def backend(self) -> Backend:
        """The learner's backend, or without a learner that of the default device."""
        return self.learner.backend if self.learner else ExecutionPlan.for_device().backend

    def get_learner(self) -> Learner:
        """Return `learner`, or raise `InputError` if there is none."""
        return _require_field(self.learner, "learner")

    def get_train_settings(self) -> TrainSettings:
        """Return the settings that predict every honest update, or raise `InputError` if there are none."""
        settings = self.get_learner().settings
        if settings.scaffold:
            raise InputError("it models plain local training, so train.scaffold must be false, got true")
        if self.has_mixed_training:
            raise InputError("it models local training with the config's settings, so groups must not change train")
        return settings

    def get_samples(self) -> Samples:
        """Return `samples`, or raise `InputError` if there are none."""
        return _require_field(self.samples, "samples")

    def get_canaries(self) -> Samples:
        """Return `canaries`, or raise `InputError` if there are none."""
        if self.canaries is None and self.has_private_canaries:
            raise InputError('with canary.per_client, evidence that reads canaries must have "canaries" in its needs')
        return _require_field(self.canaries, "canaries")

    def get_last_update(self) -> PyTree:
        """Return `last_update`, or zeros if there is none."""
        return optax.tree.zeros_like(self.model.params) if self.last_update is None else self.last_update

    def get_client_block_size(self, client_count: int) -> int:
        """Return how many clients go under one `vmap`.

        Args:
            client_count: The number of clients in the round.
        """
        return self.blocks.clients or self.backend.get_block_size(client_count)

    def require(self, *needs: Need) -> None:
        """Raise `InputError` unless all the named fields are set.

        Args:
            *needs: The names of the fields.
        """
        for need in needs:
            _require_field(getattr(self, need), need)

    def kernels(self, params: PyTree) -> list[Array]:
        """Return the kernels in the order of execution, or without a learner in the order of the tree.

        Args:
            params: The model's parameters, or an update of them.
        """
        leaves = jax.tree.leaves(params)
        layers = self.learner.network.list_layers() if self.learner else ()
        layer_kernels = [leaves[layer.leaf] for layer in layers if layer.kind != "bias"]
        return layer_kernels or [leaf for leaf in leaves if leaf.ndim >= 2] or leaves

    def last_kernel(self, params: PyTree) -> Float[Array, "features labels"]:
        """Return the last of `kernels`, as a matrix with one column for each output.

        Args:
            params: The model's parameters, or an update of them.
        """
        kernel = self.kernels(params)[-1]
        return kernel.reshape(-1, kernel.shape[-1])

    def last_layer(self, params: PyTree) -> list[Array]:
        """Return `last_kernel`, followed by its bias if the learner's network has one.

        Args:
            params: The model's parameters, or an update of them.
        """
        layers = self.learner.network.list_layers() if self.learner else ()
        if layers and layers[-1].kind == "bias":
            return [self.last_kernel(params), jax.tree.leaves(params)[layers[-1].leaf]]
        return [self.last_kernel(params)]


def _require_field[T](value: T | None, need: Need) -> T:
    if value is None or value is False:
        raise InputError(_MISSING_FIELD_MESSAGES[need])
    return value
