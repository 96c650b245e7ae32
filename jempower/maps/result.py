"""A map of empowerment, with its axes and the settings that made it."""

import json
import os
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jempower import checks, plot, storage
from jempower.maps.grid import Grid
from jempower.maps.interpolation import Cell
from jempower.models.layout import Layout
from jempower.numerics.pytrees import AnyArray
from jempower.results import MOST_UNCERTAINTY, Estimate, Status, unit_of
from jempower.shortfalls import census

if TYPE_CHECKING:
    import xarray


class Summary(NamedTuple):
    """Of the states that have a value, in nats. `peak` is the index of the highest."""

    least: float
    mean: float
    most: float
    peak: tuple[int, ...]
    error: float


class EmpowermentMap(Estimate):
    """Empowerment over a batch or a grid of states. A pytree of NumPy arrays.

    Attributes:
        value: In nats, shaped like the batch. NaN where there is no answer.
        error: The numerical error of each value.
        status: Its `Status` number.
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
    def thin_count(self) -> int:
        if self.uncertainty is None:
            return 0
        return sum(int(np.sum(x > MOST_UNCERTAINTY)) for (x,) in storage.slabs(self.uncertainty))

    @property
    def settings(self) -> dict[str, Any]:
        """The model's description, the horizon and the tolerance."""
        return json.loads(self.settings_json)

    def __hash__(self) -> int:
        return id(self)  # jax.jit hashes a bound method, and so this object. Arrays have no hash.

    def __repr__(self) -> str:
        if checks.is_traced(self):
            return f"EmpowermentMap(shape={self.value.shape}, traced)"
        values = "no values"
        if found := self.summary():
            span = f"{found.least:.4f} to {found.most:.4f} {unit_of(self.settings)[0]}"
            values = f"{span}, error at most {found.error:.2g}"
        return f"EmpowermentMap(shape={self.value.shape}, {values}, {self.tally()})"

    def summary(self) -> Summary | None:
        """The range and mean of the values, and the greatest error. None if there are no values."""
        rows = [
            (np.nanmin(x), np.nanmax(x), np.nanmax(error), np.nansum(x, dtype=float), known, top)
            for k, (x, error) in enumerate(storage.slabs(self.value, self.error))
            if (known := np.sum(~np.isnan(x)))
            for top in [k * storage.SLAB + np.nanargmax(x)]
        ]
        if not rows:
            return None
        least, most, errors, sums, counts, tops = np.array(rows, float).T
        peak = tuple(map(int, np.unravel_index(int(tops[most.argmax()]), self.value.shape)))
        low, mean, high = least.min(), sums.sum() / counts.sum(), most.max()
        return Summary(float(low), float(mean), float(high), peak, float(errors.max()))

    def tally(self) -> str:
        """How many states converged, are lower bounds, or rest on thin data."""
        found = census(self)[0]
        counts = {
            "lower bounds": found[Status.LOWER_BOUND] + found[Status.BUDGET_LIMIT],
            "with thin data": self.thin_count,
        }
        parts = [f"{count:,} {kind}" for kind, count in counts.items() if count]
        converged = f"{found[Status.CONVERGED]:,} of {self.value.size:,} states converged"
        return ", ".join([converged, *parts])

    @checks.standard_promotion()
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
        cell = Cell.of(grid, [periods.get(name) for name in axes], points)
        known = jnp.isfinite(points).all(-1) & (cell.inside | (outside == "nearest"))
        return jnp.where(known, cell.read(jnp.asarray(values)), jnp.nan)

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
        return plot.empowerment_map(self, ax, bits=bits, panels=panels)
