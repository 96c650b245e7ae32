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
from jempower.base import GRAVITY, RANKS, AnyArray, Result, Status
from jempower.channels import plans, traced
from jempower.channels.mixture import Mixture
from jempower.channels.plans import Plan
from jempower.control.agents import Agent, Decision, best, next_draw
from jempower.maps.run import empowerment_map
from jempower.models import propagation
from jempower.models.simulator import Simulator
from jempower.models.tabular import TabularMDP
from jempower.numerics.xla import dot
from jempower.quantities.continuous import ContinuousLookahead
from jempower.quantities.empowerment import Model, one_state, require_model
from jempower.quantities.outcomes import outcomes, with_fate
from jempower.runtime import batching

# Scores this close, as a share of `tol`, are tied: rounding alone can part them.
TIE = 1e-3
DEFAULT_TOL = 0.01


class TabularGreedy(Agent):
    """Looks its scores up."""

    model: TabularMDP
    scores: AnyArray  # [state, action]
    statuses: AnyArray  # [state, action]: the worst among the successors
    margin: AnyArray

    __hash__ = Agent.__hash__

    def step(self, memory: Array, state: Any) -> tuple[Array, Decision]:
        tables = checks.in_working_precision((self.scores, self.statuses, self.margin))
        return _look_up(*tables, memory, one_state(self.model, state))


@jax.jit
def _look_up(
    scores: Array, statuses: Array, margin: Array, key: Array, state: Array
) -> tuple[Array, Decision]:
    key, draw = next_draw(key)
    row = jnp.where((state >= 0) & (state < len(scores)), scores[state], jnp.nan)
    index = best(row, draw, margin)
    return key, Decision(index, index, row[index], margin / 2, statuses[state, index])


def _each(function: Callable, batch: Any) -> Any:
    return lax.map(function, batch) if jax.default_backend() == "cpu" else jax.vmap(function)(batch)


def successor_values(
    lookahead: ContinuousLookahead, state: Array, score: Callable[[Result], Array] | None = None
) -> Result:
    """Each action's successor's empowerment, averaged over the process noise.

    All are solved roughly, and then to `tol` only if another might beat the best by that much.
    `score` ranks them otherwise than by value; it must move no more than the value does.
    """
    model, count = lookahead.model, lookahead.model.num_actions
    successors = jax.vmap(model.step, (None, 0))(state, jnp.asarray(model.actions))[:, None]
    weights = np.ones(1, state.dtype)
    if model.process_std is not None:
        points, weights = propagation.cubature(len(state), 0, state.dtype)
        successors += points * model.process_std
    mixtures, fates = jax.vmap(lambda x: outcomes(model, x, lookahead.horizon, lookahead.budget))(
        successors.reshape(-1, len(state))
    )

    def solve(mixture: Mixture) -> Result:
        return traced.solve(mixture, lookahead.tol, lookahead.plan)

    def averaged(solved: Result) -> Result:
        found = jax.vmap(with_fate)(solved, fates)
        status = jnp.asarray(GRAVITY)[jnp.asarray(RANKS)[found.status].reshape(count, -1).max(1)]
        found = dataclasses.replace(found, distribution=None, sequences=None, status=None)
        found = jax.tree.map(lambda x: dot(x.reshape(count, -1), weights), found)
        return dataclasses.replace(found, status=status)

    if lookahead.plan is not None or lookahead.tol >= plans.ROUGH_TOL:
        return averaged(_each(solve, mixtures))
    solved = _each(traced.roughly, mixtures)
    rough = averaged(solved)
    scores = rough.value if score is None else score(rough)
    leader = jnp.arange(count) == jnp.nanargmax(scores)
    rivals = ~leader & ~(scores + rough.error <= jnp.nanmax(scores) + lookahead.tol)
    failed = (solved.status != Status.CONVERGED).reshape(count, -1).any(1)
    again = (rivals | (leader & (failed | rivals.any()))).repeat(len(weights))
    return averaged(
        _each(lambda one: batching.only_if(one[0], solve, *one[1:]), (again, mixtures, solved))
    )


class Greedy(Agent):
    """Solves every successor at every step."""

    model: Simulator
    horizon: int = eqx.field(static=True)
    tol: float = eqx.field(static=True)
    plan: Plan | None = eqx.field(static=True)
    budget: int | None = eqx.field(static=True)

    __hash__ = Agent.__hash__

    def step(self, memory: Array, state: Any) -> tuple[Array, Decision]:
        state = one_state(self.model, state).astype(checks.working_dtype())
        settings = self.horizon, self.tol, self.plan, self.budget
        return batching.on_one_core(_decide, "settings")(
            self.model.for_kernels(len(state), settings), memory, state, settings
        )


def _decide(model: Simulator, key: Array, state: Array, settings: tuple) -> tuple[Array, Decision]:
    lookahead = ContinuousLookahead(model, len(state), *settings)
    key, draw = next_draw(key)
    found = lax.stop_gradient(successor_values(lookahead, lax.stop_gradient(state)))
    index = best(found.value, draw, TIE * lookahead.tol)
    # From a sound state, a successor can be invalid only because the step diverged.
    diverged = (found.status[index] == Status.INVALID_INPUT) & jnp.isfinite(state).all()
    status = jnp.where(diverged, Status.DIVERGED, found.status[index]).astype(jnp.int8)
    return key, Decision(
        model.actions[index], index, found.value[index], found.error[index], status
    )


def greedy(
    model: Model,
    horizon: int = 3,
    *,
    tol: ArrayLike | None = None,
    plan: Plan | None = None,
    budget: int | None = None,
) -> Agent:
    """An agent that takes the action whose successor has the highest expected empowerment.

    The successor is one step away, whatever the model's `hold`. Ties go by the agent's key. A
    table is mapped once, here. The options are those of `empowerment`, but for a simulator `tol`
    is how far the chosen successor may be from the best, 0.01 by default. One without a close
    rival is solved only to 0.03.
    """
    require_model(model)
    horizon = checks.whole_number(horizon, "horizon")
    if isinstance(model, TabularMDP):
        found = empowerment_map(model, None, horizon, tol=tol, plan=plan, budget=budget)
        table = model.transitions.matrix()
        statuses = GRAVITY[
            np.maximum.reduceat(RANKS[found.status[table.indices]], table.indptr[:-1])
        ]
        scores, statuses = (
            x.reshape(-1, model.num_actions) for x in (table @ found.value, statuses)
        )
        return TabularGreedy(model, scores, statuses, 2 * np.nanmax(found.error))
    tol = float(checks.tolerance(tol, DEFAULT_TOL))
    if model.dims:  # Wrong options are refused now, and each step has less to do.
        model = ContinuousLookahead(model, model.dims, horizon, tol, plan, budget).model
    return Greedy(model, horizon, tol, plan, budget)
