import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from frida_jax.core.client_state import DROPPED, ClientAxes

CLIENT_COUNT = 5
COHORT_SIZE = 3
SHARED_ENTRY_COUNT = 2
COHORTS = st.lists(st.integers(0, CLIENT_COUNT - 1), min_size=COHORT_SIZE, max_size=COHORT_SIZE, unique=True)
SEEDS = st.integers(0, 10**6)


def make_state(client_count, seed=0):
    shapes = {
        "first_axis": (client_count, 2),
        "second_axis": (CLIENT_COUNT, client_count, 2),  # Axis 0 is shared, though it has a client axis's size.
        "two_axes": (client_count, 2, client_count),
        "trailing_shared": (client_count + SHARED_ENTRY_COUNT,),
        "shared_vector": (CLIENT_COUNT,),
        "shared_scalar": (),
    }
    rng = np.random.default_rng(seed)
    return {name: rng.random(shape, np.float32) for name, shape in shapes.items()}


AXES = ClientAxes.from_initializer(make_state, CLIENT_COUNT)
gather = jax.jit(AXES.gather)
scatter = jax.jit(AXES.scatter)


@given(COHORTS, SEEDS)
def test_gather_matches_numpy_indexing(client_ids, seed):
    state = make_state(CLIENT_COUNT, seed)
    expected = state | {
        "first_axis": state["first_axis"][client_ids],
        "second_axis": state["second_axis"][:, client_ids],
        "two_axes": state["two_axes"][client_ids][:, :, client_ids],
        "trailing_shared": np.append(state["trailing_shared"][client_ids], state["trailing_shared"][CLIENT_COUNT:]),
    }
    np.testing.assert_equal(jax.device_get(gather(state, np.array(client_ids))), expected, strict=True)


@given(COHORTS, st.lists(st.booleans(), min_size=COHORT_SIZE, max_size=COHORT_SIZE), SEEDS)
def test_scatter_matches_numpy_assignment_and_skips_dropped_ids(client_ids, is_dropped, seed):
    state = make_state(CLIENT_COUNT, seed)
    cohort_state = make_state(COHORT_SIZE, seed + 1)
    expected = {name: leaf.copy() for name, leaf in state.items()}
    written = [(index, client_id) for index, client_id in enumerate(client_ids) if not is_dropped[index]]
    for index, client_id in written:
        expected["first_axis"][client_id] = cohort_state["first_axis"][index]
        expected["second_axis"][:, client_id] = cohort_state["second_axis"][:, index]
        expected["trailing_shared"][client_id] = cohort_state["trailing_shared"][index]
        for other_index, other_id in written:
            expected["two_axes"][client_id, :, other_id] = cohort_state["two_axes"][index, :, other_index]
    expected["trailing_shared"][CLIENT_COUNT:] = cohort_state["trailing_shared"][COHORT_SIZE:]
    expected["shared_vector"] = cohort_state["shared_vector"]
    expected["shared_scalar"] = cohort_state["shared_scalar"]
    actual = scatter(state, np.where(is_dropped, DROPPED, client_ids), cohort_state)
    np.testing.assert_equal(jax.device_get(actual), expected, strict=True)
