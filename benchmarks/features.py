"""Every feature beside its baseline: function and command, cold and warm, small and large.

    python benchmarks/features.py [the start of a row's name ...]

Each row runs in a fresh process without a compilation cache, and prints a line of Markdown.
"""

import functools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import learned
import maps
import numpy as np
import other_systems
import quantities
from common import in_new_process, machine, problems, reference, serve, thread_count, timed
from exploration import compiled_rdia
from scipy import sparse, special
from tables import dit_capacity

import jempower as jem
from jempower.channels.stacked import Stack

SYSTEMS = other_systems.__file__


class Trial(NamedTuple):
    """One job. The baseline does only `share` of it, or uses only that share of the cores."""

    size: str
    ours: Callable
    baseline: Callable
    share: float
    error: Callable  # from our result to its worst error, and what that may be
    command: str = ""


def some(count, total):
    return np.random.default_rng(0).choice(total, min(count, total), replace=False)


def worst(result, chosen, truth):
    """Against `tol`. Any state at all that did not converge counts with its own `.error`."""
    error = np.abs(result.value.ravel()[chosen] - truth).max()
    missed = np.nan_to_num(result.error[~result.converged], nan=math.inf).max(initial=0)
    return max(error, missed), result.settings["tol"]


def simulator(name, horizon, side, large, sample=16, **params):
    model = getattr(other_systems, name)(**params)
    side = side if large else 16 if model.dims == 1 else 4
    grid = jem.Grid.of(model, side)
    chosen = some(sample, grid.size)
    states = grid.states(model.names, chosen)
    options = "".join(f" --param {key}={value}" for key, value in params.items())
    return Trial(
        f"{grid.size:,} states",
        lambda: jem.empowerment_map(model, grid, horizon),
        lambda: maps.baseline(model, states, horizon, max(sample // 8, 1)),
        len(chosen) / grid.size,
        lambda result: worst(result, chosen, maps.exact(model, states, horizon)),
        f"map {SYSTEMS}:{name} --grid {side} --horizon {horizon}{options}",
    )


def random_states(count):
    return np.random.default_rng(0).uniform(-2, 2, (count, 2)).astype(np.float32)


def one_state(large):
    """In turn, from Python."""
    model, horizon, states = other_systems.oscillator(), 4 if large else 2, random_states(4)
    keys = jax.random.split(jax.random.key(0), 1)
    return Trial(
        f"4 calls, {5**horizon} sequences",
        lambda: np.array([jem.empowerment(model, x, horizon).value for x in states]),
        lambda: [float(maps.baseline_chunk(model, x[None], keys, horizon)[0]) for x in states],
        1,
        lambda values: (np.abs(values - maps.exact(model, states, horizon)).max(), 1e-3),
    )


def traced(gradient, large):
    """The baseline computes only the value, even beside the gradient."""
    model, states = other_systems.oscillator(), random_states(256 if large else 16)

    def value(state):
        return jem.empowerment(model, state).value

    def error(found):
        if not gradient:
            return np.abs(found[:16] - maps.exact(model, states[:16], 3)).max(), 1e-3
        moves = np.array([1, -1])[:, None, None] * 1e-3 * np.eye(2)
        ends = maps.exact(model, (states[:4, None, None] + moves).reshape(-1, 2), 3)
        return np.abs(found[:4] + np.diff(ends.reshape(4, 2, 2), axis=1)[:, 0] / 2e-3).max(), 0.01

    function = jax.jit(jax.vmap(jax.grad(value) if gradient else value))
    return Trial(
        f"{len(states)} states",
        lambda: function(states),
        lambda: maps.baseline(model, states[:16], 3),
        16 / len(states),
        error,
    )


def sweep(large):
    model, side = other_systems.oscillator(), 50 if large else 2
    grid, dampings = jem.Grid.of(model, side), [0.0, 0.5, 1.0, 2.0]
    chosen = some(4, grid.size)
    states = grid.states(model.names, chosen)
    models = [model.replace(params={"damping": x}) for x in dampings]
    places = (np.arange(4)[:, None] * grid.size + chosen).ravel()
    return Trial(
        f"4 x {grid.size:,} states",
        lambda: jem.empowerment_map(model, grid, sweep={"damping": dampings}),
        lambda: [maps.baseline(each, states, 3, 1) for each in models],
        4 / grid.size,
        lambda result: worst(result, places, np.ravel([maps.exact(m, states, 3) for m in models])),
        f"map {SYSTEMS}:oscillator --grid {side} --sweep damping=0,0.5,1,2",
    )


def pruned(large):
    """The baseline is jempower on all 3,125 sequences. A hundredth may be lost."""
    model, side = other_systems.oscillator(0.2), 40 if large else 4
    grid = jem.Grid.of(model, side)
    chosen = some(128, grid.size)
    whole = functools.partial(jem.empowerment_map, model, grid.states(model.names, chosen), 5)

    def error(result):
        truth = whole().value
        return np.abs(result.value.ravel()[chosen] - truth).max(), truth.min() / 100

    return Trial(
        f"{grid.size:,} states",
        lambda: jem.empowerment_map(model, grid, 5, budget=100),
        whole,
        len(chosen) / grid.size,
        error,
        f"map {SYSTEMS}:oscillator --noise 0.2 --grid {side} --horizon 5 --budget 100",
    )


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0))
def direct_water_filling(model, state):
    """The Jacobian of a rollout of 30 steps, its singular values, and bisection for the level."""

    def end(forces):
        return jax.lax.scan(lambda x, force: (model.step(x, force), None), state, forces)[0]

    gains = jax.jacrev(end)(jnp.zeros(30)) / model.sensor_std
    floors = jnp.linalg.svd(gains, compute_uv=False) ** -2

    def halve(_, ends):
        middle = sum(ends) / 2
        over = jnp.maximum(middle - floors, 0).sum() > 1
        return jnp.where(over, ends[0], middle), jnp.where(over, middle, ends[1])

    level = jax.lax.fori_loop(0, 30, halve, (floors[0], floors[0] + 1))[0]
    return jnp.log(jnp.maximum(level / floors, 1)).sum() / 2


def continuous(large):
    model, side = other_systems.oscillator(), 1500 if large else 64
    grid = jem.Grid.of(model, side)
    states = grid.states(model.names, chosen := some(2**16, grid.size)).astype(np.float32)

    def baseline():
        """All are dispatched at once, and XLA spreads them over the cores."""
        return [direct_water_filling(model, part) for part in states.reshape(-1, 1024, 2)]

    def error(result):
        with jax.enable_x64():
            truth = direct_water_filling(model, states[:1024].astype(float))
        return worst(result, chosen[:1024], truth)

    return Trial(
        f"{grid.size:,} states",
        lambda: jem.empowerment_map(model, grid, 30, power=1),
        baseline,
        len(states) / grid.size,
        error,
        f"map {SYSTEMS}:oscillator --grid {side} --horizon 30 --power 1",
    )


@functools.cache
def moon_model():
    system = jem.systems.pendulum(gravity=1.62, friction=0.3, mass=1.5)
    (model := learned.learn(system, 300, [math.pi, 10])).save("moon.nc")
    return model


def learned_map(large):
    model, side = moon_model(), 60 if large else 4
    grid = jem.Grid.of(model, side)
    chosen, arrays = some(4, grid.size), learned.textbook_arrays(model)
    states = grid.states(model.names, chosen)
    return Trial(
        f"{grid.size:,} states",
        lambda: jem.empowerment_map(model, grid),
        lambda: learned.baseline(arrays, model.limits.T, states),
        4 / grid.size,
        lambda result: (worst(result, chosen, learned.exact(model, states))[0], 0.01),
        f"map moon.nc --grid {side}",
    )


def fit(large):
    """The error is that of one step from fresh states. It may be twice the baseline's."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    model, rows = other_systems.oscillator(), 2000 if large else 200
    states, forces, after = problems.random_transitions(model, rows + 200, [2, 2])
    inputs, changes, fitted = np.column_stack([states, forces]), after - states, []
    header = "position,speed,force,next_position,next_speed"
    log = np.column_stack([inputs, after])[:rows]
    np.savetxt("log.csv", log, delimiter=",", header=header, comments="")

    def baseline():
        kernel = 1.0 * kernels.RBF([1.0] * 3) + kernels.WhiteKernel(1e-3, (1e-6, 1))
        fitted[:] = [
            GaussianProcessRegressor(kernel, normalize_y=True).fit(inputs[:rows], change[:rows])
            for change in changes.T
        ]

    def error(found):
        theirs = np.transpose([process.predict(inputs[rows:]) for process in fitted])
        ours = jax.vmap(found.step)(states[rows:], forces[rows:]) - states[rows:]
        return [
            k * np.sqrt(np.mean((x - changes[rows:]) ** 2)) for k, x in ((1, ours), (2, theirs))
        ]

    return Trial(
        f"{rows:,} rows",
        lambda: jem.gp.fit(states[:rows], forces[:rows], after[:rows], sensor_std=0.1),
        baseline,
        1,
        error,
        "fit log.csv --state position,speed --action force --noise 0.1",
    )


def maze(slip, horizon, side, large):
    side = side if large else 8
    cells = np.where(np.random.default_rng(1).random((side, side)) < 0.25, "#", ".")
    Path("maze.txt").write_text(drawing := "\n".join(map("".join, cells)))
    world = jem.systems.grid_world(drawing, slip=slip)
    chosen, table = some(16 if slip else 256, world.num_states), world.transitions.matrix()
    moves = [table[action::5] for action in range(5)]

    def channel(state):
        rows = sparse.eye_array(1, world.num_states, k=state, format="csr")
        for _ in range(horizon):
            rows = sparse.vstack([rows @ move for move in moves], "csr")
        return rows[:, np.unique(rows.indices)].toarray()

    if slip:
        channels = list(map(channel, chosen))
        truth = [reference.capacity(x)[0] for x in channels]

        def baseline():
            return list(map(dit_capacity, channels))
    else:
        graph = sum(moves)

        def baseline():
            steps = sparse.csgraph.dijkstra(graph, indices=chosen, unweighted=True, limit=horizon)
            return np.log(np.isfinite(steps).sum(1))

        truth = baseline()
    return Trial(
        f"{world.num_states:,} states",
        lambda: jem.empowerment_map(world, horizon=horizon),
        baseline,
        len(chosen) / world.num_states * thread_count() ** large,
        lambda result: worst(result, chosen, truth),
        f"map maze.txt --horizon {horizon} --param slip={slip}",
    )


def discrete_channel(large):
    rows = 500 if large else 8
    channel = np.random.default_rng(2).dirichlet(np.full(rows + 3, 0.2), rows)
    return Trial(
        f"{rows} x {rows + 3}",
        lambda: jem.capacity(channel),
        lambda: dit_capacity(channel),
        1,
        lambda result: (abs(result.value - reference.capacity(channel)[0]), 1e-5),
    )


def gaussian_channel(large):
    rng, rows = np.random.default_rng(41), 350 if large else 24
    means, roots = rng.uniform(-7, 7, (rows, 2)), rng.normal(0, 0.5, (rows, 2, 2))
    channel = means, roots @ roots.mT + 0.5 * np.eye(2)
    key = jax.random.key(0)
    return Trial(
        f"{rows} Gaussians",
        lambda: jem.gaussian_mixture_capacity(*channel),
        lambda: jem.gaussian_mixture_capacity(*channel, method="monte_carlo", key=key),
        1,
        lambda result: (abs(result.value - reference.gaussian_capacity(*channel)), 1e-3),
    )


def control(large):
    """The error is how far the chosen successor's empowerment lies below the best."""
    model, steps = other_systems.oscillator(), 1000 if large else 10
    agent = jem.control.greedy(model)
    branch = jax.jit(lambda state: jax.vmap(model.step, (None, 0))(state, model.actions))

    def baseline():
        state = np.array([1.0, 0.0])
        for _ in range(10):
            successors = np.asarray(branch(state))
            state = successors[maps.baseline(model, successors, 3, 1).argmax()]

    def error(episode):
        values = [maps.exact(model, branch(state), 3) for state in episode.states[:10]]
        return np.max(np.max(values, 1) - maps.exact(model, episode.states[1:11], 3)), 0.01

    return Trial(
        f"{steps:,} steps",
        lambda: jem.control.run(model, agent, [1.0, 0.0], steps),
        baseline,
        10 / steps,
        error,
        f"control {SYSTEMS}:oscillator --start 1,0 --steps {steps}",
    )


def rdia(large):
    """The error is the number of steps that the counts lack."""
    world, steps = jem.systems.box_world(size=4), 2 * 10**6 if large else 2000
    explorer, table = (
        jem.exploration.rdia(world.num_states, world.num_actions),
        world.to_dense().cumsum(2),
    )
    return Trial(
        f"2 x {steps:,} steps",
        lambda: jem.exploration.run(world, explorer, steps, seeds=2, checkpoints=[]),
        lambda: compiled_rdia(table, steps, 2),
        1,
        lambda found: (abs(found.visits.sum() - 2 * steps), 0),
        f"explore box --param size=4 --explorer rdia --seeds 2 --steps {steps}",
    )


def box(large):
    """The baseline is jempower on 21 listed forces, and the error is against 41."""
    model, side = other_systems.oscillator(), 24 if large else 3
    grid, boxed = jem.Grid.of(model, side), model.replace(actions=jem.Box(-1.8, 1.8))
    states = grid.states(model.names, chosen := some(8, grid.size))

    def listed(count):
        return jem.empowerment_map(other_systems.oscillator(forces=count), states)

    return Trial(
        f"{grid.size:,} states",
        lambda: jem.empowerment_map(boxed, grid),
        lambda: listed(21),
        len(chosen) / grid.size,
        lambda result: worst(result, chosen, listed(41).value),
        f"map {SYSTEMS}:oscillator --grid {side} --box",
    )


def _textbook_update(rows, _, carry):
    divergences = jax.scipy.special.rel_entr(rows, carry[0] @ rows).sum(1)
    return jax.nn.softmax(jnp.log(carry[0]) + divergences), carry[0] @ divergences


@functools.partial(jax.jit, static_argnames="count")
def rolled_out(state, key, count):
    """The walker's 27 sequences by `jit(vmap)`, a histogram, and textbook Blahut-Arimoto."""
    moves = 0.1 * (np.indices((3,) * 3).reshape(3, -1, 1) - 1)
    noise = jax.random.normal(key, (4, 27, count))
    path = state + jnp.cumsum(moves + 0.1 * noise[:3], 0)
    cells = ((path[-1] + 0.05 * noise[3] - state + 1.2) / 0.04).astype(int).clip(0, 59)
    rows = (
        jax.vmap(lambda x: jnp.bincount(x, length=61))(jnp.where((path > 1).any(0), 60, cells))
        / count
    )
    return jax.lax.fori_loop(
        0, 100, functools.partial(_textbook_update, rows), (jnp.ones(27) / 27, 0.0)
    )[1]


def cliff(large):
    """The baseline's 4,096 rollouts of each sequence are about as accurate, but give no error."""
    model, states = other_systems.walker(), np.linspace(0.4, 1, 1000 if large else 8)[:, None]
    chosen, key = some(8, len(states)), jax.random.key(0)

    def truth(x):
        rows = reference.noisy_line_channel(
            lambda x, u: x + u, lambda x, u: 0.1 + 0 * x, (-np.inf, 1), model.actions, x, 3, 0.05
        )
        return reference.capacity(rows, 1e-5)[0]

    return Trial(
        f"{len(states):,} states",
        lambda: jem.empowerment_map(model, states),
        lambda: [rolled_out(x, key, 4096) for x in states[chosen, 0]],
        len(chosen) / len(states),
        lambda result: worst(result, chosen, list(map(truth, states[chosen, 0]))),
    )


def closed_loop(large):
    """The error is how far it lies below the baseline, the published method."""
    side = 10 if large else 3
    Path("maze.txt").write_text(drawing := "\n".join(["." * side] * side))
    world, found = jem.systems.grid_world(drawing, slip=0.1), []
    return Trial(
        f"{world.num_states} states",
        lambda: jem.empowerment_map(world, quantity=jem.quantities.ClosedLoop(discount=0.8)),
        lambda: found.append(quantities.published(world.to_dense(), 1, 0.8)),
        thread_count() ** large / world.num_states,
        lambda result: (max(found[0] - result.value[1], 0), 1e-3),
        "map maze.txt --param slip=0.1 --quantity closed-loop --discount 0.8",
    )


def cumulative(large):
    """The baseline is value iteration with one textbook update in a sweep, to the same error."""
    side = 50 if large else 5
    Path("maze.txt").write_text(drawing := "\n".join(["." * side] * side))
    world = jem.systems.grid_world(drawing, slip=0.1)
    table = world.transitions.matrix()
    rows = Stack(table, np.arange(world.num_states + 1) * 5).dense()

    def baseline(change=1e-6):
        values, policy = np.zeros(len(rows)), np.full(rows.shape[:2], 0.2)
        while True:
            mixture = np.einsum("sa,san->sn", policy, rows)[:, None]
            gains = special.rel_entr(rows, mixture).sum(2) + 0.9 * (table @ values).reshape(-1, 5)
            old, values = values, (policy * gains).sum(1)
            policy *= np.exp(gains - values[:, None])
            policy /= policy.sum(1, keepdims=True)
            if abs(values - old).max() < change:
                return values

    return Trial(
        f"{world.num_states:,} states",
        lambda: jem.empowerment_map(world, quantity=jem.quantities.Cumulative(0.9)),
        baseline,
        1,
        lambda result: worst(result, slice(None), baseline(1e-9)),
        "map maze.txt --param slip=0.1 --quantity cumulative",
    )


row = functools.partial
ROWS = {
    "1-D, 81 sequences": row(simulator, "fishery", 4, 10_000),
    "2-D, 125 sequences": row(simulator, "oscillator", 3, 100),
    "3-D with an angle, 64 sequences": row(simulator, "car", 3, 100),
    "4-D, 64 sequences": row(simulator, "coupled", 3, 100),
    "6-D, 64 sequences": row(simulator, "network", 3, 100),
    "1,000 sequences": row(simulator, "oscillator", 3, 40, sample=2, forces=10),
    "Tiny noise, 0.005": row(simulator, "oscillator", 3, 100, noise=0.005),
    "Small noise, 0.02": row(simulator, "oscillator", 3, 100, noise=0.02),
    "Huge noise, 5": row(simulator, "oscillator", 3, 100, noise=5),
    "Unequal covariances": row(simulator, "oscillator", 3, 100, sample=8, gusts=0.1),
    "One state": one_state,
    "`jit(vmap)`": row(traced, False),
    "`jit(vmap(grad))`": row(traced, True),
    "Sweep": sweep,
    "Pruning": pruned,
    "Linearised": continuous,
    "Box of actions": box,
    "Noise beside a cliff": cliff,
    "Learned model": learned_map,
    "Fit": fit,
    "Slippery maze, horizon 3": row(maze, 0.1, 3, 100),
    "Deterministic maze, horizon 50": row(maze, 0, 50, 400),
    "Closed loop": closed_loop,
    "Cumulative": cumulative,
    "Discrete channel": discrete_channel,
    "Gaussian channel": gaussian_channel,
    "Greedy control": control,
    "RDIA": rdia,
}


def duration(seconds):
    return f"{float(f'{seconds:.2g}'):,g} s" if seconds >= 0.0995 else f"{seconds * 1e3:.2g} ms"


def ratio(x):
    return f"**{float(f'{x:.2g}'):,g}**"


def compare(trial):
    """The result; the cold and warm seconds, and the baseline's. They run in turn for 2 s."""
    (result, cold), first = timed(trial.ours), timed(trial.baseline)[1]
    rounds = []
    while sum(map(sum, rounds)) < 2:
        rounds.append((timed(trial.ours)[1], first if first > 20 else timed(trial.baseline)[1]))
    warm, slow = map(statistics.median, zip(*rounds, strict=True))
    return result, cold, warm, slow / trial.share


def measure(name):
    warnings.simplefilter("ignore")
    cells, errors = [name], []
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for large in False, True:
            result, cold, warm, slow = compare(trial := ROWS[name](large))
            cells += [f"{trial.size}: {duration(cold)}, {duration(warm)}", ratio(slow / warm)]
            errors.append(tuple(map(float, trial.error(result))))
        line = [sys.executable, "-m", "jempower", *trial.command.split()]
        cache = os.environ | {"JAX_COMPILATION_CACHE_DIR": "cache"}
        run = functools.partial(subprocess.run, line, env=cache, capture_output=True, check=True)
        times = [timed(run)[1] for _ in range(2 * bool(trial.command))]
    cells += [", ".join(map(duration, times)), ratio(slow / times[1]) if times else ""]
    error, limit = max(errors, key=lambda pair: pair[0] / max(pair[1], 1e-300))
    return [*cells, f"{error:.1g} ({limit:.1g})" + ("" if error <= limit else " MISSED")]


if __name__ == "__main__":
    serve(globals())
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    print(machine())
    print("| Feature | Small | Ratio | Large | Ratio | Command | Ratio | Error (allowed) |")
    print("|---" * 8 + "|")
    for name in ROWS:
        if name.startswith(tuple(sys.argv[1:] or [""])):
            print("|", " | ".join(in_new_process(measure, name)), "|", flush=True)
