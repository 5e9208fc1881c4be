"""Prints the timings of a comparison, and any evidence that the implementations ran different workloads."""

import statistics

from experiments.speed.workload import WorkloadSummary

_SAMPLE_COUNT_TOLERANCE = 0.03  # Relative. FedJAX fills each client's last batch.
_ACCURACY_TOLERANCE = 0.08  # Implementations use different random numbers, and 1,000 test samples.


def print_comparison(
    title: str,
    timings: list[dict[str, float]],
    summaries: dict[str, WorkloadSummary | None],
    peak_bytes: dict[str, int],
) -> None:
    """Print a line for each implementation. `timings` has the seconds by implementation for each repeat."""
    seconds = {name: [timing[name] for timing in timings] for name in timings[0]}
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    reference = min((name for name in medians if name.startswith("frida-jax")), key=medians.__getitem__)
    print(f"{title}: seconds, median (range) of {len(timings)}")
    for name, median in medians.items():
        ratio = median / medians[reference]
        line = f"  {name:<28}{median:9.4f} ({min(seconds[name]):.4f} to {max(seconds[name]):.4f}) {ratio:6.2f}×"
        if name in peak_bytes:
            line += f"  {peak_bytes[name] / 2**30:.1f} GiB"
        if summaries[name]:
            line += f"  accuracy {summaries[name].accuracy:.2f}" + "".join(
                list_mismatches(summaries[name], summaries[reference])
            )
        print(line, flush=True)


def list_mismatches(actual: WorkloadSummary, expected: WorkloadSummary) -> list[str]:
    """Return a message for each field that differs by more than its tolerance."""
    fields = []
    if actual.parameter_count != expected.parameter_count:
        fields.append("parameter_count")
    if (
        expected.trained_sample_count
        and abs(actual.trained_sample_count / expected.trained_sample_count - 1) > _SAMPLE_COUNT_TOLERANCE
    ):
        fields.append("trained_sample_count")
    if abs(actual.accuracy - expected.accuracy) > _ACCURACY_TOLERANCE:
        fields.append("accuracy")
    return [
        f"  MISMATCH in {field}: expected {getattr(expected, field):.8g}, got {getattr(actual, field):.8g}"
        for field in fields
    ]
