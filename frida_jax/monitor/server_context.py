"""The monitor's optional inputs: a Flax module, server-side samples and canaries."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from frida_jax.client.optimizers import TrainSettings
from frida_jax.client.trainer import Learner
from frida_jax.config.nnx_options import is_nnx_constructor, make_options_class
from frida_jax.config.schema import SECURE_CANARY_DEFAULTS
from frida_jax.config.validation import get_option_fields, validate_options
from frida_jax.core.errors import InputError, error_context
from frida_jax.core.keys import derive_key
from frida_jax.data.samples import Samples
from frida_jax.detection.detector import Detector
from frida_jax.detection.view import ServerView
from frida_jax.models.network import Network
from frida_jax.models.protocol import Model
from frida_jax.models.traced_module import is_nnx_module
from frida_jax.monitor.tensors import is_floating, to_tensors
from frida_jax.server.canaries import CanarySettings

_MIN_SAMPLE_COUNT = 8

_make_noise_canaries = jax.jit(CanarySettings.make_noise)
_select_from_pool = jax.jit(CanarySettings.select_from_pool)


class ServerContext:
    """Validates the monitor's optional inputs, and builds each round's `ServerView` from them.

    Args:
        detectors: The detectors by label, whose `needs` decide which other arguments are required.
        module: A Linen module, or an NNX module or its class. None if the detectors use only the weights.
        samples: Server-side samples, or a pair `(inputs, labels)`.
        input_shape: The shape of one input, used if `samples` is None.
        train: The config section `train`.
        canary: The config section `canary`.
        secure_aggregation: Whether the server gets only the mean of the clients' weights.

    Attributes:
        canary: The validated canary settings.
        has_private_canaries: Whether each client has its own canaries.
        learner: The network with its training settings, or None without `module`.

    Raises:
        InputError: If an argument is invalid, or a required one is missing.
    """

    def __init__(
        self,
        detectors: Mapping[str, Detector],
        *,
        module: nn.Module | Callable[..., Any] | None,
        samples: Samples | Sequence[Any] | None,
        input_shape: Sequence[int] | None,
        train: Mapping[str, Any],
        canary: Mapping[str, Any],
        secure_aggregation: bool,
    ) -> None:
        needs = {need for detector in detectors.values() for need in detector.needs}
        self.secure_aggregation = secure_aggregation
        self.canary = _make_canary_settings(
            canary, needs, has_samples=samples is not None, secure_aggregation=secure_aggregation
        )
        self.has_private_canaries = self.canary.per_client and self.canary.size > 0
        self.learner: Learner | None = None
        self._samples: Samples | None = None
        if module is None:
            if secure_aggregation:
                raise InputError(
                    f"secure_aggregation requires module, got None for the detectors {', '.join(detectors)}. It hides "
                    "each client's update, so use challenge, and pass module and input_shape to Monitor"
                )
            if needs or self.canary.size or samples is not None or train:
                raise InputError(
                    "these detectors or options need the model's code: pass module and samples to Monitor. "
                    "combined and structure, among others, need only the weights"
                )
            return
        if not (isinstance(module, nn.Module) or is_nnx_module(module) or is_nnx_constructor(module)):
            raise InputError(
                f"module must be a Flax Linen module, an NNX module or class, or None, got {type(module).__name__}"
            )
        if samples is not None:
            self._samples = samples if isinstance(samples, Samples) else _parse_samples(samples)
            inputs = self._samples.take(slice(1)).inputs
            network = Network(module, inputs.shape[1:], inputs.dtype)
        elif input_shape is None or "samples" in needs or self.canary.kind == "samples":
            raise InputError("module requires samples=(inputs, labels); or input_shape, if no detector reads samples")
        else:
            network = Network(module, tuple(input_shape))
        if is_nnx_constructor(module):
            network = dataclasses.replace(network, module=_bind_sizes(module, network.input_shape, self._samples))
        with error_context(f"module cannot map inputs of shape {network.input_shape} to logits"):
            (class_count,) = network.output_shape
        train_settings = TrainSettings(**validate_options(TrainSettings, train, "train."))
        train_settings.validate()
        self.learner = Learner(network, train_settings, mixes_canaries=self.has_private_canaries)
        if self._samples is not None:
            _validate_samples(self._samples, self.canary, class_count)

    @property
    def network(self) -> Network | None:
        """The learner's network, or None without a module."""
        return self.learner.network if self.learner else None

    def make_view(
        self, round_number: int, key: Array, secret: int, frozen_indices: tuple[int, ...], private_set_count: int
    ) -> ServerView:
        """Return a round's view, without the global model and its last update.

        Args:
            round_number: The round, counted from 1.
            key: The secret key, which is the same in every round.
            secret: The monitor's seed. The view has its low 32 bits.
            frozen_indices: The indices of the parameters that no client trains.
            private_set_count: The number of per-client sets of canaries that were issued in earlier rounds.
        """
        samples, canaries = self._select_samples_and_canaries(round_number, key)
        set_index = private_set_count if self.has_private_canaries else round_number - 1
        learner = self.learner
        return ServerView(
            model=Model(None),
            round=np.int32(round_number),
            learner=learner and learner.replace(settings=learner.settings.apply_schedule(round_number)),
            samples=samples,
            canaries=canaries,
            has_blended_canaries=self.canary.is_blended(len(self._samples or ()) // 2, set_index),
            canary_epochs=self.canary.epochs,
            random_labels=canaries is not None and self.canary.kind == "noise",
            secret=np.uint32(secret % 2**32),
            frozen=frozen_indices,
            secure_aggregation=self.secure_aggregation,
        )

    def make_private_canaries(self, round_number: int, key: Array, name: str, set_index: int) -> Samples:
        """Return one client's own canaries.

        Args:
            round_number: The round, counted from 1.
            key: The secret key, which is the same in every round.
            name: The client's name, from which noise is derived together with `round_number` and `key`.
            set_index: The number of sets that were issued earlier. It selects samples that no other set has.
        """
        if self._samples is not None and self.canary.kind == "samples":
            _, pool_indices = _split_indices(key, len(self._samples))
            return _select_from_pool(self.canary, self._samples, pool_indices, key, set_index)
        # `derive_key` reduces a string to 32 bits, which would collide in a large population.
        digest = hashlib.sha256(name.encode(errors="surrogatepass")).digest()
        client_key = _derive_client_key(key, np.frombuffer(digest, "<u4", count=2))
        return _make_noise_canaries(self.canary, self.network, self._samples, client_key, round_number)

    def _select_samples_and_canaries(self, round_number: int, key: Array) -> tuple[Samples | None, Samples | None]:
        """Return the samples that are never sent to a client, and the canaries (if private, only an example)."""
        samples = self._samples
        if not self.canary.size:
            return samples, None
        if samples is None or self.canary.kind == "noise":
            return samples, _make_noise_canaries(self.canary, self.network, samples, key, round_number)
        private_indices, pool_indices = _split_indices(key, len(samples))
        canaries = _select_from_pool(self.canary, samples, pool_indices, key, round_number - 1)
        return samples.take(private_indices), canaries


@jax.jit
def _derive_client_key(key: Array, name_words: Array) -> Array:
    return derive_key(key, "client", *name_words)


def _split_indices(key: Array, sample_count: int) -> list[np.ndarray]:
    """Return the indices of the samples that are never sent to a client, and those of the canary pool."""
    return np.array_split(np.asarray(jax.random.permutation(derive_key(key, "pool"), sample_count)), 2)


def _bind_sizes(constructor: Any, input_shape: tuple[int, ...], samples: Samples | None) -> Callable[..., Any]:
    """Return an NNX constructor with the `input_shape`, and the `num_classes` of `samples`, if it takes them."""
    constructor = functools.partial(constructor)  # It merges with any inner one.
    options_class = make_options_class(constructor.func)
    sizes: dict[str, Any] = {"input_shape": input_shape}
    if samples is not None:
        sizes["num_classes"] = int(np.max(samples.labels, initial=0)) + 1
    options = {name: size for name, size in sizes.items() if name in get_option_fields(options_class)}
    with error_context("module lacks an argument; pass an instance, or a functools.partial of the class"):
        return options_class(**options | constructor.keywords)


def _make_canary_settings(
    options: Mapping[str, Any], needs: Collection[str], *, has_samples: bool, secure_aggregation: bool
) -> CanarySettings:
    defaults: dict[str, Any] = dict(SECURE_CANARY_DEFAULTS) if secure_aggregation else {}
    if "random_labels" in needs or not has_samples:
        defaults["kind"] = "noise"
    if "canaries" not in needs:
        defaults["size"] = 0
    return CanarySettings(**validate_options(CanarySettings, {**defaults, **options}, "canary."))


def _parse_samples(pair: Sequence[Any]) -> Samples:
    with error_context("samples must be a pair of arrays, (inputs, labels)"):
        inputs, labels = to_tensors(pair).values()
        if labels.shape not in (inputs.shape[:1], (len(inputs), 1)) or (labels % 1).any():
            raise InputError(
                f"labels must be integers of shape {inputs.shape[:1]}, got {labels.dtype.name} of shape {labels.shape}"
            )
    # As int32, uint8 inputs reach the module unscaled, as all other inputs do.
    return Samples(jnp.array(inputs, float if is_floating(inputs) else int), jnp.array(labels.ravel(), int))


def _validate_samples(samples: Samples, canary: CanarySettings, class_count: int) -> None:
    # Half of the samples form the canary pool.
    min_count = max(_MIN_SAMPLE_COUNT, 2 * canary.size) if canary.kind == "samples" else _MIN_SAMPLE_COUNT
    if len(samples) < min_count:
        raise InputError(f"these detectors and canaries need at least {min_count} samples, got {len(samples)}")
    if not np.isin(samples.labels, np.arange(class_count)).all() or not np.isfinite(np.asarray(samples.values)).all():
        raise InputError(f"samples must have finite inputs, and labels from 0 to {class_count - 1}")
