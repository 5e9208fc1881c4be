"""What a monitor carries from round to round."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from frida_jax.core.errors import error_context
from frida_jax.core.keys import make_key
from frida_jax.data.samples import Samples
from frida_jax.detection.view import ServerView
from frida_jax.monitor.config import MonitorConfig
from frida_jax.monitor.layout import ParameterLayout
from frida_jax.monitor.server_context import ServerContext
from frida_jax.monitor.slots import SlotTable
from frida_jax.monitor.stages import DetectorStates, GlobalTensors
from frida_jax.monitor.tensors import Tensors, align_names, to_tensors
from frida_jax.monitor.validation import GlobalModelSnapshot, check_same_shapes


@dataclasses.dataclass(frozen=True)
class MonitorState:
    """A monitor's state. Each round replaces it as a whole, so an error leaves the monitor unchanged.

    Attributes:
        secret: The 64-bit seed from which every key is derived.
        round_count: The number of scored rounds.
        frozen_indices: The indices of the parameters that no client trains, or None until they are known.
        slots: Each client's row in `detector_states`.
        snapshot: The global model of the last scored round, or None before round 1.
        detector_states: Each detector's state by label, or None before round 1.
        canary_set_count: The number of per-client sets of canaries that were issued in the scored rounds.
        issued_canaries: The index of each set that was issued for the next round, by the client's name. Only this field
            changes between rounds.
    """

    secret: int
    round_count: int = 0
    frozen_indices: Sequence[int] | None = None
    slots: SlotTable = dataclasses.field(default_factory=SlotTable)
    snapshot: GlobalModelSnapshot | None = None
    detector_states: DetectorStates | None = None
    canary_set_count: int = 0
    issued_canaries: dict[str, int] = dataclasses.field(default_factory=dict)

    def make_secret_key(self) -> Array:
        """Return a key with all 64 bits of `secret`, since clients see the canaries that are derived from it."""
        key_data = jax.device_put(np.array(divmod(self.secret, 2**32), np.uint32))
        return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(make_key(0)))

    def make_view(self, server: ServerContext) -> ServerView:
        """Return the view of the next round, without the global model and its last update.

        Args:
            server: The module, samples and canaries.
        """
        return server.make_view(
            round_number=self.round_count + 1,
            key=self.make_secret_key(),
            secret=self.secret,
            frozen_indices=tuple(self.frozen_indices or ()),
            private_set_count=self.canary_set_count,
        )

    def issue_canaries(self, server: ServerContext, name: str) -> Samples:
        """Return a client's own canaries for the next round, and add the client to `issued_canaries`.

        Args:
            server: The module, samples and canaries.
            name: The client's name.
        """
        set_index = self.issued_canaries.setdefault(name, self.canary_set_count + len(self.issued_canaries))
        return server.make_private_canaries(self.round_count + 1, self.make_secret_key(), name, set_index)

    def parse_model(self, model: Any, config: MonitorConfig) -> tuple[Tensors, ParameterLayout]:
        """Return the tensors of the next round's global model, and their layout. Round 1 fixes the names and layout.

        Args:
            model: The weights, in any form that `to_tensors` accepts.
            config: The monitor's arguments.

        Raises:
            InputError: If `model` is invalid, or differs in names or shapes from `snapshot`.
        """
        tensors = to_tensors(model)
        if self.snapshot is None:
            return tensors, ParameterLayout.from_tensors(tensors, config.settings.layout, config.server.network)
        tensors = align_names(tensors, self.snapshot.tensors)
        with error_context("expected the tensor names and shapes of the earlier rounds"):
            check_same_shapes(tensors, self.snapshot.tensors)
        return tensors, self.snapshot.layout

    def get_global_tensors(self, snapshot: GlobalModelSnapshot) -> GlobalTensors:
        """Return the next round's global model with the previous parameters, which in round 1 are the same.

        Args:
            snapshot: The next round's global model.
        """
        return GlobalTensors(
            parameters=snapshot.parameters,
            statistics=snapshot.statistics,
            previous_parameters=(self.snapshot or snapshot).parameters,
        )
