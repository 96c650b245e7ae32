"""Simulators as a user would write them."""

import math

import jax.numpy as jnp
import numpy as np

import jempower as jem


def _growth(state, harvest):
    return state + 0.8 * state * (1 - state / 4) - 0.3 * jnp.tanh(state) * harvest


def fishery():
    options = {"sensor_std": 0.03, "names": ("stock",), "region": ((0.1, 5),)}
    return jem.Simulator(_growth, [0.0, 1.0, 2.0], **options)


def _relaxation(state, force, params):
    position, speed = state
    for _ in range(4):
        speed += 0.08 * (params["damping"] * (1 - position**2) * speed - position + force)
        position += 0.08 * speed
    return jnp.array([position, speed])


def oscillator(noise=0.1, forces=5, gusts=0.0):
    """Van der Pol's."""
    return jem.Simulator(
        _relaxation,
        np.linspace(-1.8, 1.8, forces),
        sensor_std=noise,
        process_std=[0, gusts],
        params={"damping": 0.7},
        names=("position", "speed"),
        region=((-2, 2), (-2, 2)),
    )


def _drive(state, action):
    x, y, heading = state
    speed = action[0] / (1 + 0.2 * (x**2 + y**2))  # The mud deepens away from the origin.
    heading += action[1] * speed
    return jnp.array([x + speed * jnp.cos(heading), y + speed * jnp.sin(heading), heading])


def car():
    return jem.Simulator(
        _drive,
        [[1, -0.6], [1, 0], [1, 0.6], [-0.5, 0]],
        sensor_std=0.2,
        periods=(None, None, 2 * math.pi),
        names=("x", "y", "heading"),
        region=((-3, 3), (-3, 3), 0),
    )


def network():
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(6, 6)) / 2
    return jem.Simulator(
        lambda state, push: jnp.tanh(weights @ state) + push,
        rng.normal(size=(4, 6)),
        sensor_std=0.5,
        names=tuple("abcdef"),
        region=((-2, 2), (-2, 2), 0.5, -1, 0, 1),
    )


def _arm(state, torques):
    angles, speeds = jnp.split(state, 2)
    speeds += 0.3 * (torques - jnp.sin(angles) + 0.5 * jnp.sin(angles[::-1] - angles))
    return jnp.concatenate([angles + 0.3 * speeds, speeds])


def coupled():
    """Two pendulums on a spring."""
    torques = [[1, 0], [-1, 0], [0, 1], [0, -1]]
    region = (-2, 2), (-2, 2), 0.5, 0
    return jem.Simulator(_arm, torques, sensor_std=0.15, names=tuple("abcd"), region=region)


def walker():
    options = {"sensor_std": 0.05, "process_std": 0.1, "terminal": lambda x: x[0] > 1}
    return jem.Simulator(lambda x, u: x + u, [-0.1, 0, 0.1], **options)
