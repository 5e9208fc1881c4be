"""FedAvg, wrapped in a monitor."""

import json
from pathlib import Path

from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from fashion import task
from frida_jax.integrations.flower import Monitored

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    model = task.make_model()

    def evaluate_model(round_number: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        images, labels = task.read_samples(str(config["test-data"]))
        return MetricRecord({"accuracy": task.compute_accuracy(model, images, labels)})

    strategy = Monitored(FedAvg(fraction_evaluate=0), exclude=bool(config["exclude"]))
    result = strategy.start(
        grid,
        ArrayRecord(model.state_dict()),
        num_rounds=int(config["rounds"]),
        timeout=float(config["timeout"]),
        evaluate_fn=evaluate_model if config["test-data"] else None,
    )
    if config["report"]:
        flagged = [metrics["frida-flagged"] for metrics in result.train_metrics_clientapp.values()]
        summaries = strategy.monitor.verdicts()
        verdicts = {node_id: [summary.verdict, summary.rounds] for node_id, summary in summaries.items()}
        Path(str(config["report"])).write_text(json.dumps({"flagged": flagged, "verdicts": verdicts}))
