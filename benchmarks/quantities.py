"""Boxes of actions and closed loops, beside what a user would otherwise do.

python benchmarks/quantities.py [box] [box-errors] [brute-force] [rooms] [maze]
"""

import functools
import resource
import sys
import warnings

import jax.numpy as jnp
import numpy as np
from common import machine, problems, reference, thread_count, timed
from scipy import optimize, sparse

import jempower as jem
from jempower.quantities import ClosedLoop


def warm(function):
    return timed(function)[1], *timed(function)


def box():
    """The pendulum's map, beside lists of ever more torques. The finest stands for the truth."""
    pendulum = jem.systems.pendulum()
    states = np.random.default_rng(0).uniform(-1, 1, (256, 2)) * [np.pi, 10]

    def mapped(actions, count, **options):
        model = pendulum.replace(actions=actions)
        return functools.partial(jem.empowerment_map, model, states[:count], **options)

    truth = mapped(np.linspace(-5, 5, 33), 24, tol=3e-4)().value
    cold, found, seconds = warm(mapped(jem.Box(-5, 5), 256))
    print(
        f"box: first call {cold:.1f} s, then {seconds / 256 * 1e3:.1f} ms a state; short by at "
        f"most {(truth - found.value[:24]).max():.4f}; {found.tally()}"
    )
    for torques in 13, 17, 21, 25:
        _, listed, slow = warm(mapped(np.linspace(-5, 5, torques), 24))
        print(
            f"{torques} torques: short by at most {(truth - listed.value).max():.4f}, "
            f"in {slow / 24 / (seconds / 256):.0f} times the time"
        )


def box_errors():
    """Random nonlinear systems. A fine list is a lower bound that `.value + .error` must reach."""

    def step(state, action, p):
        return state + jnp.tanh(p["a"] @ state + p["b"] * action) * p["c"]

    covered = converged = 0
    for seed in range(count := 60):
        rng, dims = np.random.default_rng(seed), 1 + seed % 3
        params = {
            "a": rng.normal(size=(dims, dims)),
            "b": rng.normal(size=dims),
            "c": rng.normal(size=dims),
        }
        model = jem.Simulator(
            step, jem.Box(-1, 1), sensor_std=10 ** rng.uniform(-1.2, -0.3), params=params
        )
        state = 0.3 * rng.normal(size=dims)
        found = jem.empowerment(model, state, 2)
        listed = jem.empowerment(model.replace(actions=np.linspace(-1, 1, 41)), state, 2)
        converged += found.converged
        covered += found.converged and found.value + found.error >= listed.value - listed.error * (
            dims > 2
        )
    print(f"{converged} of {count} converged, and {covered} of those reach 41 listed actions")


def brute_force():
    for span, sizes in (
        ({"horizon": 3}, (3, 2)),
        ({"horizon": 2}, (4, 3)),
        ({"discount": 0.8}, (5, 3)),
    ):
        gaps = []
        for seed in range(100, 200):
            table, sensor = problems.tiny_table(seed, *sizes)
            found = jem.empowerment(
                jem.TabularMDP(table, sensor=sensor), 0, quantity=ClosedLoop(**span)
            )
            gaps.append(reference.closed_loop(table, sensor, **span) - found.value)
        print(
            f"{sizes[0]} states, {sizes[1]} actions, {span}: {np.sum(np.less(gaps, 1e-3))} of 100 "
            f"within 0.001; short by {min(gaps):.1g} to {max(gaps):.1g}"
        )


def published(table, start, discount, count=500):
    """Ji, Myers, Levine and Eysenbach: a linear program for each random reward."""
    states, actions = table.shape[:2]
    sums = np.eye(states).repeat(actions, 1)
    flows = sparse.csr_array(sums - discount * table.reshape(-1, states).T)
    sources = (1 - discount) * np.eye(states)[start]
    rewards = np.random.default_rng(start).dirichlet(np.ones(states), count)
    rows = np.array(
        [sums @ optimize.linprog(-x @ sums, A_eq=flows, b_eq=sources).x for x in rewards]
    ).clip(0)
    return jem.capacity(rows / rows.sum(1, keepdims=True), tol=1e-3).value


def rooms(every=1, slips=(0, 0.2)):
    """The baseline is credited with scaling perfectly over the cores."""
    for slip in slips:
        model = jem.systems.grid_world(problems.TWO_ROOMS, slip=slip)
        starts, table = model.default_states[::every], model.to_dense()
        for discount in 0.5, 0.95:
            quantity = ClosedLoop(discount=discount)
            cold, found, seconds = warm(
                functools.partial(jem.empowerment_map, model, quantity=quantity)
            )
            theirs, slow = timed(lambda: [published(table, x, discount) for x in starts])  # noqa: B023
            slow, gains = (
                slow / len(starts) * model.num_states / thread_count(),
                found.value[starts] - theirs,
            )
            print(
                f"slip {slip}, discount {discount}: {seconds:.2f} s ({cold:.1f} s at first) beside "
                f"{slow:.0f} s, ratio {slow / seconds:.0f}; "
                f"above it by {gains.min():.4f} to {gains.max():.4f}",
                flush=True,
            )


def maze():
    walls = np.random.default_rng(0).random((50, 50)) < 0.2
    model = jem.systems.grid_world(walls.astype(int))
    found, seconds = timed(lambda: jem.empowerment_map(model, quantity=ClosedLoop(discount=0.95)))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    more = jem.empowerment_map(
        model, np.arange(0, 1900, 300), quantity=ClosedLoop(discount=0.95, rounds=8)
    )
    print(
        f"50 x 50, a fifth walls: {seconds:.0f} s, {memory:.1f} GiB; {found.tally()}; eight rounds "
        f"add up to {(more.value - found.value[:1900:300]).max():.3f}"
    )


if __name__ == "__main__":
    print(machine())
    warnings.simplefilter("ignore", jem.AccuracyWarning)
    parts = {
        "maze": maze,
        "box": box,
        "box-errors": box_errors,
        "brute-force": brute_force,
        "rooms": rooms,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
