"""Control without rewards: take the action whose successor has the highest empowerment."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jempower import checks
from jempower.base import Model, Quantity
from jempower.channels.plans import ROUGH_TOL, Plan
from jempower.control.agents import Agent, Decision, Scoring, best, next_draw, sparingly
from jempower.maps.run import empowerment_map
from jempower.models.box import Box
from jempower.numerics.pytrees import AnyArray, PyTree, replaced
from jempower.numerics.xla import dot
from jempower.quantities.empowerment import as_quantity, one_state, require_model
from jempower.results import GRAVITY, RANKS, Result, Status
from jempower.runtime import batching, kernels
from jempower.runtime.executor import Executor
from jempower.runtime.methods import Planned

# Scores this close, as a share of `tol`, are tied: rounding alone can part them.
TIE = 1e-3
DEFAULT_TOL = 0.01
# The successors that are drawn for each action, where a step is random.
SAMPLES = 8
# Of the pattern search in a box, as shares of half its width.
RADII = 1, 0.5, 0.25


class TabularGreedy(Agent):
    """Looks its scores up."""

    model: Model
    scores: AnyArray  # [state, action]
    statuses: AnyArray  # [state, action]: the worst among the successors
    margin: AnyArray
    scoring: Scoring = eqx.field(static=True)

    def _scoring(self) -> Scoring:
        return self.scoring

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
    executor: Executor,
    state: PyTree,
    key: Array,
    sparing: bool,
    score: Callable[[Result], Array] | None = None,
    moves: tuple[Model, Array] | None = None,
) -> tuple[Result, Array]:
    """Each action's successor's value, averaged over that step's noise; and if plans were lacking.

    All are solved roughly, and then to `tol` only if another might beat the best by that much.
    `score` ranks them otherwise than by value; it must move no more than the value does. With
    `moves`, a model and actions, it is those that move the state, and all are solved to `tol`.
    Only with `sparing`, which leaves out all plans but the first, can any be lacking.
    """
    model, actions = moves or (executor.model, jnp.asarray(executor.model.actions))
    count, tol = len(actions), float(executor.tol)
    samples = SAMPLES if (model.ready(state)[1] if moves else executor.facts).draws else 1
    successors, weights = jax.vmap(lambda action: model.successors(state, action, key, samples))(
        actions
    )
    flat = jax.tree.map(lambda x: x.reshape(weights.size, *x.shape[2:]), successors)
    prepared = jax.vmap(executor.prepare)(flat)

    def solve(one: tuple, tol: float = tol, sparing: bool = sparing) -> Result:
        found = executor.solve(one, tol, sparing)
        return Result(found.value, found.error, found.status, uncertainty=found.uncertainty)

    def averaged(found: Result) -> Result:
        status = jnp.asarray(GRAVITY)[jnp.asarray(RANKS)[found.status].reshape(count, -1).max(1)]
        found = replaced(found, status=None)
        found = jax.tree.map(lambda x: dot(x.reshape(count, -1), weights[0].astype(x.dtype)), found)
        return replaced(found, status=status)

    def finished(found: Result, needed: Any) -> tuple[Result, Array]:
        return averaged(found), sparing & (needed & (found.status == Status.PLAN_TOO_SMALL)).any()

    planned = isinstance(executor.method, Planned) and not getattr(executor.method, "plan", None)
    if moves or tol >= ROUGH_TOL or not planned:
        return finished(batching.each(solve, prepared), True)

    def pending(solved: Result, done: Array) -> Array:
        found = averaged(solved)
        scores = found.value if score is None else score(found)
        leader = jnp.arange(count) == jnp.nanargmax(scores)
        rivals = ~leader & ~(scores + found.error <= jnp.nanmax(scores) + tol)
        failed = (solved.status != Status.CONVERGED).reshape(count, -1).any(1)
        return (rivals | (leader & (failed | rivals.any()))).repeat(weights.shape[1]) & ~done

    def refine(carry: tuple[Result, Array, Array]) -> tuple[Result, Array, Array]:
        """A leader may fall once it is solved to `tol`, and another then take its place."""
        solved, done, wanted = carry
        redo = jax.vmap(lambda needed, one, old: batching.only_if(needed, solve, one, old))
        solved, done = redo(wanted, prepared, solved), done | wanted
        return solved, done, pending(solved, done)

    rough = batching.each(lambda one: solve(one, ROUGH_TOL, True), prepared)
    none = jnp.zeros(weights.size, bool)
    first = rough, none, pending(rough, none)
    return finished(*lax.while_loop(lambda carry: carry[2].any(), refine, first)[:2])


class Greedy(Agent):
    """Solves every successor at every step. `others` are the models after the first."""

    model: Model
    others: tuple[Model, ...]
    quantity: Quantity
    weights: tuple[float, ...] = eqx.field(static=True)
    tol: float = eqx.field(static=True)
    sparing: bool = eqx.field(static=True, default=False, repr=False)

    @checks.standard_promotion()
    def step(self, memory: Array, state: Any) -> tuple[Array, Decision]:
        state = one_state(self.model, state)
        models, facts = zip(*(x.ready(state) for x in (self.model, *self.others)), strict=True)
        settings = {
            "weights": self.weights,
            "tol": self.tol,
            "code": tuple(x.digest for x in facts),
        }
        decide = functools.partial(_decide, models, self.quantity, memory, state, **settings)
        return decide(sparing=True) if self.sparing else sparingly(decide)

    def _scoring(self) -> Scoring:
        return Scoring.of(self.quantity)

    def _spared(self) -> Self:
        return replaced(self, sparing=True)


def _within_box(scores: Callable[[Array], tuple], box: Box, key: Array) -> tuple:
    """Actions and their scores, of the last of several ever smaller samples about the best."""
    shape = np.shape(box.low)
    axes = np.eye(math.prod(shape))
    corners = jax.random.rademacher(key, (2 * (len(axes) > 1) * len(axes), len(axes)))
    offsets = jnp.vstack([0 * axes[:1], axes, -axes, corners]).reshape(-1, *shape)

    def narrow(centre: Array, radius: Array) -> tuple[Array, tuple]:
        places = (centre + radius * offsets).clip(-1, 1)
        found, lacking = scores(box.at(places))
        centre = places[jnp.argmax(jnp.nan_to_num(found.value, nan=-jnp.inf))]
        return centre, (box.at(places), found, lacking)

    *samples, lacking = lax.scan(narrow, jnp.zeros(shape), jnp.array(RADII))[1]
    return *jax.tree.map(lambda x: x[-1], samples), lacking.any()


@kernels.kernel
def _decide(
    models: tuple[Model, ...],
    quantity: Quantity,
    key: Array,
    state: PyTree,
    *,
    weights: tuple[float, ...],
    tol: float,
    code: tuple[str, ...],
    sparing: bool,
) -> tuple[Array, Decision]:
    (key, draw), (models, state) = next_draw(key), lax.stop_gradient((models, state))
    (own, step), model = jax.random.split(jax.random.fold_in(key, 1)), models[0]

    def scores(actions: Array) -> tuple[Result, Array]:
        moves = None if weights == (1,) and not model.boxed else (model, actions)
        asked = state, step, sparing, None, moves
        terms = [
            (weight, *successor_values(Executor(quantity, each, state, tol, own), *asked))
            for weight, each in zip(weights, models, strict=True)
            if weight
        ]
        ranks = jnp.stack([jnp.asarray(RANKS)[x.status] for _, x, _ in terms]).max(0)
        value = sum(w * x.value for w, x, _ in terms)
        error = sum(abs(w) * x.error for w, x, _ in terms)
        lacking = jnp.stack([lacking for *_, lacking in terms]).any()
        return Result(value, error, jnp.asarray(GRAVITY)[ranks]), lacking

    if model.boxed:
        actions, found, lacking = _within_box(scores, model.box, step)
    else:
        found, lacking = scores(actions := jnp.asarray(model.actions))
    index = best(found.value, draw, TIE * tol)
    # From a sound state, a successor can be invalid only because the step diverged.
    sound = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(state)]).all()
    diverged = (found.status[index] == Status.INVALID_INPUT) & sound
    status = jnp.where(diverged, Status.DIVERGED, found.status[index])
    status = jnp.where(lacking, Status.PLAN_TOO_SMALL, status).astype(jnp.int8)
    number = jnp.where(model.boxed, -1, index)
    return key, Decision(actions[index], number, found.value[index], found.error[index], status)


def _of_tables(models: list[Any], weights: tuple, quantity: Quantity, tol: Any) -> Agent:
    maps = [
        (w, empowerment_map(x, quantity=quantity, tol=tol))
        for w, x in zip(weights, models, strict=True)
        if w
    ]
    table, ranks = models[0].transitions.matrix(), np.max([RANKS[x.status] for _, x in maps], 0)
    worst = GRAVITY[np.maximum.reduceat(ranks[table.indices], table.indptr[:-1])]
    scores, statuses = (
        x.reshape(-1, models[0].num_actions)
        for x in (table @ sum(w * x.value for w, x in maps), worst)
    )
    margin = 2 * sum(abs(w) * np.nanmax(x.error) for w, x in maps)
    return TabularGreedy(models[0], scores, statuses, margin, Scoring.of(quantity))


def greedy(
    model: Model | Sequence[Model],
    horizon: int | None = None,
    *,
    weights: Sequence[float] | None = None,
    quantity: Quantity | None = None,
    tol: ArrayLike | None = None,
    plan: Plan | None = None,
    budget: int | None = None,
) -> Agent:
    """An agent that takes the action whose successor has the highest expected empowerment.

    The successor is one step away, whatever the model's `hold`. Ties go by the agent's key. A
    table is mapped once, here. The options are those of `empowerment`, but for other models `tol`
    is how far the chosen successor may be from the best, 0.01 by default. One without a close
    rival is solved only to 0.03. In a `Box`, the action is found by a short pattern search.

    Args:
        model: Or several that share their states. The agent has the first one's actions.
        weights: For several models, the weight of each one's empowerment. By default, 1 each.
    """
    models: list[Any] = list(model) if isinstance(model, list | tuple) and model else [model]
    for each in models:
        require_model(each)
    shares = checks.as_floats([1] * len(models) if weights is None else weights, "weights")
    if shares.shape != (len(models),) or not np.isfinite(shares).all() or not shares.any():
        raise ValueError(f"weights must have a number for each model, not all 0; got {weights}")
    if (
        len({x.num_states if x.tabular else x.dims for x in models} - {None}) > 1
        or len({x.tabular for x in models}) > 1
    ):
        raise ValueError(f"the models must share their states, got {models!r:.200}")
    quantity = as_quantity(quantity, horizon, plan, budget)
    if models[0].tabular:
        return _of_tables(models, tuple(shares), quantity, tol)
    tol = float(checks.tolerance(tol, DEFAULT_TOL))
    for each in models:
        if each.dims:  # Wrong options are refused now.
            Executor(quantity, each, np.zeros(each.dims), tol)
    return Greedy(models[0], tuple(models[1:]), quantity, tuple(shares.tolist()), tol)
