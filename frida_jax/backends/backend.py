"""The interface that `backends/cpu` and `backends/gpu` implement."""

import abc
from collections.abc import Callable, Mapping
from typing import ClassVar, Self, override

from flax import struct
from jax.extend.core import Var
from jaxtyping import Array, Float, Int, PyTree

from frida_jax.backends.interpreter import Interpreter, Override
from frida_jax.backends.layer import Layer

Coefficients = Float[Array, " coefficients"]


class FactoredKernel(struct.PyTreeNode, abc.ABC):
    """A large dense kernel that training does not write at every step.

    A step's gradient is `inputsᵀ · gradients` of one batch, and SGD with momentum and weight decay is linear. So

        kernel = coefficients[0] · initial + Σ_k coefficients[k + 1] · inputs_kᵀ · gradients_k

    exactly, and the optimizer can run on the coefficients, with a one-hot vector as each step's gradient.
    """

    @abc.abstractmethod
    def apply(self, coefficients: Coefficients, step: Array, inputs: Array) -> Array:
        """Return `inputs` times the kernel as it is before `step`. Only `inputs` gets a gradient.

        Args:
            coefficients: The weights of the initial kernel and of each step's gradient.
            step: The index of the current step.
            inputs: The layer's inputs, of shape (batch, inputs).
        """

    @abc.abstractmethod
    def record(self, step: Array, inputs: Array, gradients: Array) -> Self:
        """Return the kernel with the factors of one step pending.

        Args:
            step: The index of the step.
            inputs: The layer's inputs, of shape (batch, inputs).
            gradients: The gradients of its outputs, of shape (batch, outputs).
        """

    @abc.abstractmethod
    def flush_pending(self) -> Self:
        """Store the pending factors. Call it before each step: XLA copies a buffer that is read and then written."""

    @abc.abstractmethod
    def expand(self, coefficients: Coefficients) -> Float[Array, "inputs outputs"]:
        """Return the kernel as a matrix.

        Args:
            coefficients: The weights of the initial kernel and of each step's gradient.
        """


Kernels = dict[int, FactoredKernel]  # By the parameter's leaf index.
TrainStep = Callable[[Array, PyTree, Kernels], tuple[PyTree, Kernels]]


class ParameterGradients(struct.PyTreeNode, abc.ABC):
    """Each sample's gradient of one parameter, in any representation."""

    @abc.abstractmethod
    def compute_squared_norms(self) -> Float[Array, " samples"]:
        """Return each gradient's squared norm."""

    @abc.abstractmethod
    def compute_inner_products(self, update: Array) -> Float[Array, " samples"]:
        """Return each gradient's inner product with `update`.

        Args:
            update: An array in the parameter's shape.
        """


class DenseGradients(ParameterGradients):
    """`ParameterGradients` that are materialized.

    Attributes:
        gradients: One gradient for each sample.
    """

    gradients: Float[Array, "samples *parameter"]

    @override
    def compute_squared_norms(self) -> Float[Array, " samples"]:
        return (self.gradients**2).reshape(len(self.gradients), -1).sum(axis=1)

    @override
    def compute_inner_products(self, update: Array) -> Float[Array, " samples"]:
        return self.gradients.reshape(len(self.gradients), -1) @ update.ravel()


class GradientFactors(struct.PyTreeNode, abc.ABC):
    """The two factors of a linear layer's per-sample gradients, in the backend's layout.

    Attributes:
        layer: The layer.
        inputs: Its inputs for a batch of samples.
        gradients: The gradients of its outputs for that batch.
    """

    layer: Layer = struct.field(pytree_node=False)
    inputs: Array
    gradients: Array

    def compress(self) -> ParameterGradients:
        """Return the per-sample gradients, as factors if those are smaller than the gradients themselves."""
        if self.layer.kind == "bias":
            return DenseGradients(self.sum_positions())
        return self.pair_factors() if self.layer.has_small_factors else DenseGradients(self.sum_groups(1))

    @abc.abstractmethod
    def sum_positions(self) -> Float[Array, "samples outputs"]:
        """Return each sample's output gradient, summed over the positions at which the layer is applied."""

    @abc.abstractmethod
    def sum_groups(self, group_size: int) -> Float[Array, "groups features outputs"]:
        """Return the kernel's gradient for each group of consecutive samples.

        Args:
            group_size: The number of samples in a group. It must divide the batch size.
        """

    @abc.abstractmethod
    def pair_factors(self) -> ParameterGradients:
        """Return the kernel's per-sample gradients without materializing them."""

    @abc.abstractmethod
    def compute_moments(
        self, rows: Int[Array, " rows"], columns: Int[Array, " columns"], positions: Int[Array, " positions"]
    ) -> tuple[Float[Array, "rows rows"], Float[Array, "columns columns"]]:
        """Return the second moments of the inputs and of the output gradients, summed over all samples.

        Args:
            rows: The rows of the flattened kernel whose inputs to include.
            columns: The columns of the kernel whose output gradients to include.
            positions: The flat output positions over which to sum.
        """


class Backend(abc.ABC):
    """The formulations for one kind of device. Each computes the same function as its plain form.

    Attributes:
        vmaps_items: Whether independent items, such as clients, are computed under `vmap`, and not one at a time.
        matmul_width: The width of square matrices whose product saturates the device.
    """

    vmaps_items: ClassVar[bool]
    matmul_width: ClassVar[int]

    def get_block_size(self, item_count: int) -> int:
        """Return how many independent items to put under one `vmap`.

        Args:
            item_count: The total number of items.
        """
        return item_count if self.vmaps_items else 1

    @abc.abstractmethod
    def get_evaluation_batch_size(self, is_small_model: bool) -> int:
        """Return the number of samples in one forward pass of an evaluation.

        Args:
            is_small_model: Whether the parameters stay in a CPU's cache.
        """

    @abc.abstractmethod
    def load_batch[Batch](self, function: Callable[..., Batch], *arguments: PyTree) -> Batch:
        """Return `function(*arguments)`, fused with the model's first layer only where that is faster.

        Args:
            function: Produces a model's inputs.
            *arguments: Its arguments.
        """

    @abc.abstractmethod
    def make_interpreter(self, overrides: Mapping[Var, Override]) -> Interpreter:
        """Return an interpreter that replaces a traced model's layers with this backend's.

        Args:
            overrides: The caller's replacements, by the variable whose value they replace.
        """

    @abc.abstractmethod
    def swap_layout(self, activations: Array) -> Array:
        """Convert from Flax's layout to that of this backend's `GradientFactors`, or back.

        Args:
            activations: A layer's inputs or outputs for a batch.
        """

    @abc.abstractmethod
    def make_gradient_factors(self, layer: Layer, inputs: Array, gradients: Array) -> GradientFactors:
        """Return the factors of a layer's per-sample gradients.

        Args:
            layer: The layer.
            inputs: Its inputs, in this backend's layout.
            gradients: The gradients of its outputs, in this backend's layout.
        """

    @abc.abstractmethod
    def get_kernel_axes(self, layer: Layer) -> tuple[int, ...] | None:
        """Return the order in which training stores a parameter's axes, or None for Flax's order.

        Args:
            layer: The layer that uses the parameter.
        """

    @abc.abstractmethod
    def factor_kernel(self, layer: Layer, kernel: Array, step_count: int, batch_size: int) -> FactoredKernel | None:
        """Return `kernel` in factored form, or None if that is no faster.

        Args:
            layer: A dense layer on vectors.
            kernel: Its initial kernel.
            step_count: The maximum number of training steps.
            batch_size: The number of samples in a step.
        """

    @abc.abstractmethod
    def run_steps(
        self, train_step: TrainStep, state: PyTree, kernels: Kernels, step_count: Array | int, max_step_count: int
    ) -> tuple[PyTree, Kernels]:
        """Return `state` and `kernels` after a training loop.

        Args:
            train_step: Maps a step index, the state and the kernels to the new state and kernels.
            state: The initial state.
            kernels: The factored kernels, with no steps recorded.
            step_count: The number of steps. It may be traced.
            max_step_count: A static upper bound on `step_count`.
        """
