"""Channels given as a table of probabilities."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jempower import checks
from jempower.channels import costs, solver
from jempower.numerics.arithmetic import safe_log, tree_sum
from jempower.numerics.envelope import with_gradient
from jempower.numerics.pytrees import AnyArray
from jempower.numerics.xla import column_sums, dot
from jempower.results import Result, Status, invalidate
from jempower.runtime import kernels
from jempower.shortfalls import shortfalls, warn_once

DEFAULT_TOL = 1e-5


class Table(NamedTuple):
    """p(outcome | action).

    Divergences are taken relative to the mean row. That keeps the two terms that are subtracted
    about as small as the capacity, rather than as large as the rows' entropy.
    """

    rows: Float[Array, "action outcome"]
    mean_row: Float[Array, " outcome"]
    from_mean: Float[Array, " action"]

    @classmethod
    def of(cls, rows: Float[Array, "action outcome"]) -> "Table":
        """Rows are rescaled to sum to 1. Rows of zeros, as padding, stay so."""
        totals = tree_sum(rows)
        rows = rows / jnp.where(totals > 0, totals, 1)[:, None]
        mean_row = lax.stop_gradient(column_sums(rows) / (totals > 0).sum())
        mean_row = jnp.where(mean_row > 0, mean_row, 1)
        return cls(rows, mean_row, tree_sum(rows * safe_log(rows / mean_row)))

    def divergences(self, weights: Float[Array, " action"]) -> Float[Array, " action"]:
        # A mixture that sums to 1 passes its rounding on only to second order, so a plain product
        # serves for all but the tallest tables.
        mixture = (
            dot(weights, self.rows) if len(weights) <= 2048 else tree_sum(self.rows.T * weights)
        )
        log_ratios = safe_log(mixture / tree_sum(mixture) / self.mean_row)
        return self.from_mean - tree_sum(self.rows * log_ratios)

    def guess(self, weights: Float[Array, " action"]) -> Float[Array, " action"]:
        """The divergences less a constant for each row, faster and with more rounding."""
        return -dot(self.rows, safe_log(dot(weights, self.rows) / self.mean_row))

    def relief(self, weights: Array, guess: Array, added: Array) -> Float[Array, " action"]:
        return -jax.jvp(self.guess, (weights,), (added,))[1]


def _information(rows: Array, weights: Array) -> Array:
    return dot(weights, Table.of(rows).divergences(weights))


def solve_table(
    rows: Float[Array, "action outcome"],
    tol: ArrayLike,
    guess: Float[Array, " action"] | None = None,
    max_iterations: ArrayLike = solver.MAX_ITERATIONS,
) -> Result:
    """The capacity of a table, in which rows of zeros are padding. Pure and differentiable."""
    fixed, guess, tol = lax.stop_gradient((rows, guess, tol))
    table, active = Table.of(fixed), fixed.any(1)
    start = active.astype(rows.dtype) if guess is None else solver.blended(table, guess, active)
    bounds = solver.blahut_arimoto(
        table, start, gap=tol, surrogate=table, max_iterations=max_iterations
    )
    return with_gradient(solver.conclude(bounds, tol), jax.grad(_information), rows)


def table_information(rows: Array, weights: Array, tol: ArrayLike) -> Result:
    """That of these weights. Pure, and differentiable in the rows and the weights."""
    value = _information(rows, weights / weights.sum())
    return solver.conclude(solver.Bounds(value, value, weights), tol)


def _under_cost(rows: Array, excess: Array, tol: Array, limit: Array) -> Result:
    fixed = lax.stop_gradient((rows, excess, tol))
    result, price = costs.solve(Table.of(fixed[0]), *fixed[1:], limit)

    def gradient(live: tuple, weights: Array, price: Array) -> tuple:
        return jax.grad(_information)(live[0], weights), -price * weights

    return with_gradient(result, gradient, (rows, excess), price)


@kernels.kernel
def _checked_capacity(
    rows: Array, tol: Array, guess: Array | None, limit: Array, excess: Array | None
) -> Result:
    valid = checks.are_distributions(rows).all() & (tol > 0)
    if guess is not None:
        valid &= checks.are_distributions(guess)
    if excess is None:
        result = solve_table(jnp.where(valid, rows, 1), tol, guess, limit)
    else:
        valid &= jnp.isfinite(excess).all() & (excess.min() <= 0)
        result = _under_cost(jnp.where(valid, rows, 1), jnp.where(valid, excess, 0), tol, limit)
    return invalidate(result, ~valid, Status.INVALID_INPUT)


def _excess(cost: Any, max_cost: Any, count: int) -> AnyArray:
    """Each action's cost less the limit, or None if there is none."""
    if cost is None and max_cost is None:
        return None
    if cost is None or max_cost is None:
        raise ValueError("cost= and max_cost= go together")
    cost, limit = checks.as_floats(cost, "cost"), checks.as_floats(max_cost, "max_cost")
    if cost.shape != (count,) or limit.ndim:
        raise ValueError(
            f"cost must have shape ({count},) and max_cost be one number, got shapes {cost.shape} "
            f"and {limit.shape}"
        )
    checks.require_finite(cost, "cost")
    checks.require_finite(limit, "max_cost")
    if not checks.is_traced(cost, limit) and limit < cost.min():
        raise ValueError(f"max_cost is {limit:g}, but the cheapest action costs {cost.min():g}")
    return cost - limit


def as_channel(channel: Any) -> AnyArray:
    if (channel := getattr(channel, "probabilities", channel)) is None:
        raise ValueError("this channel's outcomes are no table; use empowerment on its model")
    if hasattr(channel, "toarray"):  # scipy.sparse, of which only the columns in use matter
        if channel.ndim == 2 and channel.nnz:
            channel = channel.tocsr()
            used, columns = np.unique(channel.indices, return_inverse=True)
            shape = channel.shape[0], len(used)
            channel = type(channel)((channel.data, columns, channel.indptr), shape=shape)
        way_out = "merge equal rows or outcomes"
        checks.require_room(math.prod(channel.shape), "the channel's rows", way_out, 2**30)
        channel = channel.toarray()
    rows = checks.as_array(channel, "channel")
    if rows.ndim != 2 or not rows.size:
        raise ValueError(f"channel must have shape [action, outcome], got shape {rows.shape}")
    rows = rows if rows.dtype.kind == "f" and rows.itemsize >= 4 else rows.astype(float)
    if not checks.is_traced(rows) and not (good := checks.are_distributions(rows)).all():
        row = int(np.argmin(good))
        message = f"each row of channel must be a distribution, but row {row} "
        message += checks.describe_row(rows[row])
        if checks.are_distributions(rows.T).all():
            message += ". Its columns are distributions: rows are actions, so pass the transpose"
        raise ValueError(message)
    return rows


def as_weights(weights: Any, name: str, count: int) -> AnyArray:
    weights = checks.as_floats(weights, name)
    if weights.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), got shape {weights.shape}")
    if not checks.is_traced(weights) and not checks.are_distributions(weights):
        raise ValueError(f"{name} must be a distribution, but it {checks.describe_row(weights)}")
    return weights


def capacity(
    channel: Any,
    *,
    tol: ArrayLike | None = None,
    cost: Any = None,
    max_cost: ArrayLike | None = None,
    start: Any = None,
    max_iterations: int = solver.MAX_ITERATIONS,
) -> Result:
    """The capacity of a discrete channel, max over p of I(action; outcome), in nats.

    Works under jit, vmap and grad. There, a bad channel gives NaN and a status, not an error.

    Args:
        channel: p(outcome | action), of shape [action, outcome], dense or `scipy.sparse`.
        tol: The error asked for; 1e-5 by default. float32 reaches a few times 1e-6, and
            float64 1e-10.
        cost: A number for each action.
        max_cost: The limit on its mean.
        start: A distribution over actions to start from, such as a similar channel's.
        max_iterations: The most iterations, each of up to 12 updates.

    Returns:
        The capacity lies between `.value` and `.value + .error`, up to rounding, and
        `.distribution` achieves `.value`.
    """
    rows = as_channel(channel)
    guess = None if start is None else as_weights(start, "start", len(rows))
    result = _checked_capacity(
        rows.astype(checks.working_dtype(), copy=False),
        checks.tolerance(tol, DEFAULT_TOL),
        guess,
        checks.whole_number(max_iterations, "max_iterations"),
        _excess(cost, max_cost, len(rows)),
    )
    if not checks.is_traced(result):
        warn_once(shortfalls(result))
    return result
