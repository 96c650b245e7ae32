"""Control with continuous actions: push up the slope of the linearised empowerment."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jempower import checks
from jempower.base import AnyArray, Result
from jempower.control.agents import Agent, Decision
from jempower.models.simulator import Simulator
from jempower.quantities import linearised
from jempower.quantities.empowerment import one_state


class Gradient(Agent):
    model: Simulator
    power: AnyArray
    horizon: int = eqx.field(static=True)

    __hash__ = Agent.__hash__

    def step(self, memory: Array, state: Any) -> tuple[Array, Decision]:
        state = one_state(self.model, state).astype(checks.working_dtype())
        ready = linearised.LinearLookahead(self.model, len(state), self.horizon, None, self.power)
        settings = checks.in_working_precision((ready.power, ready.tol))
        return _decide(ready.model, *settings, memory, state, self.horizon)  # type: ignore[call-arg]


@functools.partial(jax.jit, static_argnames="horizon")
def _decide(
    model: Simulator, power: Array, tol: Array, key: Array, state: Array, horizon: int
) -> tuple[Array, Decision]:
    actions = model.actions.astype(state.dtype)
    idle = jnp.clip(0, actions.min(0), actions.max(0))

    def ahead(action: Array) -> tuple[tuple[Array, Array], Result]:
        after = model.step(state, action)
        result = linearised.solve(model, after, power, tol, horizon)
        return (result.value, after), result

    # Forward mode, since controls are few, and reverse mode would store the whole path.
    (slope, pushes), result = jax.jacfwd(ahead, has_aux=True)(idle)
    key, used = jax.random.split(key)
    # On level ground, such as hanging at rest, a control that has any effect goes either way.
    up = jnp.where(slope == 0, jax.random.bernoulli(used, shape=slope.shape), slope > 0)
    action = jnp.where(up, actions.max(0), actions.min(0))
    action = jnp.where(pushes.any(0) & jnp.isfinite(slope + result.value), action, idle)
    return key, Decision(action, jnp.array(-1), result.value, result.error, result.status)


def gradient(model: Simulator, horizon: int, *, power: ArrayLike = 1.0) -> Agent:
    """An agent that sets each control to the end of its range that raises empowerment.

    The empowerment is that of `empowerment(..., power=power)`, and a control's range runs from its
    least to its greatest value in the model's `actions`. The rule is that of Tiomkin, Nemenman,
    Polani and Tishby (2024). It needs short steps.
    """
    if not isinstance(model, Simulator):
        raise TypeError(
            f"continuous actions need a Simulator or a learned model, got {model!r:.60}"
        )
    horizon = checks.whole_number(horizon, "horizon")
    return Gradient(model, checks.scalars({"power": power}, {})["power"], horizon)
