"""A lattice's whole search as one Mosaic GPU kernel, with a state in each block of threads.

The solver is the one that runs everywhere else. Each thread holds one action: its entry of every
vector, and its row of the overlaps. Only the products are written here, since they pass data
between threads. They go through shared memory, and use no tensor cores, which would round. Loops
run over as many points as each state has, so one kernel serves lattices of every size that fits.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import TiledLayout
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jempower.channels.lattice import STRETCH, Lattice, normalised, stretches
from jempower.channels.mixture import Mixture, overlap_at
from jempower.channels.plans import BLOCK_ROWS as THREADS
from jempower.channels.search import Attempt, Overlap, Search, evened
from jempower.channels.tiled import Tiled
from jempower.numerics import xla
from jempower.numerics.arithmetic import safe_log

# [y, x]: the part of a lattice whose mixture is found at once.
TILE = STRETCH, 2 * STRETCH
# With rows this much longer than their data, neighbouring threads read different memory banks.
SKEW = 4


def _layout(tiles: tuple, warps: tuple[int, ...], lanes: tuple[int, ...]) -> Any:
    """Mosaic accepts only the shortest way to write a layout."""
    long = TiledLayout(plgpu.Tiling(tiles), warps, lanes, -1, _check_canonical=False)
    short = long.canonicalize()
    return plgpu.Layout.TILED(short.tiling, short.warp_dims, short.lane_dims, short.vector_dim)


# [action, anything], with a row in each thread; and vectors along either of its axes.
ROWS = _layout(((THREADS, 4), (32, 4), (4,)), (-5,), (-3,))
OWN, COMMON = ROWS.reduce(1), ROWS.reduce(0)
# A tile, with 2 x 2 of its points in each thread.
PATCHES = _layout((TILE, (4, TILE[1]), (2, 2), (2,)), (-7,), (-5, -4))


def _load(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _spread(vector: Array, axis: int, shape: tuple[int, ...], layout: Any = ROWS) -> Array:
    """A vector along this axis of a matrix."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def _down(vector: Array) -> Array:
    """Each thread's own entry, all along a stretch."""
    return _spread(vector, 0, (THREADS, STRETCH))


def _across(ref: Any) -> Array:
    """A vector in memory, as a row that every thread has."""
    return _spread(_load(ref, COMMON), 1, (THREADS, *ref.shape))


def _index() -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (THREADS, STRETCH), 1, layout=ROWS)


def _span(number: Any, length: int = STRETCH) -> Any:
    return pl.ds(number * length, length)


class Memory(NamedTuple):
    """A block's shared memory."""

    first: Any  # [action, x]: the densities along the first axis
    second: Any  # [action, y]
    weighted: Any  # [action, y]: one stretch of those, times the weights
    logs: Any  # [y, x]: of the mixture on one tile
    weights: Any  # [action]


class Separable(NamedTuple):
    """`lattice.Separable`, whose factors are in shared memory."""

    memory: Memory
    rows: int
    shape: Sequence[Any]
    scales: Float[Array, " action"]
    entropies: Float[Array, " action"]

    def _mixture(self, tile: Array) -> Array:
        def add(group: Array, total: Array) -> Array:
            for row in (STRETCH * group + k for k in range(STRETCH)):
                y = _load(self.memory.weighted.at[row, :STRETCH], PATCHES.reduce(1))
                x = _load(self.memory.first.at[row, _span(tile, TILE[1])], PATCHES.reduce(0))
                total += _spread(y, 0, TILE, PATCHES) * _spread(x, 1, TILE, PATCHES)
            return total

        nothing = plgpu.layout_cast(jnp.zeros(TILE, jnp.float32), PATCHES)
        return lax.fori_loop(0, self.rows // STRETCH, add, nothing)

    def divergences(self, weights: Float[Array, " action"]) -> Float[Array, " action"]:
        memory, across = self.memory, stretches(self.shape[0])

        def over_band(band: Array, total: Array) -> Array:
            second = _load(memory.second.at[:, _span(band)], ROWS) * _down(self.scales)
            memory.weighted[:, :STRETCH] = second * _down(weights)
            columns = [_down(jnp.where(_index() == y, second, 0).sum(1)) for y in range(STRETCH)]

            def over_tile(tile: Array, total: Array) -> Array:
                def over_half(half: Array, total: Array) -> Array:
                    logs = (_across(memory.logs.at[y, _span(half)]) for y in range(STRETCH))
                    expected = functools.reduce(jnp.add, map(jnp.multiply, columns, logs))
                    first = _load(memory.first.at[:, _span(2 * tile + half)], ROWS)
                    return total + (expected * first).sum(1)

                memory.logs[...] = safe_log(self._mixture(tile))
                return lax.fori_loop(0, jnp.minimum(across - 2 * tile, 2), over_half, total)

            return lax.fori_loop(0, stretches(across, 2), over_tile, total)

        return -self.entropies - lax.fori_loop(0, stretches(self.shape[1]), over_band, 0 * weights)


def _separable(memory: Memory, rows: int, lattice: Lattice, second: bool) -> Separable:
    """Each channel overwrites the one before."""
    mixture = lattice.mixture

    def fill(axis: int, stretch: Array, sums: tuple) -> tuple:
        index = (_index() + stretch * STRETCH).astype(jnp.float32)
        offsets = lattice.position(axis, index, second) - _down(mixture.means[axis])
        density, log = lattice.densities(axis, mixture.along(axis, offsets))
        density = jnp.where(index < lattice.shape[axis], density, 0)
        memory[axis][:, _span(stretch)] = density
        return sums[0] + density.sum(1), sums[1] + (density * log).sum(1)

    sums = [
        lax.fori_loop(0, stretches(n), functools.partial(fill, k), (0 * mixture.active,) * 2)
        for k, n in enumerate(lattice.shape)
    ]
    return Separable(memory, rows, lattice.shape, *normalised(sums))


def _overlap(mixture: Mixture, means: Any, active: Any, memory: Memory, rows: int) -> Overlap:
    """`means` and `active` refer to those of all rows."""

    @pl.loop(0, rows // STRETCH)  # Through memory, since a loop compiles sooner.
    def _(stretch: Array) -> None:
        span = _span(stretch)
        x, y = (
            mixture.along(k, _down(own) - _across(means.at[k, span]))
            for k, own in enumerate(mixture.means)
        )
        memory.first[:, span] = overlap_at(x**2 + y**2, _across(active.at[span]))

    matrix = _load(memory.first.at[:, :rows], ROWS)

    def times(weights: Array) -> Array:
        memory.weights[...] = weights
        return (matrix * _across(memory.weights.at[:rows])).sum(1)

    return Overlap(times)


def _kernel(*refs: Any, rows: int, angles: tuple[bool, ...], images: int) -> None:
    (means, active, numbers, weights, found), memory = refs[:5], Memory(*refs[5:])
    pairs: Any = [(numbers[k, 0], numbers[k, 1]) for k in range(numbers.shape[0])]
    shape, steps, turns, errors, (room, tol) = pairs
    periods = tuple(x if is_angle else None for x, is_angle in zip(turns, angles, strict=True))
    own: Any = tuple(_load(means.at[k], OWN) for k in range(2))
    mixture = Mixture(own, None, periods, _load(active, OWN), 0 * room, images)
    lattice = Lattice(mixture, shape, steps, *errors)
    integrator = Tiled(lattice, functools.partial(_separable, memory, rows))
    search = Search(integrator, _overlap(mixture, means, active, memory, rows), room, tol)
    first = search.first(evened(mixture.active, search.overlap), None)
    last = search.attempts(integrator.channel, first)
    weights[...], found[0], found[1], found[2] = last.weights, last.lower, last.upper, last.error


def run(search: Search, most: tuple[int, ...]) -> Attempt:
    """The last attempt, on a lattice of at most this shape.

    A line gets a second axis of one point, on which all outcomes agree.
    """
    lattice = search.integrator.lattice if isinstance(search.integrator, Tiled) else search[0]
    assert isinstance(lattice, Lattice)
    mixture, most = lattice.mixture, (*most, 1)
    lacking, spare = (0, 2 - mixture.dims), (0, THREADS - mixture.rows)
    axes = jnp.array([lattice.shape, lattice.steps, mixture.turns], jnp.float32)
    scalars = [lattice.blind_error, lattice.likely_error], [search.room, search.tol]
    rows, height = (n + -n % STRETCH for n in (mixture.rows, most[1]))
    width = max(most[0] + -most[0] % TILE[1], rows)
    memory = *((THREADS, n + SKEW) for n in (width, height, STRETCH)), TILE, (THREADS,)
    angles = tuple(x is not None for x in (*mixture.periods, None)[:2])

    def search_in_block(*refs: Any) -> None:
        with xla.in_block(True):
            _kernel(*refs, rows=rows, angles=angles, images=mixture.images)

    weights, found = plgpu.kernel(
        search_in_block,
        out_type=[jax.ShapeDtypeStruct((n,), jnp.float32) for n in (THREADS, 3)],
        scratch_types=[plgpu.SMEM(shape, jnp.float32) for shape in memory],
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(
        jnp.pad(mixture.means, [lacking, spare]),
        jnp.pad(mixture.active.astype(jnp.float32), spare),
        jnp.vstack([jnp.pad(axes, [(0, 0), lacking], constant_values=1), jnp.array(scalars)]),
    )
    return Attempt(0 * search.room, weights[: mixture.rows], None, *found)
