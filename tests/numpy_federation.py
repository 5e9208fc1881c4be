"""A small federation in plain NumPy, which shares no code with the simulator."""

import functools

import numpy as np
import safetensors.numpy

HONEST = ["alice", "bob", "carol"]
FREE_RIDERS = ["lin"]
SHAPES = {"conv/kernel": (3, 3, 4, 32), "conv/bias": (32,), "head/kernel": (32, 10)}
LEARNING_RATE = 0.1


def make_samples(sample_count, seed):
    generator = np.random.default_rng(seed)
    labels = generator.integers(0, 10, sample_count)
    class_means = np.random.default_rng(99).normal(size=(10, 3, 3, 4))
    return (class_means[labels] + generator.normal(size=(sample_count, 3, 3, 4))).astype(np.float32), labels


def train_weights(model, inputs, labels, step_count=3):
    """Run gradient descent on a convolution with one output position, a ReLU and a dense layer."""
    kernel, bias, head = (np.array(model[name], np.float32) for name in SHAPES)
    kernel = kernel.reshape(36, 32)
    inputs = inputs.reshape(-1, 36)
    targets = np.eye(10, dtype=np.float32)[labels]
    for _ in range(step_count):
        hidden = np.maximum(inputs @ kernel + bias, 0)
        odds = np.exp(hidden @ head)
        logit_gradients = (odds / odds.sum(axis=1, keepdims=True) - targets) / len(labels)
        hidden_gradients = logit_gradients @ head.T * (hidden > 0)
        kernel = kernel - LEARNING_RATE * inputs.T @ hidden_gradients
        bias = bias - LEARNING_RATE * hidden_gradients.sum(0)
        head = head - LEARNING_RATE * hidden.T @ logit_gradients
    return {"conv/kernel": kernel.reshape(SHAPES["conv/kernel"]), "conv/bias": bias, "head/kernel": head}


def add_noise(model, std, generator):
    return {
        name: (tensor + std * generator.normal(size=tensor.shape)).astype(np.float32) for name, tensor in model.items()
    }


@functools.cache
def simulate_rounds(round_count=4):
    """Return each round's global model and returned weights. `lin` replays the last global update with noise."""
    generator = np.random.default_rng(0)
    model = previous_model = add_noise({name: np.zeros(shape) for name, shape in SHAPES.items()}, 0.1, generator)
    history = []
    for _ in range(round_count):
        returned = {name: train_weights(model, *make_samples(16, seed)) for seed, name in enumerate(HONEST)}
        returned["lin"] = add_noise({name: 2 * model[name] - previous_model[name] for name in model}, 1e-3, generator)
        history.append((model, returned))
        previous_model = model
        model = {name: np.mean([weights[name] for weights in returned.values()], 0) for name in model}
    return history


def save_rounds(directory, history, suffix=".npz", first_round=1):
    for round_number, (model, returned) in enumerate(history, first_round):
        round_directory = directory / f"round-{round_number}"
        round_directory.mkdir(parents=True)
        for name, weights in {"global": model, **returned}.items():
            path = round_directory / (name + suffix)
            if suffix == ".npz":
                np.savez(path, **weights)
            else:
                safetensors.numpy.save_file(weights, path)
    return directory
