import functools

import jax
import numpy as np
import pytest
from flax import nnx

import frida_jax
from frida_jax import InputError, Model, Network
from frida_jax.config.build import build_experiment
from frida_jax.detectors import DETECTORS, CalibratedDetector
from frida_jax.models.layers import list_multiplications
from frida_jax.models.protocol import TrainingContext
from tests.architectures import make_random_model
from tests.fixtures import CLASSES, Normalized, assert_close, make_blobs
from tests.nnx_models import NnxCNN, NnxMLP

SHAPE = (6, 6, 2)
INPUTS = np.random.default_rng(0).standard_normal((5, *SHAPE), np.float32)
SAMPLE_MASK = np.arange(5) < 3
KEY = jax.random.key(0)


class WithoutRngs(nnx.Module):
    def __init__(self, num_classes):
        pass


class Scanned(nnx.Module):
    """Stacked blocks with BatchNorm and dropout, a recurrent layer, and attention."""

    def __init__(self, num_classes, rngs):
        @nnx.split_rngs(splits=2)
        @nnx.vmap
        def make_blocks(rngs):
            return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

        self.blocks = make_blocks(rngs)
        self.attention = nnx.MultiHeadAttention(1, 2, decode=False, rngs=rngs)
        self.recurrent = nnx.RNN(nnx.SimpleCell(2, 3, rngs=rngs), rngs=rngs)
        self.head = nnx.Linear(3, num_classes, rngs=rngs)

    def __call__(self, x):
        x = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)
        return self.head(self.recurrent(self.attention(x))[:, -1])


def make_network(**options):
    return Network(functools.partial(NnxCNN, CLASSES, SHAPE, **options), SHAPE)


def rename_to_linen(tree):
    linen_names = {"conv": "Conv_0", "norm": "BatchNorm_0", "head": "Dense_0"}
    return {linen_names[name]: subtree for name, subtree in tree.items()}


@pytest.mark.parametrize("training", [None, TrainingContext(KEY, SAMPLE_MASK)], ids=["evaluation", "padded training"])
def test_fast_layers_match_the_plain_linen_equivalent(training):
    network = make_network(dropout_rate=0.0)
    model = make_random_model(network)
    linen_model = Model(
        rename_to_linen(model.params), {"batch_stats": rename_to_linen(model.statistics["batch_stats"])}
    )

    logits, statistics = jax.jit(network.apply)(model, INPUTS, training)

    expected = jax.jit(Network(Normalized(), SHAPE, form="plain").apply)(linen_model, INPUTS, training)
    assert_close((logits, {"batch_stats": rename_to_linen(statistics["batch_stats"])}), expected)
    assert [layer.kind for layer in network.list_layers()] == ["convolution", "bias", "dense", "bias"]
    assert "conv_general_dilated" not in str(jax.make_jaxpr(network.apply)(model, INPUTS, training))


def test_dropout_follows_the_key():
    network = make_network(dropout_rate=0.5)
    apply = jax.jit(functools.partial(network.apply, make_random_model(network), INPUTS))
    first, repeated, second = (apply(TrainingContext(jax.random.key(seed), SAMPLE_MASK))[0] for seed in (0, 0, 1))
    assert np.array_equal(first, repeated) and not np.allclose(first, second)


def test_linear_layers_compute_in_bfloat16():
    layers = make_network().list_layers(training=True, compute_dtype="bfloat16")
    assert [layer.dtype.name for layer in layers if layer.kind != "bias"] == ["bfloat16", "bfloat16"]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.exhaustive)])
def test_transformed_and_recurrent_layers_trace(dtype):
    network = Network(functools.partial(Scanned, CLASSES), (7, 2))
    arguments = network.shapes, np.zeros((5, 7, 2), np.float32), TrainingContext(KEY, SAMPLE_MASK, dtype)
    trace, (logits, statistics) = jax.make_jaxpr(network.apply, return_shape=True)(*arguments)
    assert logits.shape == (5, CLASSES) and jax.tree.structure(statistics) == jax.tree.structure(
        arguments[0].statistics
    )
    assert list(list_multiplications(trace.jaxpr))


@pytest.mark.exhaustive
def test_run_trains_a_model_that_loads_into_the_module(tiny):
    results = frida_jax.run(tiny | {"model": {"name": NnxMLP, "width": 5}})

    module = NnxMLP(CLASSES, (6,), rngs=nnx.Rngs(0), width=5)
    nnx.update(module, nnx.restore_int_paths(results.load_model(0)["params"]))
    module.eval()
    blobs = make_blobs()
    log_probabilities = np.asarray(jax.nn.log_softmax(module(blobs["x_test"])))
    assert results.rounds["loss"].is_monotonic_decreasing
    assert results.rounds["loss"].iloc[-1] == pytest.approx(
        -log_probabilities[range(200), blobs["y_test"]].mean(), 1e-4
    )
    assert results.config["model"] == {"name": "tests.nnx_models:NnxMLP", "width": 5}


@pytest.mark.exhaustive
def test_every_detector_traces(tmp_path):
    inputs, labels = np.resize(INPUTS, (600, *SHAPE)), np.arange(600) % CLASSES
    np.savez(tmp_path / "data.npz", x_train=inputs, y_train=labels, x_test=inputs[:8], y_test=labels[:8])
    frida_jax.lower(
        data={"name": tmp_path / "data.npz", "samples_per_client": 40},
        model=NnxCNN,
        canary={"size": 8, "kind": "noise"},
        detectors=[name for name, detector in DETECTORS.items() if not issubclass(detector, CalibratedDetector)],
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"name": NnxMLP, "width": "wide"}, 'model.width must be an integer, got "wide"'),
        ({"name": WithoutRngs}, r"must take rngs, got the parameters \(num_classes\)"),
        ({"name": WithoutRngs(CLASSES)}, "must be a class"),
    ],
)
def test_invalid_model_is_rejected(model, message, tiny):
    with pytest.raises(InputError, match=message):
        build_experiment(tiny | {"model": model})


@pytest.mark.parametrize("is_instance", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_monitor_evaluates_the_module(is_instance):
    module = NnxMLP(CLASSES, (6,), rngs=nnx.Rngs(0))
    blobs = make_blobs(40)
    samples = blobs["x_train"], blobs["y_train"]

    class FirstLogit(frida_jax.Detector):
        needs = ("learner", "samples")

        def measure(self, view, update, size):
            return view.learner.logits(view.model, view.samples)[0, 0]

    monitor = frida_jax.Monitor([FirstLogit], module=module if is_instance else NnxMLP, samples=samples)
    weights = nnx.to_pure_dict(nnx.state(module, nnx.Not(nnx.RngState)))
    findings = monitor.observe(weights, dict.fromkeys("abc", weights))

    module.eval()
    assert findings["a"].score == pytest.approx(float(module(samples[0][:1])[0, 0]), 1e-4)
