"""Long horizons: keep the prefixes whose outcomes lie farthest apart, and extend only them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jempower import checks
from jempower.base import AnyArray, Status
from jempower.channels.mixture import FARTHEST
from jempower.models.simulator import Simulator
from jempower.numerics.angles import turns, wrap
from jempower.numerics.xla import stored
from jempower.quantities import tree
from jempower.quantities.tree import Node, Tree

MAX_HORIZON, MAX_BUDGET = 10_000, 2**14
# In deviations of the noise, from the nearest prefix that was kept. Dropping a prefix nearer than
# `SAME` loses nothing, and dropping one beyond `FAR` began to cost the pendulum over 0.5%.
SAME, FAR = 1e-5, 1.5


class Pruned(NamedTuple):
    sequences: Int[Array, "sequence step"]
    radius: Float[Array, ""]  # the farthest that a dropped prefix lay from those kept


def checked_budget(budget: Any, actions: int, horizon: int) -> int | None:
    """The budget, or None if it leaves room for every prefix."""
    if budget is None:
        return None
    budget = checks.whole_number(budget, "budget")
    if actions == 1 or (horizon <= 64 and actions ** (horizon - 1) <= budget):
        return None
    if horizon > MAX_HORIZON or budget > MAX_BUDGET or budget * actions > tree.MAX_SEQUENCES:
        raise checks.TooLargeError(
            f"pruning takes a horizon of up to {MAX_HORIZON:,} and a budget of up to "
            f"{min(MAX_BUDGET, tree.MAX_SEQUENCES // actions):,}; got {horizon:,} and {budget:,}"
        )
    return budget


def status_after(status: AnyArray, radius: AnyArray, xp: Any = jnp) -> AnyArray:
    """The status of a value from the kept sequences alone."""
    bounded = (status == Status.CONVERGED) & (radius > SAME)
    kind = xp.where(radius > FAR, int(Status.BUDGET_LIMIT), int(Status.LOWER_BOUND))
    return xp.where(bounded, kind, status).astype(np.int8)


def farthest_first(
    squares_from: Callable[[AnyArray], AnyArray], count: int, budget: int, on_host: bool = False
) -> tuple[AnyArray, AnyArray]:
    """`budget` of `count` points, each the farthest from those before; and how far the next is."""
    xp: Any = np if on_host else jnp

    def pick(nearest: AnyArray, _: None) -> tuple[AnyArray, AnyArray]:
        index = xp.argmax(nearest)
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


def _coordinates(model: Simulator, nodes: Node) -> tuple[Float[Array, "axis node"], Array]:
    """Where the nodes lie, in deviations of the noise, and each axis's period."""
    periods: AnyArray
    seen, periods = jax.vmap(model.observe)(nodes.state), turns(model.observed_periods)
    numbers = (x.reshape(len(seen), -1) for x in (seen / model.sensor_std, *jax.tree.leaves(nodes)))
    sound = (jnp.abs(jnp.hstack(list(numbers))) < FARTHEST).all(1)
    seen, nodes = jax.tree.map(lambda x: jnp.where(sound, x.T, x.T[..., :1]).T, (seen, nodes))
    variances = jnp.broadcast_to(model.sensor_std**2, seen.shape[1:])
    if model.sensor is None and nodes.covariance is not None:
        variances += nodes.covariance.diagonal(0, 1, 2).mean(0)
    x, periods = wrap(seen - seen[0], periods) / variances**0.5, periods / variances**0.5
    scales = variances**-0.5
    if model.sensor is not None:
        # What the sensor hides now may show later, so the state counts too, as widely spread.
        hidden = wrap(nodes.state - nodes.state[0], turns(model.periods))
        scales = jnp.maximum(x.std(0).mean(), 1) / jnp.where(hidden.any(0), hidden.std(0), 1)
        x = jnp.concatenate([x, hidden * scales], 1)
        periods = jnp.concatenate([periods, turns(model.periods) * scales])
    if nodes.covariance is not None:  # Equal means with unequal noise are no repeats.
        spreads = nodes.covariance * jnp.outer(scales, scales) / 2
        spreads = spreads[:, *np.tril_indices(len(scales))]
        x, periods = jnp.hstack([x, spreads]), jnp.append(periods, jnp.zeros(spreads.shape[1]))
    # All that failed lie at one distant point, so that one of them is kept. So do all that
    # diverged, so that it is reported.
    apart = 1e17 * jnp.where(sound, nodes.failed, 2).astype(x.dtype)
    x = jnp.where(apart[:, None] > 0, 0, jnp.nan_to_num(x))
    return jnp.vstack([x.T, apart]), jnp.append(periods, 0)


def _select(model: Simulator, nodes: Node, budget: int) -> tuple[Array, Array]:
    x, periods = stored(lax.stop_gradient(_coordinates(model, lax.stop_gradient(nodes))))

    def squares_from(index: Array) -> Array:
        return sum(wrap(axis - axis[index], p) ** 2 for axis, p in zip(x, periods, strict=True))  # type: ignore[return-value]

    return farthest_first(squares_from, x.shape[1], budget)


def expand(
    model: Simulator, state: Float[Array, " dim"], horizon: int, budget: int
) -> tuple[Tree, Pruned]:
    """All children of the `budget` prefixes that are kept at the last step but one."""
    count, grower = model.num_actions, tree.Grower(model, state, model.hold)
    grown, whole = grower.root(), 0
    while count**whole <= budget:
        grown, whole = grower.grow(grown, whole), whole + 1
    # Padded with repeats, so that all later levels are alike and one loop serves any horizon.
    first = np.minimum(np.arange(budget * count), count**whole - 1)

    def take(grown: Tree, rows: AnyArray) -> Tree:
        return grown._replace(leaves=jax.tree.map(lambda x: x[rows], grown.leaves))

    def advance(grown: Tree, level: Any) -> tuple[Tree, Any]:
        kept, radius = _select(model, grown.leaves, budget)
        return grower.grow(take(grown, kept), level), (kept, radius)

    grown, (kept, radii) = lax.scan(advance, take(grown, first), jnp.arange(whole, horizon))
    rows, later = lax.scan(
        lambda rows, kept: (kept[rows // count], rows % count),
        jnp.arange(budget * count),
        kept,
        reverse=True,
    )
    prefixes = jnp.asarray(tree.sequences(count, whole)[first])[rows]
    return grown, Pruned(jnp.hstack([prefixes, later.T.astype(jnp.int32)]), radii.max())
