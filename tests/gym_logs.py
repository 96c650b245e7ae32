"""Logs of Gymnasium's classic systems under random actions, and their true dynamics in JAX."""

import math

import gymnasium
import jax.numpy as jnp
import numpy as np
import pandas

import jempower as jem


def record(name, columns, path, seed, *, hold=1, series=False, start=None, rows=600):
    """Write about `rows` steps as CSV. Each action is kept for up to `hold` steps."""
    env, rng, lines, episode = gymnasium.make(name), np.random.default_rng(seed), [], 0
    env.action_space.seed(seed)
    while len(lines) < rows:
        seen, ended, left = env.reset(seed=1000 * seed + episode)[0], False, 0
        if start is not None:
            seen = env.unwrapped.state = start(rng)
        while not ended:
            if not left:
                action, left = env.action_space.sample(), 1 + rng.integers(hold)
            left -= 1
            after, _, terminated, truncated, _ = env.step(action)
            line = dict(
                zip(columns, seen, strict=True), action=np.ravel(action)[0], episode=episode
            )
            line |= {} if series else {f"next_{k}": x for k, x in zip(columns, after, strict=True)}
            lines.append(line | {"terminated": terminated, "truncated": truncated})
            seen, ended = after, terminated or truncated
        episode += 1
    pandas.DataFrame(lines).to_csv(path, index=False)


def _cartpole(state, action):
    _, speed, angle, spin = state
    push = (20.0 * action - 10 + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
    turn = (9.8 * jnp.sin(angle) - jnp.cos(angle) * push) / (2 / 3 - jnp.cos(angle) ** 2 / 22)
    return state + 0.02 * jnp.array([speed, push - turn * jnp.cos(angle) / 22, spin, turn])


def _pendulum(state, torque):
    speed = jnp.clip(state[1] + 0.05 * (15 * jnp.sin(state[0]) + 3 * torque), -8, 8)
    return jnp.array([state[0] + 0.05 * speed, speed])


def _car(state, action):
    speed = jnp.clip(state[1] + 0.001 * (action - 1) - 0.0025 * jnp.cos(3 * state[0]), -0.07, 0.07)
    place = jnp.clip(state[0] + speed, -1.2, 0.6)
    return jnp.array([place, jnp.where((place <= -1.2) & (speed < 0), 0, speed)])


def cartpole():
    def fallen(state):
        return (abs(state[0]) > 2.4) | (abs(state[2]) > math.radians(12))

    return jem.Simulator(_cartpole, [0, 1], sensor_std=0.05, terminal=fallen)


def pendulum():
    return jem.Simulator(_pendulum, [-2.0, 0, 2], sensor_std=0.1, periods=(2 * math.pi, None))


def car():
    def arrived(state):
        return (state[0] >= 0.5) & (state[1] >= 0)

    return jem.Simulator(_car, [0, 1, 2], sensor_std=[0.002, 0.0005], terminal=arrived)
