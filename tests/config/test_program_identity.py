import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import frida_jax
from frida_jax import InputError
from frida_jax.config.build import build_experiment
from frida_jax.core.jaxpr_digest import compute_digest
from frida_jax.store.extension import extend_manifest

DETECTOR = """
import json, pathlib
import jax, numpy as np
DIRECTORY = pathlib.Path(__file__).parent
{imports}

def score(update):
    {body}
    return factor * abs(update["Dense_1"]["bias"]).sum()
"""
# The detector's imports, its first statement, and the files that it depends on. VALUE is what changes.
DEPENDENCIES = {
    "transitive import": (
        "import direct",
        "factor = direct.get()",
        {"direct.py": "import indirect\nget = lambda: indirect.K", "indirect.py": "K = VALUE"},
    ),
    "jitted sibling": (
        "from direct import get",
        "factor = get()",
        {"direct.py": "import jax\nget = jax.jit(lambda: VALUE)"},
    ),
    "namespace package": ("import space.inner", "factor = space.inner.K", {"space/inner.py": "K = VALUE"}),
    "import in function": ("", "from direct import factor", {"direct.py": "factor = VALUE"}),
    "json at import": ("factor = json.loads((DIRECTORY / 'k.json').read_text())", "pass", {"k.json": "VALUE"}),
    "array in function": (
        "",
        "factor = jax.numpy.sum(np.loadtxt(DIRECTORY / 'w.txt'))",
        {"w.txt": "1 " * 5_000 + "VALUE" + " 1" * 5_000},
    ),
}


def write_detector(directory, dependency, value):
    imports, body, files = DEPENDENCIES[dependency]
    for name, text in (files | {"detector.py": DETECTOR.format(imports=imports, body=body)}).items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text.replace("VALUE", value))
    return {"name": f"{directory}/detector.py:score", "label": directory.name}


def get_programs(config, **overrides):
    return build_experiment(config, overrides).points[0].record.programs


@pytest.fixture(autouse=True)
def disable_bytecode_cache(monkeypatch):
    """Python's bytecode cache misses an edit that is made within a second and keeps the file size."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.mark.parametrize("dependency", DEPENDENCIES)
def test_digest_changes_with_dependency(tiny, tmp_path, dependency):
    def get_digests(value):
        return get_programs(tiny, detectors=[write_detector(tmp_path, dependency, value)])

    assert get_digests("2.0") == get_digests("2.0") != get_digests("2.5")


@pytest.mark.exhaustive
def test_edited_module_replaces_stored_rows_unless_it_is_trusted(tiny, tmp_path):
    config = tiny | {"detectors": [write_detector(tmp_path, "transitive import", "1.0")]}
    before = frida_jax.run(config, tmp_path / "old")
    write_detector(tmp_path, "transitive import", "2.0")
    evicting = config | {"policy": {"name": "evict", "detector": tmp_path.name}}
    stored_manifest = build_experiment(evicting).make_manifest()
    write_detector(tmp_path, "transitive import", "3.0")
    with pytest.raises(InputError, match=r"part of training.*your code or its input has changed"):
        extend_manifest(stored_manifest, build_experiment(evicting).make_manifest())
    scores = frida_jax.run(config, tmp_path / "old").detections["score"]
    np.testing.assert_allclose(scores, 3 * before.detections["score"], rtol=1e-6)
    write_detector(tmp_path, "transitive import", "4.0")
    assert (
        frida_jax.run(config, tmp_path / "old", execution={"trust_user_code": True}).detections["score"].equals(scores)
    )


def test_model_digest_covers_pretrained_weights_and_custom_gradients(tiny, tmp_path):
    source = """
import flax.linen as nn, jax, numpy as np

@jax.custom_vjp
def identity(x): return x
identity.defvjp(lambda x: (x, None), lambda _, gradient: (SCALE * gradient,))

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return identity(x @ self.param("kernel", lambda key: np.load(__file__ + ".npy")))
"""

    def get_digest(last_weight, scale, **overrides):
        np.save(tmp_path / "net.py.npy", np.append(np.ones(23), last_weight).reshape(6, 4))
        (tmp_path / "net.py").write_text(source.replace("SCALE", scale))
        return get_programs(tiny | {"model": f"{tmp_path}/net.py:Net"}, **overrides)["model"]

    reference = get_digest(1, "1.5")
    assert get_digest(1, "1.5  ", seeds=2, execution={"backend": "gpu"}) == reference
    assert reference not in (get_digest(1.001, "1.5"), get_digest(1, "2.5"))


def test_same_named_modules_load_sequentially_and_conflict_in_one_config(tiny, tmp_path):
    first, second = (
        write_detector(tmp_path / name, "jitted sibling", value) for name, value in [("a", "1"), ("b", "2")]
    )
    digests = [get_programs(tiny, detectors=[entry | {"label": "x"}]) for entry in (first, second, first)]
    assert digests[0] == digests[2] != digests[1]
    with pytest.raises(InputError, match=r"b/detector\.py imports direct and gets .*a/direct\.py, not .*b/direct\.py"):
        build_experiment(tiny, {"detectors": [first, second]})


def test_monitor_refuses_same_named_modules_before_import(tmp_path):
    detectors = [
        write_detector(tmp_path / name, "import in function", value) for name, value in [("a", "1"), ("b", "2")]
    ]
    with pytest.raises(InputError, match="imports direct and gets"):
        frida_jax.Monitor(detectors)


@pytest.mark.exhaustive
def test_stored_run_is_recomputed_and_compared_after_upgrade(tiny, tmp_path, caplog):
    def run_after_upgrade(value, **overrides):
        manifest = json.loads(manifest_path.read_text())
        manifest["points"][0] |= {"programs": {f"detectors.{tmp_path.name}": "other"}, "traced_with": "jax 0.1"}
        manifest_path.write_text(json.dumps(manifest))
        write_detector(tmp_path, "json at import", value)
        return frida_jax.run(config, directory, rounds=4, **overrides)

    config = tiny | {"detectors": [write_detector(tmp_path, "json at import", "1.0")]}
    config["policy"] = {"name": "evict", "detector": tmp_path.name}  # A passive detector would count as edited.
    directory = tmp_path / "out"
    manifest_path = directory / "manifest.json"
    frida_jax.run(config, directory)
    assert len(run_after_upgrade("1.0").rounds) == 4 and "Recomputing 1 stored runs" in caplog.text
    with pytest.raises(InputError, match=r"differs from round 1 on.*jax 0\.1"):
        run_after_upgrade("1.01")
    next(directory.glob("rounds/000001-*")).unlink()
    with pytest.raises(InputError, match=r"cannot compare your code.*round 1"):
        run_after_upgrade("1.01")
    trusted = run_after_upgrade("1.01", execution={"trust_user_code": True})
    assert trusted.missing.empty and not trusted.config["execution"]["trust_user_code"]


@pytest.mark.exhaustive
def test_code_with_callback_is_compared_by_results(tiny):
    factors = [1.0]

    def score(update):
        total = update["Dense_1"]["kernel"][0, 0]
        return jax.pure_callback(lambda x: np.float32(factors[0] * x), total, total, vmap_method="sequential")

    results = frida_jax.run(tiny, detectors=[score])
    assert frida_jax.run(tiny, results.folder, detectors=[score]).missing.empty
    factors[0] = 2.0
    edited = frida_jax.run(tiny, results.folder, detectors=[score])
    np.testing.assert_allclose(edited.detections["score"], 2 * results.detections["score"])
    assert [revision.number for revision in edited.manifest.points[0].former_revisions] == [1]


def test_digest_distinguishes_argument_order_parameters_and_nested_constants():
    table = np.arange(3.0, dtype="f")
    functions = [
        lambda x, y: x - y,
        lambda x, y: y - x,
        lambda x, y: jnp.cumsum(x),
        lambda x, y: jax.lax.cumsum(x, reverse=True),
        lambda x, y: x + 1,
        lambda x, y: x + np.nextafter(np.float32(1), 2),
        lambda x, y: jax.jit(lambda x: x * table)(x),
        lambda x, y: jax.jit(lambda x: x * table[::-1])(x),
        lambda x, y: jax.lax.cond(x[0] > 0, lambda: x, lambda: y * table),
        lambda x, y: jax.lax.cond(x[0] > 0, lambda: x, lambda: y * -table),
    ]
    digests = [compute_digest(jax.make_jaxpr(function)(table, table)) for function in functions]
    assert len(set(digests)) == len(functions)
    assert compute_digest(jax.make_jaxpr(lambda first, second: first - second)(table, table)) == digests[0]
