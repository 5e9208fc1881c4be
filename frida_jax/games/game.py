"""The types and functions that both solvers use. `p` is always a probability of free-riding."""

import dataclasses
from typing import NamedTuple, Protocol

import numpy as np

from frida_jax.core.errors import InputError, error_context

# Differences below this are ties: in floating point, 0.8 − 0.5 exceeds 0.3.
TOLERANCE = 1e-9
MAX_MAGNITUDE = 1e4  # Beyond it, rounding errors would approach the tolerance.


class Profile(NamedTuple):
    """A strategy for every client.

    Attributes:
        p: Each client's probability of free-riding.
        utility: The sum of the clients' expected rewards minus their expected costs. Penalties are not included.
    """

    p: list[float]
    utility: float


class Game(Protocol):
    """A solver for one table of rewards. A profile is a vector of each client's probability of free-riding.

    Attributes:
        client_count: The number of clients.
    """

    client_count: int

    def compute_gains(self, p: np.ndarray) -> np.ndarray:
        """Return how much each client's expected reward increases if it participates.

        Args:
            p: The profile.
        """

    def compute_total_reward(self, p: np.ndarray) -> float:
        """Return the sum of the clients' expected rewards.

        Args:
            p: The profile.
        """

    def find_equilibria(self, costs: np.ndarray) -> list[np.ndarray]:
        """Return the profiles that are Nash equilibria. A continuum is represented by its extreme points.

        Args:
            costs: Each client's cost of participating.
        """

    def find_symmetric_optimum(self, costs: np.ndarray) -> np.ndarray:
        """Return the profile with the highest total utility among those in which all clients have the same p.

        Args:
            costs: Each client's cost of participating.
        """

    def find_global_optimum(self, costs: np.ndarray) -> np.ndarray:
        """Return the profile with the highest total utility. It is pure, since total utility is linear in each p.

        Args:
            costs: Each client's cost of participating.
        """


@dataclasses.dataclass(frozen=True)
class Detection:
    """A detector and a penalty, which together lower the cost of participating by `(tpr − fpr) · penalty`.

    Attributes:
        tpr: The true positive rate: the probability that a free-rider is flagged.
        fpr: The false positive rate: the probability that a participant is flagged.
        penalty: What a flagged client pays, in the units of the rewards.

    Raises:
        InputError: If a rate is outside [0, 1], or the penalty is outside [0, 10,000].
    """

    tpr: float
    fpr: float
    penalty: float = 0.0

    def __post_init__(self) -> None:
        for name, rate in {"tpr": self.tpr, "fpr": self.fpr}.items():
            if not 0 <= rate <= 1:
                raise InputError(f"{name} must be in [0, 1], got {rate}")
        parse_numbers("penalty", self.penalty, at_least=0)

    @property
    def power(self) -> float:
        """The reduction of the cost of participating per unit of penalty: `tpr − fpr`."""
        return self.tpr - self.fpr


def get_cost_reduction(detection: Detection | None) -> float:
    """Return by how much the expected penalty of a free-rider exceeds that of a participant.

    Args:
        detection: The detector and the penalty, or None for no detection.
    """
    return detection.power * detection.penalty if detection else 0


def compute_regrets(surplus: np.ndarray, p: np.ndarray) -> np.ndarray:
    """Return the maximum by which each client could increase its utility with a unilateral deviation.

    Args:
        surplus: Each client's gain minus its cost, at the profile `p`.
        p: The profile.
    """
    return np.maximum(p * surplus, (p - 1) * surplus)


def parse_numbers(name: str, values: object, at_least: float = -MAX_MAGNITUDE) -> np.ndarray:
    """Return `values` as an array of floats.

    Args:
        name: What one value is called in error messages.
        values: Numbers or numeric strings, of any shape.
        at_least: The minimum value. The maximum is `MAX_MAGNITUDE`.

    Raises:
        InputError: If a value is not a number, or is out of range.
    """
    with error_context(f"{name} must be a number"):
        array = np.asarray(values, float)
    in_range = (array >= at_least) & (array <= MAX_MAGNITUDE)
    if not in_range.all():
        raise InputError(f"{name} must be in [{at_least:g}, {MAX_MAGNITUDE:g}], got {array[~in_range][0]:g}")
    return array
