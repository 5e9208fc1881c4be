"""The wireless task of Sagduyu's free-rider game: `frida-jax game --config=configs/wireless.py --cost=0.15`.

It measures the accuracy with 0 to 20 participants, in about 7 core-minutes. The paper's loss at that cost is 13%.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seeds = 3
    config.rounds = 100
    config.clients = 20
    # The paper's clients train on 80% of their 1,000 samples.
    config.data = {"name": "wireless", "samples_per_client": 800}
    config.model = {"name": "wireless_cnn"}
    config.train = {"optimizer": "adam", "learning_rate": 0.001, "batch_size": 32}
    config.attack = {"name": "silent"}
    config.canary = {"size": 0}
    config.detectors = []
    return config
