"""The apps of examples/flower_secure, in one process, with Flower's own SecAgg+."""

import importlib
import json
import os
from pathlib import Path

import numpy as np
import pytest

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # Flower reads it on import.
pytest.importorskip("flwr")

from flwr.common import bytes_to_ndarray
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage

from tests.integrations.flower_federation import InProcessGrid, make_context, server_app_runtime  # noqa: F401

NODE_IDS = (1, 2, 3, 2**64 - 1)
DROPOUT, FREE_RIDER = NODE_IDS[0], NODE_IDS[-1]


class RecordingGrid(InProcessGrid):
    """Records all that the server receives. `DROPOUT` fails in round 2, after it has received its canaries."""

    def __init__(self, app):
        def call_app(message, context):
            stage = message.content[RECORD_KEY_CONFIGS][Key.STAGE]
            if (context.node_id, message.metadata.group_id, stage) == (DROPOUT, "2", Stage.COLLECT_MASKED_VECTORS):
                context.state.clear()  # As after a restart.
                raise ConnectionError
            return app(message, context)

        super().__init__(dict.fromkeys(NODE_IDS, call_app))
        self.replies = []

    def call_app(self, message):
        self.replies.append(super().call_app(message))
        return self.replies[-1]


@pytest.mark.exhaustive
def test_example_flags_its_free_rider_from_masked_replies(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples/flower_secure")
    client, server = (importlib.import_module(f"secure_fashion.{name}") for name in ("client", "server"))
    generator = np.random.default_rng(0)
    np.savez(tmp_path / "data", images=generator.integers(0, 256, (64, 784)), labels=generator.integers(0, 10, 64))
    grid = RecordingGrid(client.app)
    for node_id, context in grid.contexts.items():
        context.node_config.update({"data": str(tmp_path / "data.npz"), "free-rides": node_id == FREE_RIDER})
    context = make_context(0)
    context.run_config.update({"rounds": 4, "timeout": 1, "test-data": "", "report": str(tmp_path / "report")})
    server.app(grid, context)

    report = json.loads((tmp_path / "report").read_text())
    assert report["verdicts"] == {"1": ["ok", 3], "2": ["ok", 4], "3": ["ok", 4], str(FREE_RIDER): ["free-rider", 4]}
    assert set().union(*report["flagged"]) == {FREE_RIDER}
    contents = [reply.content for reply in grid.replies if reply.has_content()]
    assert not any(record for content in contents for record in content.array_records.values())
    records = [content[RECORD_KEY_CONFIGS] for content in contents]
    masked_replies = [record[Key.MASKED_PARAMETERS] for record in records if Key.MASKED_PARAMETERS in record]
    assert len(masked_replies) == 15
    for tensors in masked_replies:
        # Quantized weights are below 2²², and masked ones are uniform below 2³².
        values = np.concatenate([bytes_to_ndarray(tensor).ravel() for tensor in tensors])
        counts, _ = np.histogram(values, bins=16, range=(0, 2**32))
        np.testing.assert_allclose(counts, len(values) / 16, rtol=0.06)
