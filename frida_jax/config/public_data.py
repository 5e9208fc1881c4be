"""Loads the public data set of the attack `selfish`, and converts it to the federation's inputs and labels."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from frida_jax.attacks.selfish import Selfish
from frida_jax.config.components import ResolvedComponent
from frida_jax.config.groups import Group
from frida_jax.config.partitioning import PartitionSpecification
from frida_jax.config.schema import MIN_GENERATED_SAMPLES
from frida_jax.core.errors import InputError, error_context
from frida_jax.data.dataset import Dataset, compute_samples_digest, make_host_samples
from frida_jax.data.samples import Samples
from frida_jax.data.sources import GENERATED, is_path

# The default of `attack.data`, by `data.name`.
_DEFAULT_NAMES = {
    "cifar10": "cifar100",
    "cifar100": "cifar10",
    "mnist": "fashion_mnist",
    "fashion_mnist": "mnist",
    "signals": "wireless",
}
_FALLBACK_NAME = "signals"  # It needs no download.
_POOL_SIZE_FACTOR = 4  # The default of `attack.pool_size`, relative to the largest client's sample count.
_REFERENCE_SAMPLE_COUNT = 1_000  # The federation's samples from which the scale of its inputs is estimated.


def attach_public_data(
    attack: ResolvedComponent, partition: PartitionSpecification, load_dataset: Callable[..., Dataset]
) -> ResolvedComponent:
    """Return a `Selfish` attack with its public samples loaded, and any other attack unchanged.

    Args:
        attack: What `build_attack` returned.
        partition: The federation's data.
        load_dataset: `frida_jax.load_dataset`, or a cached version of it.

    Raises:
        InputError: If `attack.data` cannot be loaded, or cannot be converted to the federation's inputs.
    """
    selfish, settings = attack.component, partition.settings
    if not isinstance(selfish, Selfish):
        return attack
    entry = {key: value for key, value in attack.entry.items() if key != "public_samples"}
    if selfish.public_samples is not None:
        return attack._replace(entry=entry)

    name = _DEFAULT_NAMES.get(settings.name, _FALLBACK_NAME) if selfish.data is None else selfish.data
    pool_size = selfish.pool_size or _POOL_SIZE_FACTOR * max(partition.client_sizes)
    with error_context(f"attack.data {name!r}"):
        generated_count = MIN_GENERATED_SAMPLES if name in GENERATED else 0
        public = load_dataset(name, settings.folder, None, generated_count, settings.context)
        samples = convert_samples(public, partition.dataset, pool_size)
    if is_path(name):
        entry["data"] = str(Path(name).expanduser().absolute())
    # The name is static, so without it the points of a sweep over `attack.data` can share a program.
    return attack._replace(component=selfish.replace(data=None, public_samples=samples), entry=entry)


def attach_group_public_data(
    group: Group, partition: PartitionSpecification, load_dataset: Callable[..., Dataset]
) -> Group:
    """Return a group with `attach_public_data` applied to its attack, if it has one.

    Args:
        group: One of what `build_groups` returned.
        partition: The federation's data.
        load_dataset: `frida_jax.load_dataset`, or a cached version of it.
    """
    if group.attack is None:
        return group
    attack = attach_public_data(group.attack, partition, load_dataset)
    entry = group.entry | {f"attack.{name}": value for name, value in attack.entry.items()}
    entry.pop("attack.public_samples", None)
    return group._replace(attack=attack, entry=entry)


def identify_public_data(attack: ResolvedComponent | None) -> dict[str, str]:
    """Return the result setting that replaces the name of an attack's public data by a digest of the samples.

    Args:
        attack: What `attach_public_data` returned. Without public samples, the result is empty.
    """
    if attack is None or not isinstance(attack.component, Selfish) or attack.component.public_samples is None:
        return {}
    return {"attack.data": compute_samples_digest(attack.component.public_samples)[:16]}


def convert_samples(public: Dataset, target: Dataset, max_count: int) -> Samples:
    """Return a fixed random subset of a training set, with the input shape and the labels of another data set.

    Labels are matched by name if `target` has them all, and else by index, modulo the label count of `target`.

    Args:
        public: The source of the samples.
        target: The data set that the model was built for.
        max_count: The maximum size of the subset.

    Raises:
        InputError: If the inputs of `public` cannot be converted.
    """
    if _describe_kind(public) != _describe_kind(target):
        raise InputError(f"expected {_describe_kind(target)}, as in data.name, got {_describe_kind(public)}")
    label_indices = {name: index for index, name in enumerate(target.label_names)}
    label_map = np.array([label_indices.get(name, -1) for name in public.label_names])
    values, labels = np.asarray(public.train.values), np.asarray(public.train.labels)
    order = np.random.default_rng(0).permutation(len(labels))

    if target.is_text:  # The inputs have the labels' vocabulary.
        is_known = label_map >= 0
        order = order[(is_known[values].all(axis=1) & is_known[labels])[order]][:max_count]
        if not len(order):
            raise InputError("expected text in the alphabet of data.name, got another character in every sample")
        return make_host_samples(label_map[values[order]].astype(target.train.values.dtype), label_map[labels[order]])

    if (label_map < 0).any():
        label_map = np.arange(len(label_map)) % len(label_indices)
    values, labels = values[order[:max_count]], label_map[labels[order[:max_count]]]
    if not target.vocabulary:
        return make_host_samples(_convert_inputs(values, np.asarray(target.train.values)), labels)
    if values.shape[1:] != target.train.values.shape[1:] or public.vocabulary > target.vocabulary:
        raise InputError(
            f"expected samples of shape {target.train.values.shape[1:]} with tokens below {target.vocabulary:,}, "
            f"got shape {values.shape[1:]} with tokens below {public.vocabulary:,}"
        )
    return make_host_samples(values, labels)


def _describe_kind(dataset: Dataset) -> str:
    if dataset.is_text:
        return "text"
    return "integer tokens" if dataset.vocabulary else "images or real-valued features"


def _convert_inputs(values: np.ndarray, target_values: np.ndarray) -> np.ndarray:
    """Return `values` with the target's sample shape and dtype, and unless both are pixels, its mean and std."""
    is_pixel_data = values.dtype == target_values.dtype == np.uint8
    values = _resample_inputs(values.astype(np.float32), target_values.shape[1:])
    if not is_pixel_data:
        reference = target_values[:: math.ceil(len(target_values) / _REFERENCE_SAMPLE_COUNT)].astype(np.float64)
        values = (values - values.mean()) / (values.std() or 1) * reference.std() + reference.mean()
    if target_values.dtype == np.uint8:
        values = values.round().clip(0, 255)
    return values.astype(target_values.dtype)


def _resample_inputs(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate each sample to `shape` linearly: along each axis if the ranks are equal, and else flattened."""
    if values.shape[1:] == shape:
        return values
    import scipy.ndimage  # It is slow to import, and only public data of another shape needs it.

    resampled_shape = shape
    if values.ndim - 1 != len(shape):
        values, resampled_shape = values.reshape(len(values), -1), (math.prod(shape),)
    factors = np.divide(resampled_shape, values.shape[1:])
    resampled = [scipy.ndimage.zoom(sample, factors, order=1, mode="nearest", grid_mode=True) for sample in values]
    return np.reshape(resampled, (-1, *shape))
