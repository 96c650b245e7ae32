"""Maps beside Jung and Polani's algorithm, in one run, on the same cores.

    python benchmarks/maps.py [pendulum] [acrobot]

Both sides include the rollouts and run one thread for each core. The baseline is timed on a random
sample of the states, in turn with the map, and the medians are compared. Errors are against
float64 NumPy answers on that sample.
"""

import functools
import statistics
import sys

import jax
import numpy as np
from common import machine, reference, timed

import jempower as jem
from jempower.channels import monte_carlo
from jempower.channels.mixture import with_shared_noise
from jempower.quantities import gaussian, rounding, tree
from jempower.runtime.workers import run_chunks

BASELINE_CHUNK = 4


# Of the compiler options that jempower uses on a CPU, this is the one that helps the baseline.
OPTIONS = {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else None


def outcomes(model, state, horizon):
    """The Gaussian at the end of each sequence."""
    leaves = tree.expand(model, state, horizon, model.noisy)
    seen = rounding.observed(model, leaves)
    std, alive = jax.numpy.broadcast_to(model.sensor_std, seen.shape[1]), ~leaves.failed
    if model.noisy:
        return gaussian.with_own_noise(model, seen, leaves.covariance, std, alive)
    return with_shared_noise(seen, std, alive, model.observed_periods)


@functools.partial(jax.jit, static_argnames="horizon", compiler_options=OPTIONS)
def baseline_chunk(model, states, keys, horizon):
    """200 samples for each sequence, to a change of 1e-5 or 150 iterations, in float32.

    The densities are stored once, an iteration is one matrix-vector product, and states go one at
    a time, which on a CPU is faster than vmap.
    """

    def one(state_and_key):
        return monte_carlo.solve(
            outcomes(model, state_and_key[0], horizon), state_and_key[1], 1.0
        ).value

    return jax.lax.map(one, (states, keys))


def baseline(model, states, horizon, chunk=BASELINE_CHUNK):
    keys, values = jax.random.split(jax.random.key(0), len(states)), np.empty(len(states))

    def work(start, stop, _):
        values[start:stop] = baseline_chunk(model, states[start:stop], keys[start:stop], horizon)

    run_chunks(work, len(states), chunk)
    return values


def exact(model, states, horizon):
    with jax.enable_x64():
        expand = jax.jit(jax.vmap(lambda state: tree.expand(model, state, horizon, model.noisy)))
        leaves = jax.device_get(expand(np.asarray(states, float)))
    noise = np.eye(states.shape[1]) * model.sensor_std**2
    spreads = [0] * len(states) if leaves.covariance is None else leaves.covariance
    channels = zip(leaves.state, spreads, strict=True)
    return np.array([reference.gaussian_capacity(x, s + noise, model.periods) for x, s in channels])


def compare(model, grid, horizon, sample_size, repeats, loosen):
    sample = np.random.default_rng(0).choice(grid.size, sample_size, replace=False)
    states = grid.states(model.names, sample)
    truth = exact(model, states, horizon)
    run_baseline = functools.partial(baseline, model, states, horizon)
    values, baseline_cold = timed(run_baseline)
    worst = np.abs(values - truth).max()
    print(f"\n{model.name}, {grid.shape}, horizon {horizon}; errors on {sample_size} states")
    print(f"baseline: worst error {worst:.4f}, bias {np.mean(values - truth):+.4f}")

    for tol in (None, worst) if loosen else (None,):
        run_map = functools.partial(
            jem.empowerment_map, model, grid, horizon, tol=tol, progress=False
        )
        result, cold = timed(run_map)
        rounds = [(timed(run_baseline)[1], timed(run_map)[1]) for _ in range(repeats)]
        slow, fast = map(statistics.median, zip(*rounds, strict=True))
        ratios = [(b / sample_size) / (m / grid.size) for b, m in rounds]
        errors = np.abs(result.value.ravel()[sample] - truth)
        print(
            f"tol {result.settings['tol']:.4f}: cold {cold:.1f} s, warm {fast:.2f} s; baseline "
            f"{slow / sample_size * grid.size:.0f} s and "
            f"{max(baseline_cold - slow, 0):.1f} s to compile\n"
            f"  ratio {statistics.median(ratios):.0f} ({min(ratios):.0f} to {max(ratios):.0f}), "
            f"worst error {errors.max():.5f}, "
            f"{np.sum(errors <= result.error.ravel()[sample])} within .error, "
            f"{result.converged.sum()} of {grid.size} converged",
            flush=True,
        )


if __name__ == "__main__":
    print(machine())
    wanted = sys.argv[1:] or ["pendulum", "acrobot"]
    if "pendulum" in wanted:
        pendulum = jem.systems.pendulum()
        compare(pendulum, jem.Grid.of(pendulum, 100), 3, sample_size=128, repeats=7, loosen=True)
    if "acrobot" in wanted:
        acrobot = jem.systems.acrobot()
        compare(acrobot, jem.Grid.of(acrobot, 50), 5, sample_size=24, repeats=3, loosen=False)
