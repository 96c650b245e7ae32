"""A pole that swings freely on a cart, which is pushed along an endless track."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jempower import checks
from jempower.models.capture import Function
from jempower.models.simulator import Simulator
from jempower.numerics.angles import wrap
from jempower.systems.mechanics import TURN, Mechanism, runge_kutta, sin


def _step(state: Array, force: Array, p: dict[str, Array]) -> Array:
    mass, arm = p["cart_mass"] + p["pole_mass"], p["pole_mass"] * p["half_length"]

    def rates(_: Array, angle: Array, velocity: Array, speed: Array) -> tuple:
        lean, upright = sin(angle), jnp.cos(angle)
        push = (force - p["friction"] * velocity + arm * speed**2 * lean) / mass
        inertia = 4 / 3 * p["half_length"] - arm * upright**2 / mass
        turning = (p["gravity"] * lean - upright * push) / inertia
        return velocity, speed, push - arm * turning * upright / mass, turning

    position, angle, *speeds = runge_kutta(rates, state, p["dt"])
    return jnp.stack([position, wrap(angle, TURN), *speeds])


@checks.standard_promotion()
def cartpole(
    *,
    sensor_std: ArrayLike | Sequence[float] = 0.1,
    hold: int = 1,
    forces: ArrayLike | Sequence[float] = (-10.0, 0.0, 10.0),
    cart_mass: ArrayLike = 1.0,
    pole_mass: ArrayLike = 0.1,
    half_length: ArrayLike = 0.5,
    gravity: ArrayLike = 9.8,
    friction: ArrayLike = 0.0,
    dt: ArrayLike = 0.02,
) -> Simulator:
    """A cart-pole with state (position, angle, velocity, speed); angle 0 is upright. In SI units.

    The equations and constants are those of Gymnasium's CartPole. But a step is four Runge-Kutta
    substeps where Gymnasium takes one Euler step, the pole may go all the way round, and the track
    has no end. `friction` brakes the cart in proportion to its velocity.
    """
    sizes = {"cart_mass": cart_mass, "pole_mass": pole_mass, "half_length": half_length, "dt": dt}
    return Mechanism(
        Function.built_in(_step),
        forces,
        sensor_std=sensor_std,
        periods=(None, TURN, None, None),
        params=checks.scalars(sizes, {"gravity": gravity, "friction": friction}),
        hold=hold,
        names=("position", "angle", "velocity", "speed"),
        units=("m", "rad", "m/s", "rad/s"),
        region=(0, (-math.pi, math.pi), 0, (-10, 10)),
        name="cartpole",
    )
