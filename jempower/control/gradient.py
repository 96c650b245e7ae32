"""Control with continuous actions: push up the slope of the linearised empowerment."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jempower import checks
from jempower.control.agents import Agent, Decision, Scoring
from jempower.models.simulator import Simulator
from jempower.quantities.empowerment import one_state
from jempower.quantities.linearised import Linearised, idle_action
from jempower.results import Result
from jempower.runtime import kernels
from jempower.runtime.executor import Executor


class Gradient(Agent):
    model: Simulator
    quantity: Linearised

    def _scoring(self) -> Scoring:
        return Scoring.of(self.quantity)

    @checks.standard_promotion()
    def step(self, memory: Array, state: Any) -> tuple[Array, Decision]:
        state = one_state(self.model, state)
        return _decide(self.model.ready(state)[0], self.quantity, memory, state)


@kernels.kernel
def _decide(
    model: Simulator, quantity: Linearised, key: Array, state: Array
) -> tuple[Array, Decision]:
    actions, idle = model.actions.astype(state.dtype), idle_action(model)
    executor = Executor(quantity, model, state)

    def ahead(action: Array) -> tuple[tuple[Array, Array], Result]:
        after = model.step(state, action)
        result = executor.solve(executor.prepare(after), quantity.default_tol)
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
    Polani and Tishby (2024). It needs short steps. It looks past `terminal`, since wherever doing
    nothing would fail, that empowerment is 0 and has no slope.
    """
    if not isinstance(model, Simulator):
        raise TypeError(
            f"continuous actions need a Simulator or a learned model, got {model!r:.60}"
        )
    return Gradient(model.replace(terminal=None), Linearised(horizon, power))
