"""One Gaussian channel, solved by one plan. Everything here is pure."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jempower.base import Result, Status
from jempower.channels import plans, solver
from jempower.channels.lattice import Cover, Lattice
from jempower.channels.mixture import Mixture, first_of_equals
from jempower.channels.neighbours import Neighbours
from jempower.channels.plans import Plan
from jempower.channels.pooled import Pool
from jempower.channels.solver import Bounds
from jempower.numerics.arithmetic import safe_log
from jempower.numerics.xla import dot, stored

# Shares of tol: the least that the solver's gap is given, and what merging rows may cost.
NARROW_GAP, MERGING = 0.1, 0.02
# Moving each mean by a small distance, in deviations, moves the capacity by about this much of it.
SENSITIVITY = 0.5
# Channels whose first guesses differ by less than this, summed, have similar answers.
SIMILAR = 0.1


class Problem(NamedTuple):
    """A mixture with its equal rows merged and padded to a bucket, and what plans are chosen by."""

    mixture: Mixture
    distinct: Int[Array, ""]  # rows that remain
    merged: Int[Array, ""]  # rows that were dropped
    cover: Cover
    policy: Float[Array, " action"] | None  # fixed weights, to give their information instead

    @classmethod
    def of(
        cls, mixture: Mixture, tol: Array, tidy: bool = False, policy: Array | None = None
    ) -> "Problem":
        """With `tidy`, equal rows are always merged."""
        # On a small lattice, finding the equal rows takes longer than solving for them.
        merge = tidy or mixture.dims > 2 or mixture.rows > 128
        cell = MERGING * tol / (SENSITIVITY * math.sqrt(mixture.dims))
        if mixture.factors is not None:
            cell *= jnp.diagonal(mixture.factors, axis1=1, axis2=2).min()
        rows, padded_rows = jnp.arange(mixture.rows), plans.rows_for(mixture.rows)
        leaders = first_of_equals(mixture, cell) if merge else rows
        active = mixture.active & (leaders == rows)
        merged = mixture.active.sum() - active.sum()
        if policy is not None:
            policy = jnp.zeros(padded_rows).at[leaders].add(policy * mixture.active)
            active &= policy[: mixture.rows] > 0
        # The kernels need a row to work on, even if its weight is then set to 0.
        some = active | (~active.any() & (rows == 0))
        padded = dataclasses.replace(mixture, active=some).take(jnp.arange(padded_rows))
        return cls(padded, active.sum(), merged, Cover.of(mixture, tol), policy)


class Attempt(NamedTuple):
    """What a plan achieved. The integration error is infinite if the plan was hopeless."""

    lower: Float[Array, ""]
    upper: Float[Array, ""]
    distribution: Float[Array, " action"]
    integration: Float[Array, ""]


class Hint(NamedTuple):
    """A solved channel's answer, for a similar one to start from. Zeros if there is none."""

    even: Float[Array, " action"]  # its own first guess, by which similar channels are known
    weights: Float[Array, " action"]
    offsets: Float[Array, " action"]  # what its overlaps failed to predict of its divergences


def fit_rows(mixture: Mixture, rows: int | None) -> tuple[Mixture, Array | None]:
    """The active rows moved into this many, and the old index of each, if any moved."""
    if rows is None or rows >= mixture.rows:
        return stored(mixture), None
    index = jnp.nonzero(mixture.active, size=rows, fill_value=mixture.rows)[0]
    return stored(mixture.take(index)), index


def take_weights(weights: Array, index: Array | None) -> Array:
    """The weights of the rows as `fit_rows` left them."""
    return weights if index is None else weights.at[index].get(mode="fill", fill_value=0)


def prepare(
    mixture: Mixture, cover: Cover, plan: Plan, policy: Array | None = None
) -> tuple[Lattice | Pool, Array, Array | None]:
    """The plan's integrator, weights to start from, and the overlaps if they are worth having."""
    start, overlap = mixture.active.astype(mixture.means.dtype), None
    if plan.points or mixture.rows <= min(math.prod(plan.lattice), 2048):
        overlap = lax.stop_gradient(mixture).overlap()
        start /= jnp.maximum(dot(start, overlap), 1)  # Even over outcomes, not over actions.
    start /= start.sum()
    if plan.points:
        shares = start if policy is None else start + policy
        near = Neighbours.of(mixture, plan.neighbours) if plan.neighbours else None
        return Pool(mixture, plan.points, shares, near), start, overlap
    return Lattice.over(mixture, cover, plan.lattice), start, overlap


def _predict(overlap: Array, weights: Array) -> Array:
    """The divergences, roughly and up to a constant for each row, by one small product."""
    return -safe_log(dot(weights, overlap))


def _follow(hint: Hint, even: Array, overlap: Array) -> tuple[Array, Array]:
    """Starting weights and a forecast, from the hint if it is of a similar channel."""
    similar = jnp.abs(even - hint.even).sum() < SIMILAR
    start = jnp.where(similar & (even > 0), 0.85 * hint.weights + 0.15 * even, even)
    return start, jnp.where(similar, hint.offsets + _predict(overlap, start), jnp.nan)


def attempt(
    problem: Problem, hint: Hint | None, *, tol: Array, plan: Plan, thorough: ArrayLike
) -> tuple[Attempt, Hint | None]:
    """Solve by one plan. `thorough` closes the gap further, to leave more for the integration."""
    mixture, index = fit_rows(problem.mixture, plan.rows)
    policy = None
    if problem.policy is not None:
        policy = take_weights(problem.policy, index)
        policy = jnp.where(policy.any(), policy / policy.sum(), mixture.active)
    integrator, even, overlap = prepare(mixture, problem.cover, plan, policy)
    channel = integrator.channel()
    hopeless = (problem.distinct > mixture.rows) | integrator.too_coarse
    room = integrator.room_for_gap(tol) - SENSITIVITY * mixture.roundoff
    gap = jnp.maximum(jnp.where(thorough, 0, room), NARROW_GAP * tol)
    if policy is None:
        start, guide, forecast = even, None, None
        if overlap is not None:
            guide = functools.partial(_predict, overlap)
            if hint is not None:
                start, forecast = _follow(hint, even, overlap)
        gap = jnp.where(hopeless, jnp.inf, gap)
        bounds = solver.blahut_arimoto(channel, start, gap=gap, guide=guide, forecast=forecast)
    else:
        divergences = jnp.where(mixture.active, channel.divergences(policy), 0)
        bounds = Bounds(dot(policy, divergences), dot(policy, divergences), policy, divergences)
    weights = bounds.distribution
    if hint is not None and overlap is not None:
        offsets = bounds.divergences - bounds.lower - _predict(overlap, weights)
        hint = Hint(jnp.where(hopeless, 0, even), weights, offsets)
    bounds, integration = integrator.refine(channel, bounds)  # type: ignore[arg-type]
    if index is not None:
        weights = jnp.zeros(problem.mixture.rows).at[index].set(weights, mode="drop")
    integration = jnp.where(hopeless, jnp.inf, integration)
    return Attempt(bounds.lower, bounds.upper, weights, integration), hint


def conclude(problem: Problem, attempt: Attempt, tol: Array) -> Result:
    """The value and its error. Without an active row the value is 0, with weights of 0."""
    integration = attempt.integration
    most, unmerged = (
        jnp.log(jnp.maximum(n, 1)) for n in (problem.distinct, problem.distinct + problem.merged)
    )
    weights = attempt.distribution * (problem.distinct > 0)
    bounds = Bounds(jnp.minimum(attempt.lower, most), jnp.minimum(attempt.upper, most), weights)
    # Outcomes that all stand apart can be moved a little without changing the value.
    sensitivity = jnp.clip(3 * (unmerged - bounds.lower), 0, SENSITIVITY)
    sensitivity = jnp.where(problem.mixture.roundoff > 1, SENSITIVITY, sensitivity)
    rounding = jnp.minimum(problem.mixture.roundoff * sensitivity, unmerged)
    error = jnp.minimum(integration, most) + MERGING * tol * (problem.merged > 0)
    result = solver.conclude(bounds, tol, integration=error, rounding=rounding)
    return solver.invalidate(result, jnp.isinf(integration), Status.PLAN_TOO_SMALL)
