"""Optimal control by fitted value iteration on a grid, to compare with."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jempower import checks, plot
from jempower.control.agents import Agent, Decision, Scoring, best, next_draw
from jempower.maps.grid import Grid
from jempower.maps.interpolation import Cell
from jempower.models.capture import Function
from jempower.models.simulator import Simulator
from jempower.numerics.pytrees import AnyArray
from jempower.quantities.empowerment import one_state
from jempower.runtime import kernels
from jempower.shortfalls import warn_once

MAX_SWEEPS = 10_000


class ValueIteration(Agent):
    """Takes the action with the least cost-to-go. Its score is minus that cost.

    Attributes:
        values: The cost-to-go at each state of `grid`, whose axes are in the state's order.
        error: A bound on how far more sweeps would move `values`.
    """

    model: Simulator
    labels: tuple[str, ...] = eqx.field(static=True)
    cost: Function
    grid: Grid
    discount: AnyArray
    values: AnyArray
    error: AnyArray

    def _scoring(self) -> Scoring:
        return Scoring("minus the cost-to-go")

    def step(self, memory: Array, state: Any) -> tuple[Array, Decision]:
        state = one_state(self.model, state)
        return _decide(self, memory, state)

    def plot(self, ax: Any = None) -> Any:
        """Draw minus the cost-to-go, so that good states are bright, and return the axes."""
        labels = self.labels
        return plot.grid(ax, self.grid, -np.asarray(self.values), labels, "minus the cost-to-go")


def _successors(agent: ValueIteration, state: Array) -> tuple[Float[Array, " action"], Cell]:
    """Each action's cost, and the cell that it leads to."""
    model = agent.model
    after = jax.vmap(model.step, (None, 0))(state, jnp.asarray(model.actions))
    costs = jax.vmap(agent.cost.__call__)(after).astype(state.dtype)
    if costs.shape != (model.num_actions,):
        raise ValueError(f"cost must return one number, got shape {costs.shape[1:]}")
    return costs, Cell.of(agent.grid, model.periods or [None] * len(state), after)


@kernels.kernel
def _decide(agent: ValueIteration, key: Array, state: Array) -> tuple[Array, Decision]:
    key, draw = next_draw(key)
    costs, cells = _successors(agent, state)
    scores = -(costs + agent.discount * cells.read(agent.values))
    index = best(scores, draw)
    return key, Decision(agent.model.actions[index], index, scores[index], agent.error)


@kernels.kernel
def _iterate(agent: ValueIteration, states: Array, tol: Array) -> tuple:
    costs, cells = jax.vmap(functools.partial(_successors, agent), out_axes=-1)(states)
    reach = agent.discount / (1 - agent.discount)

    def sweep(carry: tuple) -> tuple:
        values, _, count = carry
        new = (costs + agent.discount * cells.read(values)).min(0).reshape(values.shape)
        return new, reach * jnp.abs(new - values).max(), count + 1

    def unfinished(carry: tuple) -> Array:
        return (carry[1] > tol * jnp.abs(carry[0]).max()) & (carry[2] < MAX_SWEEPS)

    return lax.while_loop(unfinished, sweep, (agent.values, jnp.inf, 0))[:2]


def value_iteration(
    model: Simulator,
    cost: Callable,
    grid: Grid | None = None,
    *,
    discount: float = 0.99,
    tol: float = 1e-3,
) -> ValueIteration:
    """An agent that minimises the discounted sum of `cost(next_state)`.

    The cost-to-go is linear between the grid's states, and constant beyond its edges. The steps
    are those of `model.step`, without noise, `hold` or `terminal`.

    Args:
        grid: With an axis for every dimension. By default the model's region at 1,000 points each.
        tol: The error asked for, as a share of the greatest cost-to-go.
    """
    if not isinstance(model, Simulator):
        raise TypeError(f"value iteration needs a Simulator or a learned model, got {model!r:.60}")
    model.require_list("value iteration")
    grid = grid or Grid.of(model, 1000)
    names = grid.state_names(model)
    if grid.fixed:
        raise ValueError(
            f"the grid must have an axis for each dimension, but holds {list(grid.fixed)}"
        )
    if not 0 < discount < 1:
        raise ValueError(f"discount must lie between 0 and 1, got {discount}")
    entries = grid.size * model.num_actions * len(names)
    checks.require_room(entries, f"the successors of {grid.size:,} states", "use a coarser grid")
    grid, aim = Grid(**{name: grid.axes[name] for name in names}), checks.tolerance(tol, 0)
    parts = (
        model.ready(np.zeros(len(names)))[0],
        model.labels(len(names)),
        Function.of(cost, "cost").bound(np.zeros(len(names)))[0],
        grid,
        discount,
    )
    blank = ValueIteration(*parts, np.zeros(grid.shape), 0.0)
    values, error = jax.device_get(_iterate(blank, grid.states(names, np.arange(grid.size)), aim))
    if not np.isfinite(values).all():
        raise ValueError("the cost or the dynamics gave NaN or infinity on the grid")
    if error > aim * np.abs(values).max():
        warn_once([f"value iteration stopped with an error of up to {error:.2g}; lower discount"])
    return ValueIteration(*parts, values, error)
