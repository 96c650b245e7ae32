"""Control without rewards, gradients and pruning.

python benchmarks/control.py [decision] [gradients] [pruning] [pendulum] [acrobot] [continuous]
[taxi]
"""

import functools
import math
import statistics
import sys
import warnings

import jax
import numpy as np
from common import balanced_from, machine, timed
from learned import learn
from maps import baseline, baseline_chunk

import jempower as jem
from jempower.systems.acrobot import SWING_UP
from jempower.systems.pendulum import swing_up_cost

PENDULUM, HANGING = jem.systems.pendulum(), [math.pi, 0.0]


def random_states(count, seed):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 2)) * [math.pi, 10]


def median_seconds(function, repeats=5):
    function()
    return statistics.median(timed(function)[1] for _ in range(repeats))


def decision():
    agent, states = jem.control.greedy(PENDULUM), random_states(20, 1)
    memory, step = agent.init(), jax.jit(jax.vmap(PENDULUM.step, (None, 0)))
    cold = timed(lambda: agent.step(memory, states[0]))[1]
    keys = jax.random.split(jax.random.key(0), 5)

    def ours():
        return [int(agent.step(memory, state)[1].index) for state in states]

    def one_call():
        return [
            int(baseline_chunk(PENDULUM, step(x, PENDULUM.actions), keys, 3).argmax())
            for x in states
        ]

    def all_cores():
        return [
            baseline(PENDULUM, np.array(step(x, PENDULUM.actions)), 3, 1).argmax() for x in states
        ]

    for warm_up in ours, one_call, all_cores:
        warm_up()
    rounds = [[median_seconds(ours), timed(one_call)[1], timed(all_cores)[1]] for _ in range(3)]
    fast, *slow = np.median(rounds, 0) / len(states) * 1e3
    print(
        f"a decision: cold {cold:.0f} s, warm {fast:.2f} ms; the baseline {slow[0]:.0f} ms "
        f"in one call, {slow[1]:.0f} ms on all cores; ratio {min(slow) / fast:.0f}"
    )


def gradients():
    states, step = random_states(100, 2).astype(np.float32), 1e-5

    def value(inputs):
        return jem.empowerment(jem.systems.pendulum(mass=inputs[2]), inputs[:2]).value

    inputs = np.column_stack([states, np.ones(len(states), np.float32)])
    values, slopes = (jax.jit(functools.partial(jax.lax.map, f)) for f in (value, jax.grad(value)))
    with jax.enable_x64():

        def exact(move):
            model, plan = jem.systems.pendulum(mass=1 + move[2]), jem.Plan(lattice=(192, 32))
            return jem.empowerment_map(model, states + move[:2], tol=1e-8, plan=plan).value

        differences = np.array([exact(move) - exact(-move) for move in step * np.eye(3)]).T / (
            2 * step
        )
    errors = np.abs(slopes(inputs) - differences).max(0)
    plain, both = (median_seconds(functools.partial(f, inputs)) for f in (values, slopes))
    print(
        f"gradients: worst error in angle, speed and mass {errors.round(4)}; value "
        f"{plain * 10:.2f} ms, gradient {both * 10:.2f} ms, ratio {both / plain:.1f}"
    )


def pruning():
    states = np.vstack([[0, 0], HANGING, random_states(14, 3)])
    whole = jem.empowerment_map(PENDULUM, states, 5).value
    for horizon in 5, 10, 20:
        run = functools.partial(jem.empowerment_map, PENDULUM, states, horizon, budget=256)
        result, seconds = run(), timed(run)[1]
        loss = f", worst loss {(1 - result.value / whole).max():.2%}" * (horizon == 5)
        print(
            f"horizon {horizon}: {seconds / len(states) * 1e3:.0f} ms a state, "
            f"upright {result.value[0]:.2f}, "
            f"{np.sum(result.status == jem.Status.BUDGET_LIMIT)} of {len(states)} capped{loss}",
            flush=True,
        )


def pendulum():
    optimal, seconds = timed(lambda: jem.control.value_iteration(PENDULUM, swing_up_cost))
    print(f"value iteration on 1000 x 1000: {seconds:.0f} s")
    agents = {
        "empowerment": jem.control.greedy(PENDULUM),
        "learned": jem.control.greedy(learn(PENDULUM, 400, [math.pi, 10])),
        "value iteration": optimal,
    }
    for name, agent in agents.items():
        states = jem.control.run(
            PENDULUM, agent, np.vstack([HANGING, random_states(100, 4)]), 50
        ).states
        steps = balanced_from((abs(states[..., 0]) < 0.1) & (abs(states[..., 1]) < 0.5))
        level = balanced_from(abs(states[..., 0]) < 0.1)
        print(
            f"{name}: {steps[0]} steps from hanging ({level[0]} by angle alone); "
            f"{np.sum(steps[1:] <= 30)} of 100 balanced "
            f"({np.sum(level[1:] <= 30)}), "
            f"in a median of {np.median(steps[1:])} ({np.median(level[1:])})",
            flush=True,
        )


def handstands(model, horizon, seeds, most):
    """The step from which each run stays up for at least 100 steps, or infinity."""
    starts = np.array([np.random.default_rng(seed).uniform(-0.1, 0.1, 4) for seed in seeds])
    agent, paths = jem.control.greedy(model, horizon), [start[None] for start in starts]
    found = np.full(len(starts), np.inf)
    for done in range(0, most + 100, 100):
        if len(going := np.flatnonzero(np.isinf(found))):
            episode = jem.control.run(model, agent, [paths[k][-1] for k in going], 100, key=done)
            for k, states in zip(going, episode.states, strict=True):
                paths[k] = path = np.vstack([paths[k], states[1:]])
                since = balanced_from((np.cos(path[:, 0]) < -0.95) & (abs(path[:, 1]) < 0.6))
                found[k] = since if since <= done else np.inf
    return found


def acrobot():
    # The settings were chosen on other seeds.
    steps = handstands(jem.systems.acrobot(**SWING_UP), 4, range(5000, 5060), 2000)
    for count in 20, len(steps):
        print(
            f"acrobot: {np.isfinite(steps[:count]).sum()} of {count}, "
            f"median {np.median(steps[:count])}"
        )
    print(np.sort(steps), flush=True)


def continuous():
    starts = np.vstack(
        [[0, math.pi, 0, 0], np.random.default_rng(5).uniform(-1, 1, (19, 4)) * [1, math.pi, 1, 3]]
    )
    cases = [(jem.systems.pendulum(dt=0.01), 50, 0, starts[:, 1::2])]
    cases += [(jem.systems.cartpole(), horizon, 1, starts) for horizon in (30, 40, 50)]
    for model, horizon, angle, states in cases:
        steps = round(15 / model.params["dt"])
        episode = jem.control.run(model, jem.control.gradient(model, horizon), states, steps)
        seconds = balanced_from(abs(episode.states[..., angle]) < 0.1) * model.params["dt"]
        print(
            f"{model.name}, horizon {horizon}: {seconds[0]:.1f} s from hanging; "
            f"{np.sum(seconds < 12)} of 20 held",
            flush=True,
        )


def bicycle():
    model = jem.systems.bicycle()
    starts = np.random.default_rng(0).uniform(-1, 1, (20, 4)) * [0.1, 0, 0.3, 0]
    states = jem.control.run(model, jem.control.greedy(model), starts, 1000).states
    print(
        f"bicycle: {np.sum(abs(states[..., 0]).max(1) < math.radians(12))} of 20 stay up for 10 s"
    )


def reward():
    """A traced state's time beside a mapped one's."""
    for model, reach in (PENDULUM, [math.pi, 10]), (jem.systems.cartpole(), [0.5, 0.1, 0.5, 0.5]):
        states = np.random.default_rng(0).uniform(-1, 1, (10_000, len(reach))) * reach
        for tol in None, 0.03:
            value = functools.partial(jem.empowerment, model, tol=tol)
            traced = jax.jit(jax.vmap(lambda state, value=value: value(state).value))
            jobs = (
                functools.partial(jem.empowerment_map, model, states, tol=tol),
                functools.partial(traced, states),
            )
            mapped, looped = (min(timed(job)[1] for _ in range(3)) / 10 for job in jobs)
            print(
                f"{model.name}, tol {tol}: {mapped:.3f} ms in a map, {looped:.3f} under jit(vmap)"
            )


def taxi():
    model = jem.systems.taxi()
    starts = np.flatnonzero(np.arange(500) // 4 % 5 < 4)  # The passenger waits.
    print("taxi, 100 steps: horizon; shares that pick up, deliver, end at the centre")
    for horizon in range(1, 6):
        states = jem.control.run(model, jem.control.greedy(model, horizon), starts, 100).states
        aboard = states // 4 % 5 == 4
        shares = aboard.any(1), (aboard[:, :-1] & ~aboard[:, 1:]).any(1), states[:, -1] // 20 == 12
        print(horizon, *(f"{x.mean():.0%}" for x in shares), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", jem.AccuracyWarning)
    print(machine())
    parts = decision, gradients, pruning, pendulum, acrobot, continuous, bicycle, reward, taxi
    for part in parts:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
