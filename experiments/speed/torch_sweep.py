"""The baseline's sweep: each process runs a shard of the seeds, and tests the model in every round."""

import itertools
import json
import multiprocessing
import sys
from pathlib import Path

from experiments.speed.torch_loop import Federation
from experiments.speed.torch_training import configure_torch, evaluate_model, to_device_batch
from experiments.speed.workload import Workload, read_split


def run_seeds(workload: Workload, seeds: range, round_count: int) -> list[list[dict[str, object]]]:
    """Return the flags and test metrics of each seed and round."""
    configure_torch(thread_count=1)
    train_set = read_split(workload.data_path, "train")
    test_set = to_device_batch(read_split(workload.data_path, "test"))

    def record_round(federation: Federation) -> dict[str, object]:
        flags = {name: flagged.tolist() for name, flagged in federation.run_round().items()}
        accuracy, loss = evaluate_model(federation.model, test_set)
        return flags | {"accuracy": accuracy, "test_loss": loss}

    runs = []
    for seed in seeds:
        federation = Federation(workload, train_set, seed)
        runs.append([record_round(federation) for _ in range(round_count)])
    return runs


def run_sweep(workload: Workload, seed_count: int, round_count: int, process_count: int, output_path: str) -> None:
    tasks = [(workload, range(index, seed_count, process_count), round_count) for index in range(process_count)]
    with multiprocessing.get_context("spawn").Pool(process_count) as pool:
        shards = pool.starmap(run_seeds, tasks)
    Path(output_path).write_text(json.dumps(list(itertools.chain.from_iterable(shards))))


if __name__ == "__main__":
    workload_fields, options = json.loads(sys.argv[1])
    run_sweep(Workload._make(workload_fields), **options)
