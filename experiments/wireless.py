"""Trains the wireless task, and compares the game's losses with Sagduyu's: `python -m experiments.wireless`."""

import argparse
from pathlib import Path

import frida_jax
from frida_jax import games

# Client count, cost, and loss in percent. A cost of None means the cost with the largest loss.
_PUBLISHED_RESULTS = ((2, None, 17.87), (3, None, 25.41), (20, 0.15, 13.32), (20, 0.25, 22.47))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="results/wireless", help="the output directory; a second run resumes it")
    arguments = parser.parse_args()
    frida_jax.configure()
    rewards_by_seed = frida_jax.measure_rewards(Path(__file__).parents[1] / "configs" / "wireless.py", arguments.out)
    print("Accuracy by participants:", *(f"{accuracy:.3f}" for accuracy in rewards_by_seed.mean(axis=0)))
    print("| Clients | Cost | Loss | 95% interval | The paper's |\n|--:|--:|--:|--:|--:|")
    for client_count, published_cost, published_loss in _PUBLISHED_RESULTS:
        # Silent clients change nothing, so the first rewards are those of a smaller federation.
        rewards = rewards_by_seed[:, : client_count + 1]
        mean_rewards = rewards.mean(axis=0)
        cost = published_cost or games.worst_cost(mean_rewards)
        loss = games.solve(mean_rewards, cost).loss
        low, high = games.intervals(rewards, cost)["loss"]
        print(f"| {client_count} | {cost:.2f} | {loss:.2%} | {low:.1%} to {high:.1%} | {published_loss}% |")


if __name__ == "__main__":
    main()
