"""Control without rewards: take the action whose successor has the highest empowerment."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jempower import checks
from jempower.base import GRAVITY, RANKS, AnyArray, Model, PyTree, Quantity, Result, Status
from jempower.channels.plans import ROUGH_TOL, Plan
from jempower.control.agents import Agent, Decision, best, next_draw
from jempower.maps.run import empowerment_map
from jempower.numerics.xla import dot
from jempower.quantities.empowerment import as_quantity, one_state, require_model
from jempower.runtime import batching, kernels
from jempower.runtime.executor import Executor, Planned

# Scores this close, as a share of `tol`, are tied: rounding alone can part them.
TIE = 1e-3
DEFAULT_TOL = 0.01
# The successors that are drawn for each action, where a step is random.
SAMPLES = 8


class TabularGreedy(Agent):
    """Looks its scores up."""

    model: Model
    scores: AnyArray  # [state, action]
    statuses: AnyArray  # [state, action]: the worst among the successors
    margin: AnyArray

    def step(self, memory: Array, state: Any) -> tuple[Array, Decision]:
        tables = self.scores, self.statuses, self.margin
        return _look_up(*tables, memory, one_state(self.model, state))


@kernels.kernel
def _look_up(
    scores: Array, statuses: Array, margin: Array, key: Array, state: Array
) -> tuple[Array, Decision]:
    key, draw = next_draw(key)
    row = jnp.where((state >= 0) & (state < len(scores)), scores[state], jnp.nan)
    index = best(row, draw, margin)
    return key, Decision(index, index, row[index], margin / 2, statuses[state, index])


def successor_values(
    executor: Executor, state: PyTree, key: Array, score: Callable[[Result], Array] | None = None
) -> Result:
    """Each action's successor's value, averaged over the noise of that step.

    All are solved roughly, and then to `tol` only if another might beat the best by that much.
    `score` ranks them otherwise than by value; it must move no more than the value does.
    """
    model, tol = executor.model, float(executor.tol)
    count, samples = model.num_actions, SAMPLES if executor.facts.draws else 1
    successors, weights = jax.vmap(lambda action: model.successors(state, action, key, samples))(
        jnp.asarray(model.actions)
    )
    flat = jax.tree.map(lambda x: x.reshape(weights.size, *x.shape[2:]), successors)
    prepared = jax.vmap(executor.prepare)(flat)

    def solve(one: tuple, tol: float = tol, most_plans: int | None = None) -> Result:
        found = executor.solve(one, tol, most_plans)
        return Result(found.value, found.error, found.status, uncertainty=found.uncertainty)

    def averaged(found: Result) -> Result:
        status = jnp.asarray(GRAVITY)[jnp.asarray(RANKS)[found.status].reshape(count, -1).max(1)]
        found = dataclasses.replace(found, status=None)
        found = jax.tree.map(lambda x: dot(x.reshape(count, -1), weights[0].astype(x.dtype)), found)
        return dataclasses.replace(found, status=status)

    if tol >= ROUGH_TOL or not isinstance(executor.method, Planned) or executor.method.plan:
        return averaged(batching.each(solve, prepared))
    solved = batching.each(lambda one: solve(one, ROUGH_TOL, 1), prepared)
    rough = averaged(solved)
    scores = rough.value if score is None else score(rough)
    leader = jnp.arange(count) == jnp.nanargmax(scores)
    rivals = ~leader & ~(scores + rough.error <= jnp.nanmax(scores) + tol)
    failed = (solved.status != Status.CONVERGED).reshape(count, -1).any(1)
    again = (rivals | (leader & (failed | rivals.any()))).repeat(weights.shape[1])
    redo = jax.vmap(lambda needed, one, old: batching.only_if(needed, solve, one, old))
    return averaged(redo(again, prepared, solved))


class Greedy(Agent):
    """Solves every successor at every step."""

    model: Model
    quantity: Quantity
    tol: float = eqx.field(static=True)

    @checks.standard_promotion()
    def step(self, memory: Array, state: Any) -> tuple[Array, Decision]:
        state = one_state(self.model, state)
        model, facts = self.model.ready(state)
        return _decide(model, self.quantity, memory, state, tol=self.tol, code=facts.digest)


@kernels.kernel
def _decide(
    model: Model, quantity: Quantity, key: Array, state: PyTree, *, tol: float, code: str
) -> tuple[Array, Decision]:
    (key, draw), (model, state) = next_draw(key), lax.stop_gradient((model, state))
    own, step = jax.random.split(jax.random.fold_in(key, 1))
    found = successor_values(Executor(quantity, model, state, tol, own), state, step)
    index = best(found.value, draw, TIE * tol)
    # From a sound state, a successor can be invalid only because the step diverged.
    sound = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(state)]).all()
    diverged = (found.status[index] == Status.INVALID_INPUT) & sound
    status = jnp.where(diverged, Status.DIVERGED, found.status[index]).astype(jnp.int8)
    action = jnp.asarray(model.actions)[index]
    return key, Decision(action, index, found.value[index], found.error[index], status)


def greedy(
    model: Model,
    horizon: int | None = None,
    *,
    quantity: Quantity | None = None,
    tol: ArrayLike | None = None,
    plan: Plan | None = None,
    budget: int | None = None,
) -> Agent:
    """An agent that takes the action whose successor has the highest expected empowerment.

    The successor is one step away, whatever the model's `hold`. Ties go by the agent's key. A
    table is mapped once, here. The options are those of `empowerment`, but for other models `tol`
    is how far the chosen successor may be from the best, 0.01 by default. One without a close
    rival is solved only to 0.03.
    """
    require_model(model)
    quantity = as_quantity(quantity, horizon, plan, budget)
    if model.tabular:
        found = empowerment_map(model, quantity=quantity, tol=tol)
        table = model.transitions.matrix()
        worst = np.maximum.reduceat(RANKS[found.status[table.indices]], table.indptr[:-1])
        scores, statuses = (
            x.reshape(-1, model.num_actions) for x in (table @ found.value, GRAVITY[worst])
        )
        return TabularGreedy(model, scores, statuses, 2 * np.nanmax(found.error))
    tol = float(checks.tolerance(tol, DEFAULT_TOL))
    if model.dims:  # Wrong options are refused now.
        Executor(quantity, model, np.zeros(model.dims), tol)
    return Greedy(model, quantity, tol)
