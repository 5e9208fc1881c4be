import dataclasses
import os
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from frida_jax import Network
from frida_jax.attacks import ATTACKS
from frida_jax.config.build import build_experiment
from frida_jax.detectors import DETECTORS
from frida_jax.federation import POLICIES
from frida_jax.models import MODELS
from frida_jax.sweep import autotune
from frida_jax.sweep.cache_key import UnsupportedKeyError, make_cache_key
from frida_jax.sweep.program_cache import make_program_key


@dataclasses.dataclass(frozen=True)
class HiddenField:
    value: int = dataclasses.field(repr=False)


def test_values_of_different_types_or_contents_have_different_keys():
    mesh = Mesh(np.array(jax.local_devices()[:1]), ("runs",))
    values = [
        *(None, 1, 1.0, True, "1", np.int32(1), np.float32(1), [1], (1,), {1}, {1: 1}, {"1": 1}, int, "builtins:int"),
        *(HiddenField(1), HiddenField(2), np.dtype("int32"), np.dtype("uint32")),
        *(jax.tree.structure(tree) for tree in (0, None, [0], (0,), {"a": 0}, {"b": 0}, [[0], 0], [0, [0]])),
        jax.ShapeDtypeStruct((2,), jnp.float32),
        jax.ShapeDtypeStruct((3,), jnp.float32),
        jax.ShapeDtypeStruct((2,), jnp.bfloat16),
        jax.ShapeDtypeStruct((2,), jnp.float32, weak_type=True),
        jax.ShapeDtypeStruct((2,), jnp.float32, sharding=NamedSharding(mesh, PartitionSpec())),
        jax.ShapeDtypeStruct((2,), jnp.float32, sharding=NamedSharding(mesh, PartitionSpec("runs"))),
    ]
    assert len({make_cache_key(value) for value in values}) == len(values)


def test_values_without_a_complete_encoding_are_rejected_and_not_cached():
    class Local: ...

    for value in (object(), np.zeros(2_000), lambda: 0, Local):
        with pytest.raises(UnsupportedKeyError):
            make_cache_key([value])
        assert make_program_key(jax.ShapeDtypeStruct((), "f"), variant=value) is None


def test_builtin_components_and_jax_config_have_keys():
    components = [kind() for table in (ATTACKS, DETECTORS, POLICIES) for kind in table.values()]
    keys = [make_cache_key(jax.tree.structure(component)) for component in components]
    for kind in MODELS.values():
        fields = [field for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING]
        keys.append(make_cache_key(Network(kind(**{field.name: 4 for field in fields}), (6,))))
    assert len(set(keys)) == len(keys)
    assert "jax_enable_x64" in make_cache_key(jax.config.values)


def test_autotune_key_includes_convolution_geometry():
    def make_key(**options):
        return make_cache_key(autotune._describe_convolutions(Network(nn.Conv(2, (3,), **options), (8, 1))))

    assert make_key() == make_key()
    assert make_key() != make_key(kernel_dilation=2)  # The operands and the result have the same shapes.


@pytest.mark.process
def test_key_is_equal_across_processes(tiny):
    script = f"""
import jax
from frida_jax.config.build import build_experiment
from frida_jax.sweep.cache_key import make_cache_key
print(make_cache_key([jax.tree.structure(build_experiment({tiny!r}).points[0].federation), set("abcdefgh")]))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "1"}, text=True
    )
    structure = jax.tree.structure(build_experiment(tiny).points[0].federation)
    assert output.strip() == make_cache_key([structure, set("abcdefgh")])
