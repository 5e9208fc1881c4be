"""FRIDA's default at a size for CPUs: LeNet-5, 1,000 samples per client, 40 rounds and no weight decay.

Its 9 runs take about 3 minutes on 2 cores. The loss and cosine detectors weaken with skew, and diversity gains.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seeds = 3
    config.rounds = 40
    config.data = {"name": "cifar10", "samples_per_client": 1_000}
    config.model = {"name": "lenet"}
    config.sweep = ConfigDict({"data.alpha": [None, 1.0, 0.1]}, allow_dotted_keys=True)
    return config
