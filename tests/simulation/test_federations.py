"""Cohorts, groups, local steps, schedules and SCAFFOLD, against plain loops."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from frida_jax import Detector, InputError, TrainSettings, option
from frida_jax.config.build import build_experiment
from frida_jax.simulation.population import ClientFields, Population
from frida_jax.simulation.round import run_round
from frida_jax.simulation.state import init_state
from tests.fixtures import assert_close, flatten_tree
from tests.reference_training import compute_loss_and_gradient
from tests.simulation.rounds import collect_rounds


class Counter(Detector):
    """Counts a client's rounds in every entry of a state of `width` numbers, or of one for each pair of clients."""

    width: int = option(1, "entries for each client")

    def init(self, view, clients):
        return jnp.ones((clients, self.width or clients))

    def measure(self, prepared, update, size):
        return 0.0

    def score(self, state, features, present, key):
        return state + 1, state.max(axis=1) if self.width else state.sum(axis=1)


class Recorder(Detector):
    """Its state is the round's flattened updates."""

    def init(self, view, clients):
        return jnp.zeros((clients, optax.tree.size(view.model.params)))

    def measure(self, prepared, update, size):
        return jax.flatten_util.ravel_pytree(update)[0]

    def score(self, state, features, present, key):
        return features, jnp.zeros(len(present))


def simulate(config, round_count, detectors):
    """Return the point, its partition, the states from the initial one, and each round's information."""
    (point,) = build_experiment(config | {"detectors": []}).points
    federation, partition = point.federation.replace(detectors=detectors), point.make_partition(0)
    return point, partition, *jax.device_get(collect_rounds(federation, point.dataset.train, partition, round_count))


def compute_gradient(point, weights, indices):
    network, samples = point.federation.learner.network, point.dataset.train.take(indices)
    leaves, structure = jax.tree.flatten(network.shapes)
    pieces = np.split(weights.astype("f"), np.cumsum([leaf.size for leaf in leaves])[:-1])
    model = structure.unflatten(piece.reshape(leaf.shape) for piece, leaf in zip(pieces, leaves, strict=True))
    return flatten_tree(compute_loss_and_gradient(network, model, samples.inputs, samples.labels, True)[1])


@pytest.mark.exhaustive
def test_large_states_follow_a_least_recently_used_cache(tiny):
    config = tiny | {"clients": 12, "clients_per_round": 3, "tracked_clients": 6}
    detectors = {"small": Counter(), "large": Counter(width=100), "pairs": Counter(width=0)}
    _, _, states, infos = simulate(config, 40, detectors)
    assert [states[0].detectors[label].scores.shape for label in ("small", "large")] == [(12, 1), (6, 100)]
    totals, counts, pair_counts = collections.Counter(), {}, collections.Counter()
    for before, after, info in zip(states, states[1:], infos, strict=False):
        ids = info.client_ids.tolist()
        last_rounds = dict(zip(before.slots.client_ids.tolist(), before.slots.last_rounds.tolist(), strict=True))
        dropped = set(last_rounds) - set(after.slots.client_ids.tolist())
        retained = set(last_rounds) - dropped - set(ids)
        assert set(ids) <= set(after.slots.client_ids.tolist())
        assert all(last_rounds[old] <= last_rounds[new] for old in dropped for new in retained)
        counts = {client: count for client, count in counts.items() if client not in dropped}
        totals.update(ids)
        counts |= {client: counts.get(client, 0) + 1 for client in ids}
        pair_counts.update((first, second) for first in ids for second in ids)
        assert info.verdicts["small"].score.tolist() == [totals[client] for client in ids]
        assert info.verdicts["large"].score.tolist() == [counts[client] for client in ids]
        assert info.verdicts["pairs"].score.tolist() == [sum(pair_counts[row, column] for column in ids) for row in ids]
    assert counts != dict(totals)


def test_reused_slot_forgets_all_its_pairs():
    def init_fields(client_count):
        return ClientFields(attacks=None, detectors={}, policy=jnp.zeros((client_count, client_count, 50)))

    population = Population(init_fields, client_count=9, slot_count=3)

    @jax.jit
    def count_pairs(carry, client_ids, round_number):
        cohort = population.gather(*carry, client_ids, round_number)
        return population.scatter(*carry, client_ids, round_number, cohort._replace(policy=cohort.policy + 1)), cohort

    carry = population.init()
    for round_number, ids in enumerate([[0, 1], [1, 2], [2, 5], [1, 5]], 1):  # Client 5 takes the slot of client 0.
        carry, cohort = count_pairs(carry, np.array(ids), round_number)
    assert cohort.policy[..., 0].tolist() == [[2, 0], [0, 1]]


def test_state_size_is_bounded_in_the_population(tiny):
    def count_state_bytes(client_count):
        data = tiny["data"] | {"overlap": True, "samples_per_client": 2}
        config = tiny | {"clients": client_count, "clients_per_round": 10, "data": data}
        (point,) = build_experiment(config | {"detectors": ["combined"], "policy": "evict"}).points
        shapes = init_state.eval_shape(point.federation, point.dataset.train, point.make_partition(0), 0)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))

    assert count_state_bytes(100_000) - count_state_bytes(1_000) <= 256 * 99_000


@pytest.mark.parametrize("layers", ["auto", pytest.param("plain", marks=pytest.mark.exhaustive)])
def test_scaffold_with_steps_and_schedule_matches_plain_loop(tiny, layers):
    train = {"scaffold": True, "steps": 3, "batch_size": 16, "momentum": 0.0, "learning_rate": 0.2}
    train |= {"schedule": "cosine", "final_fraction": 0.2}
    # With one sample, every batch has the client's whole gradient.
    data = tiny["data"] | {"samples_per_client": 1}
    config = tiny | {"rounds": 5, "clients": 5, "clients_per_round": 3, "data": data, "train": train}
    point, partition, states, infos = simulate(config | {"attack": "zero", "execution": {"layers": layers}}, 5, {})
    weights = flatten_tree(states[0].model).astype(float)
    server_variate, client_variates = 0 * weights, np.zeros((5, len(weights)))
    for round_index, info in enumerate(infos):
        rate = 0.2 * (0.2 + 0.8 * (1 + np.cos(np.pi * round_index / 4)) / 2)
        step = 0
        for client in info.client_ids[info.client_ids != 4]:
            local = weights
            for _ in range(3):
                gradient = compute_gradient(point, local, partition.clients[client])
                local = local - rate * (gradient + server_variate - client_variates[client])
            client_variates[client] += (weights - local) / (3 * rate) - server_variate
            step += (local - weights) / 3
        weights, server_variate = weights + step, client_variates.mean(axis=0)
    assert any(4 in info.client_ids for info in infos)
    assert_close((flatten_tree(states[-1].model), flatten_tree(states[-1].variates.server)), (weights, server_variate))


@pytest.mark.exhaustive
def test_groups_mix_settings_and_attacks(tiny):
    groups = [
        {"count": 1, "train.learning_rate": 0.05},
        {"count": 1, "train": {"epochs": 2}, "upload.clip": 1e-3, "data.samples_per_client": 8},
        {"count": 1},
        {"count": 1, "attack": {"name": "random", "amplitude": 0.5}},
        {"count": 1, "attack.name": "silent"},
        {"count": 1, "attack.name": "delta", "attack.start": 2},
        {"count": 1, "attack.name": lambda broadcast, key: broadcast.train_honestly(key), "train.learning_rate": 0.2},
    ]
    config = tiny | {
        "clients": 8,
        "groups": groups,
        "attack": "zero",
        "data": tiny["data"] | {"samples_per_client": 16},
    }
    point, partition, states, infos = simulate(config, 2, {"recorder": Recorder()})
    assert partition.sizes.tolist() == [16, 8, 16, 16, 16, 16, 16, 16]
    assert [info.free_rider.nonzero()[0].tolist() for info in infos] == [[3, 4, 6, 7], [3, 4, 5, 6, 7]]
    assert (~infos[1].present).nonzero()[0].tolist() == [4]
    weights, updates = flatten_tree(states[1].model), states[2].detectors["recorder"].scores
    assert_close(updates[0], -0.05 * compute_gradient(point, weights, partition.clients[0]), 1e-3)
    assert np.linalg.norm(updates[1]) == pytest.approx(1e-3, rel=1e-3)
    assert_close(updates[2], -0.01 * compute_gradient(point, weights, partition.clients[2]), 1e-3)
    assert 0.45 < np.abs(updates[3]).max() <= 0.5
    np.testing.assert_array_equal(updates[5], flatten_tree(states[1].last_update))
    assert_close(updates[6], -0.2 * compute_gradient(point, weights, partition.clients[6]), 1e-3)
    assert not updates[7].any()


def test_exponential_schedule_has_worked_values():
    settings = TrainSettings(learning_rate=0.1, schedule="exponential", schedule_rounds=3)
    rates = jax.jit(jax.vmap(lambda number: settings.apply_schedule(number).learning_rate))(np.array([1, 2, 3, 9]))
    np.testing.assert_allclose(rates, [0.1, 0.01, 0.001, 0.001], rtol=1e-5)


def test_resolved_config_repeats_the_point(tiny):
    groups = [{"count": 1, "attack": "fraboni", "attack.probability": 0.5}, {"count": 2, "train.schedule": "cosine"}]
    policy = {"name": "evict", "detector": "l2", "aggregator": "trimmed_mean", "aggregator.fraction": 0.3}
    experiment = build_experiment(tiny | {"groups": groups, "policy": policy, "server": {"optimizer": "yogi"}})
    assert experiment.points[0].federation.policy.aggregator.fraction == 0.3
    assert build_experiment(experiment.config).points[0].record.id == experiment.points[0].record.id
    nested = build_experiment(experiment.config, {"policy.aggregator": {"name": "trimmed_mean", "fraction": 0.4}})
    assert nested.points[0].federation.policy.aggregator.fraction == 0.4
    for overrides in (
        {"policy.aggregator": "median"},
        {"policy": "fedavg"},
        {"sweep.policy.aggregator": ["krum", "trimmed_mean"]},
    ):
        assert build_experiment(build_experiment(experiment.config, overrides).config).points
    changed = build_experiment(experiment.config, {"policy.aggregator.fraction": 0.1})
    assert changed.points[0].record.id != experiment.points[0].record.id


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clients_per_round": 5}, r"clients_per_round must be <= clients \(4\), got 5"),
        ({"clients_per_round": 2, "policy": "rffl"}, "rffl.*clients_per_round must be null"),
        ({"clients_per_round": 2, "detectors": "wef"}, "wef.*clients_per_round must be null"),
        ({"policy": {"name": "evict", "detector": "l2", "aggregator.fraction": 0.1}}, "policy.aggregator.fraction"),
        ({"groups": [{"count": 5}]}, r"sum to <= clients \(4\), got 5"),
        ({"groups": [{"upload.clip": 1}]}, r"groups\[0\]: count must be an integer"),
        ({"groups": [{"count": 1, "upload.clipp": 1}]}, "upload.clip"),
        ({"groups": [{"count": 1, "model.name": "mlp"}]}, "model.name"),
        ({"groups": [{"count": 1, "attack.name": "zero", "attack.amplitude": 1}]}, "attack.amplitude"),
        ({"groups": [{"count": 1, "attack.noise_scale": 1}]}, "attack.name must be set"),
        ({"train.steps": 2, "train.epochs": 2}, "train.epochs must be 1"),
        ({"train.scaffold": True, "train.optimizer": "adamw"}, "train.optimizer must be sgd"),
        ({"train.scaffold": True, "detectors": "diversity"}, "diversity.*train.scaffold must be false"),
        ({"groups": [{"count": 1, "train.epochs": 2}], "detectors": "signature"}, "signature.*groups must not"),
        ({"data.labels_per_client": 5}, "labels_per_client must be <= 4"),
        ({"data.labels_per_client": 2, "data.alpha": 1}, "data.alpha must be null"),
        ({"policy": {"name": "evict", "detector": "l2", "aggregator": "rffl"}}, "policy.aggregator"),
    ],
)
def test_invalid_federation_is_refused(tiny, changes, message):
    with pytest.raises(InputError, match=message):
        (point,) = build_experiment(tiny, changes).points
        arguments = point.federation, point.dataset.train, point.make_partition(0)
        run_round.eval_shape(*arguments, init_state.eval_shape(*arguments, 0))
