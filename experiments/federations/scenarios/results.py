"""Per-client results, their text summaries and their CSV format."""

import csv
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from .harness import MUST_FLAG


@dataclass(frozen=True)
class ClientResult:
    """One client's outcome for one scenario and seed. The round counts cover the rounds that it took part in."""

    scenario: str
    seed: int
    client: str
    is_honest: bool
    allowed_verdicts: frozenset[str]
    verdict: str
    round_count: int
    flagged_round_count: int
    no_verdict_round_count: int
    counts: str
    reason: str

    @property
    def is_allowed(self) -> bool:
        return self.verdict in self.allowed_verdicts


def format_scenario(name: str, results: list[ClientResult]) -> str:
    failures = [
        f"  seed {result.seed}, {result.client}: {result.verdict} "
        f"(expected {' or '.join(sorted(result.allowed_verdicts))}), {result.counts}, {result.reason}"
        for result in results
        if not result.is_allowed
    ]
    return "\n".join([f"{name}: {'FAIL' if failures else 'pass'}", *failures])


def format_totals(results: list[ClientResult]) -> str:
    honest = [result for result in results if result.is_honest]
    forgers = [result for result in results if not result.is_honest]
    required = [result for result in forgers if result.allowed_verdicts == MUST_FLAG]
    round_count = sum(result.round_count for result in honest)
    totals = {
        "false free-rider verdicts": (sum(result.verdict == "free-rider" for result in honest), len(honest)),
        "honest rounds flagged": (sum(result.flagged_round_count for result in honest), round_count),
        "honest rounds with no verdict": (sum(result.no_verdict_round_count for result in honest), round_count),
        "forgers cleared": (sum(result.verdict == "ok" for result in forgers), len(forgers)),
        "required free-rider verdicts missed": (sum(not result.is_allowed for result in required), len(required)),
        "wrong verdicts": (sum(not result.is_allowed for result in results), len(results)),
    }
    return "\n".join(f"{label}: {count} of {total}" for label, (count, total) in totals.items())


def write_csv(path: Path, results: list[ClientResult]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        columns = [*(field.name for field in fields(ClientResult)), "is_allowed"]
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        for result in results:
            allowed_verdicts = "|".join(sorted(result.allowed_verdicts))
            writer.writerow(asdict(result) | {"allowed_verdicts": allowed_verdicts, "is_allowed": result.is_allowed})
