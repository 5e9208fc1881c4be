"""Runs a federation one round at a time."""

from frida_jax.simulation.round import run_round
from frida_jax.simulation.state import init_state


def collect_rounds(federation, data, partition, round_count, seed=0):
    """Return the states from the initial one, and each round's information."""
    states, infos = [init_state(federation, data, partition, seed)], []
    for _ in range(round_count):
        state, info = run_round(federation, data, partition, states[-1])
        states.append(state)
        infos.append(info)
    return states, infos
