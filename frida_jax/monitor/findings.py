"""The monitor's results for each client: in one round, and over all rounds."""

import dataclasses
from collections.abc import Hashable
from typing import Literal, NamedTuple

Status = Literal["ok", "flagged", "invalid", "no verdict"]

_MIN_FLAG_COUNT = 3
_MIN_FLAG_FRACTION = 0.1
FREE_RIDER_RULE = (
    f"A free-rider is flagged in at least {_MIN_FLAG_COUNT} rounds, and {_MIN_FLAG_FRACTION:.0%} of its valid ones."
)


def meets_free_rider_rule(flag_count: int, valid_round_count: int) -> bool:
    """Return whether a client is a free-rider under `FREE_RIDER_RULE`.

    Args:
        flag_count: The number of rounds in which the client was flagged.
        valid_round_count: The number of rounds in which its reply was valid.
    """
    return flag_count >= _MIN_FLAG_COUNT and flag_count / valid_round_count >= _MIN_FLAG_FRACTION


class Finding(NamedTuple):
    """One detector's result for one client in one round.

    A single flag does not make a client a free-rider: see `ClientSummary.verdict`.

    Attributes:
        score: The detector's score, or NaN if `status` is "invalid" or "no verdict". For `combined` it is the z-score
            of the evidence of training.
        flagged: Whether `status` is "flagged".
        status: "ok" if the update passes; "flagged" if the detector takes it for a forgery; "no verdict" if there is
            too little evidence either way; or "invalid" if the reply cannot be used.
        reason: An explanation of `status` for an operator. Its wording may change between releases.
    """

    score: float
    flagged: bool
    status: Status
    reason: str


class Findings(dict[Hashable, Finding]):
    """The result of `Monitor.observe`: a dict from each client to its `Finding` under the first detector.

    The keys are those of the argument `returned`, or the `participants` of `observe_aggregate`, in the same order.

    Attributes:
        by_detector: The same mapping for every detector, by label.
    """

    def __init__(self, by_detector: dict[str, dict[Hashable, Finding]]) -> None:
        super().__init__(next(iter(by_detector.values())))
        self.by_detector = by_detector

    def with_status(self, status: Status) -> list[Hashable]:
        """Return the clients that have a status under the first detector.

        Args:
            status: "ok", "flagged", "no verdict" or "invalid".
        """
        return [client for client, finding in self.items() if finding.status == status]

    @property
    def flagged(self) -> list[Hashable]:
        """The clients that the first detector flags."""
        return self.with_status("flagged")

    @property
    def invalid(self) -> list[Hashable]:
        """The clients whose replies cannot be used, and should not be aggregated."""
        return self.with_status("invalid")


@dataclasses.dataclass
class ClientSummary:
    """One detector's findings for one client over all rounds, as `Monitor.verdicts` returns them.

    Attributes:
        counts: The number of rounds with each status that has occurred.
        reasons: The latest reason for each of those statuses.
        sequential_status: The status in its last scored round, if the detector is a sequential test: `challenge` with
            `canary.per_client`. Otherwise None.
    """

    # The field names are keys in a saved monitor.
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    sequential_status: Status | None = None

    def add(self, finding: Finding, *, is_sequential: bool = False) -> None:
        """Count one more round. `Monitor.observe` calls this.

        Args:
            finding: The client's finding in that round.
            is_sequential: Whether `finding` is the result of a sequential test over the client's rounds so far.
        """
        self.counts[finding.status] = self.count(finding.status) + 1
        self.reasons[finding.status] = finding.reason
        if is_sequential:
            self.sequential_status = finding.status

    def count(self, status: Status) -> int:
        """Return the number of rounds in which the client had a status.

        Args:
            status: "ok", "flagged", "no verdict" or "invalid".
        """
        return self.counts.get(status, 0)

    @property
    def rounds(self) -> int:
        """The number of rounds in which the client replied, validly or not."""
        return sum(self.counts.values())

    @property
    def verdict(self) -> Literal["free-rider", "invalid", "ok", "no verdict"]:
        """The result over all rounds, which is the first of these that applies.

        - "free-rider": flagged in at least 3 rounds, and in at least 10% of its valid rounds.
        - "invalid": half or more of its rounds are invalid.
        - "ok": more than half of its valid rounds are "ok".
        - "no verdict": otherwise.

        A sequential test has already accumulated its evidence. Its client is a "free-rider" if `sequential_status` is
        "flagged", or more than half of its valid rounds are; and "ok" if `sequential_status` is "ok".
        """
        valid_round_count = self.rounds - self.count("invalid")
        if self.sequential_status is None:
            is_free_rider = meets_free_rider_rule(self.count("flagged"), valid_round_count)
            has_passed = 2 * self.count("ok") > valid_round_count
        else:
            is_free_rider = self.sequential_status == "flagged" or 2 * self.count("flagged") > valid_round_count
            has_passed = self.sequential_status == "ok"
        if is_free_rider:
            return "free-rider"
        if valid_round_count <= self.count("invalid"):
            return "invalid"
        return "ok" if has_passed else "no verdict"

    @property
    def reason(self) -> str:
        """An explanation of `verdict` for an operator; empty for an "ok" client that was never flagged or invalid."""
        if self.verdict == "free-rider":
            return self.reasons["flagged"]
        if self.verdict == "invalid":
            return self.reasons["invalid"]
        messages = []
        if self.count("flagged") and self.sequential_status:
            messages.append(f"flagged in {self.count('flagged')} of its {self.rounds} rounds, but not any more")
        elif self.count("flagged"):
            messages.append("too few flags to classify it as a free-rider")
        if self.verdict != "ok" and self.count("no verdict"):
            messages.append(self.reasons["no verdict"])
        if self.count("invalid"):
            messages.append(f"when last invalid, {self.reasons['invalid']}")
        return "; ".join(messages)


# By detector label, then by client name.
type SummariesByDetector = dict[str, dict[str, ClientSummary]]
