"""The discounted closed loop where moves are certain, and every state can be held.

A policy then takes a shortest path to a goal, and stays. The paths to all goals make a tree, whose
channel costs time in proportion to its nodes, not to their square. Where there are several shortest
paths, each further tree takes those that the mixture so far has visited least.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jempower.channels import solver
from jempower.numerics.arithmetic import safe_log
from jempower.numerics.xla import stored
from jempower.quantities.policy_search import TAIL
from jempower.results import Result


def deepest(discount: float) -> int:
    """The steps after which the occupancy that is left can be neglected."""
    return int(np.log(TAIL) / np.log(max(discount, 1e-9))) + 1


class Forest(NamedTuple):
    """A row for each state of each tree. The last state stands for no state at all."""

    ancestors: Int[Array, "doubling node"]  # 1, 2, 4... steps nearer the root
    passing: Float[Array, " state"]  # the occupancy of a state on the way
    staying: Float[Array, " state"]  # and what it gets besides as the goal
    entropies: Float[Array, " state"]

    def mixture(self, weights: Array) -> Float[Array, " state"]:
        through = weights
        for above in self.ancestors[::-1]:
            through += jnp.zeros_like(through).at[above].add(through, mode="promise_in_bounds")
        on_way, ends = (x.reshape(-1, len(self.passing)).sum(0) for x in (through, weights))
        return self.passing * on_way + self.staying * ends

    def along(self, values: Float[Array, " state"]) -> Float[Array, "tree state"]:
        """For each row, the mean of these values under its occupancy."""
        sums = jnp.tile(self.passing * values, self.ancestors.shape[1] // len(values))
        for above in self.ancestors:
            sums += sums.at[above].get(mode="promise_in_bounds")
        return sums.reshape(-1, len(values)) + self.staying * values

    def divergences(self, weights: Array) -> Array:
        return (-self.entropies - self.along(stored(safe_log(self.mixture(weights))))).ravel()


def _cheapest(sources: Array, depths: Array, costs: Array) -> Int[Array, " state"]:
    """Each state's predecessor on its cheapest shortest path."""
    nearer = depths[sources] == depths - 1

    def offers(totals: Array) -> Array:
        return jnp.where(nearer, totals[sources], jnp.inf)

    def relax(_: int, totals: Array) -> Array:
        return jnp.where(depths > 0, costs + offers(totals).min(0), 0)

    best = offers(lax.fori_loop(0, depths.max(), relax, 0 * costs)).argmin(0)
    return jnp.where(depths > 0, sources[best, np.arange(len(depths))], len(depths) - 1)


def solve(
    sources: Int[Array, "entry state"],
    depths: Int[Array, " state"],
    key: Array,
    tol: Array,
    discount: float,
    trees: int,
    doublings: int,
) -> tuple[Result, Int[Array, "tree state"]]:
    """The result, and each tree's predecessors. A state that is out of reach has the depth -1."""
    count, reached = len(depths), depths >= 0
    left = jnp.where(reached, discount ** depths.astype(float), 0)
    passing, staying = (1 - discount) * left, discount * left
    # The entropy of a path is that of a geometric time, cut off at its end.
    one_step = -sum(x * np.log(x) for x in (discount, 1 - discount) if x)
    entropies = jnp.where(reached, one_step * (1 - left) / (1 - discount), 0)

    def forest(parents: Array) -> Forest:
        above = [(parents + count * np.arange(trees)[:, None]).ravel()]
        for _ in range(doublings - 1):
            above.append(above[-1][above[-1]])
        return Forest(*stored((jnp.stack(above).astype(jnp.uint32), passing, staying, entropies)))

    def grow(number: Array, carry: tuple) -> tuple:
        parents, best, mixture = carry
        jitter = jax.random.uniform(jax.random.fold_in(key, number), (count,))
        costs = passing * (safe_log(mixture) + jitter * jnp.where(number == 0, 1, 0.01))
        parents = parents.at[number].set(_cheapest(sources, depths, costs))
        channel, live = forest(parents), (np.arange(trees)[:, None] <= number) * reached
        start = best.distribution + (live * (0.3 * left**0.5 + 1e-3) / live.sum()).ravel()
        found = solver.blahut_arimoto(
            channel, start, gap=jnp.where(number == trees - 1, 0.9, 10) * tol
        )
        return (
            parents,
            found._replace(divergences=None, iterations=None),
            channel.mixture(found.distribution),
        )

    blank = solver.Bounds(jnp.zeros(()), jnp.zeros(()), jnp.zeros(trees * count))
    first = jnp.full((trees, count), count - 1, sources.dtype), blank, jnp.ones(count)
    parents, bounds, _ = lax.fori_loop(0, trees, grow, first)
    return solver.conclude(bounds, tol), parents
