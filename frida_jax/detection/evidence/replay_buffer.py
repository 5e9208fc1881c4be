"""Global updates that are too old for the regressors, in 8 bits, to recognize their replays."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int8

from frida_jax.core import linalg, trees
from frida_jax.core.statistics import safe_divide
from frida_jax.detection.evidence.regressors import Projector, remove_public
from frida_jax.detection.evidence.sketch import (
    Sketch,
    SketchLayout,
    compute_energies,
    flatten_sketch,
    project_blockwise,
    unflatten_sketch,
)

_RIDGE = 1e-4
# The fit is regressed out only where it explains this fraction of a residual, plus this multiple of a fit to noise.
_MIN_FRACTION = 0.01
_NULL_FRACTION_FACTOR = 4.0
# It is exact if it explains this fraction, and leaves no more of the update's norm than the 8 bits can.
_MIN_EXACT_FRACTION = 0.9
_QUANTIZATION_ERROR = 0.06
_MAX_INT8 = 127


class ReplayBuffer(NamedTuple):
    """A ring buffer of flattened sketches. The field names are paths in stored checkpoints.

    Attributes:
        bits: The signed square roots of each sketch's cells, quantized to 8 bits.
        gram: The inner products of the decoded sketches.
    """

    bits: Int8[Array, "slots cells"]
    gram: Float[Array, "slots slots"]

    @classmethod
    def make_empty(cls, slot_count: int, cell_count: int) -> Self:
        """Return a buffer of zeros.

        Args:
            slot_count: The number of sketches that it can hold.
            cell_count: The length of a flattened sketch.
        """
        return cls(jnp.zeros((slot_count, cell_count), jnp.int8), jnp.zeros((slot_count, slot_count)))

    def push(self, round_index: Array, vector: Float[Array, " cells"]) -> Self:
        """Return the buffer with its oldest sketch replaced.

        Args:
            round_index: The number of earlier calls, which selects the slot.
            vector: The flattened sketch of a global update.
        """
        slot = round_index % len(self.bits)
        # Signed roots of the entries, so that tensors of small entries keep their precision.
        roots = jnp.sign(vector) * jnp.sqrt(safe_divide(jnp.abs(vector), jnp.abs(vector).max()))
        row = jnp.round(_MAX_INT8 * roots).astype(jnp.int8)
        bits = self.bits.at[slot].set(row)
        products = jnp.sum(_decode_bits(bits) * _decode_bits(row), axis=1)
        return self._replace(bits=bits, gram=self.gram.at[slot].set(products).at[:, slot].set(products))

    def fit(self, vectors: Float[Array, "clients cells"]) -> Float[Array, "clients cells"]:
        """Return the linear combination of the stored updates that is nearest to each vector.

        Args:
            vectors: Each client's flattened sketch.
        """
        ridge = jnp.diag(_RIDGE * jnp.maximum(self.gram.diagonal(), 1))
        stored = _decode_bits(self.bits)
        factor = linalg.cholesky(self.gram + ridge)
        return linalg.cholesky_solve(factor, stored @ vectors.T).T @ stored

    def remove(
        self,
        layout: SketchLayout,
        projectors: list[Projector],
        updates: Sketch,
        residuals: Sketch,
        old_update_count: Array,
    ) -> tuple[Sketch, Bool[Array, " clients"]]:
        """Return the residuals without their fit where that is significant, and whether each fit is exact.

        Args:
            layout: The layout of the sketches.
            projectors: The projectors on the public regressors.
            updates: The sketches of the clients' updates.
            residuals: Their public residuals.
            old_update_count: How many of the stored updates are not among the regressors of `projectors`.
        """
        mixes = unflatten_sketch(self.fit(flatten_sketch(updates)), layout)
        fits = jax.tree.map(project_blockwise, remove_public(projectors, mixes), residuals)
        fit_energy = compute_energies(fits).sum(axis=1)
        residual_energy = compute_energies(residuals).sum(axis=1)
        update_energy = compute_energies(updates).sum(axis=1)
        fraction = safe_divide(fit_energy, residual_energy)
        null_fraction = old_update_count / np.concatenate(layout.cell_counts).sum()
        is_significant = fraction > _MIN_FRACTION + _NULL_FRACTION_FACTOR * null_fraction
        is_exact = fraction > _MIN_EXACT_FRACTION
        is_exact &= residual_energy - fit_energy < _QUANTIZATION_ERROR**2 * update_energy
        return trees.select(is_significant, optax.tree.sub(residuals, fits), residuals), is_significant & is_exact


def _decode_bits(bits: Array) -> Array:
    roots = bits.astype(jnp.float32) / _MAX_INT8
    return roots * jnp.abs(roots)
