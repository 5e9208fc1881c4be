"""FRIDA's default: AlexNet on CIFAR-10, four clients of 4,000 samples, one Lin free-rider, on three splits.

Its 15 runs need a GPU: on 2 cores a run takes 1 to 2.5 hours. The paper gives no learning rate or batch size.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seeds = 5
    config.rounds = 100
    config.clients = 4
    config.data = {"name": "cifar10", "samples_per_client": 4_000}
    config.model = {"name": "alexnet"}
    config.train = {"learning_rate": 0.01, "momentum": 0.9, "weight_decay": 5e-4, "batch_size": 32}
    config.attack = {"name": "lin", "count": 1}
    config.canary = {"size": 100, "epochs": 3}
    config.detectors = ["loss", "cosine", "consistency", "diversity", "l2", "std"]
    config.sweep = ConfigDict({"data.alpha": [None, 1.0, 0.1]}, allow_dotted_keys=True)
    return config
