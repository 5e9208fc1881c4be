"""Writes sites.npz, an example of user data: five sites that each measure 12 values of a machine."""

import numpy as np

STATES = np.array(["healthy", "worn", "loose", "overheated"])
SITES = np.array(["Accra", "Bergen", "Cusco", "Delhi", "Essen"])

generator = np.random.default_rng(0)
states = generator.integers(len(STATES), size=4_000)
sites = generator.choice(len(SITES), size=len(states), p=[0.3, 0.25, 0.2, 0.15, 0.1])
readings = generator.normal(size=(len(STATES), 12))[states]
readings += 0.5 * generator.normal(size=(len(SITES), 12))[sites]
readings += 1.5 * generator.normal(size=readings.shape)

train, test = slice(500, None), slice(500)
np.savez(
    "sites.npz",
    x_train=readings[train],
    y_train=STATES[states[train]],
    client_train=SITES[sites[train]],  # Omit this to partition the samples at random, or by data.alpha.
    x_test=readings[test],
    y_test=STATES[states[test]],
)
