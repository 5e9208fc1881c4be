"""The execution plan: which formulations a program uses, resolved once from its target device."""

import dataclasses
from typing import Literal, Self

import jax

from frida_jax.backends.backend import Backend
from frida_jax.backends.cpu.backend import CpuBackend
from frida_jax.backends.gpu.backend import GpuBackend
from frida_jax.backends.gpu.convolution import ConvolutionForm

LayerForm = Literal["auto", "fast", "plain"]
BackendName = Literal["cpu", "gpu"]


@dataclasses.dataclass(frozen=True)
class ExecutionPlan:
    """Choices that change a program's speed, and its results only by rounding.

    Attributes:
        platform: The target device's platform, as JAX names it.
        backend_name: Whose formulations to use. Either backend runs on any platform.
        convolution: The form of convolution in the GPU backend.
    """

    platform: str
    backend_name: BackendName
    convolution: ConvolutionForm

    @classmethod
    def for_device(
        cls,
        device: jax.Device | None = None,
        backend: BackendName | Literal["auto"] = "auto",
        convolution: ConvolutionForm | Literal["auto"] = "auto",
    ) -> Self:
        """Return the plan with each "auto" resolved from the platform of `device`.

        Args:
            device: The target, by default the first local device.
            backend: Whose formulations to use.
            convolution: The form of convolution in the GPU backend.
        """
        platform = (device or jax.local_devices()[0]).platform
        if backend == "auto":
            backend = "cpu" if platform == "cpu" else "gpu"
        if convolution == "auto":
            convolution = "matmul" if platform == "cpu" else "cudnn"
        return cls(platform, backend, convolution)

    @property
    def backend(self) -> Backend:
        """The backend that `backend_name` and `convolution` select."""
        return CpuBackend() if self.backend_name == "cpu" else GpuBackend(self.convolution)

    @property
    def compiler_options(self) -> dict[str, bool]:
        """XLA options for repeatable results: on a GPU, no atomics and no choice of kernels by timing."""
        return {"xla_gpu_deterministic_ops": True} if self.platform == "gpu" else {}
