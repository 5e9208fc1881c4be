"""Verdicts of the default monitor on federations in plain NumPy."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from frida_jax import Monitor

FEATURE_COUNT = 40
HIDDEN_SIZE = 32
CLASS_COUNT = 6
COMPRESSIONS = {
    "none": lambda update, generator: update,
    "top_k": lambda update, generator: update * (np.abs(update) >= np.quantile(np.abs(update), 0.9)),
    "random_k": lambda update, generator: update * (generator.random(update.shape) < 0.2),
    "sign": lambda update, generator: np.sign(update) * np.abs(update).mean(),
    "stochastic": lambda update, generator: (
        np.sign(update)
        * np.abs(update).max()
        * (generator.random(update.shape) * np.abs(update).max() < np.abs(update))
    ),
}


def make_shards(generator, sizes, alpha, offset=0.0):
    means = generator.normal(size=(CLASS_COUNT, FEATURE_COUNT))
    mixing = generator.normal(size=(FEATURE_COUNT, FEATURE_COUNT))
    mixing *= np.arange(1, FEATURE_COUNT + 1)[:, None] ** -0.5 / 2
    offsets = offset * generator.random(FEATURE_COUNT)
    shards = []
    for size in sizes:
        labels = generator.choice(CLASS_COUNT, size, p=generator.dirichlet([alpha] * CLASS_COUNT))
        shards.append(((means[labels] + generator.normal(size=(size, FEATURE_COUNT))) @ mixing + offsets, labels))
    return shards


def make_model(generator):
    shapes = [(FEATURE_COUNT, HIDDEN_SIZE), (HIDDEN_SIZE, CLASS_COUNT)]
    return [generator.normal(size=shape) / shape[0] ** 0.5 for shape in shapes]


def compute_update(model, shard, generator, learning_rate=0.05, step_count=4, batch_size=16):
    kernel, head = model
    for _ in range(step_count):
        batch = generator.permutation(len(shard[1]))[:batch_size]
        inputs, labels = shard[0][batch], shard[1][batch]
        hidden = np.maximum(inputs @ kernel, 0)
        odds = np.exp(hidden @ head - (hidden @ head).max(axis=1, keepdims=True))
        errors = (odds / odds.sum(axis=1, keepdims=True) - np.eye(CLASS_COUNT)[labels]) * learning_rate / len(labels)
        kernel, head = kernel - inputs.T @ (errors @ head.T * (hidden > 0)), head - hidden.T @ errors
    return [kernel - model[0], head - model[1]]


def compute_rms(update):
    return np.sqrt(sum(np.sum(leaf**2) for leaf in update) / sum(leaf.size for leaf in update))


def add_noise(update, std, draw_noise):
    return [leaf + std * draw_noise(size=leaf.shape) for leaf in update]


def observe_round(monitor, model, updates):
    """Return the findings and the next global model."""
    model = [leaf.astype(np.float32) for leaf in model]
    replies = {
        name: [(old + new).astype(np.float32) for old, new in zip(model, update, strict=True)]
        for name, update in updates.items()
    }
    return monitor.observe(model, replies), [np.mean(leaves, axis=0) for leaves in zip(*replies.values(), strict=True)]


@functools.cache
def run_random_honest_federation(seed, round_count=15):
    generator = np.random.default_rng(seed)
    monitor = Monitor(secret=seed)
    client_count = generator.integers(2, 10)
    offset = generator.choice([0, 0, 200])
    shards = make_shards(generator, generator.integers(16, 300, client_count), 10 ** generator.uniform(-1, 2), offset)
    training = {
        "learning_rate": 10 ** generator.uniform(-3, -1) / (1 + offset) ** 1.7,
        "step_count": generator.integers(1, 6),
        "batch_size": generator.choice([8, 32, 300]),
    }
    noise_ratios = 10 ** generator.uniform(-1, 2, client_count) * (generator.random(client_count) < generator.random())
    is_scaled = (noise_ratios > 0) & (generator.random(client_count) < 0.5)
    compressions = [
        COMPRESSIONS[name] for name in generator.choice(list(COMPRESSIONS), client_count, p=[0.6, 0.1, 0.1, 0.1, 0.1])
    ]
    draw_noise = generator.laplace if seed % 2 else generator.normal
    participation = generator.choice([0.5, 1, 1])
    model = make_model(generator)
    for _ in range(round_count):
        present = np.flatnonzero(generator.random(client_count) < participation).tolist() or [0]
        updates = {index: compute_update(model, shards[index], generator, **training) for index in present}
        typical_rms = np.median(list(map(compute_rms, updates.values())))
        for index, update in updates.items():
            if noise_ratios[index]:  # At least a fifth of the peers' update, under noise of any size.
                rms = 0.2 * typical_rms if is_scaled[index] else max(compute_rms(update), 0.2 * typical_rms)
                scale = rms / max(compute_rms(update), 1e-30)
                updates[index] = add_noise(
                    [scale * leaf for leaf in update], min(noise_ratios[index] * rms, 0.05), draw_noise
                )
            else:
                updates[index] = [compressions[index](leaf, generator) for leaf in update]
        _, model = observe_round(monitor, model, updates)
    return monitor.verdicts()


@pytest.mark.parametrize(
    "seeds",
    [
        range(4),
        pytest.param(range(20), marks=pytest.mark.exhaustive),
        pytest.param(range(20, 40), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_random_honest_federations_have_no_free_rider_verdict(seeds):
    summaries = [summary for seed in seeds for summary in run_random_honest_federation(seed).values()]
    assert not [summary for summary in summaries if summary.verdict == "free-rider"]
    counts = {status: sum(summary.count(status) for summary in summaries) for status in ("ok", "flagged", "no verdict")}
    assert counts["flagged"] < 0.01 * sum(counts.values())
    if len(seeds) >= 20:  # Over fewer seeds, one federation with heavy noise can dominate the counts.
        assert counts["ok"] > counts["no verdict"]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_rounding_of_widened_16_bit_weights_is_not_part_of_update(dtype):
    model = [leaf.astype(np.float32) for leaf in make_model(np.random.default_rng(0))]
    finding = Monitor().observe(model, {"widened": [leaf.astype(dtype).astype(np.float32) for leaf in model]})[
        "widened"
    ]
    assert "it is zero" in finding.reason


def test_exact_copy_of_partly_16_bit_model_is_unchanged():
    model = [leaf.astype(jnp.bfloat16).astype(np.float32) for leaf in make_model(np.random.default_rng(0))]
    model[0][0, 1] *= 1.0001
    assert "it is zero" in Monitor().observe(model, {"copy": model})["copy"].reason


def test_full_batch_sign_updates_are_not_flagged():
    generator = np.random.default_rng(0)
    monitor = Monitor(secret=0)
    shards = make_shards(generator, [200] * 6, 1.0)
    model = make_model(generator)
    for _ in range(30):
        updates = {index: compute_update(model, shard, generator, 1e-3) for index, shard in enumerate(shards)}
        full_batch = compute_update(model, shards[0], generator, 1e-3, batch_size=200)
        updates[0] = [np.sign(leaf) * compute_rms(updates[1]) for leaf in full_batch]
        findings, model = observe_round(monitor, model, updates)
        assert not findings.flagged


@pytest.mark.exhaustive
def test_low_rank_gradients_of_tiny_shards_are_not_flagged():
    generator = np.random.default_rng(0)
    monitor = Monitor(secret=0)
    shards = [(generator.normal(size=(size, 300)), generator.integers(2, size=(size, 1))) for size in (1, 3, 200, 200)]
    model = [np.zeros((300, 1))]
    for _ in range(8):
        gradients = [
            inputs.T @ (1 / (1 + np.exp(-inputs @ model[0])) - labels) / len(labels) for inputs, labels in shards
        ]
        findings, model = observe_round(monitor, model, dict(enumerate([-0.05 * gradient] for gradient in gradients)))
        assert not findings.flagged


@functools.cache
def run_federation_with_forgeries():
    generator = np.random.default_rng(0)
    monitor = Monitor(secret=0)
    shards = make_shards(generator, [200] * 9, 1.0)
    model = make_model(generator)
    first_model = model
    replayed_update = compute_update(model, shards[7], generator)
    replayed_file_update = compute_update(model, shards[8], generator)
    previous_updates = None
    for _ in range(10):
        updates = {f"honest {index}": compute_update(model, shard, generator) for index, shard in enumerate(shards[:7])}
        rms = compute_rms(updates["honest 0"])
        zeros = [0 * leaf for leaf in model]
        delayed_update = (previous_updates or updates)["honest 2"]
        previous_updates = dict(updates)
        updates |= {
            "constant": [leaf + 1e-4 for leaf in zeros],
            "noise": add_noise(zeros, 0.3 * rms, generator.normal),
            "unchanged": zeros,
            "replayed update": replayed_update,
            "replayed file": [
                first + change - current
                for first, change, current in zip(first_model, replayed_file_update, model, strict=True)
            ],
            "checkpoint": [first - current for first, current in zip(first_model, model, strict=True)],
            "copy": updates["honest 0"],
            "noisy copy": add_noise(updates["honest 1"], rms, generator.normal),
            "delayed copy": delayed_update,
        }
        _, model = observe_round(monitor, model, updates)
    return monitor.verdicts()


@pytest.mark.parametrize(
    ("name", "verdict", "reason"),
    [
        ("unchanged", "free-rider", "it is zero"),
        ("constant", "free-rider", "constants"),
        ("checkpoint", "free-rider", "global models"),
        ("replayed update", "free-rider", "its own earlier"),
        ("replayed file", "free-rider", "its own earlier"),
        ("noise", "free-rider", "% of its peers'"),
        ("copy", "no verdict", "'honest 0'"),
        ("honest 0", "no verdict", "'copy'"),
        ("noisy copy", "no verdict", "'honest 1'"),
        ("delayed copy", "no verdict", "'honest 2'"),
        ("honest 2", "ok", ""),
        ("honest 3", "ok", ""),
    ],
)
def test_forgery_has_expected_verdict_and_reason(name, verdict, reason):
    summary = run_federation_with_forgeries()[name]
    assert summary.verdict == verdict and reason in summary.reason
