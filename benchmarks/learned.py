"""Learned models: speed beside direct moment matching, error against data, and large logs.

python benchmarks/learned.py [speed] [data] [scale]
"""

import functools
import itertools
import math
import resource
import statistics
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from common import machine, problems, reference, reference_gp, timed
from scipy import linalg

import jempower as jem
from jempower.channels import mixture, monte_carlo
from jempower.models import propagation
from jempower.runtime.workers import run_chunks

PENDULUM = jem.systems.pendulum()


def learn(system, count, reach, noise=0.0):
    states, actions, after = problems.random_transitions(system, count, reach)
    states, after = np.random.default_rng(1).normal([states, after], noise)
    labels = {key: getattr(system, key) for key in ("sensor_std", "periods", "names", "region")}
    limits = [None, (-10, 10)] if noise else None  # Noise hides them.
    return jem.gp.fit(states, actions, after, limits=limits, **labels)


def textbook_arrays(model):
    """Each output's inputs (sin, cos, speed, torque), weights, inverse kernel and settings."""
    exact, arrays = reference_gp.Exact(model), []
    for (x, factor, weights), lengths, amplitude, _, offset in zip(
        exact.parts, *exact.hyper, strict=True
    ):
        inputs = np.column_stack([np.sin(x[:, 0]), np.cos(x[:, 0]), x[:, 1:]])
        inverse = linalg.cho_solve((factor, True), np.eye(len(x)))
        arrays.append((inputs, weights, inverse, lengths[[0, 0, 1, 2]] ** -2, amplitude**2, offset))
    return arrays


def direct_step(arrays, limits, mean, covariance, torque):
    """PILCO's moment matching for one node, in float64."""
    fade, (sin, cos) = jnp.exp(-covariance[0, 0] / 2), (jnp.sin(mean[0]), jnp.cos(mean[0]))
    m = jnp.array([fade * sin, fade * cos, mean[1], torque])
    slopes = jnp.array([[m[1], 0], [-m[0], 0], [0, 1], [0, 0]])
    twice = fade**2 * jnp.array(
        [[cos**2 - sin**2, -2 * sin * cos], [-2 * sin * cos, sin**2 - cos**2]]
    )
    s = (slopes @ covariance @ slopes.T).at[:2, :2].set((1 - fade**2) / 2 * (jnp.eye(2) + twice))
    means, crosses, logs, pulls = [], [], [], []
    for inputs, weights, _, rates, variance, _ in arrays:
        nu = inputs - m
        t = nu @ jnp.linalg.inv(s + jnp.diag(1 / rates))
        q = (
            variance
            * jnp.exp(-0.5 * (nu * t).sum(1))
            / jnp.linalg.det(s * rates + jnp.eye(4)) ** 0.5
        )
        means.append(weights @ q)
        crosses.append(covariance @ slopes.T @ ((weights * q) @ t))
        logs.append(jnp.log(variance) - 0.5 * nu**2 @ rates)
        pulls.append(nu * rates)
    change = jnp.zeros((2, 2))
    for a, b in itertools.combinations_with_replacement(range(2), 2):
        r = s * (arrays[a][3] + arrays[b][3]) + jnp.eye(4)
        u, v, half = pulls[a], pulls[b], jnp.linalg.solve(r, s) / 2
        left, right = (logs[k] + (x @ half * x).sum(1) for k, x in ((a, u), (b, v)))
        q = jnp.exp(left[:, None] + right + 2 * u @ half @ v.T) / jnp.linalg.det(r) ** 0.5
        entry = arrays[a][1] @ q @ arrays[b][1] - means[a] * means[b]
        entry += arrays[a][4] - jnp.vdot(arrays[a][2], q) if a == b else 0
        change = change.at[a, b].set(entry).at[b, a].set(entry)
    cross = jnp.column_stack(crosses)
    mean += jnp.array(means) + jnp.array([part[5] for part in arrays])
    after = propagation.Moments(mean, covariance + change + cross + cross.T, cross)
    return propagation.clipped(after, *limits)[:2]


@jax.jit
def direct_leaves(arrays, limits, state):
    means, covariances = state[None], jnp.zeros((1, 2, 2))
    for _ in range(3):
        nodes = means.repeat(5, 0), covariances.repeat(5, 0), jnp.tile(PENDULUM.actions, len(means))
        means, covariances = jax.lax.map(lambda node: direct_step(arrays, limits, *node), nodes)
    return means, jnp.linalg.cholesky(covariances + 0.01 * jnp.eye(2))


@jax.jit
def sampled(means, factors):
    outcomes = mixture.with_own_noise(means, factors, jnp.ones(len(means), bool))
    return monte_carlo.solve(outcomes, jax.random.key(0), 1.0).value


def baseline(arrays, limits, states):
    values = np.empty(len(states))

    def work(start, *_):
        with jax.enable_x64():
            leaves = jax.device_get(direct_leaves(arrays, limits, states[start]))
        values[start] = sampled(*leaves)

    run_chunks(work, len(states), 1)
    return values


def exact(model, states):
    """The exact posterior, propagated by quadrature in float64 NumPy."""
    posterior = reference_gp.Exact(model)
    return [
        reference.gaussian_capacity(means, spreads + 0.01 * np.eye(2), model.periods, 2**15)
        for means, spreads in (posterior.leaves(state, model.actions, 3) for state in states)
    ]


def speed():
    for noise in 0.0, 0.01:
        model, seconds = timed(functools.partial(learn, PENDULUM, 400, [math.pi, 10], noise))
        grid = jem.Grid.of(model, 100)
        sample = np.random.default_rng(0).choice(grid.size, 16, replace=False)
        truth = exact(model, states := grid.states(model.names, sample))
        slow = functools.partial(baseline, textbook_arrays(model), model.limits.T, states)
        fast = functools.partial(jem.empowerment_map, model, grid, progress=False)
        values, (result, cold) = slow(), timed(fast)
        rounds = [(timed(slow)[1] * grid.size / len(sample), timed(fast)[1]) for _ in range(2)]
        direct, warm = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"noise {noise}: {model}, fitted in {seconds:.1f} s; map cold {cold:.1f} s, warm "
            f"{warm:.1f} s, baseline {direct:.0f} s, ratio {direct / warm:.0f}; worst error "
            f"{np.abs(result.value.ravel()[sample] - truth).max():.4f}, the baseline's "
            f"{np.abs(values - truth).max():.3f}",
            flush=True,
        )


def error_table(system, counts, reach, states, horizon, noise=0.0):
    true = jem.empowerment_map(system, states, horizon).value
    print(f"{system.name}, noise {noise}: rows, median and 95% error, median uncertainty, thin")
    for count in counts:
        result = jem.empowerment_map(learn(system, count, reach, noise), states, horizon)
        figures = *np.quantile(abs(result.value - true), [0.5, 0.95]), np.median(result.uncertainty)
        print(count, *(f"{x:.4f}" for x in figures), f"{result.thin.mean():.0%}", flush=True)


def data():
    rng = np.random.default_rng(2)
    states = rng.uniform(-1, 1, (1000, 2)) * [math.pi, 5]
    for noise in 0.0, 0.01:
        error_table(PENDULUM, (50, 100, 400, 1600), [math.pi, 10], states, 3, noise)
    acrobot = jem.systems.acrobot(sensor_std=0.1, hold=1).replace(
        actions=[[-1.0, 0], [0, 0], [1, 0]]
    )
    states = rng.uniform(-1, 1, (40, 4)) * [math.pi, math.pi, 1, 1]
    error_table(acrobot, (200, 800, 3200, 12_800), [math.pi, math.pi, 4, 6], states, 3)


def scale(name, count):
    system = getattr(jem.systems, name)()
    if name == "acrobot":
        system = system.replace(actions=[[-1.0, 0], [0, 0], [1, 0]])
    reach = [math.pi, 10] if name == "pendulum" else [math.pi, math.pi, 4, 6]
    model, seconds = timed(lambda: learn(system, int(count), reach))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{name}: {model} in {seconds:.1f} s and {peak:.2f} GB", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", jem.AccuracyWarning)
    if sys.argv[1:2] == ["one"]:
        sys.exit(scale(*sys.argv[2:]))
    print(machine())
    wanted = sys.argv[1:] or ["speed", "data", "scale"]
    if "scale" in wanted:  # First, since a child's peak memory starts from its parent's.
        for case in itertools.product(("pendulum", "acrobot"), ("5000", "50000")):
            subprocess.run([sys.executable, __file__, "one", *case], check=True)
    if "speed" in wanted:
        speed()
    if "data" in wanted:
        data()
