"""Plans: the static sizes that a Gaussian kernel is compiled for, and how they are chosen."""

import dataclasses
import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jempower import checks
from jempower.channels import common, lattice
from jempower.channels.mixture import MAX_DENSE_LATTICE_DIMS, MAX_LATTICE_DIMS, Mixture
from jempower.channels.point_sets import MOST_REPELLED
from jempower.checks import MAX_ENTRIES
from jempower.runtime import devices

FEWEST_POINTS, USUAL_COMMON = 1024, 256
# In up to so many dimensions, repelled points are as good as twice as many others.
MOST_EVEN_DIMS = 6
ROUGH_TOL = 0.03
# A discount on a lattice in a GPU's block, so that it is chosen wherever it serves.
BLOCK_SPEED = 20
# What a point costs in tiles, and what their set-up does, in points of a whole lattice.
TILED_COST, TILED_SETUP = 1.25, 256
USUAL_LENGTHS, WIDE_LENGTHS = (107, 18), (460, 150)  # of the outcomes' cover, in deviations
# With fewer points for each row, outcomes that stand alone would go unsampled.
POINTS_PER_ROW = 8
MOST_POOLED_ROWS = math.isqrt(MAX_ENTRIES // POINTS_PER_ROW)
# Each size costs a compilation, so they are few. All are multiples of the vector width.
LONG_AXIS_SIZES = np.array([16, 32, 48, 64, 96, 128, 192, *(2 ** np.arange(8, 26))])
SHORT_AXIS_SIZES = 2 ** np.arange(3, 26)
NEIGHBOUR_SIZES = np.array([8, 32, 64, 256])
ROW_SIZES = np.array([8, 32] + [m * 2**e for e in range(5, 24) for m in (2, 3)])
# What a block of a GPU's threads has room for, alone and beside another; and what a CPU is given.
BLOCK_ROWS, BLOCK_LATTICE, HALF_BLOCK_LATTICE = 128, (320, 64), (128, 32)
MOST_USUAL_ROWS, TILED_LATTICE = 256, (160, 48)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How to integrate over Gaussian outcomes. Give one of `lattice`, `common` and `points`.

    A plan that is too small never gives a silently wrong value: the error grows, and the status
    is `PLAN_TOO_SMALL`.

    Attributes:
        lattice: Points along each principal axis of the outcomes, longest axis first. For up to
            two dimensions, or four if the noise is shared.
        common: Quasi-random points about every mean, in each of several sets: a power of two, at
            least 64. For shared noise, and means within 16 deviations of their centre.
        points: Quasi-random points in all: a power of two, at least 1,024 and 8 for each row.
        neighbours: With `points` and shared noise, compare each outcome with only this many of the
            nearest, itself included. By default, with all.
        rows: Room for this many distinct outcomes. By default, for all.
    """

    lattice: tuple[int, ...] = ()
    common: int = 0
    points: int = 0
    neighbours: int = 0
    rows: int | None = None

    def __post_init__(self) -> None:
        shape = tuple(checks.whole_number(n, "each lattice size", 2) for n in self.lattice)
        object.__setattr__(self, "lattice", shape)
        for name, least in ("points", FEWEST_POINTS), ("common", 64):
            count = checks.whole_number(getattr(self, name), name, 0)
            if count and (count < least or count.bit_count() != 1):
                raise ValueError(f"{name} must be a power of two from {least} up, got {count}")
        if sum(map(bool, (shape, self.common, self.points))) != 1:
            raise ValueError("a Plan takes one of lattice=, common= and points=")
        if checks.whole_number(self.neighbours, "neighbours", 0) and not self.points:
            raise ValueError("neighbours= goes with points= only")
        if self.rows is not None:
            checks.whole_number(self.rows, "rows")

    def room(self, rows: int) -> int:
        """The rows that the kernel holds, for a channel with this many."""
        return min(self.rows or math.inf, rows_for(rows))  # type: ignore[return-value]

    def entries(self, mixture: Mixture) -> int:
        """The numbers in the largest array."""
        rows = self.room(mixture.rows)
        if not self.lattice:
            return max(rows**2, (self.neighbours or rows) * (self.points + self.common))
        return int(_lattice_entries(rows, np.array(self.lattice, float), mixture.shared))


class AtMost(Plan):
    """A lattice of which each state takes only the points that it needs."""

    def needed(self, lengths: Any, tol: Any, xp: Any = jnp) -> Any:
        """The points on each axis, in whole stretches."""
        stretches = xp.ceil(lengths / (lattice.spacing(tol, xp) * lattice.STRETCH))
        return xp.minimum(lattice.STRETCH * stretches, np.array(self.lattice))

    def fixed(self, usual: bool) -> Plan:
        """A plain lattice: the usual one, or the whole of this."""
        if usual and self.rows is not None:
            return _lattice_for(USUAL_LENGTHS[: len(self.lattice)], default_tol(2), self.rows)
        return Plan(lattice=self.lattice, rows=self.rows)


def fits_a_block(plan: Plan, mixture: Mixture) -> bool:
    """Whether `block.py` can do its search on this device."""
    return (
        0 < len(plan.lattice) <= len(BLOCK_LATTICE)
        and mixture.shared
        and mixture.means.dtype == np.float32
        and all(map(operator.le, plan.lattice, BLOCK_LATTICE))
        and plan.room(mixture.rows) <= BLOCK_ROWS
        and devices.is_hopper()
    )


def checked(plan: Plan, mixture: Mixture) -> Plan:
    """A user's plan, if it suits the channel and fits in memory."""
    rows, dims = mixture.rows, mixture.dims
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be a jempower.Plan, got {plan!r}")
    if plan.lattice and not mixture.suits_lattice:
        raise ValueError(
            f"a lattice needs shared noise in at most {MAX_LATTICE_DIMS} dimensions, or at most "
            f"{MAX_DENSE_LATTICE_DIMS} dimensions otherwise; use Plan(points=...)"
        )
    if plan.common and not mixture.shared:
        raise ValueError("common points need shared noise; use Plan(points=...)")
    if plan.lattice and len(plan.lattice) != dims:
        raise ValueError(f"the lattice must have {dims} sizes, got {plan.lattice}")
    if plan.neighbours and not (mixture.suits_neighbours and plan.neighbours <= plan.room(rows)):
        raise ValueError(
            f"neighbours must be at most {plan.room(rows)}, and needs shared noise that is small "
            "beside any angle's period"
        )
    if 0 < plan.points < (least := POINTS_PER_ROW * plan.room(rows)):
        raise ValueError(f"points must be at least {least} for this many rows, got {plan.points}")
    way_out = "use a smaller plan or fewer action sequences"
    checks.require_room(plan.entries(mixture), f"the arrays of {plan}", way_out)
    return plan


def default_tol(dims: int) -> float:
    return 1e-3 if dims <= 2 else 5e-3


def bucket(needed: np.ndarray | float, sizes: np.ndarray) -> np.ndarray:
    """The least of the sizes that is large enough, or else the last."""
    return sizes[np.minimum(np.searchsorted(sizes, needed), len(sizes) - 1)]


@functools.cache
def rows_for(count: int) -> int:
    """The bucket that holds this many rows."""
    return int(bucket(count, ROW_SIZES))


def _lattice_entries(rows: np.ndarray | int, shape: np.ndarray, shared: bool) -> np.ndarray:
    rest = shape[..., 1:].prod(-1)
    if not shared:
        return rows * shape[..., 0] * rest
    return np.maximum(rows * (shape[..., 0] + rest), shape[..., 0] * rest)


def _lattice_shapes(needed: np.ndarray) -> np.ndarray:
    short = bucket(needed[..., 1:], SHORT_AXIS_SIZES)
    # Square shapes are rare, so they share the kernels of longer ones.
    long = np.maximum(needed[..., :1], 1.5 * short[..., :1].max(-1, keepdims=True, initial=0))
    return np.concatenate([bucket(long, LONG_AXIS_SIZES), short], -1)


def _lattice_for(lengths: tuple[int, ...], tol: float, rows: int) -> Plan:
    shape = _lattice_shapes(np.array(lengths) / lattice.spacing(np.array(tol)))
    return Plan(lattice=tuple(shape.tolist()), rows=rows)


def _points(rows: Any, like: Mixture, aim: float, limit: float = MAX_ENTRIES) -> np.ndarray:
    """Pooled points that usually meet `aim`, or as many as fit, or 0 if too few fit."""
    # The error falls as points^-1/2 at worst. Sobol points do better in few dimensions.
    dims = like.dims
    at_default, order = {1: (1024, 1.3), 2: (4096, 0.9)}.get(dims, (4096, 0.6))
    needed = at_default * (rows / 32) ** 0.4 * (default_tol(dims) / aim) ** (1 / order)
    needed *= np.maximum(rows / 96, 1) ** (0.6 * (dims > 4))  # Many rows can be fitted to them.
    fewest = np.maximum(FEWEST_POINTS, POINTS_PER_ROW * rows)
    each = max(64, 2 * dims * (1 if like.shared else dims))
    room = np.floor(np.log2(limit / np.maximum(rows, each)))
    points = 2 ** np.minimum(np.ceil(np.log2(np.maximum(needed, fewest))), np.minimum(room, 40))
    return np.where(points >= fewest, points, 0).astype(int)


def _common(aim: float, dims: int) -> int:
    """Common points in a set that usually meet `aim`."""
    if aim >= ROUGH_TOL:
        return USUAL_COMMON // 4
    count = USUAL_COMMON * 4 ** max(math.ceil(math.log(4e-3 / aim, 2.5)), 0)
    return count // 2 if count <= MOST_REPELLED and dims <= MOST_EVEN_DIMS else count


def _microseconds(like: Mixture, rows: Any, points: Any, near: Any, shared: Any, cells: Any) -> Any:
    """About how long a state takes on one core, with such sizes."""
    each = 2e-4 if like.shared else 3e-3
    # Where outcomes are close enough for a lattice, neighbours often need a second, larger try.
    compared = np.where(near, (7.5 if like.suits_lattice else 2.5) * near, rows)
    return (
        2.5e-3 * np.minimum(rows, np.where(cells, cells, rows)) * rows * (1 + 0.04 * near)
        + each * (rows + 16) * cells
        + (1.2e-3 if like.shared else 4.5e-3) * (2 if like.dims > 2 else 1) * compared * points
        + (1.6e-4 * rows + 0.008) * rows * shared
    )


class Needs(NamedTuple):
    """What several mixtures ask of a plan. Each array has an entry for each mixture."""

    like: Mixture  # gives the dimensions, and whether the noise is shared
    aim: float  # the error to plan for
    distinct: np.ndarray
    lengths: np.ndarray  # that a lattice must cover on each axis
    radius: np.ndarray | None
    crowds: np.ndarray  # the neighbours that its outcomes need

    def some(self, most: int) -> "Needs":
        """Those of so many mixtures at most."""
        if len(self.distinct) <= most:
            return self
        rows = np.random.default_rng(0).choice(len(self.distinct), most, replace=False)
        return Needs(self.like, self.aim, *jax.tree.map(lambda x: x[rows], self[2:]))

    def costs(self, plan: Plan) -> np.ndarray:
        """The microseconds that the plan takes for each, or infinity where it would not do."""
        assert plan.rows is not None
        serves = self.distinct <= plan.rows
        if plan.lattice:
            finest = np.array(plan.lattice) * lattice.spacing(np.array(self.aim))
            serves &= (self.lengths <= finest).all(1)
        elif plan.common:
            fewest = _common(self.aim, self.like.dims)
            serves &= (self.radius <= common.RADIUS) & (plan.common >= fewest)  # type: ignore[operator]
        else:
            serves &= plan.points >= _points(bucket(self.distinct, ROW_SIZES), self.like, self.aim)
            serves &= self.crowds <= (plan.neighbours or self.crowds)
        cells, speed = math.prod(plan.lattice or [0]), 1
        if isinstance(plan, AtMost) and devices.in_lockstep():
            speed = BLOCK_SPEED
        elif isinstance(plan, AtMost):
            cells = TILED_COST * plan.needed(self.lengths, self.aim, np).prod(1) + TILED_SETUP
        sizes = plan.points, plan.neighbours, plan.common, cells
        return np.where(serves, _microseconds(self.like, plan.rows, *sizes) / speed, np.inf)

    def cheapest(self) -> np.ndarray:
        """The cheapest bucketed plan for each, as a row for `from_row`."""
        like, rows = self.like, bucket(self.distinct, ROW_SIZES)
        options = np.zeros((3, len(rows), 4 + like.dims * like.suits_lattice), int)
        options[..., 0] = rows
        points = options[0, :, 1] = _points(rows, like, self.aim)
        near = bucket(self.crowds, NEIGHBOUR_SIZES)
        options[0, :, 2] = near * (
            like.suits_neighbours & (self.crowds <= near) & (2.5 * near < rows)
        )
        # Where memory caps the pooled points, another method that fits is the more accurate.
        capped = points < _points(rows, like, self.aim, np.inf)
        penalties = np.full((3, len(rows)), np.inf)
        penalties[0] = np.where(points, np.where(capped, 1e6, 1), np.inf)
        if self.radius is not None:
            options[1, :, 3] = count = _common(self.aim, like.dims)
            fits = rows * np.maximum(rows, max(count, 1)) <= MAX_ENTRIES
            fits &= count * like.dims * common.MOST_SETS <= MAX_ENTRIES // 8
            penalties[1, fits & (self.radius <= common.RADIUS)] = 1
        cells = np.zeros((3, len(rows)))
        if like.suits_lattice:
            options[2, :, 4:] = _lattice_shapes(self.lengths / lattice.spacing(np.array(self.aim)))
            shapes = options[2, :, 4:].astype(float)
            # Past two dimensions, shapes vary so much between states that few share a kernel.
            fits = _lattice_entries(rows, shapes, like.shared) <= MAX_ENTRIES
            cells[2], penalties[2, fits] = shapes.prod(1), 1 if like.dims <= 2 else 2
        costs = _microseconds(like, *np.moveaxis(options[..., :4], 2, 0), cells) * penalties  # type: ignore[call-arg]
        best = options[np.argmin(costs, 0), np.arange(len(rows))]
        return best * np.isfinite(costs.min(0))[:, None]

    def coarse(self, row: np.ndarray) -> Plan | None:
        """The row's plan with its sizes rounded far up, if that is still cheap."""
        if (plan := from_row(row)) is None:
            return None
        for elastic in _elastic(self.like, self.aim) if plan.lattice else ():
            if all(map(operator.le, plan.lattice, elastic.lattice)):
                return elastic
        least = [32, 8, 8, 8][: len(plan.lattice)] if self.like.dims > 2 else [128, 32]
        shape = [
            max(2 ** (n - 1).bit_length(), m) for n, m in zip(plan.lattice, least, strict=False)
        ]
        rows = self.like.rows if self.like.rows <= 128 else plan.rows
        larger = dataclasses.replace(plan, lattice=tuple(shape), rows=rows)
        sizes = plan.points, plan.neighbours, plan.common, math.prod(shape or [0])
        enough = not plan.points or plan.points >= POINTS_PER_ROW * larger.room(self.like.rows)
        if enough and _microseconds(self.like, rows, *sizes) < 400:
            return larger
        return plan if plan.entries(self.like) <= MAX_ENTRIES else None


def from_row(row: np.ndarray) -> Plan | None:
    """The plan that a row of `Needs.cheapest` means, or None if it means none."""
    rows, points, near, shared, *shape = row.tolist()
    if sum(map(bool, (points, shared, any(shape)))) != 1 or (near and not points):
        return None
    sizes = tuple(filter(None, shape))
    return Plan(rows=rows, points=points, neighbours=near, common=shared, lattice=sizes)


def usual(mixture: Mixture, tol: float) -> tuple[Plan, ...]:
    """A small plan that suits most outcomes, if there is one."""
    if mixture.rows > MOST_USUAL_ROWS or tol < default_tol(mixture.dims) / 10:
        return ()
    return _elastic(mixture, tol)[:1] or _usual(mixture.rows, mixture.dims, mixture.shared, tol)


@functools.lru_cache
def _at_most(shape: tuple[int, ...], rows: int) -> AtMost:
    return AtMost(lattice=shape, rows=rows)


def _elastic(mixture: Mixture, tol: float) -> tuple[Plan, ...]:
    """The `AtMost` plans that this device runs well, smallest first."""
    if mixture.dims > 2 or not mixture.shared:
        return ()
    if not devices.in_lockstep():
        suits = mixture.dims == 2 and mixture.rows <= MOST_USUAL_ROWS and tol < ROUGH_TOL
        return (_at_most(TILED_LATTICE, mixture.rows),) * suits
    shapes = HALF_BLOCK_LATTICE, BLOCK_LATTICE
    found = (_at_most(shape[: mixture.dims], mixture.rows) for shape in shapes)
    return tuple(plan for plan in found if fits_a_block(plan, mixture))


@functools.lru_cache
def _usual(rows: int, dims: int, shared: bool, tol: float) -> tuple[Plan, ...]:
    if dims > 2:
        return (Plan(common=_common(tol, dims), rows=rows),) * shared
    if tol >= ROUGH_TOL:
        return (Plan(lattice=(48, 8 if shared else 16)[:dims], rows=rows),)
    return (_lattice_for(USUAL_LENGTHS[:dims], tol, rows),)


def general(mixture: Mixture, tol: float) -> tuple[Plan, ...]:
    """Plans to try in turn when the outcomes are not known at compile time, cheapest first."""
    rows, dims = mixture.rows, mixture.dims
    first = _usual(rows, dims, mixture.shared, max(tol, 1e-4 if dims > 2 else 0))
    if dims <= 2 and mixture.shared:
        fine, wide = (_lattice_for(x[:dims], tol, rows) for x in (USUAL_LENGTHS, WIDE_LENGTHS))
        ladder, aims = [*(_elastic(mixture, tol)[:1] or (*first, fine)), wide], [tol / 3]
    else:
        ladder, aims = [*first], [tol / 1.5, tol / 6] if first else [tol, tol / 2.5, tol / 6]
    for aim in aims:
        if points := int(_points(rows, mixture, aim)):
            ladder.append(Plan(points=points, rows=rows))
    fitting = tuple(dict.fromkeys(p for p in ladder if p.entries(mixture) <= MAX_ENTRIES))
    if not fitting:
        raise checks.TooLargeError(
            f"{rows:,} outcomes are too many to compare in memory under jit "
            f"(about {MOST_POOLED_ROWS:,} fit); "
            "shorten the horizon, or pass a Plan with rows= if most outcomes are equal"
        )
    return fitting
