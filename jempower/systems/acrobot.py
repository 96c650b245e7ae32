"""Spong's acrobot: two links, with a motor at the elbow only."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jempower import checks
from jempower.models.capture import Function
from jempower.models.simulator import Simulator
from jempower.numerics.angles import wrap
from jempower.numerics.pytrees import AnyArray
from jempower.systems.mechanics import TURN, Mechanism, lqr_gains, runge_kutta, sin

# Each action is (share of the greatest torque, whether the balance controller acts).
ACTIONS = ((-1.0, 0.0), (1.0, 0.0), (0.0, 1.0))
MAX_SPEEDS = (4 * math.pi, 9 * math.pi)
# With these, and a horizon of 4, the greedy controller reaches the handstand.
SWING_UP: dict[str, Any] = {"hold": 2, "lower_link": True, "sensor_std": 0.2}


def _coefficients(p: dict[str, Any]) -> tuple[Any, ...]:
    """The two links' inertias about their joints, their coupling, and their gravity moments."""
    return (
        p["inertia1"] + p["mass1"] * p["centre1"] ** 2 + p["mass2"] * p["length1"] ** 2,
        p["inertia2"] + p["mass2"] * p["centre2"] ** 2,
        p["mass2"] * p["length1"] * p["centre2"],
        p["gravity"] * (p["mass1"] * p["centre1"] + p["mass2"] * p["length1"]),
        p["gravity"] * p["mass2"] * p["centre2"],
    )


def _balance_gains(p: dict[str, AnyArray]) -> AnyArray:
    """LQR gains from the linearisation about the handstand."""
    xp: Any = jnp if checks.is_traced(p) else np
    inner, outer, coupling, moment1, moment2 = _coefficients(p)
    with jax.default_matmul_precision("highest"):
        mobility = xp.linalg.inv(
            xp.array([[inner + outer + 2 * coupling, outer + coupling], [outer + coupling, outer]])
        )
        toppling = mobility @ xp.array([[moment1 + moment2, moment2], [moment2, moment2]])
        a = xp.block([[xp.zeros((2, 2)), xp.eye(2)], [toppling, xp.zeros((2, 2))]])
        return lqr_gains(a, xp.concatenate([xp.zeros(2), mobility[:, 1]]))


def _step(state: Array, action: Array, p: dict[str, Array]) -> Array:
    inner, outer, coupling, moment1, moment2 = _coefficients(p)
    from_handstand = jnp.concatenate([wrap(state[:2] - np.array([math.pi, 0]), TURN), state[2:]])
    balance = jnp.clip(-(p["gains"] * from_handstand).sum(), -p["max_torque"], p["max_torque"])
    torque = action[0] * p["max_torque"] + lax.stop_gradient(action[1]) * balance  # It is a switch.

    def rates(shoulder: Array, elbow: Array, v1: Array, v2: Array) -> tuple:
        bend, swing = coupling * jnp.cos(elbow), coupling * sin(elbow)
        m11, m12 = inner + outer + 2 * bend, outer + bend
        hang = moment2 * sin(shoulder + elbow)
        force1 = swing * v2 * (2 * v1 + v2) - moment1 * sin(shoulder) - hang
        force2 = torque - swing * v1**2 - hang
        determinant = m11 * outer - m12**2
        a1, a2 = outer * force1 - m12 * force2, m11 * force2 - m12 * force1
        return v1, v2, a1 / determinant, a2 / determinant

    after, limit = jnp.stack(runge_kutta(rates, state, p["dt"])), np.array(MAX_SPEEDS)
    return jnp.concatenate([wrap(after[:2], TURN), jnp.clip(after[2:], -limit, limit)])


def _lower_link(state: Array) -> Array:
    return jnp.stack([state[0] + state[1], state[2] + state[3]])


class Acrobot(Mechanism):
    """A simulator whose balancing gains follow its other parameters through a sweep."""

    __init__, __repr__ = Simulator.__init__, Simulator.__repr__

    def completed(self, params: dict[str, Array]) -> dict[str, Array]:
        return Mechanism.completed(self, params) | {"gains": _balance_gains(params)}


@checks.standard_promotion()
def acrobot(
    *,
    sensor_std: ArrayLike | Sequence[float] = 0.6,
    hold: int = 4,
    lower_link: bool = False,
    mass1: ArrayLike = 1.0,
    mass2: ArrayLike = 1.0,
    length1: ArrayLike = 1.0,
    centre1: ArrayLike = 0.5,
    centre2: ArrayLike = 0.5,
    inertia1: ArrayLike = 1.0,
    inertia2: ArrayLike = 1.0,
    gravity: ArrayLike = 9.8,
    max_torque: ArrayLike = 1.0,
    dt: ArrayLike = 0.2,
) -> Simulator:
    """An acrobot with state (shoulder, elbow, shoulder_speed, elbow_speed). In SI units.

    As in Gymnasium, it hangs at 0, and the handstand is at shoulder = pi. The actions are full
    torque each way, and "balance": LQR about the handstand with Q = I and R = 1, clipped to the
    torque limit and recomputed at every step. Link 1 is the upper one. `centre1` and `centre2` run
    from each link's joint to its centre of mass, and the inertias are about those centres.

    With `lower_link`, the sensor reads only that link's angle from the vertical, and its speed.

    The gains in `params["gains"]` follow from the other parameters here, so vary or differentiate
    those through this function, or in a sweep.
    """
    sizes = {
        "mass1": mass1,
        "mass2": mass2,
        "length1": length1,
        "centre1": centre1,
        "centre2": centre2,
        "inertia1": inertia1,
        "inertia2": inertia2,
        "gravity": gravity,
        "max_torque": max_torque,
        "dt": dt,
    }
    params = checks.scalars(sizes, {})
    return Acrobot(
        Function.built_in(_step),
        ACTIONS,
        sensor_std=sensor_std,
        periods=(TURN, TURN, None, None),
        params={**params, "gains": _balance_gains(params)},
        hold=hold,
        sensor=Function.built_in(_lower_link) if lower_link else None,
        sensor_periods=(TURN, None) if lower_link else None,
        names=("shoulder", "elbow", "shoulder_speed", "elbow_speed"),
        units=("rad", "rad", "rad/s", "rad/s"),
        region=((-math.pi, math.pi), (-math.pi, math.pi), 0, 0),
        name="acrobot",
    )
