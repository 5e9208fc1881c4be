"""Many attacks in one compiled program, which saves compiling all the detectors again for each."""

import functools
from typing import Any, override

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from experiments.arena import clients
from frida_jax import Attack, Broadcast, option
from frida_jax.attacks import ATTACKS, Colluding, FakeData, Plagiarist, Selfish, SelfReplay, StaleReplay

# `stale_replay` can replay any round of a 40-round run.
BUILT_IN_ATTACKS = {name: attack_type() for name, attack_type in ATTACKS.items() if attack_type.sends} | {
    "stale_replay": StaleReplay(oldest=40),
    "fake_data_fixed": FakeData(fixed=True),
    "colluding_split": Colluding(strategy="split"),
    "colluding_cancelling": Colluding(strategy="cancelling"),
    "colluding_trained": Colluding(strategy="cancelling", steps=4),
    "selfish_no_canaries": Selfish(canaries=False),
}
CHEAP_FORGERIES = {
    "constant": clients.Offset(),
    "positive_noise": clients.Offset(spread=1e-3),
    "sign": clients.Sign(),
    "first_checkpoint": clients.FirstCheckpoint(),
    "own_update": SelfReplay(noise_ratio=0.0),
    "own_file": clients.WeightReplay(),
}
PEER_COPIES = {f"Copy with noise of {ratio:g}×": Plagiarist(ratio) for ratio in (0.0, 0.3, 1.0, 3.0)}
# These train honestly. They are configured as the attack, so that they can differ from the others.
UNUSUAL_CLIENTS = {
    **{f"One with noise of {ratio:g}×": clients.PrivacyNoise(noise_ratio=ratio) for ratio in (3.0, 10.0, 30.0)},
    **{
        f"One at a fifth, noise of {ratio:g}×": clients.PrivacyNoise(scale=0.2, noise_ratio=ratio)
        for ratio in (3.0, 10.0, 30.0, 100.0)
    },
    "One orthogonalizes": clients.Orthogonalized(),
    "One in bfloat16": clients.BFloat16Weights(),
    "One trains the head": clients.HeadOnly(),
}
_ATTACKS_BY_NAME = BUILT_IN_ATTACKS | CHEAP_FORGERIES | PEER_COPIES | UNUSUAL_CLIENTS


class Switch(Attack):
    """Selects one of `names` by a traced index."""

    knows_norms = True
    knows_peer = True
    names: tuple[str, ...] = option((), "the attacks to choose from")
    index: float = option(0.0, "the index of the attack to use")

    @staticmethod
    def make_overrides(name: str, choices: list[str]) -> dict[str, Any]:
        """Return the config overrides that select `name` from `choices`."""
        has_public_data = any(isinstance(_ATTACKS_BY_NAME[choice], Selfish) for choice in choices)
        return ({"attack.data": "cifar100"} if has_public_data else {}) | {
            "attack.name": f"{__name__}:{(SelfishSwitch if has_public_data else Switch).__name__}",
            "attack.names": choices,
            "attack.index": choices.index(name),
        }

    @override
    def init(self, params: PyTree) -> dict[str, PyTree]:
        return {name: _ATTACKS_BY_NAME[name].init(params) for name in self.names}

    @override
    def init_memory(self, broadcast: Broadcast) -> dict[str, PyTree]:
        return {name: _ATTACKS_BY_NAME[name].init_memory(broadcast) for name in self.names}

    @override
    def remember(self, broadcast: Broadcast) -> dict[str, PyTree]:
        return {
            name: _ATTACKS_BY_NAME[name].remember(broadcast.replace(memory=memory))
            for name, memory in broadcast.memory.items()
        }

    @override
    def forge(self, state: dict[str, PyTree], broadcast: Broadcast, key: Array) -> tuple[PyTree, PyTree]:
        def forge_branch(name: str) -> tuple[PyTree, PyTree]:
            branch_broadcast = broadcast.replace(memory=broadcast.memory[name])
            branch_state, update = self._get_attack(name).forge(state[name], branch_broadcast, key)
            return state | {name: branch_state}, update

        return jax.lax.switch(jnp.int32(self.index), [functools.partial(forge_branch, name) for name in self.names])

    def _get_attack(self, name: str) -> Attack:
        return _ATTACKS_BY_NAME[name]


class SelfishSwitch(Switch, Selfish):
    """A `Switch` for which the config loads a public data set."""

    @override
    def _get_attack(self, name: str) -> Attack:
        attack = _ATTACKS_BY_NAME[name]
        return attack.replace(public_samples=self.public_samples) if isinstance(attack, Selfish) else attack
