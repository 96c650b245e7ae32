"""A map of empowerment, with its axes and the settings that made it."""

import itertools
import json
import math
import os
from typing import TYPE_CHECKING, Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jempower import checks
from jempower.maps.grid import Grid
from jempower.models.layout import Layout
from jempower.results import AnyArray, Estimate, Status

if TYPE_CHECKING:
    import xarray

MOST_UNCERTAINTY = 0.2


def _bracket(x: Array, points: Array, period: float | None) -> tuple[Array, Array, Array, Array]:
    """The points on each side of x, its share of the way between them, and whether it is inside."""
    count = len(points)
    slack = 8 * jnp.finfo(x.dtype).eps * (jnp.abs(points).max() + (period or 0))
    if period:
        inside = (x >= points[0] - slack) & (x <= points[-1] + slack)
        # Round the turn, nearest to the axis's middle. One more cell on each side spans the seam.
        x = jnp.where(
            inside, x, x - period * jnp.round((x - (points[0] + points[-1]) / 2) / period)
        )
        seam = points[0] + period - points[-1]
        closes = (seam > slack) & (seam <= 1.001 * jnp.diff(points).max(initial=0))
        reach = jnp.where(closes, seam, 0)
        points = jnp.concatenate([points[:1] - reach, points, points[-1:] + reach])
    inside = (x >= points[0] - slack) & (x <= points[-1] + slack)
    x = jnp.clip(x, points[0], points[-1])
    above = jnp.clip(jnp.searchsorted(points, x), 1, len(points) - 1)
    width = points[above] - points[above - 1]
    share = jnp.where(width > 0, (x - points[above - 1]) / jnp.where(width > 0, width, 1), 1)
    below = above - (2 if period else 1)
    return below % count, (below + 1) % count, share, inside


class EmpowermentMap(Estimate):
    """Empowerment over a batch or a grid of states. A pytree of NumPy arrays.

    Attributes:
        uncertainty: For a learned model, about how many nats its ignorance may hide at each state.
        grid: The `Grid`, if the map was made on one.
        states: Otherwise, the states.
        layout: For a table that has one, where those states are drawn.
        distribution: On request, [..., sequence]: the best weights at each state.
        sequences: On request, [sequence, step]: the action indices that they belong to. For a
            table, or with a budget, each state has its own: [..., sequence, step], padded with
            weights of 0.
    """

    grid: Grid | None
    states: AnyArray
    layout: Layout | None
    distribution: AnyArray
    sequences: AnyArray
    settings_json: str = eqx.field(static=True)
    uncertainty: AnyArray = None

    @property
    def thin(self) -> AnyArray:
        """Where a learned model had too little data: `uncertainty` is over 0.2 nats."""
        if self.uncertainty is None:
            return np.zeros(self.value.shape, bool)
        return self.uncertainty > MOST_UNCERTAINTY

    @property
    def settings(self) -> dict[str, Any]:
        """The model's description, the horizon and the tolerance."""
        return json.loads(self.settings_json)

    def __hash__(self) -> int:
        return id(self)  # jax.jit hashes a bound method, and so this object. Arrays have no hash.

    def __repr__(self) -> str:
        if checks.is_traced(self):
            return f"EmpowermentMap(shape={self.value.shape}, traced)"
        finite = np.isfinite(self.value)
        summary = "no values"
        if finite.any():
            values = self.value[finite]
            summary = f"{values.min():.4f} to {values.max():.4f} nats, "
            summary += f"error at most {self.error[finite].max():.2g}"
        return f"EmpowermentMap(shape={self.value.shape}, {summary}, {self.tally()})"

    def tally(self) -> str:
        """How many states converged, are lower bounds, or rest on thin data."""
        counts = {
            "lower bounds": np.isin(self.status, [Status.LOWER_BOUND, Status.BUDGET_LIMIT]).sum(),
            "with thin data": self.thin.sum(),
        }
        parts = [f"{count:,} {kind}" for kind, count in counts.items() if count]
        return ", ".join(
            [f"{self.converged.sum():,} of {self.value.size:,} states converged", *parts]
        )

    def interpolate(self, points: Any, *, outside: Literal["nan", "nearest"] = "nan") -> Array:
        """Look up values between the grid's states, linearly. Works under jit, vmap and grad.

        `.error` does not cover the interpolation, which is only as good as the grid is fine.

        Args:
            points: [..., axis]: one coordinate for each axis of the grid, in its order. Angles
                may lie any number of turns away.
            outside: What a point beyond the grid gets: NaN, or the value at the nearest edge.
        """
        if self.grid is None:
            raise ValueError("only a map that was made on a Grid can be interpolated")
        if outside not in ("nan", "nearest"):
            raise ValueError(f"outside must be 'nan' or 'nearest', got {outside!r}")
        grid, values = checks.in_working_precision((self.grid, self.value))
        axes, periods = grid.axes, self.settings["periods"]
        points = jnp.asarray(checks.as_floats(points, "points"))
        if points.shape[-1:] != (len(axes),):
            raise ValueError(
                f"points must have a last axis of {list(axes)}, got shape {points.shape}"
            )
        belows, aboves, shares, insides = zip(
            *(
                _bracket(points[..., k], jnp.asarray(ticks), periods.get(name))
                for k, (name, ticks) in enumerate(axes.items())
            ),
            strict=True,
        )
        table, total = jnp.asarray(values), jnp.zeros(points.shape[:-1])
        for corner in itertools.product((False, True), repeat=len(axes)):
            weight = math.prod(s if up else 1 - s for s, up in zip(shares, corner, strict=True))
            value = table[
                tuple(a if up else b for b, a, up in zip(belows, aboves, corner, strict=True))
            ]
            # A state without a value spoils only the lookups that give it weight.
            total += weight * jnp.where((weight == 0) & jnp.isnan(value), 0, value)
        known = jnp.isfinite(points).all(-1) & (jnp.stack(insides).all(0) | (outside == "nearest"))
        return jnp.where(known, total, jnp.nan)

    def to_xarray(self) -> "xarray.Dataset":
        """The map as a labelled dataset, in the layout of its file."""
        from jempower.maps import files

        return files.to_dataset(self)

    def save(self, path: str | os.PathLike) -> None:
        """Write a NetCDF file. One that exists is replaced only by a complete new one."""
        from jempower.maps import files

        files.save_map(self, path)

    def plot(self, ax: Any = None, *, bits: bool = False, panels: Any = None) -> Any:
        """Draw the map, and return the matplotlib axes. See `jempower.plot.empowerment_map`."""
        from jempower import plot

        return plot.empowerment_map(self, ax, bits=bits, panels=panels)
