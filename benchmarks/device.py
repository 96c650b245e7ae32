"""Accuracy, speed and the share of the arithmetic peak, on whatever devices JAX finds.

    python benchmarks/device.py

The baseline is that of maps.py, on the same device. It gets its best batch size, and is credited
with scaling perfectly over all devices. The peak is that of a large float32 matrix product.
"""

import functools
import statistics

import jax
import jax.numpy as jnp
import maps
import numpy as np
from common import machine, thread_count, timed

import jempower as jem
from jempower.channels import monte_carlo
from jempower.channels.lattice import Separable
from jempower.numerics.arithmetic import safe_log
from jempower.numerics.xla import dot
from jempower.runtime import batching
from jempower.runtime.workers import run_chunks

ON_CPU, SAMPLE = jax.default_backend() == "cpu", 128
ROWS, LONG, SHORT, REPEATS = 128, 64, 16, 2000  # The pendulum's usual plan.


def warm(function, repeats=5):
    jax.block_until_ready(function())
    return statistics.median(timed(function)[1] for _ in range(repeats))


@functools.partial(jax.jit, static_argnames="lanes")
def in_lockstep(model, states, lanes):
    def one(state):
        return monte_carlo.solve(outcomes(model, state, 3)[0], jax.random.key(0), 1.0).value

    return jax.lax.map(one, states, batch_size=lanes)


def baseline_rate(model, states):
    forms = [functools.partial(maps.baseline, model, states, 3)]
    sizes = [2] if ON_CPU else [8, 32, SAMPLE]
    forms += [functools.partial(in_lockstep, model, states, lanes) for lanes in sizes]
    return (
        len(states) / min(warm(form, 2) for form in forms) * (1 if ON_CPU else jax.device_count())
    )


def peak():
    """Floating-point operations a second on one device: the better of XLA and, on a CPU, BLAS."""
    side = 2048 if ON_CPU else 16384
    matrix = jnp.ones((side, side))
    forms = [functools.partial(dot, matrix, matrix)]
    forms += [functools.partial(np.matmul, *[np.asarray(matrix)] * 2)] * ON_CPU
    return 2 * side**3 / min(map(warm, forms))


def rate(step, operand, operations):
    """Operations a second in a loop of `step`, batched as a map batches it on one device."""
    with jax.default_device(jax.devices()[0]):
        lanes, threads = batching.Spread.of(2**14, ROWS**2).lanes, thread_count()

    def loop(operand):
        return jax.lax.fori_loop(0, REPEATS, lambda _, x: step(operand, x), jnp.ones(ROWS))

    kernel = batching.on_one_core(loop if lanes == 1 else jax.vmap(loop))
    if lanes > 1:
        operand = jax.tree.map(lambda x: jnp.repeat(x[None], lanes, 0), operand)
    calls = 8 * threads if ON_CPU else 1
    seconds = warm(lambda: run_chunks(lambda *_: kernel(operand).block_until_ready(), calls, 1))
    return operations * REPEATS * lanes * calls / seconds


if __name__ == "__main__":
    print(f"{jax.device_count()} x {machine()}")
    model = jem.systems.pendulum()
    grid = jem.Grid.of(model, 200 if ON_CPU else 1000)
    chosen = np.random.default_rng(0).choice(grid.size, SAMPLE, replace=False)
    states = grid.states(model.names, chosen)
    run = functools.partial(jem.empowerment_map, model, grid, progress=False)
    result, cold = timed(run)
    fast, slow = grid.size / warm(run, 3), baseline_rate(model, states)
    with jax.default_device(jax.devices("cpu")[0]):
        errors = abs(result.value.ravel()[chosen] - maps.exact(model, states, 3))
    covered = np.sum(errors <= result.error.ravel()[chosen])
    print(
        f"pendulum, {grid.size:,} states: cold {cold:.0f} s; {fast:,.0f} states a second, "
        f"baseline {slow:,.0f}, ratio {fast / slow:.0f}\n"
        f"against float64: worst error {errors.max():.1g}, {covered} of {SAMPLE} within .error"
    )

    most, rng = peak(), np.random.default_rng(0)
    first, rest, overlap = (jnp.array(rng.random((n, ROWS))) for n in (LONG, SHORT, ROWS))
    loops = {
        "a look at the channel": (
            lambda channel, x: 1 + 1e-9 * channel.divergences(x),
            Separable(first, rest, rest.T, rest[0]),
            4 * ROWS * LONG * SHORT,
        ),
        "a guided update": (lambda k, x: x * jnp.exp(-safe_log(dot(x, k))), overlap, 2 * ROWS**2),
    }
    print(f"measured peak: {most / 1e9:,.0f} GFLOP/s")
    for name, loop in loops.items():
        found = rate(*loop)
        print(f"{name}: {found / 1e9:,.0f} GFLOP/s, {found / most:.0%} of the peak")
    if covered < 0.97 * SAMPLE or not result.converged.all():
        raise SystemExit("the accuracy check failed")
