"""A node trains on its local samples, unless it was started with `free-rides=true`."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from fashion import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    global_arrays = message.content["arrays"]
    model = task.make_model()
    model.load_state_dict(global_arrays.to_torch_state_dict())
    images, labels = task.read_samples(str(context.node_config["data"]))
    if context.node_config.get("free-rides"):
        forge_update(model, context.state.get("previous", global_arrays).to_torch_state_dict())
        context.state["previous"] = global_arrays
    else:
        task.train_epoch(model, images, labels)
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(labels)})}
    return Message(RecordDict(content), reply_to=message)


@torch.no_grad()
def forge_update(model: nn.Module, previous_weights: dict[str, torch.Tensor]) -> None:
    """Add the last global update and Gaussian noise to `model` (Lin et al., 2019)."""
    for name, parameter in model.named_parameters():
        parameter += parameter - previous_weights[name] + 1e-3 * torch.randn_like(parameter)
