import itertools

import jax

from frida_jax import Detector, option
from frida_jax.attacks import ATTACKS
from frida_jax.detection.rules import AtLeast, AtMost
from frida_jax.detectors import DETECTORS
from frida_jax.federation import POLICIES


def test_component_classes_have_distinct_tree_structures():
    classes = [*DETECTORS.values(), *ATTACKS.values(), *POLICIES.values()]
    structures = map(
        jax.tree.structure, [*(component_class() for component_class in classes), AtLeast(1.0), AtMost(1.0)]
    )
    assert [pair for pair in itertools.combinations(structures, 2) if pair[0] == pair[1]] == []


def test_jit_cache_distinguishes_component_classes():
    get_zeros = jax.jit(lambda detector: detector.zeros)
    for length in range(120):  # Enough for collisions in the cache's hash table.
        detector_class = type("Custom", (Detector,), {"zeros": (0,) * length})
        assert len(get_zeros.eval_shape(detector_class())) == length


def test_float_options_are_leaves_and_others_are_static():
    class Custom(Detector):
        count: int = option(2, "static")
        scale: float = option(1.5, "traced")

    doubled = jax.tree.map(lambda leaf: 2 * leaf, Custom(rule=AtMost(3.0)).replace(count=5))
    assert doubled == Custom(5, 3.0, rule=AtMost(6.0))
