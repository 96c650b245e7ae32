"""Linear interpolation on a grid, round the turn of its angles."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jempower.maps.grid import Grid, goes_round
from jempower.numerics.angles import wrap


def _bracket(x: Array, points: Array, period: float | None) -> tuple[Array, Array, Array, Array]:
    """The points on each side of x, its share of the way between them, and whether it is inside."""
    count = len(points)
    slack = 8 * jnp.finfo(x.dtype).eps * (jnp.abs(points).max() + (period or 0))
    if period:
        inside = (x >= points[0] - slack) & (x <= points[-1] + slack)
        # Round the turn, nearest to the axis's middle. One more cell on each side spans the seam.
        middle = (points[0] + points[-1]) / 2
        x = jnp.where(inside, x, middle + wrap(x - middle, period))
        seam = points[0] + period - points[-1]
        reach = jnp.where((seam > slack) & goes_round(points, period), seam, 0)
        points = jnp.concatenate([points[:1] - reach, points, points[-1:] + reach])
    inside = (x >= points[0] - slack) & (x <= points[-1] + slack)
    x = jnp.clip(x, points[0], points[-1])
    above = jnp.clip(jnp.searchsorted(points, x), 1, len(points) - 1)
    width = points[above] - points[above - 1]
    share = jnp.where(width > 0, (x - points[above - 1]) / jnp.where(width > 0, width, 1), 1)
    below = above - (2 if period else 1)
    return below % count, (below + 1) % count, share, inside


class Cell(NamedTuple):
    """Where points lie on a grid. Each field but the last has an array for each axis."""

    below: tuple[Array, ...]
    above: tuple[Array, ...]
    shares: tuple[Array, ...]  # of the way from below to above
    inside: Array

    @classmethod
    def of(cls, grid: Grid, periods: Sequence[Any], points: Float[Array, "... axis"]) -> "Cell":
        axes = zip(jnp.moveaxis(points, -1, 0), grid.axes.values(), periods, strict=True)
        brackets = (_bracket(x, jnp.asarray(ticks), period) for x, ticks, period in axes)
        below, above, shares, inside = zip(*brackets, strict=True)
        return cls(below, above, shares, jnp.stack(inside).all(0))

    def read(self, table: Array) -> Array:
        """The table's values at the points; beyond the grid, those at the nearest edge."""
        total = jnp.zeros(self.inside.shape)
        for corner in itertools.product((False, True), repeat=table.ndim):
            weight = math.prod(
                s if up else 1 - s for s, up in zip(self.shares, corner, strict=True)
            )
            value = table[
                tuple((self.above if up else self.below)[k] for k, up in enumerate(corner))
            ]
            # A state without a value spoils only the lookups that give it weight.
            total += weight * jnp.where((weight == 0) & jnp.isnan(value), 0, value)
        return total
