"""Explorers of continuous systems: empowerment on a model learned online, and RMAX on a grid."""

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
from jempower.control.agents import Agent, Decision, as_key, best, next_draw
from jempower.control.greedy import successor_values
from jempower.exploration.counts import get
from jempower.exploration.tabular import Explorer, Memory, TabularExplorer, row_of, sizes
from jempower.gp import transitions
from jempower.gp.dynamics import Dynamics
from jempower.gp.model import LearnedModel, Recipe, learn
from jempower.gp.transitions import Transitions
from jempower.lookahead import tree
from jempower.lookahead.continuous import ContinuousLookahead
from jempower.lookahead.empowerment import one_state
from jempower.maps.grid import Grid
from jempower.models.functions import Function
from jempower.models.propagation import turns
from jempower.models.simulator import Simulator
from jempower.results import AnyArray, Result

# A model is searched again after `refit_every` steps, or once its data has grown by this share.
REFIT_GROWTH = 0.1
# Scores near the ceiling differ by less than the solver's error, so they need no more than this.
TOL = 0.01
HIDDEN = "step", "params", "process_std", "log", "report", "recipe"


def _outline(like: Simulator) -> Simulator:
    """All that an explorer may know of a system: everything but how it moves."""
    if not isinstance(like, Simulator):
        raise TypeError(
            f"expected a Simulator to take the actions and the sensor from, got {like!r:.60}"
        )
    known = {key: x for key, x in like.options().items() if key not in HIDDEN}
    return Simulator(_unknown, **known)


def _unknown(state: Array, action: Array) -> Array:
    return state


class Experience(NamedTuple):
    """The memory of the explorer that learns a model."""

    model: LearnedModel | None  # None until there is enough to fit
    early: tuple[tuple, ...]  # the transitions before then
    last: tuple[np.ndarray, np.ndarray] | None  # the state and the action of the last decision
    fitted: int  # transitions at the last search
    key: Array


@functools.partial(jax.jit, static_argnames="horizon")
def _decide(model: LearnedModel, key: Array, state: Array, horizon: int) -> tuple[Array, Decision]:
    lookahead, actions = (
        ContinuousLookahead(model, len(state), horizon, TOL, None, None),
        model.actions,
    )
    ceiling, first = np.log(lookahead.count), jnp.zeros(())
    if model.sensor is None:  # What is not known of the step itself counts too.
        doubts = jax.vmap(model.latent_std, (None, 0))(state, actions) / model.sensor_std
        first = 0.5 * jnp.log1p(doubts**2).sum(1)

    def optimistic(found: Result) -> Array:
        return ceiling - (ceiling - found.value) * jnp.exp(-(found.uncertainty + first))

    found, (key, draw) = successor_values(lookahead, state, optimistic), next_draw(key)
    scores = optimistic(found)
    index = best(scores, draw, 1e-4)
    return key, Decision(
        actions[index], index, scores[index], found.error[index], found.status[index]
    )


class Optimist(Explorer):
    """It fits on the host, so its `step` cannot be traced."""

    outline: Simulator
    horizon: int = eqx.field(static=True)
    refit_every: int = eqx.field(static=True)
    recipe: Recipe = eqx.field(static=True)

    label = "optimistic"
    __hash__ = Agent.__hash__

    def init(self, key: Array | int = 0) -> Experience:
        return Experience(None, (), None, 0, as_key(key))

    def restart(self, memory: Experience) -> Experience:
        return memory._replace(last=None)

    def model(self, memory: Experience) -> LearnedModel:
        """What it has learned."""
        if memory.model is None:
            raise ValueError(
                f"a model needs {transitions.FEWEST_ROWS} transitions; take more steps"
            )
        return memory.model

    def _first_model(self, data: Transitions) -> LearnedModel:
        dims, like = data.states.shape[1], self.outline
        periods, names = (
            like.periods or (None,) * dims,
            like.names or tuple(f"x{k}" for k in range(dims)),
        )
        limits = transitions.find_limits(data, periods)
        # With room for all its centres from the start, its kernels are compiled once.
        parts = learn(
            data, periods, limits, self.recipe, names, fewest_centres=self.recipe.max_centres
        )
        options: dict[str, Any] = like.options() | {"step": Dynamics(periods), "periods": periods}
        return LearnedModel(**options | parts, recipe=self.recipe)

    def _learn(self, memory: Experience, transition: tuple) -> Experience:
        if memory.model is None:
            early = (*memory.early, transition)
            if len(early) < transitions.FEWEST_ROWS:
                return memory._replace(early=early)
            model = self._first_model(Transitions.of(*zip(*early, strict=True)))
            return memory._replace(model=model, early=(), fitted=len(early))
        model = memory.model.add(*transition)
        count = len(model.transitions.states)
        if count - memory.fitted < max(self.refit_every, REFIT_GROWTH * memory.fitted):
            return memory._replace(model=model)
        return memory._replace(model=model.relearned(model.transitions, search=True), fitted=count)

    def step(self, memory: Experience, state: Any) -> tuple[Experience, Decision]:
        if checks.is_traced(self, memory, state):
            raise TypeError("this explorer fits its model on the host, so it cannot be traced")
        state, actions = one_state(self.outline, state).astype(float), self.outline.actions
        if memory.last is not None:
            memory = self._learn(memory, (*memory.last, state))
        if memory.model is None:
            key, draw = next_draw(memory.key)
            index = int(float(draw) * len(actions))
            decision = Decision(actions[index], index, self.horizon * np.log(len(actions)))
        else:
            ready = memory.model.for_kernels(len(state))
            key, decision = _decide(
                ready, memory.key, state.astype(checks.working_dtype()), self.horizon
            )
        return memory._replace(
            last=(state, np.ravel(actions[int(decision.index)])), key=key
        ), decision


def optimistic(
    like: Simulator, *, horizon: int = 3, refit_every: int = 10, max_centres: int = 128
) -> Optimist:
    """An explorer that learns a Gaussian process as it acts, and follows its empowerment.

    What a model does not know lowers its empowerment, so a greedy agent would avoid the unknown.
    This one moves each successor's score from its empowerment toward the ceiling, ln(number of
    sequences), by the share 1 - exp(-uncertainty). Its first ten actions are random.

    Args:
        like: Gives the actions, the sensor, the angles and the labels. Its step is never used.
        refit_every: The steps between searches for the hyperparameters; later, a tenth of all
            steps so far. Every transition is added at once.
        max_centres: As for `jempower.gp.fit`.
    """
    outline, horizon = _outline(like), checks.whole_number(horizon, "horizon")
    tree.count_sequences(outline.num_actions, horizon, way_out="or look further with hold=")
    recipe = Recipe.of(False, max_centres, True)
    return Optimist(outline, horizon, checks.whole_number(refit_every, "refit_every"), recipe)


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
    __hash__ = Agent.__hash__

    def init(self, key: Array | int = 0) -> Memory:
        return self.cells.init(key)

    def restart(self, memory: Memory) -> Memory:
        return self.cells.restart(memory)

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
    outline = _outline(like)
    edges = Grid.of(outline, checks.whole_number(cells, "cells") + 1)
    if edges.fixed or not 0 < discount < 1:
        raise ValueError(
            "RMAX needs a range in region= for every dimension, and a discount below 1"
        )
    centres = Grid(**{name: (x[1:] + x[:-1]) / 2 for name, x in edges.axes.items()})
    counted = sizes(centres.size, outline.num_actions, 32 * centres.size * outline.num_actions)
    costs = np.array(
        jax.vmap(Function.of(cost, "cost"))(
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
