"""Long horizons: keep the prefixes whose outcomes lie farthest apart, and extend only them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jempower import checks
from jempower.base import Model
from jempower.channels.mixture import FARTHEST
from jempower.numerics import hashing
from jempower.numerics.angles import turns, wrap
from jempower.numerics.pytrees import AnyArray, PyTree
from jempower.numerics.xla import near_argmax, stored
from jempower.quantities import rounding, tree
from jempower.quantities.tree import Node
from jempower.results import Status

MAX_HORIZON, MAX_BUDGET = 10_000, 2**14
# In deviations of the noise, from the nearest prefix that was kept. Dropping a prefix nearer than
# `SAME` loses nothing, and dropping one beyond `FAR` began to cost the pendulum over 0.5%.
SAME, FAR = 1e-5, 1.5
# The actions after which a prefix is observed, and the weight of its own state beside that.
LOOK_AHEAD, OWN_SHARE = 3, 0.1


def needed_budget(budget: int | None, actions: int, horizon: int) -> int | None:
    """The budget, or None if it leaves room for every prefix."""
    if budget is None or actions == 1 or (horizon <= 64 and actions ** (horizon - 1) <= budget):
        return None
    if horizon > MAX_HORIZON or budget > MAX_BUDGET or budget * actions > tree.MAX_SEQUENCES:
        raise checks.TooLargeError(
            f"pruning takes a horizon of up to {MAX_HORIZON:,} and a budget of up to "
            f"{min(MAX_BUDGET, tree.MAX_SEQUENCES // actions):,}; got {horizon:,} and {budget:,}"
        )
    return budget


def status_within(radius: AnyArray, xp: Any = jnp) -> AnyArray:
    """That of a value which meets `tol`, if no dropped prefix lay farther from the kept ones."""
    kind = xp.where(radius > FAR, int(Status.BUDGET_LIMIT), int(Status.LOWER_BOUND))
    return xp.where(radius > SAME, kind, int(Status.CONVERGED))


def farthest_first(
    squares_from: Callable[[AnyArray], AnyArray], count: int, budget: int, on_host: bool = False
) -> tuple[AnyArray, AnyArray]:
    """`budget` of `count` points, each the farthest from those before; and how far the next is."""
    xp: Any = np if on_host else jnp

    def pick(nearest: AnyArray, _: None) -> tuple[AnyArray, AnyArray]:
        index = np.argmax(nearest) if on_host else near_argmax(nearest)
        return xp.minimum(nearest, squares_from(index)), index

    picked: AnyArray
    nearest = xp.full(count, np.inf, float)
    if on_host:
        picked = np.zeros(budget, int)
        for k in range(budget):
            nearest, picked[k] = pick(nearest, None)
    else:
        nearest, picked = lax.scan(pick, nearest, length=budget)  # type: ignore[assignment]
    return picked, xp.sqrt(xp.maximum(nearest.max(), 0))


def _coordinates(model: Model, nodes: Node, ahead: Node) -> tuple[Float[Array, "axis node"], Array]:
    """Where the nodes lie, in deviations of the noise, and each axis's period.

    What the sensor misses now may show later, so a node is placed by what is seen `ahead` of it.
    Its state counts too, a little, so that only true repeats coincide.
    """
    states, seen = jax.vmap(tree.vector)(nodes.state), rounding.observed(model, ahead)
    extras = [] if nodes.covariance is None else [nodes.covariance.reshape(len(seen), -1)]
    sound = (jnp.abs(jnp.hstack([states, *extras])) < FARTHEST).all(1)
    variances = jnp.broadcast_to(jnp.square(model.sensor_std), seen.shape[1:])
    if nodes.covariance is not None and model.sensor is None:
        variances += jnp.where(sound[:, None], nodes.covariance.diagonal(0, 1, 2), 0).mean(0)

    def centred(x: Array, periods: Any) -> tuple[Array, Array]:
        periods = jnp.broadcast_to(turns(periods), x.shape[1:])
        x = wrap(x - jnp.nan_to_num(x[jnp.argmax(sound)]), periods)
        return jnp.where(sound[:, None] & (jnp.abs(x) < FARTHEST), x, 0), periods

    x, periods = (part / variances**0.5 for part in centred(seen, model.observed_periods))
    own, own_periods = centred(states, model.periods)
    # Differences that are mere roundings are not magnified.
    sizes = jnp.where(sound[:, None], jnp.abs(states), 0).max(0)
    widths = jnp.maximum(own.std(0), 1e-3 * sizes + 1e-30)
    scales = OWN_SHARE * jnp.maximum(x.std(0).mean(), 1) / widths
    x, periods = jnp.hstack([x, own * scales]), jnp.append(periods, own_periods * scales)
    if nodes.covariance is not None:  # Equal means with unequal noise are no repeats.
        deviations = jnp.where(sound[:, None], nodes.covariance.diagonal(0, 1, 2), 0).mean(0) ** 0.5
        shapes = nodes.covariance / jnp.maximum(2 * jnp.outer(deviations, deviations), 1e-30)
        shapes = shapes[:, *np.tril_indices(len(scales))]
        x, periods = jnp.hstack([x, shapes]), jnp.append(periods, jnp.zeros(shapes.shape[1]))
    # All that failed lie at one distant point, so that one of them is kept. So do all that
    # diverged or are about to, so that it is reported.
    doomed = ~(jnp.abs(seen) < FARTHEST).all(1)
    apart = 1e17 * jnp.select([~sound, nodes.failed, doomed], [3, 1, 2]).astype(x.dtype)
    x = jnp.where(apart[:, None] > 0, 0, x)
    return jnp.vstack([x.T, apart]), jnp.append(periods, 0)


def _select(model: Model, nodes: Node, ahead: Node, budget: int) -> tuple[Array, Array]:
    if model.sensor_std is None:  # Two states are equal, or as far apart as any.
        leaders = hashing.first_of_equals(jax.vmap(hashing.hash_of)(nodes.state, nodes.failed))
        distinct = leaders == jnp.arange(len(leaders))
        return jnp.nonzero(distinct, size=budget)[0], (distinct.sum() > budget) * 2 * FAR
    x, periods = stored(_coordinates(*lax.stop_gradient((model, nodes, ahead))))

    def squares_from(index: Array) -> Array:
        offsets = x - x[:, index, None]
        if any(model.periods or ()) or any(model.observed_periods):
            offsets = wrap(offsets, periods[:, None])
        return sum(offsets**2) if len(x) <= 32 else (offsets**2).sum(0)  # type: ignore[return-value]

    return farthest_first(squares_from, x.shape[1], budget)


def expand(
    model: Model, state: PyTree, horizon: int, budget: int, gaussian: bool
) -> tuple[Node, Int[Array, "sequence step"], Float[Array, ""]]:
    """All children of the `budget` prefixes that are kept at the last step but one.

    Also their sequences, and the farthest that a dropped prefix lay from those kept.
    """
    count, actions = model.num_actions, jnp.asarray(model.actions)
    whole = next(n for n in range(1, horizon) if count**n > budget)
    # Padded with repeats, so that all later levels are alike and one loop serves any horizon.
    first = np.minimum(np.arange(budget * count), count**whole - 1)
    middle = jnp.argmin(((actions - actions.mean(0)) ** 2).reshape(count, -1).sum(1))

    def take(nodes: Node, rows: AnyArray) -> Node:
        return jax.tree.map(lambda x: x[rows], nodes)

    def look_ahead(nodes: Node, steps: Array) -> Node:
        """Without noise, under the middle action. A sequence that fails stays where it was."""

        def step(node: Node) -> Node:
            return tree.advance(model, node.state, node, actions[middle], model.hold)

        def level(nodes: Node, wanted: Array) -> tuple[Node, None]:
            return lax.cond(wanted, jax.vmap(step), lambda x: x, nodes), None

        return lax.scan(level, Node(*nodes[:3]), jnp.arange(LOOK_AHEAD) < steps)[0]

    def advance(carry: tuple[Node, Node], level: Array) -> tuple[tuple[Node, Node], Any]:
        ahead = carry[1] if model.sensor_std is None else look_ahead(carry[0], horizon - level)
        kept, radius = _select(model, carry[0], ahead, budget)
        return (tree.children(model, state, take(carry[0], kept), model.hold), ahead), (
            kept,
            radius,
        )

    nodes = take(tree.expand(model, state, whole, gaussian), first)
    levels = jnp.arange(whole, horizon)
    (leaves, ahead), (kept, radii) = lax.scan(advance, (nodes, Node(*nodes[:3])), levels)
    rows = np.arange(budget * count)
    parents, last = kept[-1][rows // count], rows % count
    if not gaussian and model.sensor_std is not None:
        # Where the last action does not show, its rows go to the dropped prefixes instead, whose
        # look ahead has completed them.
        seen = rounding.observed(model, leaves)
        siblings = rows - last
        spare = (last > 0) & (jnp.abs((seen - seen[siblings]) / model.sensor_std).max(1) < SAME)
        spare &= leaves.failed == leaves.failed[siblings]
        dropped = jnp.nonzero(jnp.ones(len(rows), bool).at[kept[-1]].set(False), size=len(rows))[0]
        dropped = dropped[np.maximum(rows - rows // count - 1, 0)]
        leaves = jax.tree.map(
            lambda x, y: jnp.where(spare, x.T, y.T).T, take(ahead, dropped), leaves
        )
        parents, last = jnp.where(spare, dropped, parents), jnp.where(spare, middle, last)  # type: ignore[assignment]
    rows, later = lax.scan(
        lambda rows, kept: (kept[rows // count], rows % count), parents, kept[:-1], reverse=True
    )
    prefixes = jnp.asarray(tree.sequences(count, whole)[first])[rows]
    return leaves, jnp.column_stack([prefixes, later.T, last]).astype(jnp.int32), radii.max()
