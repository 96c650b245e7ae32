"""RMAX on a grid of cells, to compare with."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jempower import checks
from jempower.control.agents import Decision, best
from jempower.exploration.outline import outline_of
from jempower.exploration.tabular import Explorer, Memory, TabularExplorer, row_of, sizes
from jempower.maps.grid import Grid
from jempower.models.capture import Function
from jempower.models.simulator import Simulator
from jempower.numerics.angles import turns
from jempower.numerics.pytrees import AnyArray
from jempower.numerics.xla import get
from jempower.quantities.empowerment import one_state


class _Values(NamedTuple):
    costs: Float[Array, " pair"]  # the expected cost-to-go, after the step
    states: Float[Array, " state"]


class _GridRMAX(TabularExplorer):
    """RMAX on numbered cells. A pair that is not yet known is taken to cost nothing, for ever."""

    costs: AnyArray  # of arriving in each cell
    known_after: int = eqx.field(static=True)
    discount: float = eqx.field(static=True)

    PERIOD, SWEEPS = 10, 20

    def _blank(self) -> _Values:
        return _Values(jnp.zeros(self.num_states * self.num_actions), jnp.zeros(self.num_states))

    def _learn(
        self, own: _Values, counts: Any, pair: Array, after: Array, *before: Array
    ) -> _Values:
        cost = get(own.costs, pair)
        estimate = self.costs[after] + self.discount * own.states[after]
        newly = before[0] + 1 == self.known_after
        return own._replace(costs=own.costs.at[pair].set(jnp.where(newly, estimate + 1e-6, cost)))

    def plan(self, memory: Memory, state: Array) -> tuple[_Values, Array]:
        def sweep(_: int, own: _Values) -> _Values:
            arrivals = self.costs + self.discount * own.states
            costs = memory.counts.moves(arrivals) + arrivals.repeat(self.num_actions)
            costs = jnp.where(memory.counts.totals >= self.known_after, costs, 0)
            return _Values(costs, costs.reshape(self.num_states, -1).min(1))

        return lax.fori_loop(0, self.SWEEPS, sweep, memory.own), memory.time + self.PERIOD

    def choose(self, own: _Values, state: Array, draws: Array) -> tuple[Array, Array]:
        scores = -row_of(own.costs, state, self.num_actions)
        action = best(scores, draws[0])
        return action, scores[action]


class RMAX(Explorer):
    """Like a tabular explorer's, its `step` reuses the storage of the memory that it is given."""

    outline: Simulator
    cells: _GridRMAX
    low: AnyArray
    widths: AnyArray
    shape: tuple[int, ...] = eqx.field(static=True)

    label = "rmax"

    def init(self, key: Array | int = 0) -> Memory:
        return self.cells.init(key)

    def restart(self, memory: Memory) -> Memory:
        return self.cells.restart(memory)

    @checks.standard_promotion()
    def step(self, memory: Memory, state: Any) -> tuple[Memory, Decision]:
        return _step(checks.in_working_precision(self), memory, one_state(self.outline, state))


@functools.partial(jax.jit, donate_argnames="memory")
def _step(explorer: RMAX, memory: Memory, state: Array) -> tuple[Memory, Decision]:
    periods, offsets = turns(explorer.outline.periods), state - explorer.low
    offsets = jnp.where(periods > 0, offsets % np.where(periods > 0, periods, 1), offsets)
    index = tuple(jnp.floor(offsets / explorer.widths).astype(int))
    memory, decision = explorer.cells.step(
        memory, jnp.ravel_multi_index(index, explorer.shape, mode="clip")
    )
    return memory, decision._replace(action=explorer.outline.actions[decision.index])


def rmax(
    like: Simulator,
    cost: Callable,
    cells: int = 50,
    *,
    known_after: int = 1,
    discount: float = 0.95,
) -> RMAX:
    """RMAX (Brafman and Tennenholtz, 2002) on a grid of cells, to compare with. It needs a goal.

    It plans on its counts every ten steps, and takes what it has not tried to be the best possible.

    Args:
        like: Gives the actions, and the region to divide. Its step is never used.
        cost: `cost(state)`, never negative, which is read at the centre of each cell. It must
            penalise terminal states.
        cells: Their number on each axis.
        known_after: The tries after which a cell and action count as known.
    """
    outline = outline_of(like)
    edges = Grid.of(outline, checks.whole_number(cells, "cells") + 1)
    if edges.fixed or not 0 < discount < 1:
        raise ValueError(
            "RMAX needs a range in region= for every dimension, and a discount below 1"
        )
    centres = Grid(**{name: (x[1:] + x[:-1]) / 2 for name, x in edges.axes.items()})
    counted = sizes(centres.size, outline.num_actions, 32 * centres.size * outline.num_actions)
    costs = np.array(
        jax.vmap(Function.of(cost, "cost").__call__)(
            centres.states(tuple(edges.axes), np.arange(centres.size))
        ),
        float,
    )
    if costs.ndim != 1 or not ((costs >= 0) & np.isfinite(costs)).all():
        raise ValueError(
            "cost must give one finite number for each state, and never a negative one"
        )
    table = _GridRMAX(
        *counted,
        costs - costs.min(),
        checks.whole_number(known_after, "known_after"),
        float(discount),
    )
    low, second = np.array([x[:2] for x in edges.axes.values()]).T
    return RMAX(outline, table, low, second - low, centres.shape)
