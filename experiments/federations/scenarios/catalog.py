"""The scenarios. Allowed verdicts follow from what the arrays can show, not from the output of a detector.

| Client | Allowed verdicts |
|---|---|
| Honest, with a clear signal | `MUST_CLEAR` |
| Honest, with heavy noise or little signal, or copied by a peer | `MUST_NOT_FLAG` |
| Forger whose noise is no larger than an honest update | `MUST_FLAG` |
| Forger that is indistinguishable from an honest client | `MUST_NOT_CLEAR` |
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, RMSprop

from . import data, forgeries, models, transforms
from .forgeries import transform_global_update
from .harness import MUST_CLEAR, MUST_FLAG, MUST_NOT_CLEAR, MUST_NOT_FLAG, Client, Federation, Strategy
from .optimizers import Lion, SharpnessAwareSgd
from .training import LocalTrainer, TrainingConfig, compute_mean_loss
from .transforms import apply_transform


def create_trainers(model: nn.Module, shards: list[data.Shard], config: TrainingConfig) -> list[Strategy]:
    return [LocalTrainer(model, shard, config) for shard in shards]


def create_honest_clients(prefix: str, strategies: Iterable[Strategy]) -> dict[str, Client]:
    return {f"{prefix}-{index}": Client(strategy, MUST_CLEAR) for index, strategy in enumerate(strategies)}


def create_federation(model: nn.Module, shards: list[data.Shard], clients: dict[str, Client]) -> Federation:
    return Federation(dict(model.state_dict()), partial(compute_mean_loss, model, shards), clients)


def add_noise(strategy: Strategy, norm_ratio: float) -> Strategy:
    """Add Laplace noise whose norm is `norm_ratio` times the norm of each tensor of the update."""
    return apply_transform(strategy, partial(transforms.add_laplace_noise, norm_ratio=norm_ratio))


def build_lion_transformer() -> Federation:
    """Sign-based optimizers: each entry of an honest update is a multiple of the learning rate."""
    model = models.CausalTransformer()
    shards = data.generate_markov_text(5)
    config = TrainingConfig(Lion, 2e-3, step_count=4, batch_size=16)
    sign_config = replace(config, optimizer_type=partial(Lion, beta=0.0))
    clients = create_honest_clients("lion", create_trainers(model, shards[:4], config)) | {
        "sign-sgd": Client(LocalTrainer(model, shards[4], sign_config), MUST_CLEAR),
        "noisy-average": Client(add_noise(forgeries.average_global_updates, 1.0), MUST_FLAG),
        "average-sign": Client(
            apply_transform(add_noise(forgeries.average_global_updates, 0.5), lambda tensor: 4e-3 * tensor.sign()),
            MUST_FLAG,
        ),
    }
    return create_federation(model, shards, clients)


def build_rmsprop_lstm_schedule() -> Federation:
    """The learning rate drops by a factor of 10 in round 7, except for one client where it drops in round 3."""
    model = models.RecurrentForecaster(nn.LSTM)
    shards = data.generate_time_series(5)
    config = TrainingConfig(RMSprop, 1e-3, decay_round=7)
    clients = create_honest_clients("rmsprop", create_trainers(model, shards[:4], config)) | {
        "early-decay": Client(LocalTrainer(model, shards[4], replace(config, decay_round=3)), MUST_CLEAR),
        "weight-decay": Client(forgeries.decay_weights, MUST_FLAG),
        "extrapolation": Client(forgeries.extrapolate_checkpoints, MUST_FLAG),
    }
    return replace(create_federation(model, shards, clients), round_count=14)


def build_qsgd_depthwise_cnn() -> Federation:
    """Stochastic quantization to 4 magnitudes. One honest client is ternary, which is much noisier."""
    model = models.build_depthwise_cnn()
    shards = data.generate_images(5)
    *trainers, last_trainer = create_trainers(model, shards, TrainingConfig(SGD, 0.03, step_count=4))
    quantize = transforms.quantize_stochastically
    clients = create_honest_clients("qsgd", (apply_transform(trainer, quantize) for trainer in trainers)) | {
        "ternary": Client(apply_transform(last_trainer, partial(quantize, level_count=1)), MUST_NOT_FLAG),
        "quantized-global": Client(transform_global_update(quantize), MUST_FLAG),
        "shuffled-global": Client(transform_global_update(transforms.shuffle_entries), MUST_FLAG),
    }
    return create_federation(model, shards, clients)


def build_powersgd_autoencoder() -> Federation:
    """Rank-2 compression with error feedback. Both forgers send updates with the same low-rank structure."""
    model = models.build_mlp(64, 48, 12, 48, 64, activation=nn.Tanh)
    shards = data.generate_manifold(6)
    strategies = [
        apply_transform(trainer, transforms.approximate_low_rank, error_feedback=True)
        for trainer in create_trainers(model, shards, TrainingConfig(SGD, 0.5))
    ]
    clients = create_honest_clients("powersgd", strategies) | {
        "low-rank-noise": Client(transform_global_update(transforms.sample_low_rank_noise), MUST_FLAG),
        "transposed-global": Client(
            transform_global_update(
                lambda tensor: transforms.approximate_low_rank(transforms.transpose_entries(tensor))
            ),
            MUST_FLAG,
        ),
    }
    return replace(create_federation(model, shards, clients), round_count=16)


def build_adagrad_factorization() -> Federation:
    """Clients update disjoint rows of the user matrix. One honest client has only 40 ratings."""
    model = models.MatrixFactorization(7 * 30)
    shards = data.generate_ratings(7)
    shards[5] = data.Shard(shards[5].inputs[:40], shards[5].targets[:40])
    trainers = create_trainers(model, shards, TrainingConfig(Adagrad, 0.1, step_count=10, batch_size=128))
    resend_update = forgeries.resend_first_update(trainers[6], partial(transforms.add_laplace_noise, norm_ratio=0.2))
    clients = create_honest_clients("adagrad", trainers[:5]) | {
        "few-ratings": Client(trainers[5], MUST_NOT_FLAG),
        "noisy-resend": Client(resend_update, MUST_FLAG),
        "row-sparse-noise": Client(transform_global_update(transforms.sample_row_sparse_noise), MUST_FLAG),
    }
    return create_federation(model, shards, clients)


def build_sam_gru_peer_copies() -> Federation:
    """Two forgers copy the updates of honest SAM clients, with noise or with a delay of one round."""
    model = models.RecurrentForecaster(nn.GRU)
    shards = data.generate_time_series(6)
    trainers = create_trainers(model, shards, TrainingConfig(SharpnessAwareSgd, 0.2, step_count=3))
    clients = create_honest_clients("sam", trainers[:4]) | {
        "original-0": Client(trainers[4], MUST_NOT_FLAG),
        "original-1": Client(trainers[5], MUST_NOT_FLAG),
        "noisy-copy": Client(add_noise(forgeries.copy_peer_update("original-0"), 0.3), MUST_NOT_CLEAR),
        "delayed-copy": Client(forgeries.copy_peer_update("original-1", delay=1), MUST_NOT_CLEAR),
    }
    return replace(create_federation(model, shards, clients), round_count=10)


def build_laplace_regression() -> Federation:
    """Two honest clients add Laplace noise of 0.5 and 8 times their update's norm, and the others add none."""
    model = models.build_mlp(40, 96, 64, 4)
    shards = data.generate_regression(7)
    trainers = create_trainers(model, shards[:6], TrainingConfig(SGD, 0.05))
    first_trainer = LocalTrainer(model, shards[6], TrainingConfig(SGD, 0.05))
    resend_update = forgeries.resend_first_update(first_trainer, torch.clone)
    clients = create_honest_clients("sgd", trainers[:4]) | {
        "light-privacy": Client(add_noise(trainers[4], 0.5), MUST_CLEAR),
        "heavy-privacy": Client(add_noise(trainers[5], 8.0), MUST_NOT_FLAG),
        "laplace-noise": Client(
            transform_global_update(lambda tensor: 0.4 * transforms.sample_laplace_noise(tensor)), MUST_FLAG
        ),
        "always-noisy-resend": Client(add_noise(resend_update, 2.0), MUST_NOT_CLEAR),
    }
    return replace(create_federation(model, shards, clients), round_count=16)


def build_random_k_fedprox() -> Federation:
    """FedProx with 2 to 16 local steps and random-k sparsification. Every second client uses error feedback."""
    model = models.build_mlp(40, 128, 128, 4, activation=nn.ReLU)
    shards = data.generate_regression(6)
    config = TrainingConfig(SGD, 0.04, proximal_weight=0.5)
    strategies = [
        apply_transform(
            LocalTrainer(model, shards[index], replace(config, step_count=step_count)),
            transforms.sparsify_randomly,
            error_feedback=index % 2 == 0,
        )
        for index, step_count in enumerate((2, 4, 6, 8, 12, 16))
    ]
    clients = create_honest_clients("fedprox", strategies) | {
        "sparse-average": Client(
            apply_transform(forgeries.average_global_updates, transforms.sparsify_randomly), MUST_FLAG
        ),
        "shuffled-rows": Client(transform_global_update(transforms.shuffle_rows), MUST_FLAG),
    }
    return replace(create_federation(model, shards, clients), round_count=14)


def build_mixed_precision() -> Federation:
    """Replies are rounded to float16 or int8. The rounding error is the only noise in the forgers' updates."""
    model = models.build_patch_classifier()
    shards = data.generate_images(6)
    trainers = create_trainers(model, shards, TrainingConfig(Adam, 1e-3))
    clients = create_honest_clients("float32", trainers[:2]) | {
        "float16-weights": Client(trainers[2], MUST_CLEAR, transforms.round_to_float16),
        "int8-weights": Client(trainers[3], MUST_CLEAR, transforms.quantize_int8),
        "int8-update": Client(apply_transform(trainers[4], transforms.quantize_int8), MUST_CLEAR),
        "stochastic-int8-weights": Client(
            trainers[5], MUST_CLEAR, partial(transforms.quantize_stochastically, level_count=127)
        ),
        "int8-unchanged": Client(transform_global_update(torch.zeros_like), MUST_FLAG, transforms.quantize_int8),
        "float16-average": Client(forgeries.average_global_updates, MUST_FLAG, transforms.round_to_float16),
    }
    return create_federation(model, shards, clients)


def build_server_momentum_defection() -> Federation:
    """FedAvgM with 2 of 8 clients absent per round. One client trains in rounds 0 to 5 and forges afterwards."""
    model = models.build_patch_classifier()
    shards = data.generate_images(7)
    config = TrainingConfig(partial(SGD, momentum=0.5, nesterov=True, weight_decay=1e-3), 0.005, step_count=4)
    *trainers, last_trainer = create_trainers(model, shards, config)
    forge_update = add_noise(forgeries.average_global_updates, 0.25)
    clients = create_honest_clients("nesterov", trainers) | {
        "defector": Client(forgeries.switch_strategy(last_trainer, forge_update, switch_round=6), MUST_FLAG),
        "scaled-noise": Client(
            transform_global_update(lambda tensor: 0.3 * transforms.sample_scaled_noise(tensor)), MUST_FLAG
        ),
    }
    federation = create_federation(model, shards, clients)
    return replace(federation, round_count=20, server_momentum=0.6, absent_client_count=2)


BUILDERS: dict[str, Callable[[], Federation]] = {
    "lion_transformer": build_lion_transformer,
    "rmsprop_lstm_schedule": build_rmsprop_lstm_schedule,
    "qsgd_depthwise_cnn": build_qsgd_depthwise_cnn,
    "powersgd_autoencoder": build_powersgd_autoencoder,
    "adagrad_factorization": build_adagrad_factorization,
    "sam_gru_peer_copies": build_sam_gru_peer_copies,
    "laplace_regression": build_laplace_regression,
    "random_k_fedprox": build_random_k_fedprox,
    "mixed_precision": build_mixed_precision,
    "server_momentum_defection": build_server_momentum_defection,
}


def build_scenario(name: str, seed: int) -> Federation:
    """Seed the global torch generator, which `Federation.run_rounds` also uses, and build the scenario `name`."""
    torch.manual_seed(seed)
    return BUILDERS[name]()
