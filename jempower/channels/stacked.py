"""Many concrete discrete channels, stacked as the rows of one sparse matrix."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jempower import checks
from jempower.channels import batching, solver
from jempower.channels.arithmetic import safe_log, stored
from jempower.channels.discrete import solve_table
from jempower.results import Result, Status

# Each pair of sizes costs a compilation.
SIZES = np.array([8, 32, *(2 ** np.arange(6, 31))])
BATCH_ENTRIES = 2**20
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


@jax.jit
def _sparse_bounds(channel: Sparse, start: Array, tol: Array) -> solver.Bounds:
    return solver.blahut_arimoto(channel, start, gap=tol / 2)


def _information(weights: np.ndarray, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each entry's term of the mutual information, given the weight of its row."""
    joint = weights * values
    mixture = np.bincount(columns, joint)[columns]
    return joint * np.log(np.divide(values, mixture, out=np.ones_like(joint), where=joint > 0))


def solve_tables(
    tables: Float[Array, "batch row column"], count: Array, tol: Array, lanes: int
) -> Result:
    def kernel(table: Array, _: None) -> tuple[Result, None]:
        return solve_table(stored(table), tol), None

    return batching.run_on(kernel, tables, jnp.arange(len(tables)), count, lanes)


def _bucket(needed: Any) -> np.ndarray:
    return SIZES[np.searchsorted(SIZES, needed)]


class Stack:
    """Channel k is the rows `starts[k]:starts[k + 1]` of `matrix`, on the columns that they use."""

    def __init__(self, matrix: Any, starts: np.ndarray) -> None:
        self.matrix, self.starts, self.heights = matrix, starts, np.diff(starts)
        count, outcomes = len(starts) - 1, matrix.shape[1]
        self.sizes = np.diff(matrix.indptr[starts])
        self.owners = np.repeat(np.arange(count), self.sizes)  # of each entry
        self.rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        groups = (np.ones(matrix.shape[0]), np.arange(matrix.shape[0]), starts)
        used = type(matrix)(groups, shape=(count, matrix.shape[0])) @ matrix
        used.sort_indices()
        self.widths, self.first_columns = np.diff(used.indptr), used.indptr
        keys = np.repeat(np.arange(count), self.widths) * outcomes + used.indices
        # Of each entry, among all the channels' used columns in turn.
        self.columns = np.searchsorted(keys, self.owners * outcomes + matrix.indices)

    def information(self, weights: np.ndarray) -> np.ndarray:
        """Each channel's mutual information, given a weight for each row, in float64."""
        terms = _information(weights[self.rows], self.columns, self.matrix.data)
        return np.maximum(np.bincount(self.owners, terms), 0)

    def capacities(self, tol: np.ndarray) -> Result:
        """One value for each channel, and one weight for each row."""
        # Rows that share no outcome are told apart without fail. The others are overwritten.
        result = exact(np.log(self.heights), tol)
        result = Result(
            result.value,
            result.error,
            result.status,
            np.repeat(1 / self.heights, self.heights).astype(result.value.dtype),
        )
        noisy = self.widths < self.sizes
        heights, widths = _bucket(self.heights), _bucket(self.widths)
        sparse = noisy & (heights * widths > np.maximum(2**16, SPARSE_COST * self.sizes))
        for member in np.flatnonzero(sparse).tolist():
            self._store(result, np.array([member]), self._sparse(member, tol))
        dense = noisy & ~sparse
        for shape in set(zip(heights[dense].tolist(), widths[dense].tolist(), strict=True)):
            members = np.flatnonzero(dense & (heights == shape[0]) & (widths == shape[1]))
            batch = (
                1
                if len(self.heights) == 1
                else int(np.clip(BATCH_ENTRIES // np.prod(shape), 1, 256))
            )
            for start in range(0, len(members), batch):
                group = members[start : start + batch]
                self._store(result, group, self._dense(group, (batch, *shape), tol))
        return result

    def _entries(
        self, members: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """For each entry of these channels: which of them it is in, its row, column and value."""
        sizes, firsts = self.sizes[members], self.matrix.indptr[self.starts[members]]
        which = np.repeat(np.arange(len(members)), sizes)
        entries = np.arange(len(which)) + (firsts - (np.cumsum(sizes) - sizes))[which]
        rows = self.rows[entries] - self.starts[members][which]
        columns = self.columns[entries] - self.first_columns[members][which]
        return which, rows, columns, self.matrix.data[entries]

    def _dense(self, members: np.ndarray, shape: tuple[int, int, int], tol: np.ndarray) -> Result:
        which, rows, columns, values = self._entries(members)
        tables = np.zeros(shape, checks.working_dtype())
        tables[which, rows, columns] = values
        # Wherever a world looks the same around two states, their channels are equal.
        firsts: dict[bytes, int] = {}
        sources = [
            firsts.setdefault(tables[k, : self.heights[m]].tobytes(), k)
            for k, m in enumerate(members)
        ]
        distinct, source = np.unique(sources, return_inverse=True)
        tables[: len(distinct)] = tables[distinct]
        solved = batching.call(
            solve_tables, tables[0].size, len(tables), tables, np.int32(len(distinct)), tol
        )
        return jax.tree.map(lambda x: x[source], solved)

    def _sparse(self, member: int, tol: np.ndarray) -> Result:
        _, rows, columns, values = self._entries(np.array([member]))
        height, width, size = (
            int(_bucket(x[member])) for x in (self.heights, self.widths, self.sizes)
        )
        mean_row = np.bincount(columns, values, width) / self.heights[member]
        from_mean = np.bincount(rows, values * np.log(values / mean_row[columns]), height)
        padded: Any = (np.pad(x, (0, size - len(x))) for x in (rows, columns, values))
        channel = Sparse(*padded, np.maximum(mean_row, 1e-30), from_mean)  # type: ignore[call-arg]
        start = (np.arange(height) < self.heights[member]).astype(float)
        bounds = jax.device_get(_sparse_bounds(channel, start, tol))
        # Scattered sums round more than a table's do, so their rounding is measured.
        weights = bounds.distribution / bounds.distribution.sum(dtype=float)
        rounding = abs(_information(weights[rows], columns, values).sum() - bounds.lower)
        return jax.tree.map(
            lambda x: np.asarray(x)[None], solver.conclude(bounds, tol, rounding=rounding)
        )

    def _store(self, result: Result, members: np.ndarray, solved: Result) -> None:
        result.value[members], result.error[members] = solved.value, solved.error
        result.status[members] = solved.status
        which, row = np.nonzero(
            np.arange(solved.distribution.shape[1]) < self.heights[members, None]
        )
        result.distribution[self.starts[members][which] + row] = solved.distribution[which, row]


def exact(values: np.ndarray, tol: np.ndarray) -> Result:
    """Values found in float64 without a solver, whose only error is their rounding."""
    dtype = checks.working_dtype()
    error = (max(np.finfo(dtype).eps / 2, 1e-14) * np.maximum(values, 1)).astype(dtype)
    status = np.where(error <= tol, Status.CONVERGED, Status.PRECISION_LIMIT).astype(np.int8)
    return Result(values.astype(dtype), error, status)
