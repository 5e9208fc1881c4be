"""Validates a client's reply. Each check depends only on that reply and the global model."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from frida_jax.core.errors import InputError
from frida_jax.core.strings import quote_value
from frida_jax.monitor.layout import ParameterLayout
from frida_jax.monitor.tensors import Tensors, align_names, is_floating, split_name, to_tensors

# A returned entry may be this many times the global tensor's maximum magnitude, or 1 if that is smaller. Variances and
# counters can legitimately grow by orders of magnitude in one round.
_MAX_PARAMETER_GROWTH = 1e3
_MAX_STATISTIC_GROWTH = 1e9
# Beyond this, squares could overflow.
_MAX_PARAMETER_MAGNITUDE = 1e12
# A tensor is tested for a 16-bit origin if a sample of about this many entries has this many distinct values.
_DTYPE_SAMPLE_SIZE = 256
_MIN_DISTINCT_VALUE_COUNT = 4


class DivergedError(Exception):
    """A parameter of the global model is NaN or too large, so no update can be measured against it."""


class GlobalModelSnapshot:
    """A copy of one round's global model, against which the replies are validated.

    Args:
        model: The global model. The caller may modify it afterwards.
        layout: The roles of its tensors.

    Attributes:
        tensors: The copy, with all floating-point tensors in float32.

    Raises:
        DivergedError: If a parameter is NaN or too large.
    """

    def __init__(self, model: Tensors, layout: ParameterLayout) -> None:
        self.layout = layout
        self.tensors = {
            name: np.array(tensor, np.float32 if is_floating(tensor) else None, order="C")
            for name, tensor in model.items()
        }
        self._magnitude_limits = {}
        parameter_names = set(layout.parameter_names)
        for name, tensor in self.tensors.items():
            magnitude = _compute_max_magnitude(tensor)
            if name in parameter_names and not magnitude < _MAX_PARAMETER_MAGNITUDE:
                raise DivergedError(f"the global model has diverged: its tensor {name!r} holds {magnitude:.3g}")
            # A list has no names, so any vector in it may be a running variance.
            may_be_statistic = name not in parameter_names or (tensor.ndim < 2 and split_name(name)[-1].isdigit())
            max_growth = _MAX_STATISTIC_GROWTH if may_be_statistic else _MAX_PARAMETER_GROWTH
            self._magnitude_limits[name] = np.fmax(magnitude, 1) * max_growth

    @property
    def parameters(self) -> list[np.ndarray]:
        """The parameters, in the order of `layout.parameter_names`."""
        return [self.tensors[name] for name in self.layout.parameter_names]

    @property
    def statistics(self) -> list[np.ndarray]:
        """The running statistics that the network reads, in the order of `layout.statistic_names`."""
        return [self.tensors[name] for name in self.layout.statistic_names]

    def compute_update(self, weights: Any) -> list[np.ndarray]:
        """Validate a reply, and return its difference from each of `parameters`, in float32.

        Args:
            weights: A client's weights in any form that `to_tensors` accepts, or a function that loads them.

        Raises:
            InputError: If a tensor has an unexpected name, shape or dtype, or an entry that is NaN or too large.
        """
        returned = align_names(to_tensors(weights() if callable(weights) else weights), self.tensors)
        check_same_shapes(returned, self.tensors)
        update = dict.fromkeys(self.layout.parameter_names, np.empty(0))
        for name, tensor in returned.items():
            global_tensor = self.tensors[name]
            values = tensor.astype(np.promote_types(tensor.dtype, np.float32), copy=False)
            self._check_magnitude(name, values)
            if not is_floating(tensor) and is_floating(global_tensor) and global_tensor.ndim > 1:
                raise InputError(f"tensor {name!r} holds {tensor.dtype.name} values, not floating-point ones")
            if name in update:
                # A client that trains in 16 bits starts from rounded weights. The rounding is not part of its update.
                initial_values = global_tensor.astype(_infer_training_dtype(tensor), copy=False)
                update[name] = np.subtract(values, initial_values, dtype=np.float32)
        return list(update.values())

    def _check_magnitude(self, name: str, values: np.ndarray) -> None:
        magnitude = _compute_max_magnitude(values)
        limit = self._magnitude_limits[name]
        if np.isnan(magnitude):
            raise InputError(f"tensor {name!r} holds NaN")
        if magnitude > limit:
            raise InputError(f"tensor {name!r} holds {magnitude:.3g}, and the limit is {limit:.3g}")


def check_same_shapes(tensors: Tensors, template: Tensors) -> None:
    """Check that two sets of tensors have the same names and shapes.

    Args:
        tensors: The tensors to check.
        template: Tensors with the expected names and shapes.

    Raises:
        InputError: If they differ. The message calls the owner of `tensors` "it", as a finding's reason does.
    """
    differences = []
    if missing_names := template.keys() - tensors.keys():
        differences.append(f"it lacks {_format_names(missing_names)}")
    if extra_names := tensors.keys() - template.keys():
        differences.append(f"it has the extra {_format_names(extra_names)}")
    if differences:
        raise InputError(", and ".join(differences))
    for name, tensor in tensors.items():
        if tensor.shape != template[name].shape:
            raise InputError(f"tensor {name!r} has the shape {tensor.shape}, not {template[name].shape}")


def parse_sample_count(value: Any, max_count: int) -> int:
    """Return a client's declared sample count as an `int`.

    Args:
        value: A Python number, or a scalar array of any framework.
        max_count: The maximum valid count.

    Raises:
        InputError: If `value` is not an integer from 1 to `max_count`.
    """
    count = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(count, bool) or not isinstance(count, int | float) or not 1 <= count <= max_count or count % 1:
        raise InputError(f"it declares {quote_value(count)} samples; expected an integer from 1 to {max_count:,}")
    return int(count)


def _infer_training_dtype(tensor: np.ndarray) -> DTypeLike:
    """Return the 16-bit dtype that `tensor` has, or from which it was widened; or else float32."""
    if is_floating(tensor) and tensor.itemsize < 4:
        return tensor.dtype
    sample = tensor.flat[:: max(1, tensor.size // _DTYPE_SAMPLE_SIZE)]
    if len(np.unique(sample)) >= _MIN_DISTINCT_VALUE_COUNT:  # Zeros and ones are exact in any dtype.
        for dtype in (jnp.bfloat16, np.float16):
            with np.errstate(over="ignore"):
                if all(np.array_equal(values.astype(dtype), values) for values in (sample, tensor)):
                    return dtype
    return np.float32


def _compute_max_magnitude(tensor: np.ndarray) -> float:
    """Return the maximum absolute value, or NaN. Two reductions are faster than the copy that `abs` makes."""
    return float(np.maximum(float(tensor.max(initial=0)), -float(tensor.min(initial=0))))


def _format_names(names: Collection[str]) -> str:
    first = f"tensor {quote_value(min(names))}"
    return f"{first} and {len(names) - 1:,} more" if len(names) > 1 else first
