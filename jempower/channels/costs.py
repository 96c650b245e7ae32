"""The capacity of a table when the mean cost of the actions is limited."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jempower.channels import solver
from jempower.channels.solver import Bounds
from jempower.numerics.xla import dot
from jempower.results import Result

MOST_PRICES = 40


class _Point(NamedTuple):
    """On or under the curve of information against cost."""

    weights: Float[Array, " action"]
    cost: Float[Array, ""]  # less the limit
    information: Float[Array, ""]


def solve(
    table: Any, excess: Float[Array, " action"], tol: Array, limit: Array
) -> tuple[Result, Array]:
    """The result where each action costs `excess` more than the limit; and the price of cost.

    For any price, the best information less the price of the mean excess is an upper bound. The
    mixture of a cheap and a dear input that just meets the limit is a lower one. The curve is
    concave, so the slope of the chord between those two is the next price to try.
    """
    # If the limit is the least cost, no dearer action can be used at all.
    allowed = (excess <= 0) | (excess.min() < 0)
    even = allowed / allowed.sum()

    def point(weights: Array) -> _Point:
        return _Point(weights, dot(weights, excess), dot(weights, table.divergences(weights)))

    def mixed(cheap: _Point, dear: _Point) -> _Point:
        share = jnp.clip(-cheap.cost / jnp.maximum(dear.cost - cheap.cost, 1e-30), 0, 1)
        return point((1 - share) * cheap.weights + share * dear.weights)

    def advance(carry: tuple) -> tuple:
        cheap, dear, best, upper, _, count = carry
        chord = (dear.information - cheap.information) / jnp.maximum(dear.cost - cheap.cost, 1e-30)
        price = jnp.maximum(chord, 0) * (count > 0)
        bonus = jnp.maximum(-price * excess, -1e4)
        start = (
            0.9 * best.weights * (count > 0)
            + 0.1 * jax.nn.softmax(bonus, where=allowed)
            + 1e-12 * even
        )
        found = solver.blahut_arimoto(
            table, start, gap=tol / 3, bonus=bonus, surrogate=table, max_iterations=limit
        )
        new = point(found.distribution)
        cheap, dear = jax.tree.map(
            lambda *xs: jnp.where(new.cost <= 0, *xs),
            (new, jax.tree.map(lambda *xs: jnp.where(count > 0, *xs), dear, new)),
            (cheap, new),
        )
        return cheap, dear, mixed(cheap, dear), jnp.minimum(upper, found.upper), price, count + 1

    def unfinished(carry: tuple) -> Array:
        return (carry[3] - carry[2].information > 0.7 * tol) & (carry[5] < MOST_PRICES)

    cheapest = point((excess == excess.min()) / (excess == excess.min()).sum())
    first = cheapest, cheapest, cheapest, jnp.inf + cheapest.cost, 0 * cheapest.cost, 0
    _, _, best, upper, price, _ = lax.while_loop(unfinished, advance, first)
    return solver.conclude(Bounds(best.information, upper, best.weights), tol), price
