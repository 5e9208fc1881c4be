"""Local training in PyTorch, shared by the baseline, Flower and pfl-research."""

from collections.abc import Callable, Iterable

import torch

# Otherwise the first optimizer imports this lazily, which in PyTorch 2.11 leaves its trainer in a reference cycle.
# The garbage collector could then destroy that trainer's CUDA graphs during a later capture, and invalidate it.
import torch._dynamo
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from experiments.speed.torch_models import build_model
from experiments.speed.workload import (
    LEARNING_RATE,
    MOMENTUM,
    WEIGHT_DECAY,
    Arrays,
    Workload,
    WorkloadSummary,
    make_partition,
    read_split,
    scale_inputs,
)

Batch = tuple[Tensor, Tensor]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_TEST_BATCH_SIZE = 250


def configure_torch(thread_count: int) -> None:
    torch.set_num_threads(thread_count)
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if DEVICE.type == "cuda" else "highest")  # As JAX does.


def to_device_batch(arrays: Arrays) -> Batch:
    """Return channels-last tensors on the device. A signal becomes an image of one row."""
    inputs = torch.from_numpy(scale_inputs(arrays[0])).to(DEVICE)
    labels = torch.from_numpy(arrays[1]).to(DEVICE)
    inputs = inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs[:, :, None]
    return inputs.contiguous(memory_format=torch.channels_last), labels.long()


def create_model_and_shards(
    workload: Workload, train_set: Arrays | None = None, seed: int = 0
) -> tuple[nn.Sequential, list[Batch]]:
    """Return a new model and the shards of `make_partition`, both on the device."""
    torch.manual_seed(seed)
    train_set = train_set or read_split(workload.data_path, "train")
    shards = [to_device_batch(shard) for shard in make_partition(workload, train_set, seed)]
    input_shape = shards[0][0].shape[1:]
    return build_model(workload.model, input_shape, class_count=int(train_set[1].max()) + 1).to(DEVICE), shards


def make_sgd_optimizer(parameters: Iterable[Tensor], lr: float = LEARNING_RATE) -> torch.optim.SGD:
    return torch.optim.SGD(parameters, lr, MOMENTUM, weight_decay=WEIGHT_DECAY, fused=True)


class GraphCache:
    """The CUDA graphs of one step function, keyed by the shape of its first argument."""

    def __init__(self) -> None:
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def run_step(self, step: Callable[..., None], *arguments: Tensor) -> None:
        """Execute `step(*arguments)` exactly once: eagerly on a CPU or for a new shape, otherwise by replay."""
        if DEVICE.type != "cuda":
            step(*arguments)
        elif (shape := arguments[0].shape) in self._graphs:
            graph, buffers = self._graphs[shape]
            for buffer, argument in zip(buffers, arguments, strict=True):
                buffer.copy_(argument)
            graph.replay()
        else:
            graph = torch.cuda.CUDAGraph()
            buffers = [argument.clone() for argument in arguments]
            self._graphs[shape] = graph, buffers
            # One stream per graph: destroying a graph frees the cuBLAS workspace of its capture stream.
            stream = torch.cuda.Stream()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):  # The warm-up selects cuDNN's kernels and allocates the momentum.
                step(*buffers)
            torch.cuda.synchronize()
            with torch.cuda.graph(graph, stream=stream):  # Capture records the kernels without executing them.
                step(*buffers)


class Trainer:
    """On a GPU, it replays each step as a CUDA graph, since launching the kernels takes longer than running them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._optimizer = make_sgd_optimizer(model.parameters())
        self._graphs = GraphCache()

    def fit(self, samples: Batch, batch_size: int, epoch_count: int = 1) -> int:
        """Train from zero momentum, and return the sample count over all epochs."""
        inputs, labels = samples
        self._model.train()
        for state in self._optimizer.state.values():
            state["momentum_buffer"].zero_()
        for _ in range(epoch_count):
            permutation = torch.randperm(len(labels), device=DEVICE)
            for batch in zip(inputs[permutation].split(batch_size), labels[permutation].split(batch_size), strict=True):
                self._graphs.run_step(self._run_step, *batch)
        return epoch_count * len(labels)

    def _run_step(self, inputs: Tensor, labels: Tensor) -> None:
        cross_entropy(self._model(inputs), labels).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


@torch.inference_mode()
def evaluate_model(model: nn.Module, test_set: Batch) -> tuple[float, float]:
    """Return the accuracy and the loss."""
    inputs, labels = test_set
    logits = torch.cat([model.eval()(batch) for batch in inputs.split(_TEST_BATCH_SIZE)])
    return float((logits.argmax(1) == labels).float().mean()), float(cross_entropy(logits, labels))


def summarize_workload(model: nn.Module, workload: Workload, trained_sample_count: int) -> WorkloadSummary:
    accuracy, _ = evaluate_model(model, to_device_batch(read_split(workload.data_path, "check")))
    return WorkloadSummary(sum(weight.numel() for weight in model.parameters()), trained_sample_count, accuracy)
