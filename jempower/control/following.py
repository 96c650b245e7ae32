"""An agent that follows the policy which a quantity finds."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jempower.base import Model
from jempower.control.agents import Agent, Decision, Scoring
from jempower.maps.run import empowerment_map
from jempower.numerics.pytrees import AnyArray
from jempower.quantities.cumulative import Cumulative
from jempower.quantities.empowerment import one_state
from jempower.runtime import kernels


class Follower(Agent):
    """Draws its action from `policy`, of shape [state, action]. Its score is the state's value."""

    model: Model
    policy: AnyArray
    found: tuple[AnyArray, AnyArray, AnyArray]  # each state's value, error and status
    scoring: Scoring = eqx.field(static=True)

    def _scoring(self) -> Scoring:
        return self.scoring

    def step(self, memory: Array, state: Any) -> tuple[Array, Decision]:
        return _draw(self.policy, self.found, memory, one_state(self.model, state))


@kernels.kernel
def _draw(policy: Array, found: tuple, key: Array, state: Array) -> tuple[Array, Decision]:
    key, used = jax.random.split(key)
    index = jax.random.categorical(used, jnp.log(policy[state])).astype(jnp.int32)
    value = jnp.where((state >= 0) & (state < len(policy)), found[0][state], jnp.nan)
    return key, Decision(index, index, value, found[1][state], found[2][state])


def follow(model: Model, quantity: Cumulative, *, tol: ArrayLike | None = None) -> Follower:
    """An agent that follows the best policy of a `Cumulative` quantity on a table."""
    if not isinstance(quantity, Cumulative):
        raise TypeError(f"follow takes a Cumulative quantity, got {quantity!r:.60}; use greedy")
    found = empowerment_map(model, quantity=quantity, tol=tol, distributions=True)
    scores = found.value, found.error, found.status
    return Follower(model, found.distribution, scores, Scoring.of(quantity, ahead=False))
