"""Tables of conditional probabilities that store only what can happen."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jempower import checks
from jempower.numerics.pytrees import AnyArray
from jempower.numerics.xla import get

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def compressed(*arguments: Any, shape: tuple[int, int] | None = None) -> "csr_array":
    """scipy's csr_array, imported late to keep the start of other work quick."""
    from scipy.sparse import csr_array

    return csr_array(*arguments, shape=shape)


class SparseRows(eqx.Module):
    """One distribution in each row, in compressed-row form.

    Attributes:
        sums: The running sums of the values within each row.
        outcomes: The number of columns.
        width: The most entries in a row.
    """

    offsets: AnyArray
    columns: AnyArray
    values: AnyArray
    sums: AnyArray
    outcomes: int = eqx.field(static=True)
    width: int = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        lengths: np.ndarray,
        columns: AnyArray,
        values: AnyArray,
        outcomes: int,
        name: Callable[[int], str],
    ) -> "SparseRows":
        """Rows of these lengths. Concrete ones are checked and rescaled, and their repeats summed.

        `name(row)` says what a row is, for errors.
        """
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        rows = np.repeat(np.arange(len(lengths)), lengths)
        if not checks.is_traced(columns):
            # A padding entry, with probability 0, may hold any number.
            used = True if checks.is_traced(values) else values != 0
            if (outside := ((columns < 0) | (columns >= outcomes)) & used).any():
                entry = np.argmax(outside)
                raise ValueError(
                    f"{name(int(rows[entry]))} include {columns[entry]}, "
                    f"which is outside 0 to {outcomes - 1}"
                )
        if checks.is_traced(columns, values):
            places = rows, np.arange(len(rows)) - offsets[rows]
            sums = jnp.zeros((len(lengths), lengths.max())).at[places].set(values).cumsum(1)[places]
            return cls(offsets, columns, values, sums, outcomes, int(lengths.max()))
        sums = np.bincount(rows, values, len(lengths))  # type: ignore[assignment]
        bad = ~(abs(sums - 1) <= checks.SUM_TOLERANCE)
        bad[rows[values < 0]] = True
        if bad.any():
            row = int(np.argmax(bad))
            fault = checks.describe_row(values[offsets[row] : offsets[row + 1]])
            raise ValueError(f"{name(row)} must be a distribution, but the row {fault}")
        entries = values / sums[rows], np.where(values != 0, columns, 0), offsets
        matrix = compressed(entries, shape=(len(lengths), outcomes))
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        lengths = np.diff(matrix.indptr)
        sums = np.cumsum(matrix.data) - np.arange(len(lengths)).repeat(lengths)
        return cls(matrix.indptr, matrix.indices, matrix.data, sums, outcomes, int(lengths.max()))

    @classmethod
    def from_dense(cls, table: AnyArray, name: Callable[[int], str]) -> "SparseRows":
        """Zeros are dropped, unless the table is traced."""
        rows, outcomes = table.shape
        if checks.is_traced(table):
            columns = np.tile(np.arange(outcomes), rows)
            return cls.of(np.full(rows, outcomes), columns, table.ravel(), outcomes, name)
        row, column = np.nonzero(table)
        return cls.of(
            np.bincount(row, minlength=rows),
            column,
            table[row, column].astype(float),
            outcomes,
            name,
        )

    def matrix(self) -> "csr_array":
        """The concrete table, in float64."""
        if not isinstance(self.values, np.ndarray):  # It has been through JAX, perhaps unchecked.
            lengths, columns = np.diff(self.offsets), np.asarray(self.columns)
            values = np.asarray(self.values, float)
            return self.of(
                lengths, columns, values, self.outcomes, "the entries of row {}".format
            ).matrix()
        return compressed(
            (self.values, self.columns, self.offsets), shape=(len(self.offsets) - 1, self.outcomes)
        )

    def pattern(self, group: int = 1) -> "csr_array":
        """Which columns have an entry in each `group` of consecutive rows. Values may be traced."""
        columns, offsets = np.array(self.columns), np.array(self.offsets[::group])
        matrix = compressed(
            (np.ones(len(columns), bool), columns, offsets), shape=(len(offsets) - 1, self.outcomes)
        )
        matrix.sum_duplicates()
        return matrix

    def gather(self, rows: Array) -> tuple[Array, Array]:
        """Columns and values as [*rows, width], padded with the row's last column and 0."""
        offsets = jnp.asarray(self.offsets)
        entries, ends = (
            offsets[rows][..., None] + jnp.arange(self.width),
            offsets[rows + 1][..., None],
        )
        real = jnp.minimum(entries, ends - 1)
        return jnp.asarray(self.columns)[real], jnp.where(
            entries < ends, jnp.asarray(self.values)[real], 0
        )

    def draw(self, row: Array, uniform: Array) -> Array:
        """The column of one row that a uniform number in [0, 1) picks, by bisection."""
        offsets, columns, sums = map(jnp.asarray, (self.offsets, self.columns, self.sums))

        def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = ends[0] + ((ends[1] - ends[0]) >> 1)
            beyond = uniform >= get(sums, middle)
            return jnp.where(beyond, middle + 1, ends[0]), jnp.where(beyond, ends[1], middle)

        ends = get(offsets, jnp.asarray(row)), get(offsets, jnp.asarray(row) + 1) - 1
        return get(columns, lax.while_loop(lambda ends: ends[0] < ends[1], halve, ends)[0])
