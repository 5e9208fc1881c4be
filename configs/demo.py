"""The demo: one of four clients free-rides on generated radio signals, and seven detectors score it.

It is what `frida-jax run` does with no config, and takes about half a minute on 2 cores. Copy it to start a new config.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seeds = 1
    config.rounds = 40
    config.clients = 4
    config.data = {"name": "signals", "samples_per_client": 1_000, "alpha": None}
    config.model = {"name": "signal_cnn"}
    config.train = {"optimizer": "sgd", "learning_rate": 0.01, "momentum": 0.9, "batch_size": 32, "epochs": 1}
    config.attack = {"name": "lin", "count": 1}
    config.canary = {"size": 100, "epochs": 3}
    config.detectors = ["combined", "loss", "cosine", "consistency", "diversity", "l2", "std"]
    return config
