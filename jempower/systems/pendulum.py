"""The torque-limited pendulum of Jung and Polani's first experiment."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jempower import checks
from jempower.models.capture import Function
from jempower.models.simulator import Simulator
from jempower.numerics.angles import wrap
from jempower.systems.mechanics import TURN, Mechanism, runge_kutta, sin


def _step(state: Array, torque: Array, p: dict[str, Array]) -> Array:
    inertia, weight = p["mass"] * p["length"] ** 2, p["mass"] * p["gravity"] * p["length"]

    def rates(angle: Array, speed: Array) -> tuple:
        return speed, (weight * sin(angle) - p["friction"] * speed + torque) / inertia

    angle, speed = runge_kutta(rates, state, p["dt"])
    return jnp.stack([wrap(angle, TURN), jnp.clip(speed, -p["max_speed"], p["max_speed"])])


def swing_up_cost(state: Array) -> Array:
    """A goal for the methods that need one: 0 within 0.1 rad of upright, and else quadratic."""
    angle, speed = wrap(state[0], TURN), state[1]
    return jnp.where(jnp.abs(angle) < 0.1, 0, angle**2 + 0.1 * speed**2)


@checks.standard_promotion()
def pendulum(
    *,
    sensor_std: ArrayLike | Sequence[float] = 0.1,
    hold: int = 1,
    torques: ArrayLike | Sequence[float] = (-5.0, -2.5, 0.0, 2.5, 5.0),
    mass: ArrayLike = 1.0,
    length: ArrayLike = 1.0,
    gravity: ArrayLike = 9.81,
    friction: ArrayLike = 0.05,
    max_speed: ArrayLike = 10.0,
    dt: ArrayLike = 0.2,
) -> Simulator:
    """A pendulum with state (angle, speed), where angle 0 is upright. In SI units.

    mass length^2 acceleration = mass gravity length sin(angle) - friction speed + torque.
    The speed is clipped after each step of `dt` seconds.
    """
    sizes = {"mass": mass, "length": length, "max_speed": max_speed, "dt": dt}
    params = checks.scalars(sizes, {"gravity": gravity, "friction": friction})
    return Mechanism(
        Function.built_in(_step),
        torques,
        sensor_std=sensor_std,
        periods=(TURN, None),
        params=params,
        hold=hold,
        names=("angle", "speed"),
        units=("rad", "rad/s"),
        region=((-math.pi, math.pi), (-10, 10)),
        name="pendulum",
    )
