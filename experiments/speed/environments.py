"""A virtual environment for each peer simulator, under `.peers/`."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parents[2]
_TORCH = "torch==2.16.0"


class Peer(NamedTuple):
    module: str  # In `experiments.speed`.
    pip_arguments: list[str]
    base_python: str = sys.executable  # The newest version that the peer supports.


PEERS = {
    "Flower": Peer("flower", ["flwr[simulation]==1.47.0", _TORCH]),
    # FedJAX needs frida-jax for the Flax modules.
    "FedJAX": Peer("fed_jax", ["fedjax==0.0.17", "--editable", str(_ROOT)]),
    "pfl-research": Peer("pfl_research", ["pfl[pytorch]==0.6.0", _TORCH], base_python="python3.12"),
}


def ensure_environment(peer: Peer) -> str:
    """Create the peer's environment if it is missing, and return the path of its interpreter."""
    directory = _ROOT / ".peers" / peer.module
    python = directory / "bin" / "python"
    marker_path = directory / "installed"
    if not marker_path.exists():
        subprocess.run([peer.base_python, "-m", "venv", directory], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *peer.pip_arguments], check=True)
        marker_path.touch()
    return str(python)
