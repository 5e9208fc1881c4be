"""Applies `model.weights`, `model.frozen` and `model.lora_rank` to a network."""

import fnmatch
import itertools
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from frida_jax.core.errors import InputError, error_context
from frida_jax.core.jaxpr_digest import compute_digest
from frida_jax.core.keys import derive_key, make_key
from frida_jax.core.options import option
from frida_jax.core.strings import quote_value
from frida_jax.models.fine_tuning import NamedArrays, Weights, flatten_variables
from frida_jax.models.network import Network
from frida_jax.models.protocol import Model
from frida_jax.store.model_files import read_model_file

_LOGGER = logging.getLogger(__name__)
_MAX_LISTED_NAMES = 6


class FineTuningSettings(struct.PyTreeNode):
    """The keys of the `model` section that apply to every model."""

    weights: str | None = option(None, "initial weights: a .safetensors or .npz file, or the results of one run")
    frozen: tuple[str, ...] | None = option(
        None, "patterns of parameters that nobody trains; null is none, or with lora_rank all but the output layer"
    )
    lora_rank: int | None = option(None, "rank of the adapters on the frozen kernels", at_least=1, at_most=4_096)


class PreparedNetwork(NamedTuple):
    """A network with its `FineTuningSettings` applied.

    Attributes:
        network: The network.
        weights_digest: A digest of the tensors that were taken from `model.weights`, or None without that key.
    """

    network: Network
    weights_digest: str | None


def prepare_network(network: Network, settings: FineTuningSettings) -> PreparedNetwork:
    """Give a network its initial weights, frozen parameters and adapters.

    Args:
        network: A network that trains all its parameters.
        settings: The validated keys.

    Raises:
        InputError: If the file does not fit the module, or the patterns select nothing to freeze, adapt or train.
    """
    if settings == FineTuningSettings():
        return PreparedNetwork(network, weights_digest=None)
    frozen_names = _select_frozen_names(network, settings)
    values: NamedArrays = {}
    if settings.weights is not None:
        with error_context(f"model.weights {settings.weights!r}"):
            values = _match_tensors(network, read_model_file(Path(settings.weights)), frozen_names)
    elif frozen_names:  # All seeds share these, as they would a file's.
        random_values = flatten_variables(jax.device_get(network.init(derive_key(make_key(0), "frozen"))))
        values = {name: random_values[name] for name in frozen_names}
    weights = Weights(
        frozen={name: value for name, value in values.items() if name in frozen_names},
        initial={name: value for name, value in values.items() if name not in frozen_names},
    )
    network = network.with_weights(weights, settings.lora_rank)
    if settings.lora_rank and not (network.split and network.split.adapters):
        raise InputError(
            f"model.lora_rank needs a frozen kernel, but the frozen parameters are {_format_names(frozen_names)}; "
            "set model.frozen to include one"
        )
    if not network.parameter_count:
        raise InputError(
            "model.frozen must leave a parameter to train unless model.lora_rank is set, "
            f"got {list(settings.frozen or ())}"
        )
    return PreparedNetwork(network, compute_digest(values) if settings.weights else None)


def _list_parameter_names(network: Network) -> list[str]:
    return list(flatten_variables(Model(network.shapes.params)))


def _list_output_names(network: Network) -> list[str]:
    """Return the names of the output layer's kernel and bias, or none if the model has no plain output layer."""
    layers = itertools.dropwhile(lambda layer: layer != network.output_layer, network.list_layers())
    names = _list_parameter_names(network)
    return [names[layer.leaf] for layer in layers]


def _select_frozen_names(network: Network, settings: FineTuningSettings) -> list[str]:
    names = _list_parameter_names(network)
    if settings.frozen is None:
        output_names = _list_output_names(network)
        return [name for name in names if settings.lora_rank and name not in output_names]
    selected = set()
    for pattern in settings.frozen:
        matches = [name for name in names if _matches_pattern(name, pattern)]
        if not matches:
            raise InputError(
                f"the pattern {pattern!r} in model.frozen matches no parameter; "
                f"the parameters are {_format_names([name.removeprefix('params/') for name in names])}"
            )
        selected.update(matches)
    return sorted(selected)


def _matches_pattern(name: str, pattern: str) -> bool:
    """Return whether `pattern` matches a parameter or a module that contains it, with or without "params/"."""
    name, pattern = name.removeprefix("params/"), pattern.removeprefix("params/")
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}/*")


def _match_tensors(network: Network, tensors: Mapping[str, np.ndarray], frozen_names: Collection[str]) -> NamedArrays:
    """Return the module's variables by name, without an output layer that the file lacks or has for other labels."""
    templates = flatten_variables(network.shapes)
    tensors = _rename_tensors(tensors, templates)
    output_names = _list_output_names(network)
    if output_names and _needs_new_output_layer(tensors, {name: templates[name].shape for name in output_names}):
        message = f"the file has no output layer for {network.output_shape[-1]} labels"
        if any(name in frozen_names for name in output_names):
            raise InputError(f"{message}, so model.frozen must not include {_format_names(output_names)}")
        _LOGGER.warning("model.weights: %s, so each run initializes %s.", message, _format_names(output_names))
        templates = {name: template for name, template in templates.items() if name not in output_names}
    if missing_names := [name for name in templates if name not in tensors]:
        raise InputError(f"the file lacks the model's {_format_names(missing_names)}")
    return {name: _convert_tensor(name, tensors[name], template) for name, template in templates.items()}


def _rename_tensors(tensors: Mapping[str, np.ndarray], names: Collection[str]) -> NamedArrays:
    """Return `tensors` under the module's `names`. A file may omit the collection, and may have "." for "/"."""
    aliases = {name.partition("/")[2].replace(".", "/"): name for name in names}
    aliases |= {name.replace(".", "/"): name for name in names}
    if unknown_names := [name for name in tensors if name.replace(".", "/") not in aliases]:
        raise InputError(
            f"the model has no variable for {_format_names(unknown_names)}; its variables are {_format_names(names)}"
        )
    renamed = {}
    for name, tensor in tensors.items():
        if (variable_name := aliases[name.replace(".", "/")]) in renamed:
            raise InputError(f"the file must have one tensor for {variable_name!r}, got several")
        renamed[variable_name] = tensor
    return renamed


def _needs_new_output_layer(tensors: Mapping[str, np.ndarray], shapes: Mapping[str, Sequence[int]]) -> bool:
    """Return whether `tensors` lack the whole output layer, or have one that differs only in its number of labels."""
    if not all(name in tensors for name in shapes):
        return not any(name in tensors for name in shapes)
    label_axes = {tensors[name].shape[-1:] for name in shapes}
    has_same_inputs = all(tensors[name].shape[:-1] == shape[:-1] for name, shape in shapes.items())
    return has_same_inputs and len(label_axes) == 1 and all(shape[-1:] not in label_axes for shape in shapes.values())


def _convert_tensor(name: str, tensor: np.ndarray, template: jax.ShapeDtypeStruct) -> np.ndarray:
    if tensor.shape != template.shape:
        raise InputError(f"{name!r} must have shape {template.shape}, got {tensor.shape}")
    if jnp.issubdtype(template.dtype, jnp.floating) and not jnp.issubdtype(tensor.dtype, jnp.floating):
        raise InputError(f"{name!r} must have a floating-point dtype, got {tensor.dtype}")
    with np.errstate(over="ignore"):
        converted = np.asarray(tensor, template.dtype, order="C")
    if not np.isfinite(converted).all():
        raise InputError(f"{name!r} must be finite in {template.dtype}, got NaN or infinity")
    return converted


def _format_names(names: Collection[str]) -> str:
    listed = ", ".join(map(quote_value, itertools.islice(names, _MAX_LISTED_NAMES))) or "none"
    return listed if len(names) <= _MAX_LISTED_NAMES else f"{listed} and {len(names) - _MAX_LISTED_NAMES:,} more"
