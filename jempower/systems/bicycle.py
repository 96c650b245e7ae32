"""Randlov and Alstrom's bicycle, which only has to stay up."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jempower import checks
from jempower.models.capture import Function
from jempower.models.environment import Environment
from jempower.models.simulator import Simulator

# Each action is (torque on the handlebar, displacement of the rider).
ACTIONS = ((0.0, 0.0), (-2.0, 0.0), (2.0, 0.0), (0.0, -0.02), (0.0, 0.02))
MAX_ROLL, MAX_STEERING = math.radians(12), math.radians(80)
GRAVITY, DT = 9.82, 0.01
# In metres: the centre of mass's height and its distance behind the front wheel's contact point,
# the rider's centre above it, the wheelbase, and the wheels' radius.
HEIGHT, BEHIND, RIDER, WHEELBASE, RADIUS = 0.94, 0.66, 0.30, 1.11, 0.34
FRAME_MASS, WHEEL_MASS, RIDER_MASS = 15.0, 1.7, 60.0


def _step(state: Array, action: Array, p: dict[str, Array]) -> Array:
    (roll, steering, roll_speed, steering_speed), (torque, shift) = state, action
    mass, wheel, spin = FRAME_MASS + RIDER_MASS, WHEEL_MASS * RADIUS**2, p["speed"] / RADIUS
    inertia = 13 / 3 * FRAME_MASS * HEIGHT**2 + RIDER_MASS * (HEIGHT + RIDER) ** 2
    lean = roll + jnp.arctan(shift / HEIGHT)
    # The signed curvatures of the paths of the two wheels and of the centre of mass.
    front, back = jnp.sin(steering) / WHEELBASE, jnp.tan(steering) / WHEELBASE
    centre = back / jnp.sqrt(1 + ((WHEELBASE - BEHIND) * back) ** 2)
    outward = p["speed"] ** 2 * (WHEEL_MASS * RADIUS * (front + back) + mass * HEIGHT * centre)
    toppling = mass * HEIGHT * GRAVITY * jnp.sin(lean)
    rolling = (toppling - jnp.cos(lean) * (wheel * spin * steering_speed + outward)) / inertia
    turning = (torque - 1.5 * wheel * spin * roll_speed) / (0.5 * wheel)
    roll_speed, steering_speed = roll_speed + DT * rolling, steering_speed + DT * turning
    roll, steering = roll + DT * roll_speed, steering + DT * steering_speed
    steering_speed = jnp.where(jnp.abs(steering) > MAX_STEERING, 0, steering_speed)
    steering = jnp.clip(steering, -MAX_STEERING, MAX_STEERING)
    return jnp.stack([roll, steering, roll_speed, steering_speed])


def _wobbly_step(key: Array, state: Array, action: Array, p: dict[str, Array]) -> Array:
    wobble = p["noise"] * jax.random.uniform(key, minval=-1, maxval=1)
    return _step(state, action.at[1].add(wobble), p)


def _has_fallen(state: Array) -> Array:
    return jnp.abs(state[0]) > MAX_ROLL


@checks.standard_promotion()
def bicycle(
    *,
    sensor_std: ArrayLike | Sequence[float] = 0.1,
    hold: int = 20,
    noise: float = 0.0,
    speed: ArrayLike = 10 / 3.6,
) -> Simulator | Environment:
    """A bicycle with state (roll, steering, roll_speed, steering_speed). In SI units.

    It rides at a constant speed, in Euler steps of 0.01 s, and falls at a roll of 12 degrees. The
    actions are to do nothing, to turn the handlebar with 2 N m, and to lean by 2 cm, either way.

    Args:
        noise: The rider's displacement is off by up to this much at every step, uniformly. The
            original has 0.02. With noise it is an `Environment`, and otherwise a `Simulator`.
    """
    options: dict[str, Any] = {
        "sensor_std": sensor_std,
        "terminal": Function.built_in(_has_fallen),
        "hold": hold,
        "names": ("roll", "steering", "roll_speed", "steering_speed"),
        "units": ("rad", "rad", "rad/s", "rad/s"),
        "region": ((-MAX_ROLL, MAX_ROLL), 0, (-1, 1), 0),
        "name": "bicycle",
    }
    params = checks.scalars({"speed": speed}, {})
    if not noise:
        return Simulator(Function.built_in(_step), ACTIONS, params=params, **options)
    params |= checks.scalars({"noise": noise}, {})
    return Environment(_wobbly_step, ACTIONS, params=params, **options)
