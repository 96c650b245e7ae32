"""Each way of calling, on inputs that nothing was tuned to, beside the baseline of maps.py.

python benchmarks/interfaces.py
"""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from common import machine, timed
from maps import baseline

import jempower as jem


def report(name, function, states=1, slow=None):
    result, cold = timed(function)
    warm = statistics.median(timed(function)[1] for _ in range(3)) / states
    ratio = f", ratio {slow / warm:.0f}" if slow else ""
    converged = f", {np.mean(result.converged):.0%} converged" if hasattr(result, "status") else ""
    print(
        f"{name}: cold {cold:.1f} s, warm {1e3 * warm:.2f} ms a state{ratio}{converged}", flush=True
    )


def map_beside_baseline(name, model, states, horizon):
    baseline(model, states[:8], horizon)
    slow = timed(lambda: baseline(model, states[:8], horizon))[1] / 8
    report(
        name, lambda: jem.empowerment_map(model, states, horizon, progress=False), len(states), slow
    )


def command():
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-m", "jempower", "map", "pendulum"]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}
        times = [
            timed(lambda: subprocess.check_output(line, cwd=folder, env=environment))[1]
            for _ in range(2)
        ]
    print("jempower map pendulum: {:.1f} s at first, {:.1f} s with its cache".format(*times))


if __name__ == "__main__":
    print(machine())
    warnings.filterwarnings("ignore", ".*at the ceiling")
    rng = np.random.default_rng(0)
    pendulum, states = jem.systems.pendulum(), rng.uniform([-math.pi, -10], [math.pi, 10], (512, 2))
    report("one state", lambda: jem.empowerment(pendulum, states[0]))
    traced = jax.jit(jax.vmap(lambda state: jem.empowerment(pendulum, state)))
    report("jit(vmap), 64 states", lambda: traced(states[:64]), 64)
    gradient = jax.jit(jax.vmap(jax.grad(lambda state: jem.empowerment(pendulum, state).value)))
    report("jit(vmap(grad)), 64 states", lambda: gradient(states[:64]), 64)
    command()

    for std in 0.01, 0.1, 3:
        map_beside_baseline(f"pendulum, noise {std}", pendulum.replace(sensor_std=std), states, 3)
    map_beside_baseline("pendulum, 625 sequences", pendulum, states[:128], 4)
    line = jem.Simulator(lambda x, u: jnp.sin(2 * x) + u, [-0.5, 0, 0.5], sensor_std=0.1)
    map_beside_baseline("1-D, 81 sequences", line, states[:, :1], 4)
    weights = rng.normal(size=(6, 6)) / 2
    network = jem.Simulator(
        lambda x, u: jnp.tanh(weights @ x) + u, rng.normal(size=(4, 6)), sensor_std=0.5
    )
    map_beside_baseline("6-D, 64 sequences", network, rng.normal(size=(256, 6)), 3)
