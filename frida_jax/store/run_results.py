"""The results of a run that one save stores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from frida_jax.store.history import RunHistory
from frida_jax.store.manifest import PointRecord


class Split(NamedTuple):
    """The label distribution of a run's clients, or of those in some rounds' cohorts.

    Attributes:
        counts: Each client's number of samples with each label.
        client_names: Each client's name. It is stored as a string.
        label_names: Each label's name. It is stored as a string.
        client_ids: Each client's id in increasing order, or None if the split has all clients.
    """

    counts: Int[np.ndarray, "clients labels"]
    client_names: Sequence[object]
    label_names: Sequence[object]
    client_ids: Int[np.ndarray, " clients"] | None = None


class RunResults(NamedTuple):
    """Consecutive rounds of one run, with all that is needed to store them.

    Attributes:
        point: The run's sweep point.
        seed: The run's seed.
        split: The label distribution of the clients in `history`.
        first_round: The number of the first round in `history`.
        history: The rounds' results.
        execution_id: The key in `Manifest.executions` of how they were computed.
    """

    point: PointRecord
    seed: int
    split: Split
    first_round: int
    history: RunHistory
    execution_id: str | None = None

    @property
    def run_name(self) -> str:
        """The run's name in the result directory."""
        return get_run_name(self.point, self.seed)

    @property
    def rounds(self) -> range:
        """The numbers of the rounds in `history`."""
        return range(self.first_round, self.first_round + self.history.round_count)

    def select_history(self, rounds: range) -> RunHistory:
        """Return a part of `history`.

        Args:
            rounds: Consecutive round numbers within `self.rounds`.
        """
        return self.history.slice_rounds(rounds.start - self.first_round, rounds.stop - self.first_round)


def get_run_name(point: PointRecord, seed: int) -> str:
    """Return the name that identifies a run in file names and segments.

    Args:
        point: The run's sweep point.
        seed: The run's seed.
    """
    return f"{point.id}-s{seed:06d}"
