"""Local training: what an honest client computes in a round."""

from frida_jax.client.optimizers import TrainSettings
from frida_jax.client.postprocessing import UploadSettings
from frida_jax.client.trainer import Learner

__all__ = ["Learner", "TrainSettings", "UploadSettings"]
