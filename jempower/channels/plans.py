"""Plans: the static sizes that a Gaussian kernel is compiled for, and how they are chosen."""

import dataclasses
import functools
import math

import numpy as np

from jempower import checks
from jempower.channels import lattice
from jempower.channels.mixture import MAX_DENSE_LATTICE_DIMS, MAX_LATTICE_DIMS, Mixture

# Numbers in a kernel's largest array. A kernel holds about three such arrays.
MAX_ENTRIES = 2**27
FEWEST_POINTS = 1024
ROUGH_TOL = 0.03
USUAL_LENGTHS = 107, 18  # of the outcomes' cover, in deviations
# With fewer points for each row, outcomes that stand alone would go unsampled.
POINTS_PER_ROW = 8
MOST_POOLED_ROWS = math.isqrt(MAX_ENTRIES // POINTS_PER_ROW)
# A pooled point costs about as much as this many points of a lattice that factorises, or of one
# that does not.
POOLED_COST, POOLED_COST_DENSE = 6, 1.5
# A neighbour costs about as much as this many rows of the whole pool.
NEIGHBOUR_COST = 2.5
# Each size costs a compilation, so they are few. All are multiples of the vector width.
LONG_AXIS_SIZES = np.array([16, 32, 48, 64, 96, 128, 192, *(2 ** np.arange(8, 26))])
SHORT_AXIS_SIZES = 2 ** np.arange(3, 26)
NEIGHBOUR_SIZES = np.array([8, 32, 64, 256])
ROW_SIZES = np.array([8, 32] + [m * 2**e for e in range(5, 24) for m in (2, 3)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How to integrate over Gaussian outcomes. Give either `lattice` or `points`.

    A plan that is too small never gives a silently wrong value: the error grows, and the status
    is `PLAN_TOO_SMALL`.

    Attributes:
        lattice: Points along each principal axis of the outcomes, longest axis first. For up to
            two dimensions, or four if the noise is shared.
        points: Quasi-random points in all: a power of two, at least 1,024 and 8 for each row.
        neighbours: With `points` and shared noise, compare each outcome with only this many of the
            nearest, itself included. By default, with all.
        rows: Room for this many distinct outcomes. By default, for all.
    """

    lattice: tuple[int, ...] = ()
    points: int = 0
    neighbours: int = 0
    rows: int | None = None

    def __post_init__(self) -> None:
        shape = tuple(checks.whole_number(n, "each lattice size", 2) for n in self.lattice)
        object.__setattr__(self, "lattice", shape)
        if bool(shape) == bool(checks.whole_number(self.points, "points", 0)):
            raise ValueError("a Plan takes either lattice= or points=")
        if self.points and (self.points < FEWEST_POINTS or self.points.bit_count() != 1):
            raise ValueError(f"points must be a power of two from 1024 up, got {self.points}")
        if checks.whole_number(self.neighbours, "neighbours", 0) and shape:
            raise ValueError("neighbours= goes with points=, not with lattice=")
        if self.rows is not None:
            checks.whole_number(self.rows, "rows")

    def room(self, rows: int) -> int:
        """The rows that the kernel holds, for a channel with this many."""
        return min(self.rows or math.inf, rows_for(rows))  # type: ignore[return-value]

    def entries(self, mixture: Mixture) -> int:
        """The numbers in the largest array."""
        rows = self.room(mixture.rows)
        if self.points:
            return max(rows**2, (self.neighbours or rows) * self.points)
        return int(_lattice_entries(rows, np.array(self.lattice, float), mixture.shared))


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
    if plan.lattice and len(plan.lattice) != dims:
        raise ValueError(f"the lattice must have {dims} sizes, got {plan.lattice}")
    if plan.neighbours and not (mixture.suits_neighbours and plan.neighbours <= plan.room(rows)):
        raise ValueError(
            f"neighbours must be at most {plan.room(rows)}, and needs shared noise that is small "
            "beside any angle's period"
        )
    if 0 < plan.points < (least := POINTS_PER_ROW * plan.room(rows)):
        raise ValueError(f"points must be at least {least} for this many rows, got {plan.points}")
    if plan.entries(mixture) > MAX_ENTRIES:
        raise checks.TooLargeError(
            f"{plan} needs arrays of {plan.entries(mixture):.2g} numbers, and the limit is "
            f"{MAX_ENTRIES:.2g}; use a smaller plan or fewer action sequences"
        )
    return plan


def default_tol(dims: int) -> float:
    return 1e-3 if dims <= 2 else 5e-3


def bucket(needed: np.ndarray | float, sizes: np.ndarray) -> np.ndarray:
    """The least of the sizes that is large enough, or else the last."""
    return sizes[np.minimum(np.searchsorted(sizes, needed), len(sizes) - 1)]


def rows_for(count: int) -> int:
    """The bucket that holds this many rows."""
    return int(bucket(count, ROW_SIZES))


def _lattice_entries(rows: np.ndarray | int, shape: np.ndarray, shared: bool) -> np.ndarray:
    rest = shape[..., 1:].prod(-1)
    if not shared:
        return rows * shape[..., 0] * rest
    return np.maximum(rows * (shape[..., 0] + rest), shape[..., 0] * rest)


def _lattice_shapes(lengths: np.ndarray, aims: np.ndarray) -> np.ndarray:
    needed = lengths / lattice.spacing(aims)[..., None]
    short = bucket(needed[..., 1:], SHORT_AXIS_SIZES)
    # Square shapes are rare, so they share the kernels of longer ones.
    long = np.maximum(needed[..., :1], 1.5 * short[..., :1].max(-1, keepdims=True, initial=0))
    return np.concatenate([bucket(long, LONG_AXIS_SIZES), short], -1)


def _lattice_for(lengths: tuple[int, ...], tol: float) -> tuple[int, ...]:
    return tuple(_lattice_shapes(np.array(lengths), np.array(tol)).tolist())


def _points(
    rows: np.ndarray, dims: int, aims: np.ndarray, limit: float = MAX_ENTRIES
) -> np.ndarray:
    """Pooled points that usually meet `aims`, or as many as fit, or 0 if too few fit."""
    # The error falls as points^-1/2 at worst. Sobol points do better in few dimensions.
    at_default, order = {1: (1024, 1.3), 2: (4096, 0.9)}.get(dims, (4096, 0.6))
    needed = at_default * (rows / 32) ** 0.4 * (default_tol(dims) / aims) ** (1 / order)
    fewest = np.maximum(FEWEST_POINTS, POINTS_PER_ROW * rows)
    room = np.floor(np.log2(limit / np.maximum(rows, max(64, 2 * dims**2))))
    points = 2 ** np.minimum(np.ceil(np.log2(np.maximum(needed, fewest))), np.minimum(room, 40))
    return np.where(points >= fewest, points, 0).astype(int)


def choose(
    like: Mixture, counts: np.ndarray, lengths: np.ndarray, crowds: np.ndarray, aims: np.ndarray
) -> np.ndarray:
    """The cheapest bucketed plan for each of several mixtures, as rows for `from_row`.

    Args:
        like: Gives the dimensions, and whether the noise is shared.
        counts: Distinct outcomes in each.
        lengths: [mixture, dim], what a lattice must cover.
        crowds: The neighbours that its outcomes need.
        aims: The error to plan each for.
    """
    rows, dims, shared = bucket(counts, ROW_SIZES), like.dims, like.shared
    if suits_lattice := like.suits_lattice:
        shapes = _lattice_shapes(lengths, aims)
        sizes = shapes.astype(float)
        # Past two dimensions, shapes vary so much between states that compiling them is the cost.
        cost = sizes.prod(1) * (1 + 16 / rows) * (1 if dims <= 2 else 8)
        fits = _lattice_entries(rows, sizes, shared) <= MAX_ENTRIES
        if (fits & (cost <= 2 * FEWEST_POINTS)).all():
            return np.column_stack([rows, 0 * rows, 0 * rows, shapes])
    near = bucket(crowds, NEIGHBOUR_SIZES)
    near *= like.suits_neighbours & (crowds <= near) & (NEIGHBOUR_COST * near < rows)
    points = _points(rows, dims, aims)
    if not suits_lattice:
        return np.column_stack([rows, points, near * (points > 0)])
    pooled = (POOLED_COST if shared else POOLED_COST_DENSE) * points
    # Where outcomes are close enough for a lattice, neighbours often need a second, larger try.
    pooled = np.where(near, near * (3 * NEIGHBOUR_COST * pooled / rows + rows), pooled)
    # Where memory caps the pooled points, a lattice that fits is the more accurate.
    capped = points < _points(rows, dims, aims, np.inf)
    use = ((cost <= pooled) | capped) & fits
    points *= ~use
    return np.column_stack([rows, points, near * (points > 0), shapes * use[:, None]])


@functools.cache
def from_row(rows: int, points: int, neighbours: int, *shape: int) -> Plan | None:
    """The plan that `choose` meant, or None if none fits in memory."""
    lattice = tuple(filter(None, shape))
    if not (points or lattice):
        return None
    return Plan(rows=rows, points=points, neighbours=neighbours, lattice=lattice)


def rough(mixture: Mixture) -> Plan:
    """A small plan that usually meets `ROUGH_TOL`."""
    if mixture.dims > 2:
        return general(mixture, ROUGH_TOL)[0]
    return Plan(lattice=(48, 8 if mixture.shared else 16)[: mixture.dims])


@functools.lru_cache
def usual(dims: int, shared: bool, tol: float) -> Plan | None:
    """A small lattice that covers most outcomes in up to two dimensions, if there is one."""
    if dims > 2 or not shared or tol < default_tol(dims) / 10:
        return None
    return Plan(lattice=_lattice_for(USUAL_LENGTHS[:dims], tol))


def general(mixture: Mixture, tol: float) -> tuple[Plan, ...]:
    """Plans to try in turn when the outcomes are not known at compile time, cheapest first."""
    count, dims = mixture.rows, mixture.dims
    rows, ladder = bucket(count, ROW_SIZES), []
    if dims <= 2:
        for lengths in (USUAL_LENGTHS, (460, 150))[: 2 if mixture.shared else 1]:
            ladder.append(Plan(lattice=_lattice_for(lengths[:dims], tol), rows=int(rows)))
    for aim in (tol / 3,) if ladder and mixture.shared else (tol, tol / 2.5, tol / 6):
        if points := int(_points(rows, dims, np.array(aim))):
            ladder.append(Plan(points=points, rows=int(rows)))
    fitting = tuple(dict.fromkeys(p for p in ladder if p.entries(mixture) <= MAX_ENTRIES))
    if not fitting:
        raise checks.TooLargeError(
            f"{count:,} outcomes are too many to compare in memory under jit "
            f"(about {MOST_POOLED_ROWS:,} fit); "
            "shorten the horizon, or pass a Plan with rows= if most outcomes are equal"
        )
    return fitting
