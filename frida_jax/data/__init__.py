"""Data sets, and their partition among the clients and the server."""

from frida_jax.data.dataset import Dataset
from frida_jax.data.samples import Samples
from frida_jax.data.sources import load_dataset

__all__ = ["Dataset", "Samples", "load_dataset"]
