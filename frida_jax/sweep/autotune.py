"""Chooses the GPU backend's form of convolution by timing each form on the device."""

import dataclasses
import functools
import math
import timeit
import typing

import jax
import jax.numpy as jnp
from jaxtyping import Array

from frida_jax.backends.gpu.convolution import ConvolutionForm
from frida_jax.backends.memory import is_out_of_memory
from frida_jax.client.trainer import Learner
from frida_jax.core.cache import get_cache_directory, load_or_compute
from frida_jax.core.keys import derive_key, make_key
from frida_jax.core.runtime import get_compilation_cache_directory
from frida_jax.data.samples import Samples
from frida_jax.models.network import Network
from frida_jax.models.protocol import Model
from frida_jax.sweep.cache_key import make_cache_key
from frida_jax.sweep.experiment import Point
from frida_jax.sweep.jaxpr_search import find_equations

_STEP_COUNT = 4
_REPEAT_COUNT = 3
# Enough models to saturate a device. More would take longer to time, and might not fit in both forms.
_MAX_MODEL_COUNT = 48
_CONVOLUTION_PARAMETERS = (
    "window_strides",
    "padding",
    "lhs_dilation",
    "rhs_dilation",
    "dimension_numbers",
    "feature_group_count",
    "batch_group_count",
)


def choose_convolution(point: Point, model_count: int) -> Point:
    """Return the point with the form of convolution that trains fastest, if `execution.convolution` is auto.

    The choice is cached for the device and the convolutions' geometry, so that the same command repeats it.

    Args:
        point: The sweep point. It is returned unchanged unless it has convolutions in the GPU backend.
        model_count: The number of models that train concurrently on one device.
    """
    network = point.network
    settings = point.federation.learner.settings
    if point.execution.convolution != "auto" or network.plan.backend_name != "gpu" or not network.is_fast:
        return point
    if not (convolutions := _describe_convolutions(network)):
        return point
    model_count = min(model_count, _MAX_MODEL_COUNT)
    batch_size = min(settings.batch_size, point.sizes[0])
    samples = point.dataset.train.take(slice(_STEP_COUNT * batch_size))

    def find_fastest_form() -> bytes:
        learners = {form: point.with_convolution(form).federation.learner for form in typing.get_args(ConvolutionForm)}
        return min(learners, key=lambda form: _time_training(learners[form], samples, model_count)).encode()

    key = make_cache_key(
        {
            "device": jax.local_devices()[0],
            "convolutions": convolutions,
            "frozen_names": list(network.frozen_parameters),
            "model_count": model_count,
            "batch_size": batch_size,
            "sample_count": len(samples),
            "compute_dtype": settings.compute_dtype,
        }
    )
    directory = get_compilation_cache_directory() or get_cache_directory()
    form = load_or_compute(directory, key, find_fastest_form).decode()
    return point.with_convolution(typing.cast(ConvolutionForm, form))


def _describe_convolutions(network: Network) -> list[dict[str, object]]:
    """Return the operand types and the geometry of each convolution in the plain model."""
    inputs = jax.ShapeDtypeStruct((2, *network.input_shape), network.input_dtype)
    jaxpr = jax.make_jaxpr(dataclasses.replace(network, form="plain").apply)(network.shapes, inputs)
    descriptions = []
    for equation in find_equations(jaxpr, ["conv_general_dilated"]):
        description = {name: equation.params[name] for name in _CONVOLUTION_PARAMETERS}
        operand_types = [typing.cast(jax.core.ShapedArray, operand.aval) for operand in equation.invars]
        description["operands"] = [(operand_type.shape, operand_type.dtype) for operand_type in operand_types]
        descriptions.append(description)
    return descriptions


def _time_training(learner: Learner, samples: Samples, model_count: int) -> float:
    """Return the seconds for `model_count` models to take a few steps on `samples`, or infinity if they do not fit."""

    @functools.partial(jax.jit, compiler_options=learner.network.plan.compiler_options)
    def train_models(learner: Learner, samples: Samples, key: Array) -> Model:
        model = learner.network.init(key)

        def train_model(index: Array) -> Model:
            return learner.fit(model, samples, derive_key(key, index), epochs=1)

        return jax.vmap(train_model)(jnp.arange(model_count))

    arguments = jax.device_put((learner, samples, make_key(0)))
    timer = timeit.Timer(lambda: jax.block_until_ready(train_models(*arguments)))
    try:
        return min(timer.repeat(repeat=_REPEAT_COUNT + 1, number=1))  # The first call also compiles.
    except jax.errors.JaxRuntimeError as error:
        if is_out_of_memory(error):
            return math.inf
        raise
