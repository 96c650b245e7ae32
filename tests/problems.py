"""Seeded random Gaussian channels and tables, hard in different ways."""

import functools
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


def _table_step(key, state, action, sums):
    import jax

    return (jax.random.uniform(key) >= sums[state, action, :-1]).sum()


@functools.cache
def _table_world():
    import jempower as jem

    return jem.Environment(_table_step, 3)


def table_as_environment(seed):
    """A random world of 12 states, a horizon, and the exact empowerment of state 0."""
    rng = np.random.default_rng(seed)
    table = rng.dirichlet(np.full(12, 10 ** rng.uniform(-1.5, 0.5)), (12, 3))
    # Often the actions hardly matter, or are nearly tied, where sampling is the most biased.
    share = rng.choice([0, 0, 0.5, 0.9, 0.99])
    table = (1 - share) * table + share * table[:, :1]
    horizon = 1 + seed % 3
    exact = reference.capacity(reference.sequence_channel(table, 0, horizon), 1e-7)[0]
    return _table_world().replace(params=table.cumsum(2)), horizon, exact


def _line_mean(x, u, p, xp=np):
    return p[0] * x + p[1] * xp.sin(3 * x) + p[2] * u


def _line_step(x, u, p):
    import jax.numpy as jnp

    return _line_mean(x, u, p, jnp)


def _off_the_line(x):
    return abs(x[0]) > 1


def noisy_line(seed):
    """A random 1-D system, bent or not and walled or not, a state, a horizon and the answer."""
    import jempower as jem

    rng = np.random.default_rng(seed)
    walled, horizon = seed % 2, 1 + seed // 2 % 3
    p = np.array(
        [rng.uniform(0.5, 1.1), 0.4 * rng.normal() * rng.random() ** 3, 0.3 * rng.random()]
    )
    process, sensor, start = (
        10 ** rng.uniform(-1.4, -0.6),
        10 ** rng.uniform(-1.7, -0.5),
        rng.uniform(-1, 1),
    )
    rows = reference.noisy_line_channel(
        lambda x, u: _line_mean(x, u, p),
        lambda x, u: process,
        (-1, 1) if walled else (-9, 9),
        [-1, 0, 1],
        start,
        horizon,
        sensor,
        5.0,
    )
    options = {"process_std": process, "params": p, "terminal": _off_the_line if walled else None}
    model = jem.Simulator(_line_step, [-1.0, 0.0, 1.0], sensor_std=sensor, **options)
    return model, [start], horizon, reference.capacity(rows + 1e-30, 1e-6)[0]


def four_rooms(**changes):
    """gymnax's world, its parameters, its states, and its exact table with the goal absorbing."""
    import gymnax
    import jax

    env, params = gymnax.make("FourRooms-misc")
    params, cells = params.replace(**changes), np.asarray(env.coords).tolist()
    start = env.reset(jax.random.key(0), params)[1]
    table, slip = np.zeros((len(cells), 4, len(cells))), params.fail_prob * 4 / 3
    for k, cell in enumerate(cells):
        for action, move in enumerate(np.asarray(env.directions)):
            after = (cell + move).tolist()
            stays = after not in cells or cell == start.goal.tolist()
            table[k, action, k if stays else cells.index(after)] = 1
    table = (1 - slip) * table + slip * table.mean(1, keepdims=True)
    return env, params, jax.vmap(lambda cell: start.replace(pos=cell))(env.coords), table


TWO_ROOMS = "\n".join(["....#..."] * 3 + ["........"] + ["....#..."] * 4)


def tiny_table(seed, states, actions):
    """A random table, and for odd seeds a noisy sensor."""
    rng = np.random.default_rng(seed)
    table = rng.dirichlet(np.full(states, rng.choice([0.2, 0.5, 1])), (states, actions))
    return table, rng.dirichlet(np.full(3, 0.3), states) if seed % 2 else None
