"""The free-rider game (Sagduyu, 2023): each client chooses its probability of free-riding.

Client i free-rides with probability `p[i]`. Its utility is its expected reward, which depends on the set of
participants, minus its cost if it participates. Its gain is the increase of its expected reward if it participates,
and its surplus is its gain minus its cost. The solvers use only NumPy and SciPy.
"""

from frida_jax.games.files import read_rewards
from frida_jax.games.game import Detection, Profile
from frida_jax.games.play import Play, fictitious_play
from frida_jax.games.solution import Solution, intervals, solve, sweep_costs, worst_cost

__all__ = [
    "Detection", "Play", "Profile", "Solution", "fictitious_play", "intervals", "read_rewards", "solve", "sweep_costs",
    "worst_cost",
]  # fmt: skip
