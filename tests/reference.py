"""Independent answers, in float64 NumPy. Nothing here uses jempower or shares its methods.

Capacities come from a barrier method with Newton steps, not from Blahut-Arimoto.
"""

import itertools

import numpy as np
from scipy.special import ndtr, ndtri, xlogy
from scipy.stats import qmc


def capacity(channel, gap=1e-9):
    """The capacity of a table, and the weights that achieve it to within `gap`."""
    rows = np.asarray(channel, float)
    rows = rows[:, rows.any(0)] / rows.sum(1, keepdims=True)
    entropies = -xlogy(rows, rows).sum(1)
    p, barrier = np.full(len(rows), 1 / len(rows)), 0.1 / len(rows)
    for _ in range(500):
        mixture = np.maximum(p @ rows, 1e-300)
        d = -entropies - rows @ np.log(mixture)
        if d.max() - p @ d < gap:
            return p @ d, p
        scaled = rows * p[:, None] / np.sqrt(mixture)
        curvature = scaled @ scaled.T + barrier * np.eye(len(p))
        free, normal = np.linalg.solve(curvature, np.stack([p * (d - p @ d) + barrier, p], 1)).T
        move = free - normal * (p @ free) / (p @ normal)
        p = p * (1 + move / max(1, np.max(-move) / 0.9))
        p /= p.sum()
        if np.abs(move).max() < 1:
            barrier = max(barrier / 5, gap / len(p) / 3)
    raise AssertionError("the reference solver did not converge")


def _log_densities(points, means, covariances, periods):
    """[action, point], summed over enough turns of each angle."""
    logs = np.empty((len(means), len(points)))
    turn = np.array([p or 0 for p in periods])
    for a, (mean, covariance) in enumerate(zip(means, covariances, strict=True)):
        offsets = points - mean
        offsets -= turn * np.round(offsets / np.where(turn > 0, turn, np.inf))
        reach = [
            int(5 * s / p + 0.5) if p else 0
            for s, p in zip(covariance.diagonal() ** 0.5, turn, strict=True)
        ]
        whiten = np.linalg.inv(np.linalg.cholesky(covariance))
        terms = [
            -0.5 * (((offsets + turn * np.array(k)) @ whiten.T) ** 2).sum(1)
            for k in itertools.product(*(range(-r, r + 1) for r in reach))
        ]
        logs[a] = np.logaddexp.reduce(terms) + np.log(whiten.diagonal()).sum()
    return logs


def gaussian_capacity(means, covariances, periods=None, points=2**17):
    """The capacity with Gaussian outcomes.

    With isotropic shared noise in one or two dimensions, by a fine grid, to about 1e-5. Otherwise
    by importance sampling on `points` Sobol points, to about 3e-4 in six dimensions.
    """
    means, covariances = np.asarray(means, float), np.asarray(covariances, float)
    dims = means.shape[1]
    periods = periods or [None] * dims
    if covariances.ndim == 2:
        means = np.unique(means, axis=0)
        if dims <= 2 and np.allclose(covariances, covariances[0, 0] * np.eye(dims), atol=0):
            return _on_a_grid(means, covariances[0, 0] ** 0.5, periods)
        covariances = np.broadcast_to(covariances, (len(means), dims, dims))
    count = 2 ** int(np.log2(points / len(means)) + 0.5)
    draws = [
        mean
        + ndtri(qmc.Sobol(dims, rng=a + 100).random(count) + 1e-12)
        @ np.linalg.cholesky(covariance).T
        for a, (mean, covariance) in enumerate(zip(means, covariances, strict=True))
    ]
    logs = _log_densities(np.concatenate(draws), means, covariances, periods)
    rows = np.exp(np.maximum(logs - logs.max(0), -200))
    return capacity(rows / rows.sum(0), 1e-5)[0]


def _on_a_grid(means, std, periods):
    rows = np.ones((len(means), 1))
    for x, period in zip(means.T, periods, strict=True):
        if period:
            points = np.linspace(0, period, int(period / (0.5 * std)) + 16, endpoint=False)
        else:
            points = np.arange(x.min() - 6 * std, x.max() + 6.5 * std, 0.5 * std)
        logs = _log_densities(
            points[:, None], x[:, None], np.full((len(x), 1, 1), std**2), [period]
        )
        densities = np.exp(logs - logs.max())
        old, new = np.nonzero(rows.T @ densities > 1e-10)
        rows = rows[:, old] * densities[:, new]
    return capacity(rows, 1e-7)[0]


def sequence_channel(transitions, state, horizon, sensor=None):
    """A row for every action sequence of a dense table, in dictionary order, by brute force."""
    rows = []
    for sequence in itertools.product(range(transitions.shape[1]), repeat=horizon):
        row = transitions[state, sequence[0]]
        for action in sequence[1:]:
            row = row[row > 0] @ transitions[row > 0, action]
        rows.append(row if sensor is None else row @ sensor)
    return np.array(rows)


def information(channel, weights):
    return -xlogy(weights @ channel, weights @ channel).sum() + weights @ xlogy(
        channel, channel
    ).sum(1)


def noisy_line_channel(mean, noise, fails, actions, start, horizon, sensor_std, reach=4.0):
    """A row for every sequence of a noisy 1-D system, by its densities on a fine grid.

    `mean(x, u)` and `noise(x, u)` give the next state's Gaussian, and `fails` is (low, high). The
    first column is failure.
    """
    edges = np.linspace(max(fails[0], -reach), min(fails[1], reach), 1201)
    x = (edges[1:] + edges[:-1]) / 2

    def spread(points, u):
        below = ndtr((edges - mean(points, u)[:, None]) / (noise(points, u) + 0 * points)[:, None])
        return np.diff(below)

    rows = np.vstack([spread(np.array([start], float), u) for u in actions])
    steps = [spread(x, u) for u in actions] if horizon > 1 else []
    for _ in range(horizon - 1):
        rows = np.stack([rows @ step for step in steps], 1).reshape(-1, len(x))
    seen = np.arange(x[0] - 6 * sensor_std, x[-1] + 6 * sensor_std, sensor_std / 2)
    blur = np.exp(-0.5 * ((seen - x[:, None]) / sensor_std) ** 2)
    return np.column_stack([np.maximum(1 - rows.sum(1), 0), rows @ (blur / blur.sum(1)[:, None])])


def policy_row(table, sensor, policy, discount=None):
    """From state 0: the end of a policy [time, state], or the occupancy of a policy [state]."""
    states, row = np.arange(len(table)), np.eye(len(table))[0]
    if discount is None:
        for actions in policy:
            row = row @ table[states, actions]
    else:
        row = np.linalg.solve(np.eye(len(row)) - discount * table[states, policy].T, row) * (
            1 - discount
        )
    return row if sensor is None else row @ sensor


def closed_loop(table, sensor, horizon=None, discount=None):
    """The capacity over every deterministic policy."""
    states, actions = table.shape[:2]
    choices = np.array(list(itertools.product(range(actions), repeat=states)))
    policies = (
        choices
        if horizon is None
        else itertools.product(choices[:: actions ** (states - 1)], *[choices] * (horizon - 1))
    )
    rows = np.array([policy_row(table, sensor, x, discount) for x in policies])
    return capacity(np.unique(rows.round(14), axis=0), 1e-6)[0]


def cumulative(table, rewards, discount, weight):
    """By value iteration, with a few textbook updates of the policy in each sweep."""
    values, policy = np.zeros(len(table)), np.full(rewards.shape, 1 / rewards.shape[1])
    for _ in range(4000):
        futures = rewards + discount * table @ values
        if not weight:
            values = futures.max(1)
            continue
        mixture = np.einsum("sa,san->sn", policy, table)[:, None]
        gains = (table * np.log(np.maximum(table, 1e-300) / mixture)).sum(2) + futures / weight
        values = weight * (policy * gains).sum(1)
        policy = np.maximum(policy * np.exp(gains - gains.max(1, keepdims=True)), 1e-30)
        policy /= policy.sum(1, keepdims=True)
    return values
