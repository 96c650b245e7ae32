"""Many concrete discrete channels, stacked as the rows of one sparse matrix."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jempower import checks
from jempower.channels import solver
from jempower.channels.discrete import solve_table
from jempower.channels.plans import bucket
from jempower.numerics.arithmetic import safe_log
from jempower.numerics.pytrees import replaced
from jempower.numerics.xla import stored
from jempower.results import Result, Status
from jempower.runtime import batching, devices, kernels

# Each pair of sizes costs a compilation.
HEIGHTS = np.array([16, *(2 ** np.arange(7, 31))])
WIDTHS = np.array([32, 64, *(2 ** np.arange(8, 31))])
BATCH_ENTRIES = 2**18
# Solving this many entries of padding takes a twentieth of the time that a kernel takes to compile.
PADDING = 2**21
# An entry of a sparse channel costs about as much as this many of a dense one.
SPARSE_COST = 32


class Sparse(NamedTuple):
    """A channel as a list of its entries. Padding has the value 0."""

    rows: Int[Array, " entry"]
    columns: Int[Array, " entry"]
    values: Float[Array, " entry"]
    mean_row: Float[Array, " outcome"]
    from_mean: Float[Array, " action"]  # as in `Table`

    def divergences(self, weights: Float[Array, " action"]) -> Float[Array, " action"]:
        mixture = (
            jnp.zeros_like(self.mean_row).at[self.columns].add(weights[self.rows] * self.values)
        )
        log_ratio = safe_log(mixture * (weights.sum() / mixture.sum()) / self.mean_row)
        return self.from_mean - jnp.zeros_like(weights).at[self.rows].add(
            self.values * log_ratio[self.columns]
        )


@kernels.kernel
def _sparse_bounds(channel: Sparse, start: Array, tol: Array) -> solver.Bounds:
    return solver.blahut_arimoto(channel, start, gap=tol / 2)


def _information(weights: np.ndarray, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each entry's term of the mutual information, given the weight of its row."""
    joint = weights * values
    mixture = np.bincount(columns, joint)[columns]
    return joint * np.log(np.divide(values, mixture, out=np.ones_like(joint), where=joint > 0))


def _solve_member(tol: Array, table: Float[Array, "row column"], _: None) -> tuple[Result, None]:
    return solve_table(stored(table), tol), None


def _solve_dense(channels: list[Any], shape: tuple[int, int], each: int, tol: np.ndarray) -> Result:
    tables = np.zeros((len(channels), *shape), checks.working_dtype())
    for table, (rows, columns, values) in zip(tables, channels, strict=True):
        table[rows, columns] = values
    batch, small = batching.Batch.of(tables, each), tables[0].size <= BATCH_ENTRIES
    return batch.run(_solve_member, tol, np.arange(len(tables)), one_core=small)


def _shapes(heights: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """[channel, 2]: the shape to pad each to. Those too few to repay a kernel share one."""
    shapes = np.column_stack([bucket(heights, HEIGHTS), bucket(widths, WIDTHS)])
    kinds, numbers = np.unique(shapes, axis=0, return_inverse=True)
    counts = np.bincount(numbers)
    for k in np.argsort(kinds.prod(1)):
        others = (kinds != kinds[k]).any(1) & (kinds >= kinds[k]).all(1)
        larger = np.flatnonzero(others)[np.argsort(kinds[others].prod(1))][:1]
        if len(larger) and counts[k] * (kinds[larger].prod() - kinds[k].prod()) < PADDING:
            counts[larger] += counts[k]
            numbers[numbers == k] = larger
    return kinds[numbers]


def _solve_sparse(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, tol: np.ndarray
) -> Result:
    count = rows[-1] + 1
    height, width, size = (int(bucket(n, HEIGHTS)) for n in (count, columns.max() + 1, len(values)))
    mean_row = np.bincount(columns, values, width) / count
    from_mean = np.bincount(rows, values * np.log(values / mean_row[columns]), height)
    padded: Any = (np.pad(x, (0, size - len(x))) for x in (rows, columns, values))
    channel = Sparse(*padded, np.maximum(mean_row, 1e-30), from_mean)  # type: ignore[call-arg]
    bounds = jax.device_get(_sparse_bounds(channel, (np.arange(height) < count).astype(float), tol))
    # Scattered sums round more than a table's do, so their rounding is measured.
    weights = bounds.distribution / bounds.distribution.sum(dtype=float)
    rounding = abs(_information(weights[rows], columns, values).sum() - bounds.lower)
    result = solver.conclude(bounds, tol, rounding=rounding)
    return jax.tree.map(lambda x: np.asarray(x)[None], result)


class Stack:
    """Channel k is the rows `starts[k]:starts[k + 1]` of `matrix`, on the columns that they use."""

    def __init__(self, matrix: Any, starts: np.ndarray) -> None:
        self.starts, self.heights = starts, np.diff(starts)
        count, (height, outcomes) = len(starts) - 1, matrix.shape
        self.cuts = matrix.indptr[starts]  # between the channels' entries
        sizes = np.diff(self.cuts)
        used = (
            type(matrix)((np.ones(height), np.arange(height), starts), shape=(count, height))
            @ matrix
        )
        used.sort_indices()
        self.widths = np.diff(used.indptr)
        offsets = np.arange(count) * outcomes
        found = np.searchsorted(
            offsets.repeat(self.widths) + used.indices, offsets.repeat(sizes) + matrix.indices
        )
        # Rows and columns are numbered anew within each channel.
        self.places = np.arange(height) - starts[:-1].repeat(self.heights)
        columns = found - used.indptr[:-1].repeat(sizes)
        self.matrix = type(matrix)(
            (matrix.data, columns, matrix.indptr), shape=(height, self.widths.max())
        )

    def information(self, weights: np.ndarray) -> np.ndarray:
        """Each channel's mutual information, given a weight for each row, in float64."""
        firsts = np.cumsum(self.widths) - self.widths
        columns = self.matrix.indices + firsts.repeat(np.diff(self.cuts))
        terms = _information(weights.repeat(np.diff(self.matrix.indptr)), columns, self.matrix.data)
        return np.maximum(np.add.reduceat(terms, self.cuts[:-1]), 0)

    def _originals(self) -> np.ndarray:
        """For each channel, the first that equals it, by two random projections in float64.

        Wherever a world looks the same around two states, their channels are equal.
        """
        rng = np.random.default_rng(0)
        rows = self.matrix @ rng.random((self.matrix.shape[1], 2))
        rows *= rng.random((self.heights.max(), 2))[self.places]
        prints = np.add.reduceat(rows, self.starts[:-1]).view(complex).ravel()
        _, firsts, inverse = np.unique(prints, return_index=True, return_inverse=True)
        return firsts[inverse]

    def _entries(self, member: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One channel's rows, columns and values."""
        lengths = np.diff(self.matrix.indptr[self.starts[member] : self.starts[member + 1] + 1])
        entries = slice(self.cuts[member], self.cuts[member + 1])
        return (
            np.arange(len(lengths)).repeat(lengths),
            self.matrix.indices[entries],
            self.matrix.data[entries],
        )

    def dense(self) -> np.ndarray:
        """[channel, row, column], if all have one height."""
        count, width = len(self.heights), self.matrix.shape[1]
        checks.require_room(self.matrix.shape[0] * width, "the channels", "merge states", 2**28)
        return self.matrix.toarray().reshape(count, -1, width)

    def _solve(self, wanted: np.ndarray, tol: np.ndarray) -> Iterator[tuple[np.ndarray, Result]]:
        """Groups of the wanted channels, with their results."""
        heights, widths = bucket(self.heights, HEIGHTS), bucket(self.widths, WIDTHS)
        sparse = heights * widths > np.maximum(2**16, SPARSE_COST * np.diff(self.cuts))
        for member in np.flatnonzero(wanted & sparse).tolist():
            yield np.array([member]), _solve_sparse(*self._entries(member), tol)
        dense = np.flatnonzero(wanted & ~sparse)
        shapes = _shapes(self.heights[dense], self.widths[dense])
        for shape in map(tuple, np.unique(shapes, axis=0).tolist()):
            members = dense[(shapes == shape).all(1)]
            room = 2**24 if devices.in_lockstep() else BATCH_ENTRIES
            each = int(np.clip(room // math.prod(shape), 1, 1024 if len(wanted) > 1 else 1))
            if devices.in_lockstep():
                each = min(each, 2 ** (len(members) - 1).bit_length())
            size = each * len(devices.devices())
            for group in np.split(members, range(size, len(members), size)):
                yield group, _solve_dense(list(map(self._entries, group)), shape, each, tol)

    def capacities(self, tol: np.ndarray) -> Result:
        """One value for each channel, and one weight for each row."""
        # Rows that share no outcome are told apart without fail. The others are overwritten.
        result = exact(np.log(self.heights), tol)
        weights = np.repeat(1 / self.heights, self.heights).astype(result.value.dtype)
        originals, noisy = self._originals(), self.widths < np.diff(self.cuts)
        for members, solved in self._solve(noisy & (originals == np.arange(len(noisy))), tol):
            for field in "value", "error", "status":
                getattr(result, field)[members] = getattr(solved, field)
            which, row = np.nonzero(
                np.arange(solved.distribution.shape[1]) < self.heights[members, None]
            )
            weights[self.starts[members][which] + row] = solved.distribution[which, row]
        result = jax.tree.map(lambda x: x[originals], result)
        rows = self.starts[originals].repeat(self.heights) + self.places
        return replaced(result, distribution=weights[rows])


def exact(values: np.ndarray, tol: np.ndarray) -> Result:
    """Values found in float64 without a solver, whose only error is their rounding."""
    dtype = checks.working_dtype()
    error = (max(np.finfo(dtype).eps / 2, 1e-14) * np.maximum(values, 1)).astype(dtype)
    status = np.where(error <= tol, Status.CONVERGED, Status.PRECISION_LIMIT).astype(np.int8)
    return Result(values.astype(dtype), error, status)
