"""Identifies the parameters among a model's tensors, and maps them to the pytree that the detectors read."""

import collections
import dataclasses
import fnmatch
import itertools
from collections.abc import Mapping, Sequence
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from frida_jax.core.errors import InputError
from frida_jax.core.strings import quote_value
from frida_jax.models.network import Network
from frida_jax.models.protocol import Model
from frida_jax.monitor.tensors import Tensors, is_floating, remove_wrapper_prefixes, split_name

Convention = Literal["auto", "pytorch", "keras", "flax"]

_STATISTIC_NAMES = frozenset(
    {"running_mean", "running_var", "num_batches_tracked", "moving_mean", "moving_variance", "mean", "var"}
)


@dataclasses.dataclass(frozen=True)
class ParameterLayout:
    """The roles and the axis order of a model's tensors. It is hashable, so it can be a static argument of `jax.jit`.

    Attributes:
        parameter_names: The names of the parameters, in the leaf order of the detectors' pytree.
        statistic_names: The names of the running statistics that `network` reads.
        outputs_first: Whether kernels have the axes (outputs, inputs, *window) instead of (*window, inputs, outputs).
        network: The network whose pytree structure to use, or None for a flat dict.
    """

    parameter_names: tuple[str, ...]
    statistic_names: tuple[str, ...] = ()
    outputs_first: bool = False
    network: Network | None = None

    @classmethod
    def from_tensors(cls, model: Tensors, convention: Convention, network: Network | None) -> Self:
        """Infer the layout of a global model.

        Args:
            model: The global model.
            convention: The framework whose axis order the kernels have, or "auto" to infer it.
            network: The network that reads `model`, if known. It then determines the layout.

        Raises:
            InputError: If `model` has no parameters, or does not match `network`.
        """
        if network:
            parameter_names, statistic_names = _match_network(model, network)
            return cls(parameter_names, statistic_names, network=network)
        has_collections = any(split_name(name)[0] == "params" for name in model)
        shapes = {name: tensor.shape for name, tensor in model.items() if _is_parameter(name, tensor, has_collections)}
        if not shapes:
            raise InputError("expected floating-point parameters, got none")
        outputs_first = _has_outputs_first(shapes) if convention == "auto" else convention == "pytorch"
        return cls(tuple(shapes), outputs_first=outputs_first)

    def make_tree(self, parameters: Sequence[np.ndarray | Array]) -> PyTree:
        """Return the detectors' pytree, with the kernels in Flax's axis order.

        Args:
            parameters: The parameters, or an update of them, in the order of `parameter_names`.
        """
        if self.network:
            return jax.tree.unflatten(jax.tree.structure(self.network.shapes.params), parameters)
        if self.outputs_first:
            parameters = [jnp.moveaxis(leaf, (0, 1), (-1, -2)) if leaf.ndim > 1 else leaf for leaf in parameters]
        return collections.OrderedDict(zip(self.parameter_names, parameters, strict=True))

    def make_model(self, parameters: Sequence[np.ndarray | Array], statistics: Sequence[np.ndarray | Array]) -> Model:
        """Return the `Model` that the detectors read.

        Args:
            parameters: The parameters, in the order of `parameter_names`.
            statistics: The running statistics, in the order of `statistic_names`.
        """
        template = self.network.shapes.statistics if self.network else {}
        return Model(self.make_tree(parameters), jax.tree.unflatten(jax.tree.structure(template), statistics))

    def match_patterns(self, patterns: Sequence[str]) -> tuple[int, ...]:
        """Return the indices of the parameters whose names match any pattern, in increasing order.

        A pattern that matches no name is tried again with the wrapper prefixes removed from both.

        Args:
            patterns: The shell patterns of the setting `frozen`.

        Raises:
            InputError: If a pattern matches no parameter.
        """
        unwrapped_names = list(map(remove_wrapper_prefixes, self.parameter_names))
        indices = set()
        for pattern in patterns:
            matches = _find_matches(self.parameter_names, pattern)
            matches = matches or _find_matches(unwrapped_names, remove_wrapper_prefixes(pattern))
            if not matches:
                raise InputError(
                    f"the frozen pattern {pattern!r} matches no parameter; "
                    f"expected a pattern for names such as {self.parameter_names[0]!r}"
                )
            indices.update(matches)
        return tuple(sorted(indices))


def _find_matches(names: Sequence[str], pattern: str) -> list[int]:
    return [index for index, name in enumerate(names) if fnmatch.fnmatchcase(name, pattern)]


def _is_parameter(name: str, tensor: np.ndarray, has_collections: bool) -> bool:
    """Return whether a tensor is trained. In Flax variables, which have collections, only `params` is."""
    parts = split_name(name)
    is_statistic = tensor.ndim < 2 and parts[-1].removesuffix(":0") in _STATISTIC_NAMES
    if not is_floating(tensor) or is_statistic or (has_collections and parts[0] != "params"):
        return False
    return not np.isinf(tensor).any()  # An attention mask contains infinities.


def _has_outputs_first(shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Infer the axis order from votes of +1 for outputs first and -1 for outputs last.

    The first heuristic without a tie decides. Dense kernels are last, since transposing them hardly affects the tests.
    """
    vector_lengths = {shape[0] for shape in shapes.values() if len(shape) == 1}

    def vote_by_bias(shape: tuple[int, ...]) -> int:
        """A bias is as long as the output axis."""
        return int(shape[0] in vector_lengths) - int(shape[-1] in vector_lengths)

    def vote_by_window(shape: tuple[int, ...]) -> int:
        """The window axes are usually shorter than the channel axes."""
        return int(np.sign(max(shape[:-2]) - max(shape[2:])))

    def vote_by_name(name: str) -> int:
        """PyTorch names a kernel `weight`."""
        last_part = split_name(name)[-1]
        return int("weight" in last_part) - int("kernel" in last_part)

    convolution_votes = sum(vote_by_bias(shape) or vote_by_window(shape) for shape in shapes.values() if len(shape) > 2)
    name_votes = sum(map(vote_by_name, shapes))
    dense_votes = sum(vote_by_bias(shape) for shape in shapes.values() if len(shape) == 2)
    return bool((convolution_votes or name_votes or dense_votes) > 0)


def _match_network(model: Tensors, network: Network) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names in `model` of the network's parameters, and of its statistics."""
    names_by_path = {tuple(split_name(name)): name for name in model}
    list_indices = itertools.count()

    def find_name(key_path: jax.tree_util.KeyPath, shape: tuple[int, ...]) -> str:
        path = tuple(split_name(jax.tree_util.keystr(key_path, simple=True, separator="/")))
        # The model may be Flax variables, only their `params` collection, or a list of the leaves.
        name = names_by_path.get(path) or names_by_path.get(path[1:]) or names_by_path.get((str(next(list_indices)),))
        if name is None or model[name].shape != shape:
            actual = "no such tensor" if name is None else f"{quote_value(name)} of shape {model[name].shape}"
            raise InputError(f"module expects {'/'.join(path)!r} of shape {shape}, got {actual}")
        return name

    def find_names(tree: PyTree) -> tuple[str, ...]:
        return tuple(find_name(key_path, leaf.shape) for key_path, leaf in jax.tree.leaves_with_path(tree))

    return find_names({"params": network.shapes.params}), find_names(network.shapes.statistics)
