"""Where a log has data.

A Gaussian process that found the dynamics smooth is sure of them far beyond its data, where a wall
or a failure may lie that no row met. So distance from the data is measured apart from its variance.
"""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jempower.gp.posterior import Periods, features
from jempower.gp.transitions import Transitions, spread
from jempower.numerics.pytrees import AnyArray

LANDMARKS, MOST_ODD, MOST_ROWS = 256, 64, 8192
# In deviations of each feature: how far a state is near the data, and near an odd row.
NEAR, NEAR_ODD = 1.0, 0.25
# A share of each dimension's range, by which outcomes may pass it; and the share that may do so.
MARGIN, MOST_STRAYS = 0.02, 0.1
OFF_CIRCLE = 0.05


def circles(states: np.ndarray) -> list[tuple[int, int]]:
    """The pairs of columns that are the cosine and the sine of one angle."""
    squares = states[:MOST_ROWS] ** 2
    varying = np.flatnonzero((squares.std(0) > OFF_CIRCLE / 2) & (squares.max(0) < 1.2)).tolist()
    pairs = itertools.combinations(varying, 2)
    return [(a, b) for a, b in pairs if np.mean(abs(squares[:, a] + squares[:, b] - 1)) < 0.02]


class Support(NamedTuple):
    rates: AnyArray  # [feature]
    landmarks: AnyArray  # [landmark, feature]: rows that are spread over the data
    radius: AnyArray
    odd: AnyArray  # [row, feature]: those that lead into another regime; padded with infinity
    span: AnyArray  # [2, dim]
    circles: AnyArray  # [pair, 2]

    @classmethod
    def of(cls, data: Transitions, periods: Periods, odd: np.ndarray) -> "Support":
        everything, dims = features(data.states, periods, np), data.next_states.shape[1]
        inputs = everything[:: -(-len(everything) // MOST_ROWS)]
        rates, gaps, chosen = 1 / spread(inputs), np.full(len(inputs), np.inf), []
        for _ in range(LANDMARKS):
            chosen.append(np.argmax(gaps))
            gaps = np.minimum(gaps, np.linalg.norm((inputs - inputs[chosen[-1]]) * rates, axis=1))
        before, ages = np.flatnonzero(odd), data.ages(periods)
        before = np.concatenate([before[ages[before] >= n] - n for n in range(3)])[:MOST_ODD]
        marked = np.pad(
            everything[before], [(0, MOST_ODD - len(before)), (0, 0)], constant_values=np.inf
        )
        seen = np.vstack([data.states[:, :dims], data.next_states])
        margin = np.where([bool(p) for p in periods[:dims]], np.inf, MARGIN * np.ptp(seen, axis=0))
        margin += 1e-4 * spread(seen)
        span = np.array([seen.min(0) - margin, seen.max(0) + margin])
        # Rows in many dimensions lie far apart, even inside their cloud.
        radius = np.array(max(NEAR, 1.25 * gaps.max()))
        pairs = np.array(circles(data.states[:, :dims]), np.int32).reshape(-1, 2)
        return cls(rates, inputs[chosen], radius, marked, span, pairs)

    def lacks(
        self,
        state: Array,
        periods: Periods,
        ends: Float[Array, "end dim"],
        alive: Array,
        surely_failed: Array,
    ) -> Bool[Array, ""]:
        """Whether the state, or the ends of its sequences, lie where the log says nothing."""
        near, near_odd = (
            (((features(state, periods) - x) * self.rates) ** 2).sum(1).min() ** 0.5
            for x in (self.landmarks, self.odd)
        )
        present = jnp.vstack([state, ends])[:, : self.span.shape[1]]
        strays = ((present < self.span[0]) | (present > self.span[1])).any(1)
        impossible = abs(jnp.linalg.norm(state[self.circles], axis=1) - 1) > OFF_CIRCLE
        leaves = (strays[1:] & alive).sum() > MOST_STRAYS * len(alive)
        leaves |= strays[0] & ~surely_failed
        return (near > self.radius) | (near_odd < NEAR_ODD) | leaves | impossible.any()
