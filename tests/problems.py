"""Seeded random Gaussian channels and tables, hard in different ways."""

import itertools

import numpy as np
import reference


def _covariance(rng, dims, elongation):
    rotation = np.linalg.qr(rng.normal(size=(dims, dims)))[0]
    return (rotation * elongation ** rng.uniform(-1, 1, dims)) @ rotation.T


def random_mixture(seed, most_rows=32, dims=None):
    """Means and covariances, by default in 1 to 6 dimensions in turn."""
    rng = np.random.default_rng(seed)
    dims, rows = dims or 1 + seed % 6, int(most_rows ** rng.uniform(0.2, 1)) + 1
    layout = rng.choice(["cloud", "curve", "comb", "clusters", "crowd"])
    means = rng.normal(size=(rows, dims))
    if layout == "curve":
        means = np.sin(np.outer(np.linspace(0, 2, rows), rng.normal(size=dims)))
    elif layout == "comb":  # Even spacing resonates with a lattice.
        means = rng.integers(0, 1 + np.ceil(rows ** (1 / dims)), (rows, dims)).astype(float)
    elif layout == "crowd":
        means[1:] *= 0.02
    # Mostly where outcomes half overlap, which is the hardest, and sometimes far to each side.
    means *= 10 ** (rng.uniform(-2, 3) if rng.random() < 0.3 else rng.uniform(-0.3, 1))
    if layout == "clusters":
        means += 10 ** rng.uniform(2, 6) * rng.normal(size=(3, dims))[rng.integers(3, size=rows)]

    noise = rng.choice(["round", "shared", "similar", "unequal"])
    covariances = np.tile(np.eye(dims), (rows, 1, 1))
    if noise in ("similar", "unequal"):
        spread = 1.5 if noise == "similar" else 20
        covariances = np.array([_covariance(rng, dims, spread) for _ in range(rows)])
    if noise != "round":  # Elongated up to 100 to 1.
        stretch = _covariance(rng, dims, 10)
        means, covariances = means @ stretch, stretch @ covariances @ stretch
    unit = 10 ** rng.uniform(-3, 3)
    origin = rng.normal(size=dims) * 10 ** rng.uniform(0, 6)
    return (means + origin) * unit, (covariances + covariances.mT) / 2 * unit**2


def product_channel(dims, gain):
    """Every axis is pushed by +-gain in unit noise. Gives the means and the capacity."""
    gains = np.broadcast_to(gain, dims)
    exact = sum(reference.gaussian_capacity([[-g], [g]], [[1.0]]) for g in gains)
    return gains * np.array(list(itertools.product([-1, 1], repeat=dims))), exact


def random_table(rng, shape, outcomes):
    """Rows with up to this many outcomes, and chances so coarse that sequences often coincide."""
    table = np.zeros(shape)
    for index in np.ndindex(shape[:-1]):
        np.add.at(table[index], rng.integers(shape[-1], size=outcomes), 1 / outcomes)
    return table


def random_world(seed):
    rng = np.random.default_rng(seed)
    states, actions = rng.integers(1, 8), rng.integers(1, 4)
    transitions = random_table(rng, (states, actions, states), rng.integers(1, 4))
    sensor = random_table(rng, (states, 4), rng.integers(1, 3)) if rng.random() < 0.5 else None
    return transitions, sensor


def random_transitions(model, count, reach, seed=0):
    """States drawn evenly from within `reach` of 0, random actions, and where they lead."""
    import jax

    rng = np.random.default_rng(seed)
    states = rng.uniform(-1, 1, (count, len(reach))) * reach
    actions = model.actions[rng.integers(model.num_actions, size=count)]
    return states, actions, np.array(jax.jit(jax.vmap(model.step))(states, actions), float)
