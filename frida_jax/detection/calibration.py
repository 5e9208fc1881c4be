"""The interface of a detector that is calibrated on honest runs."""

from typing import Self

from flax import struct
from jaxtyping import Array, Bool, PyTree

from frida_jax.core.options import option
from frida_jax.detection.detector import Detector


class CalibratedDetector(Detector):
    """A detector that is first calibrated on honest runs of the same federation, on seeds that no experiment uses.

    Attributes:
        calibration: The arrays that `calibrate` computed, or None before that.
    """

    runs: int = option(3, "honest calibration runs, of which one is held out", at_least=2, at_most=1_000)
    rounds: int = option(20, "rounds of each calibration run", at_least=3, at_most=10_000)
    calibration: PyTree = struct.field(default=None, kw_only=True)

    def calibrate(self, features: PyTree, present: Bool[Array, "runs rounds clients"], key: Array) -> Self:
        """Return a copy of the detector with `calibration` set.

        Args:
            features: The features of its evidence in the honest runs, with the leading axes of `present`.
            present: Which clients sent a valid update in each round of each run.
            key: A random key.
        """
        raise NotImplementedError(f"{type(self).__name__} must define calibrate(self, features, present, key)")
