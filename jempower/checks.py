"""Input checks that raise on concrete values and let traced ones through."""

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jempower.numerics.programs import is_key
from jempower.numerics.pytrees import AnyArray

# Rows of probabilities may miss 1 by this much, and are then rescaled. It admits sums of
# float32 numbers and tables printed with five decimals.
SUM_TOLERANCE = 1e-4


# The numbers in the largest array of one state's work. A kernel holds about three such.
MAX_ENTRIES = 2**27


class TooLargeError(MemoryError, ValueError):
    """The work asked for does not fit in memory."""


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is being traced by jit, vmap or grad."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def under_trace() -> bool:
    """Whether a function is being traced, so that even work on constants may be staged."""
    return get_opaque_trace_state() != _UNTRACED


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """The rules that the kernels are written for, whichever the user has set for their own code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def working_dtype() -> np.dtype:
    """float32, or float64 where the user has enabled it."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def narrowed(x: Any) -> Any:
    """A copy of a 64-bit NumPy array, in the type that JAX would give it now.

    JAX remembers the type that it gave a closed-over NumPy array, and then fails on the same array
    inside `jax.enable_x64`.
    """
    wide = isinstance(x, np.ndarray | np.generic) and x.itemsize >= 8
    return x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) if wide else x


def in_working_precision(tree: Any) -> Any:
    return jax.tree.map(narrowed, tree)


def as_array(values: Any, name: str) -> AnyArray:
    """Real numbers as a NumPy array, or as a JAX array if any of them is traced."""
    if not isinstance(values, np.ndarray) and is_traced(values):
        return jnp.asarray(values)
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} must be a rectangular array; its rows differ in length") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got {values!r:.60}")
    return array


def as_floats(values: Any, name: str) -> AnyArray:
    """Like `as_array`, in floating point. Concrete values keep float64 until a kernel runs."""
    return as_array(values, name).astype(float, copy=False)


def first_index(mask: np.ndarray) -> str:
    """The first true position, written as a subscript."""
    return str([int(i) for i in np.unravel_index(np.argmax(mask), mask.shape)]) if mask.ndim else ""


def require_finite(array: AnyArray, name: str) -> None:
    """Refuse NaN and infinity."""
    if not is_traced(array) and not np.isfinite(array).all():
        bad = ~np.isfinite(array)
        raise ValueError(f"{name} must be finite, but {name}{first_index(bad)} is {array[bad][0]}")


def positive(values: Any, name: str) -> AnyArray:
    """Finite floats above zero."""
    array = as_floats(values, name)
    if not is_traced(array) and not np.all((array > 0) & np.isfinite(array)):
        raise ValueError(f"{name} must be positive and finite, got {array.tolist()}")
    return array


def scalars(above_zero: dict[str, Any], others: dict[str, Any]) -> dict[str, AnyArray]:
    """Named finite floats, of which the first group must be positive."""
    values = {name: positive(value, name) for name, value in above_zero.items()}
    values |= {name: as_floats(value, name) for name, value in others.items()}
    for name, value in values.items():
        if value.ndim:
            raise ValueError(f"{name} must be one number, got shape {value.shape}")
        require_finite(value, name)
    return values


def tolerance(tol: Any, default: float) -> AnyArray:
    """The error asked for, as a scalar."""
    return scalars({"tol": default if tol is None else tol}, {})["tol"]


def whole_number(value: Any, name: str, least: int = 1) -> int:
    """An integer that fixes a shape, and so cannot be traced."""
    if is_traced(value):
        raise TypeError(f"{name} fixes array shapes, so it must be static under jit")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def as_covariance(values: Any, name: str, dims: int) -> AnyArray:
    """A symmetric matrix with no negative eigenvalue."""
    matrix = as_floats(values, name)
    if matrix.shape != (dims, dims):
        raise ValueError(f"{name} must have shape {(dims, dims)}, got shape {matrix.shape}")
    require_finite(matrix, name)
    if not is_traced(matrix):
        scale = np.sqrt(np.abs(matrix.diagonal())) + 1e-150
        scaled = matrix / np.outer(scale, scale)
        if np.abs(scaled - scaled.T).max() > 1e-4 or np.linalg.eigvalsh(scaled)[0] < -1e-4:
            raise ValueError(f"{name} must be symmetric and positive semi-definite")
    return matrix


def are_distributions(rows: AnyArray) -> AnyArray:
    """For each row along the last axis, whether it is non-negative and sums to 1."""
    return (rows >= 0).all(-1) & (abs(rows.sum(-1) - 1) <= SUM_TOLERANCE)


def one_line(values: Any) -> str:
    """Numbers on one short line."""
    if not isinstance(values, np.ndarray | np.generic | jax.Array) or is_traced(values):
        return f"{values!s:.40}"
    if values.size > 6:
        return f"<{' x '.join(map(str, values.shape))}>"
    return np.array2string(
        np.ravel(values) if values.ndim else np.asarray(values), formatter={"all": "{:.4g}".format}
    )


def describe_row(row: np.ndarray) -> str:
    """What keeps a row from being a distribution."""
    if not np.isfinite(row).all():
        return f"holds {row[~np.isfinite(row)][0]}"
    return (
        f"holds the negative entry {row.min():g}" if (row < 0).any() else f"sums to {row.sum():.6g}"
    )


def require_room(needed: float, what: str, way_out: str, limit: float = MAX_ENTRIES) -> None:
    """Refuse work that needs more than `limit` numbers at once."""
    if needed > limit:
        raise TooLargeError(
            f"{what} need {needed:.2g} numbers, and the limit is {limit:.2g}; {way_out}"
        )


def key_data(key: Any) -> AnyArray:
    """The two words of a Threefry key, from a seed or from any `jax.random` key."""
    if isinstance(key, numbers.Integral):
        return np.array(divmod(int(key) % 2**64, 2**32), np.uint32)
    if is_key(key) and not key.ndim:
        data = jax.random.key_data(key)
        return data if data.shape == (2,) else jax.random.bits(key, (2,), np.uint32)
    kind = np.dtype(getattr(key, "dtype", float)).kind if not is_key(key) else ""
    if (kind, np.shape(key)) == ("u", (2,)):
        return key
    if kind not in ("i", "u") or np.ndim(key):
        raise TypeError(f"key must be a seed or one jax.random key, got {key!r:.60}")
    return jnp.array([0, key], np.uint32)


def as_key(key: Any) -> jax.Array:
    """A typed key, from one, from a raw one, or from a seed."""
    if is_key(key):
        return key
    return jax.random.wrap_key_data(jnp.asarray(key_data(key)), impl="threefry2x32")
