"""Storck, Hochreiter and Schmidhuber's tables, the planner, and the pendulum learned online.

python benchmarks/exploration.py [speed] [table1] [table2] [others] [pendulum]
"""

import math
import random
import sys
import warnings

import numba
import numpy as np
from common import machine, problems, timed

import jempower as jem
from jempower import exploration
from jempower.runtime.workers import run_chunks
from jempower.systems.pendulum import swing_up_cost

TABLE_1 = {  # steps: random search, entropy change, probability change
    1: (204.93, 204.93, 204.93),
    1024: (2.97, 67.73, 65.49),
    2048: (3.40, 40.59, 21.98),
    4096: (2.74, 10.57, 5.30),
    8192: (3.72, 4.08, 3.88),
    16384: (4.11, 2.44, 2.30),
    32768: (3.43, 1.27, 1.44),
    65536: (2.03, 0.76, 0.88),
    131072: (1.58, 0.54, 0.59),
    262144: (1.07, 0.35, 0.35),
}
TABLE_2 = {
    "random": {170: 3.0e6, 370: 2.9e7},
    "rdia": {170: 1.1e6, 370: 2.5e6, 459: 2.6e7, 460: 6.8e7},
}


@numba.njit(nogil=True)
def _rdia(sums, seed, steps):
    random.seed(seed)
    states, actions, _ = sums.shape
    counts, totals, state = np.zeros(sums.shape, np.int64), np.zeros((states, actions)), 0
    q, entropies = np.zeros((states, actions)), np.zeros((states, actions))
    for _ in range(steps):
        explores, top, ties, action = random.random() < 0.1, q[state].max(), 0, 0
        for other in range(actions):
            if explores or q[state, other] == top:
                ties += 1
                action = other if random.random() * ties < 1 else action
        after = min(np.searchsorted(sums[state, action], random.random(), "right"), states - 1)
        counts[state, action, after] += 1
        totals[state, action] += 1
        entropy, total = 0.0, totals[state, action]
        for count in counts[state, action]:
            if count:
                entropy -= count / total * np.log(count / total)
        target = abs(entropy - entropies[state, action]) + 0.9 * q[after].max()
        q[state, action] += 0.5 * (target - q[state, action])
        entropies[state, action], state = entropy, after
    return counts


def compiled_rdia(sums, steps, seeds):
    """The paper's loop compiled by Numba, with a thread for each core. `sums` runs over a table."""
    run_chunks(lambda seed, *_: _rdia(sums, seed, steps), seeds, 1)


def speed():
    for world in jem.systems.chain(10), jem.systems.chain(100), jem.systems.taxi():
        explorer, table = (
            exploration.rdia(world.num_states, world.num_actions),
            world.to_dense().cumsum(2),
        )

        def ours(world=world, explorer=explorer):
            return exploration.run(world, explorer, 10**6, seeds=8, checkpoints=[]).steps

        cold = timed(ours)[1]
        compiled_rdia(table, 200_000, 2)
        rounds = [
            (
                8e6 / timed(ours)[1],
                2e6 / timed(lambda table=table: compiled_rdia(table, 10**6, 2))[1],
            )
            for _ in range(2)
        ]
        fast, slow = np.median(rounds, 0)
        print(
            f"{world}: cold {cold:.1f} s; {fast:.3g} steps a second, "
            f"compiled loop {slow:.3g}, ratio {fast / slow:.0f}",
            flush=True,
        )


def table1():
    explorers = [
        exploration.random(10, 10),
        *(exploration.rdia(10, 10, gain=g) for g in ("entropy", "probability", "kl")),
    ]
    curves = [
        exploration.run(
            jem.systems.chain(10), e, 2**18, seeds=64, checkpoints=list(TABLE_1)
        ).curves["distance"]
        for e in explorers
    ]
    print(
        "Table 1: the mean of 64 seeds +- their deviation (the paper's)",
        *(e.label for e in explorers),
    )
    for k, (steps, paper) in enumerate(TABLE_1.items()):
        cells = (
            f"{x[:, k].mean():.2f} +- {x[:, k].std():.2f} ({p})"
            for x, p in zip(curves, [*paper, "-"], strict=True)
        )
        print(steps, *cells, sep=" | ", flush=True)


def table2():
    print("Table 2: explorer, entropy, steps (the paper's), distance; medians of 4 seeds")
    for name, goals in (TABLE_2 | {"planner": dict.fromkeys((170, 370, 459), "-")}).items():
        explorer, times = getattr(exploration, name)(100, 100), np.geomspace(1e4, 2e8, 500).round()
        for result in exploration.stream(
            jem.systems.chain(100), explorer, 2 * 10**8, seeds=4, checkpoints=times
        ):
            if (result.curves["entropy"].max(1) >= max(goals)).all():
                break
        for goal, paper in goals.items():
            first = np.argmax(result.curves["entropy"] >= goal, axis=1)
            steps, distance = (
                result.steps[first],
                np.median(result.curves["distance"][range(4), first]),
            )
            print(
                f"{name} | {goal} | {np.median(steps):.3g}, "
                f"{steps.min():.3g} to {steps.max():.3g} ({paper}) | {distance:.1f}",
                flush=True,
            )


def others():
    rng = np.random.default_rng(7)
    mixed = problems.random_table(rng, (200, 4, 200), 1)
    mixed[::10] = problems.random_table(rng, (20, 4, 200), 20)
    worlds = {
        "taxi": jem.systems.taxi(),
        "3 successors": jem.TabularMDP(problems.random_table(rng, (200, 4, 200), 3)),
        "a tenth noisy": jem.TabularMDP(mixed),
    }
    print("mean total variation after 1e4, 1e5 and 1e6 steps; medians of 4 seeds")
    for title, world in worlds.items():
        for make in exploration.random, exploration.rdia, exploration.planner:
            explorer = make(world.num_states, world.num_actions)
            result = exploration.run(world, explorer, 10**6, seeds=4, checkpoints=[1e4, 1e5])
            print(
                title,
                explorer.label,
                *(f"{x:.3g}" for x in np.median(result.curves["total_variation"], 0)),
                sep=" | ",
                flush=True,
            )


def until_balanced(explorer, episodes, seeds, episode_steps=500):
    """The transitions before the pole first stays within 0.3 rad of upright for 100 steps."""
    pendulum = jem.systems.pendulum()
    options = {"seeds": seeds, "start": [math.pi, 0], "episode_steps": episode_steps}
    for result in exploration.stream(pendulum, explorer, episodes * episode_steps, **options):
        ups = np.cumsum(abs(result.states[..., 0]) < 0.3, axis=1)
        held = ups[:, 100:] - ups[:, :-100] == 100
        if held.any(1).all():
            break
    return np.where(held.any(1), held.argmax(1) + 1, np.inf)


def pendulum():
    system = jem.systems.pendulum()
    steps, seconds = timed(lambda: until_balanced(exploration.optimistic(system), 3, 10))
    print(f"optimistic: {np.sort(steps)}, median {np.median(steps)}, {seconds:.0f} s", flush=True)
    for cells in 25, 50, 75, 100:
        steps = until_balanced(exploration.rmax(system, swing_up_cost, cells), 60, 2)
        print(f"RMAX on {cells} x {cells}: {np.sort(steps)}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", jem.AccuracyWarning)
    print(machine())
    for part in speed, table1, table2, others, pendulum:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
