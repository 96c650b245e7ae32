"""Exact counts of transitions, in memory that grows only with the distinct ones."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jempower.models.sparse import compressed
from jempower.numerics.xla import get, put, stored

MOST = np.uint32(2**32 - 1)
# Edges are summed so many at a time, up to the last in use.
CHUNK = 2048


class Counts(NamedTuple):
    """A pair is state * actions + action. Its edges, one for each next state, form a linked list.

    Edge 0 ends every list, and is never counted.
    """

    totals: Int[Array, " pair"]
    heads: Int[Array, " pair"]
    links: Int[Array, " edge"]
    pairs: Int[Array, " edge"]
    targets: Int[Array, " edge"]
    counts: Int[Array, " edge"]
    used: Int[Array, ""]  # edges, with edge 0; past their number if some found no room

    @classmethod
    def empty(cls, pairs: int, capacity: int) -> "Counts":
        edges = CHUNK * -(-(capacity + 1) // CHUNK)
        sizes = pairs, pairs, edges, edges, edges, edges
        return cls(*(jnp.zeros(size, jnp.uint32) for size in sizes), used=jnp.uint32(1))  # type: ignore[misc]

    def add(self, pair: Array, target: Array) -> tuple["Counts", Array, Array]:
        """Count a transition. Also gives the earlier counts of its pair and of itself.

        A pair that reaches 2^32 - 1 is counted no further.
        """
        head, target = get(self.heads, pair), target.astype(jnp.uint32)
        edge = lax.while_loop(
            lambda edge: (edge > 0) & (get(self.targets, edge) != target),
            lambda edge: get(self.links, edge),
            head,
        )
        # Read before anything is written, or XLA copies the arrays at every step.
        head, total, same = stored((head, get(self.totals, pair), get(self.counts, edge)))
        new = edge == 0
        counted = (total < MOST) & (~new | (self.used < len(self.links)))
        # Whatever is not to be written goes to edge 0.
        fresh = jnp.where(new & counted, self.used, 0)
        pair, fresh, edge, counted = stored((pair, fresh, edge, counted))
        after = Counts(
            totals=put(self.totals, pair, total + counted),
            heads=put(self.heads, pair, jnp.where(fresh > 0, fresh, head)),
            links=put(self.links, fresh, head),
            pairs=put(self.pairs, fresh, pair),
            targets=put(self.targets, fresh, target),
            counts=put(self.counts, edge + fresh, same + counted),
            used=jnp.minimum(self.used + (new & (total < MOST)), len(self.links) + 1),
        )
        return after, total, same

    def split(self, pair: Array, state: Array, values: Array) -> tuple[Array, Array]:
        """The share of a pair's transitions that leave `state`, and of `values` over those."""

        def visit(carry: tuple) -> tuple:
            edge, leaving, future = carry
            target = get(self.targets, edge)
            count = get(self.counts, edge).astype(float) * (target != state.astype(jnp.uint32))
            return get(self.links, edge), leaving + count, future + count * get(values, target)

        sums = lax.while_loop(lambda carry: carry[0] > 0, visit, (get(self.heads, pair), 0.0, 0.0))
        total = jnp.maximum(get(self.totals, pair), 1).astype(float)
        return sums[1] / total, sums[2] / total

    def moves(self, values: Float[Array, " state"], leaving: bool = False) -> Float[Array, " pair"]:
        """Each pair's mean change of `values`; or with `leaving`, its chance to move at all."""
        actions = len(self.totals) // len(values)

        def add(index: Array, sums: Array) -> Array:
            pairs, targets, counts = (
                lax.dynamic_slice_in_dim(x, index * CHUNK, CHUNK)
                for x in (self.pairs, self.targets, self.counts)
            )
            terms = (
                targets != pairs // actions
                if leaving
                else values[targets] - values[pairs // actions]
            )
            return sums.at[pairs].add(counts.astype(float) * terms, mode="promise_in_bounds")

        chunks = (jnp.minimum(self.used, len(self.links)) + CHUNK - 1) // CHUNK
        sums = lax.fori_loop(jnp.uint32(0), chunks, add, jnp.zeros(len(self.totals)))
        return sums / jnp.maximum(self.totals, 1).astype(float)

    def matrix(self, states: int) -> Any:
        """The concrete counts, as a sparse [pair, next state] array of int64."""
        if (used := int(self.used)) > len(self.links):
            raise ValueError(
                f"more than {len(self.links) - 1:,} distinct transitions were seen, and the later "
                "ones were not counted; give the explorer a larger capacity"
            )
        counts, *places = (
            np.array(x)[1:used].astype(np.int64) for x in (self.counts, self.pairs, self.targets)
        )
        return compressed((counts, tuple(places)), shape=(len(self.totals), states))
