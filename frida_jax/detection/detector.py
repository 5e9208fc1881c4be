"""The interface of a detector."""

from collections.abc import Callable
from typing import override

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Int, PyTree

from frida_jax.core.keys import derive_key, make_key
from frida_jax.core.mapping import map_blocks
from frida_jax.detection.pipeline import DetectorPipeline, DetectorState, Verdict, init_detector_states
from frida_jax.detection.rules import ClientMask
from frida_jax.detection.scorer import Scorer
from frida_jax.detection.view import ServerView
from frida_jax.models.protocol import Model


class Detector(Scorer):
    """Scores each client's update, and flags clients by a rule.

    The simplest subclass defines `measure` to return one number, which is then the client's score.
    """

    @jax.jit
    def __call__(
        self,
        updates: PyTree,
        view: ServerView | None = None,
        state: DetectorState | None = None,
        *,
        sizes: Int[Array, " clients"] | None = None,
        present: ClientMask | None = None,
        key: Array | None = None,
    ) -> tuple[DetectorState, Verdict]:
        """Run the detector on one round, outside a simulation.

        Args:
            updates: The clients' updates, stacked on the first axis of every leaf. One that is not finite is absent.
            view: What the server knows. The default has only a model of zeros.
            state: The state that the last call returned, or None in the first round.
            sizes: Each client's declared sample count, which some detectors need.
            present: Which clients sent an update. The default is all.
            key: A random key. The default is derived from `view.round`.

        Returns:
            The state for the next call, and the round's verdict.
        """
        is_finite = jnp.isfinite(jax.vmap(optax.tree.norm)(updates))
        view = view or ServerView(Model(jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), updates)))
        detectors = {self.name: self}
        states = init_detector_states(detectors, view, len(is_finite)) if state is None else {self.name: state}
        if key is None:
            key = derive_key(make_key(0), view.round)
        pipeline = DetectorPipeline(detectors, states, view, key)
        features = map_blocks(pipeline.measure, updates, sizes, block_size=view.get_client_block_size(len(is_finite)))
        states, verdicts = pipeline.evaluate(features, is_finite if present is None else is_finite & present)
        return states[self.name], verdicts[self.name]


class FunctionDetector(Detector):
    """A detector whose score is a function of one client's update.

    Attributes:
        function: Returns the scalar score of an update.
    """

    function: Callable[[PyTree], Array] = struct.field(pytree_node=False)

    @override
    def measure(self, prepared: PyTree, update: PyTree, size: Array | None) -> Array:
        return self.function(update)
