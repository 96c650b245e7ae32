"""Grids of states with named axes."""

import math
from typing import Any

import jax
import numpy as np

from jempower import checks
from jempower.base import Model

MAX_STATES, MAX_POINTS = 2**30, 2**27
# The names of a map's own variables and dimensions, in xarray and in files.
RESERVED: tuple[str, ...] = (
    "value",
    "error",
    "status",
    "distribution",
    "sequences",
    "sequence",
    "step",
    "states",
)
RESERVED += ("uncertainty",)


def _count(name: str, spec: Any) -> int:
    if isinstance(spec, tuple) and len(spec) == 3:
        return checks.whole_number(spec[2], f"the count in {name}=(low, high, count)", 2)
    return len(spec) if isinstance(spec, list | range) else getattr(spec, "size", 1)


def _coordinates(name: str, spec: Any) -> np.ndarray:
    if not isinstance(name, str) or not name.isidentifier() or name in RESERVED:
        raise ValueError(
            f"an axis needs a name like a Python variable's, and none of {RESERVED}; got {name!r}"
        )
    if isinstance(spec, tuple):
        if len(spec) != 3:
            raise ValueError(
                f"axis {name} must be (low, high, count), a number, or a list of values; got {spec}"
            )
        checks.require_finite(checks.as_floats(spec[:2], name), name)
        spec = np.linspace(float(spec[0]), float(spec[1]), spec[2])
    values = np.array(checks.as_floats(spec, name))
    checks.require_finite(values, name)
    if values.ndim > 1 or not values.size or (values.ndim and (np.diff(values) <= 0).any()):
        raise ValueError(f"axis {name} must be a number, or values that increase; got {values}")
    values.flags.writeable = False
    return values


def goes_round(points: Any, period: float) -> Any:
    """Whether an angle's axis leaves no wider gap at its ends than between two of its points."""
    return points[0] + period - points[-1] <= 1.001 * (points[1:] - points[:-1]).max(initial=0)


def require_room(states: int) -> None:
    if states > MAX_STATES:
        raise checks.TooLargeError(
            f"a map of {states:,} states needs {9 * states / 2**30:,.0f} GiB for its results, and "
            f"the limit is {MAX_STATES:,} states; use a coarser grid, or hold some axes fixed"
        )


@jax.tree_util.register_pytree_node_class
class Grid:
    """Every combination of some values for each dimension of the state.

    Each keyword is one dimension: `(low, high, count)` for even steps with both ends included, a
    list or array of increasing values, or a number at which to hold it. For example,
    `Grid(angle=(-math.pi, math.pi, 100), speed=0)`.

    If the model names its dimensions, the names must match, in any order. If not, the order of the
    keywords is that of the state.
    """

    def __init__(self, /, **dimensions: Any) -> None:
        counts = [_count(name, spec) for name, spec in dimensions.items()]
        require_room(math.prod(counts))  # Before any axis is made.
        if max(counts, default=0) > MAX_POINTS:
            raise checks.TooLargeError(
                f"an axis can have {MAX_POINTS:,} points, got {max(counts):,}"
            )
        self.dimensions = {name: _coordinates(name, spec) for name, spec in dimensions.items()}

    @classmethod
    def of(cls, model: Model, count: int | tuple[int, ...] = 100, /, **changes: Any) -> "Grid":
        """The model's own region, with `count` points on each axis, and some axes changed.

        Without a region, an angle covers one turn about 0. A change may also be `(low, high)`.
        `count` may give one number for each axis that has no count of its own.
        """
        if model.names is None:
            names = tuple(changes) or tuple(f"x{i}" for i in range(model.dims or 0))
            if not names or model.dims not in (None, len(names)):
                raise ValueError(
                    "the model does not name its dimensions, so give an axis for each of "
                    f"{model.dims or 'them'}, in the order of the state"
                )
        else:
            names = model.names
            _require_known(changes, names)
        nothing = (None,) * len(names)
        spans: dict[str, Any] = {
            name: (-period / 2, period / 2) if span is None and period else span
            for name, span, period in zip(
                names, model.region or nothing, model.periods or nothing, strict=True
            )
        } | changes
        if missing := [name for name, span in spans.items() if span is None]:
            raise ValueError(
                f"no range is known for {', '.join(missing)}: "
                "give those axes, or give the model region="
            )
        ranges = [
            name for name, span in spans.items() if isinstance(span, tuple) and len(span) == 2
        ]
        counts = count if isinstance(count, tuple) else (count,) * len(ranges)
        if len(counts) != len(ranges):
            raise ValueError(f"expected one count for each of the axes {ranges}, got {count}")
        specs = spans | {name: (*spans[name], n) for name, n in zip(ranges, counts, strict=True)}
        return cls(**{name: specs[name] for name in names})

    @property
    def axes(self) -> dict[str, np.ndarray]:
        """The dimensions that vary, in the order of a map's axes."""
        return {name: values for name, values in self.dimensions.items() if np.ndim(values)}

    @property
    def fixed(self) -> dict[str, np.ndarray]:
        """The dimensions that are held."""
        return {name: values for name, values in self.dimensions.items() if not np.ndim(values)}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def state_names(self, model: Model) -> tuple[str, ...]:
        """This grid's names in the order of the model's state."""
        if model.names is None:
            if model.dims not in (None, len(self.dimensions)):
                raise ValueError(
                    f"the model's state has {model.dims} dimensions, but the grid has "
                    f"{list(self.dimensions)}"
                )
            return tuple(self.dimensions)
        _require_known(self.dimensions, model.names)
        if missing := [name for name in model.names if name not in self.dimensions]:
            raise ValueError(
                f"the grid lacks {', '.join(missing)}; hold a dimension with {missing[0]}=0, "
                "or use Grid.of(model, ...)"
            )
        return model.names

    def states(self, names: tuple[str, ...], flat: np.ndarray) -> np.ndarray:
        """[state, dim]: the states at these row-major positions, with these columns."""
        indices = np.unravel_index(flat, self.shape)
        columns = {
            name: values[i] for (name, values), i in zip(self.axes.items(), indices, strict=True)
        }
        columns |= self.fixed
        return np.stack([np.broadcast_to(columns[name], flat.shape) for name in names], axis=1)

    def __repr__(self) -> str:
        parts = (
            f"{name}=<{len(x)} from {x[0]:g} to {x[-1]:g}>" if np.ndim(x) else f"{name}={x:g}"
            for name, x in self.dimensions.items()
        )
        return f"Grid({', '.join(parts)})"

    def tree_flatten(self) -> tuple[list, tuple[str, ...]]:
        return list(self.dimensions.values()), tuple(self.dimensions)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: list) -> "Grid":
        grid = object.__new__(cls)
        grid.dimensions = dict(zip(names, values, strict=True))
        return grid


def _require_known(given: dict, names: tuple[str, ...]) -> None:
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"the model has no dimension {unknown[0]!r}; it has {', '.join(names)}")
