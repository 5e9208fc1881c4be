"""A classification data set in host memory."""

import dataclasses
import functools
import hashlib
import json
from typing import Self

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from frida_jax.core.errors import InputError
from frida_jax.core.natural_sort import get_natural_sort_key
from frida_jax.data.inputs import convert_inputs, describe_values
from frida_jax.data.samples import Samples
from frida_jax.data.validation import parse_client_ids, parse_inputs, parse_labels

MAX_LABELS = 10_000


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Training and test samples, as NumPy arrays.

    Attributes:
        train: The training samples.
        test: The test samples.
        label_names: The source's value for each label, in sorted order.
        client_sample_counts: For a natural split, the counts by client name, in the order of `train`.
        is_text: Whether the inputs are characters, with the same vocabulary as the labels.
        interpretation: How the source's inputs were read, as a phrase that follows "read as".
    """

    train: Samples
    test: Samples
    label_names: tuple[int | str, ...]
    client_sample_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    is_text: bool = False
    interpretation: str = ""

    @classmethod
    def from_arrays(
        cls, x_train: ArrayLike, y_train: ArrayLike, x_test: ArrayLike, y_test: ArrayLike, images: bool | None = None
    ) -> Self:
        """Validate and convert arrays.

        Args:
            x_train: The training inputs, of shape (samples, features...).
            y_train: The training labels: integers, strings or one-hot rows.
            x_test: The test inputs.
            y_test: The test labels.
            images: Whether the inputs are images, or None to detect it from their shape, dtype and values.

        Returns:
            The data set, whose `description` says how the inputs were read.
        """
        splits = parse_inputs("x_train", x_train), parse_inputs("x_test", x_test)
        (x_train, x_test), interpretation = convert_inputs(splits, images)
        if x_train.shape[1:] != x_test.shape[1:]:
            raise InputError(
                f"x_test must have the sample shape of x_train, {x_train.shape[1:]}, got {x_test.shape[1:]}"
            )
        y_train = parse_labels("y_train", y_train, len(x_train))
        y_test = parse_labels("y_test", y_test, len(x_test))
        label_names = np.unique(y_train)
        if not 2 <= len(label_names) <= MAX_LABELS:
            raise InputError(f"y_train must have 2 to {MAX_LABELS:,} distinct labels, got {len(label_names):,}")
        if unknown_labels := set(y_test.tolist()) - set(label_names.tolist()):
            raise InputError(f"y_test must have only labels that occur in y_train, got {min(unknown_labels)!r}")
        return cls(
            train=make_host_samples(x_train, np.searchsorted(label_names, y_train)),
            test=make_host_samples(x_test, np.searchsorted(label_names, y_test)),
            label_names=tuple(label_names.tolist()),
            interpretation=interpretation,
        )

    def group_by_client(self, client_train: ArrayLike) -> Self:
        """Return the data set with a natural split: `owners` is set, and the training samples are sorted by client.

        Args:
            client_train: The client id of each training sample: integers or strings.
        """
        ids = parse_client_ids(client_train, len(self.train))
        client_names = sorted(pd.unique(ids).tolist(), key=get_natural_sort_key)
        client_indices = pd.Index(client_names).get_indexer(ids)
        owners = dict(zip(client_names, np.bincount(client_indices).tolist(), strict=True))
        train = self.train.take(np.argsort(client_indices, kind="stable"))
        return dataclasses.replace(self, train=train, client_sample_counts=owners)

    def subsample_test_set(self, count: int | None) -> Self:
        """Return the data set with a subset of its test samples, which is the same for every seed.

        The subset is random, since files are often sorted by label.

        Args:
            count: The number of test samples, or None for all.
        """
        if count is None:
            return self
        if count > len(self.test):
            raise InputError(f"data.test_samples={count:,} exceeds the test set's {len(self.test):,} samples")
        indices = np.random.default_rng(0).permutation(len(self.test))[:count]
        return dataclasses.replace(self, test=self.test.take(indices))

    @property
    def description(self) -> str:
        """One line with the sample count, the sample shape, how the inputs were read, and the label count."""
        values = np.asarray(self.train.values)
        return (
            f"{len(values):,} training samples of shape {values.shape[1:]}, "
            f"read as {self.interpretation or describe_values(values)}; {len(self.label_names):,} labels"
        )

    @functools.cached_property
    def vocabulary(self) -> int:
        """The number of tokens that an embedding must have, or 0 if the inputs are not tokens."""
        if self.is_text:
            return len(self.label_names)
        splits = np.asarray(self.train.values), np.asarray(self.test.values)
        if not all(values.dtype.kind == "i" and values.min() >= 0 for values in splits):
            return 0
        return 1 + int(max(values.max() for values in splits))

    @functools.cached_property
    def fingerprint(self) -> str:
        """The SHA-256 digest of the samples and `owners`, which identifies the data in stored results."""
        prefix = json.dumps(self.client_sample_counts) if self.client_sample_counts else ""
        return compute_samples_digest(self.train, self.test, prefix=prefix)


def compute_samples_digest(*sample_sets: Samples, prefix: str = "") -> str:
    """Return the SHA-256 digest of the dtypes, shapes and contents of samples.

    Args:
        *sample_sets: The samples.
        prefix: Is hashed before them.
    """
    digest = hashlib.sha256(prefix.encode())
    for array in map(np.ascontiguousarray, jax.tree.leaves(sample_sets)):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()


def make_host_samples(values: np.ndarray, labels: np.ndarray) -> Samples:
    """Return samples in the form that `Dataset` holds: C-contiguous values, and int32 labels.

    Args:
        values: The inputs, of shape (samples, features...).
        labels: Each sample's label, from 0.
    """
    return Samples(np.ascontiguousarray(values), labels.astype(np.int32))  # type: ignore[arg-type]
