"""An experiment as objects: sweep points, each with its seeds."""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from flax import struct

from frida_jax.backends.gpu.convolution import ConvolutionForm
from frida_jax.backends.plan import ExecutionPlan, LayerForm
from frida_jax.core.options import option
from frida_jax.data.dataset import Dataset
from frida_jax.data.partition import Partition
from frida_jax.detection.calibration import CalibratedDetector
from frida_jax.detection.detector import Detector
from frida_jax.models.network import Network
from frida_jax.simulation.calibration import calibrate_detector
from frida_jax.simulation.federation import Federation
from frida_jax.simulation.review import list_reviewed_labels
from frida_jax.store.manifest import Manifest, PointRecord, compute_json_digest
from frida_jax.store.run_results import get_run_name

# Settings under these keys do not affect the FedAvg runs without free-riders on which detectors are calibrated.
_NON_TRAINING_PREFIXES = ("attack.", "policy.", "detectors")


class ExecutionSettings(struct.PyTreeNode):
    """Settings that change speed, memory and disk use, and results only by rounding. null is automatic."""

    chunk_size: int | None = option(None, "maximum runs that advance together, over all devices", at_least=1)
    run_mapping: Literal["auto", "vmap", "map"] = option("auto", "vectorize a device's runs, or loop over them")
    clients_at_once: int | None = option(None, "clients that train under one vmap", at_least=1)
    gradients_at_once: int | None = option(None, "per-sample gradients in memory at once", at_least=1)
    backend: Literal["auto", "cpu", "gpu"] = option("auto", "whose formulations to use; either runs on any device")
    convolution: Literal["auto", "cudnn", "matmul"] = option("auto", "the GPU backend's form; auto times both")
    layers: LayerForm = option("auto", "the backend's convolution, pooling and large dense layers, or plain for XLA's")
    devices: int | None = option(None, "maximum local devices to use", at_least=1)
    memory_limit: int | str | None = option(None, "bytes, or a string such as 8GiB: per GPU, or for all CPU cores")
    checkpoint_seconds: float = option(60.0, "time between saves", at_least=0)
    keep_checkpoints: bool | None = option(
        None, "keep a finished run's state; null keeps its model, and the state of a slow run; false keeps neither"
    )
    keep_updates: bool | int | str = option(
        False, "store all updates, so that later detectors need no training: true for up to 10GiB, or a disk budget"
    )
    trust_user_code: bool = option(False, "continue without recomputing a stored run where your code has no digest")


@dataclasses.dataclass(frozen=True, eq=False)
class Point:
    """One sweep point, with the objects that its runs need. Points are compared by identity.

    Attributes:
        record: Its entry in the manifest.
        federation: The components of each run.
        dataset: The training set and the test set.
        make_partition: Returns a run's partition of the training set, given its seed.
        sizes: The sample counts that fix a partition's shapes: the largest client's, and then the server's.
        execution: How to compute and store the runs.
        has_equal_sizes: Whether all clients have the same number of samples.
        notes: What the user should know about it, such as which optional detectors it cannot serve.
        is_partial: Whether it has only the detectors and rounds to add to stored runs. Their models are not written.
    """

    record: PointRecord
    federation: Federation
    dataset: Dataset
    make_partition: Callable[[int], Partition]
    sizes: tuple[int, ...]
    execution: ExecutionSettings
    has_equal_sizes: bool = False
    is_partial: bool = False
    notes: tuple[str, ...] = ()

    @property
    def network(self) -> Network:
        """The model that the clients train."""
        return self.federation.learner.network

    @property
    def plan(self) -> ExecutionPlan:
        """The execution plan of the point's network."""
        return self.network.plan

    @property
    def signature(self) -> Hashable:
        """A key that is equal for points whose rounds have the same trace: all but the values of the leaves."""
        leaves, structure = jax.tree.flatten(self.federation)
        leaf_types = tuple((np.shape(leaf), jax.dtypes.result_type(leaf)) for leaf in leaves)
        return structure, leaf_types, self.dataset, self.sizes

    def make_partial(self, labels: Collection[str], round_count: int) -> Point:
        """Return a copy that computes only some detectors.

        Args:
            labels: The entries of `record.detectors` to retain.
            round_count: The number of rounds to compute.
        """
        record = dataclasses.replace(self.record.select_detectors(labels), rounds=round_count)
        detectors = {label: detector for label, detector in self.federation.detectors.items() if label in labels}
        federation = self.federation.replace(detectors=detectors)
        return dataclasses.replace(self, record=record, federation=federation, is_partial=True)

    def with_convolution(self, form: ConvolutionForm) -> Point:
        """Return a copy with another form of convolution in its execution plan.

        Args:
            form: The form for the GPU backend to use.
        """
        learner = self.federation.learner
        network = learner.network.with_convolution(form)
        return dataclasses.replace(self, federation=self.federation.replace(learner=learner.replace(network=network)))


def calibrate_points(points: Iterable[Point], max_round_count: int | None = None) -> dict[Point, Point]:
    """Return a mapping from each point to a copy whose detectors are calibrated on runs without free-riders.

    Args:
        points: The points. Those that differ only in the attack, the policy or other detectors share a calibration.
        max_round_count: As in `calibrate_detector`.
    """
    cache: dict[str, CalibratedDetector] = {}

    def get_calibrated_detector(point: Point, label: str, detector: Detector) -> Detector:
        if not isinstance(detector, CalibratedDetector) or detector.calibration is not None:
            return detector
        key = _get_calibration_key(point.record, label)
        if key not in cache:
            cache[key] = calibrate_detector(
                detector, point.federation, point.dataset.train, point.make_partition, max_round_count
            )
        return cache[key]

    def calibrate_point(point: Point) -> Point:
        detectors = {
            label: get_calibrated_detector(point, label, detector)
            for label, detector in point.federation.detectors.items()
        }
        return dataclasses.replace(point, federation=point.federation.replace(detectors=detectors))

    return {point: calibrate_point(point) for point in points}


def _get_calibration_key(record: PointRecord, label: str) -> str:
    settings = record.settings | record.program_settings
    training_settings = {key: value for key, value in settings.items() if not key.startswith(_NON_TRAINING_PREFIXES)}
    detector_settings = {key: value for key, value in settings.items() if key.startswith(f"detectors.{label}.")}
    return compute_json_digest([training_settings, detector_settings])


class Run(NamedTuple):
    """One simulation of a federation.

    Attributes:
        point: The sweep point, which has the settings.
        seed: The seed from which all randomness is derived.
    """

    point: Point
    seed: int

    @property
    def name(self) -> str:
        """The run's name in a result directory."""
        return get_run_name(self.point.record, self.seed)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A sweep whose config has been validated and built.

    Attributes:
        points: The sweep points. A config without a sweep has one.
        config: The resolved config that repeats the experiment, in JSON types.
    """

    points: list[Point]
    config: dict[str, Any]

    def list_runs(self, shard: tuple[int, int] = (0, 1)) -> list[Run]:
        """Return one shard's runs. They are assigned round-robin, which balances cheap and expensive points.

        Args:
            shard: The shard's index from 0, and the number of shards.
        """
        shard_index, shard_count = shard
        runs = [Run(point, seed) for point in self.points for seed in point.record.seed_range]
        return runs[shard_index::shard_count]

    def make_manifest(self) -> Manifest:
        """Return the manifest of a new result directory, with this process's environment."""
        records = [
            dataclasses.replace(point.record, reviewed_labels=list_reviewed_labels(point.federation.policy))
            for point in self.points
        ]
        return Manifest.from_points(records, get_environment())

    def with_stored_ids(self, manifest: Manifest) -> Experiment:
        """Return a copy whose points have their stored ids, and their detectors' revisions in the directory.

        Args:
            manifest: What `ResultDirectory.check_manifest` returned for this experiment.
        """
        pairs = zip(self.points, manifest.points, strict=True)
        return Experiment([dataclasses.replace(point, record=record) for point, record in pairs], self.config)


def get_environment() -> dict[str, str]:
    """Return the package versions and the kind of device, on which the results' rounding errors depend."""
    return _read_versions() | {"device": jax.local_devices()[0].device_kind}


@functools.cache
def _read_versions() -> dict[str, str]:
    return {package: importlib.metadata.version(package) for package in ("frida-jax", "jax", "flax", "numpy")}
