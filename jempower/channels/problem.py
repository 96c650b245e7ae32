"""One Gaussian channel, solved by one plan. Everything here is pure."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jempower.channels import plans, solver
from jempower.channels.arithmetic import dot, stored
from jempower.channels.lattice import Cover, Lattice
from jempower.channels.mixture import Mixture, first_of_equals
from jempower.channels.plans import Plan
from jempower.channels.pooled import Pool
from jempower.channels.solver import Bounds
from jempower.results import Result, Status

# Shares of tol: the least that the solver's gap is given, and what merging rows may cost.
NARROW_GAP, MERGING = 0.1, 0.02
# Moving each mean by a small distance, in deviations, moves the capacity by about this much of it.
SENSITIVITY = 0.5


class Problem(NamedTuple):
    """A mixture with its equal rows merged and padded to a bucket, and what plans are chosen by."""

    mixture: Mixture
    count: Int[Array, ""]  # of distinct rows
    merged: Int[Array, ""]  # rows that were dropped
    cover: Cover

    @classmethod
    def of(cls, mixture: Mixture, tol: Array, merge: bool = True) -> "Problem":
        cell = MERGING * tol / (SENSITIVITY * math.sqrt(mixture.dims))
        if mixture.factors is not None:
            cell *= jnp.diagonal(mixture.factors, axis1=1, axis2=2).min()
        distinct = first_of_equals(mixture, cell) if merge else mixture.active
        count = distinct.sum()
        # The kernels need a row to work on, even if its weight is then set to 0.
        active = distinct | ((count == 0) & (np.arange(mixture.rows) == 0))
        padded = dataclasses.replace(mixture, active=active).take(
            jnp.arange(plans.rows_for(mixture.rows))
        )
        return cls(padded, count, mixture.active.sum() - count, Cover.of(mixture, tol))


class Attempt(NamedTuple):
    """What a plan achieved. The integration error is infinite if the plan was hopeless."""

    bounds: Bounds
    integration: Float[Array, ""]


def fit_rows(mixture: Mixture, rows: int | None) -> tuple[Mixture, Array | None]:
    """The active rows moved into this many, and the old index of each, if any moved."""
    if rows is None or rows >= mixture.rows:
        return stored(mixture), None
    index = jnp.nonzero(mixture.active, size=rows, fill_value=mixture.rows)[0]
    return stored(mixture.take(index)), index


def prepare(
    mixture: Mixture, cover: Cover, plan: Plan
) -> tuple[Lattice | Pool, Array, Array | None]:
    """The plan's integrator, weights to start from, and the overlaps if they are worth having."""
    start, overlap = mixture.active.astype(mixture.means.dtype), None
    if plan.points or mixture.rows <= min(math.prod(plan.lattice), 2048):
        overlap = lax.stop_gradient(mixture).overlap()
        start /= jnp.maximum(dot(overlap, start), 1)  # Even over outcomes, not over actions.
    if plan.points:
        return Pool(mixture, plan.points, start), start, overlap
    return Lattice.over(mixture, cover, plan.lattice), start, overlap


def attempt(problem: Problem, tol: Array, plan: Plan, thorough: ArrayLike = False) -> Attempt:
    """Solve by one plan. `thorough` closes the gap further, to leave more for the integration."""
    mixture, index = fit_rows(problem.mixture, plan.rows)
    integrator, start, overlap = prepare(mixture, problem.cover, plan)
    channel = integrator.channel()
    hopeless = (problem.count > mixture.rows) | integrator.too_coarse
    gap = jnp.maximum(jnp.where(thorough, 0, integrator.room_for_gap(tol)), NARROW_GAP * tol)
    bounds = solver.blahut_arimoto(
        channel, start, gap=jnp.where(hopeless, jnp.inf, gap), overlap=overlap
    )
    bounds, integration = integrator.refine(channel, bounds)  # type: ignore[arg-type]
    weights = bounds.distribution
    if index is not None:
        weights = jnp.zeros(problem.mixture.rows).at[index].set(weights, mode="drop")
    bounds = bounds._replace(distribution=weights, divergences=None)
    return Attempt(bounds, jnp.where(hopeless, jnp.inf, integration))


def conclude(problem: Problem, attempt: Attempt, tol: Array) -> Result:
    """The value and its error. Without an active row the value is 0, with weights of 0."""
    bounds, integration = attempt
    most, unmerged = (
        jnp.log(jnp.maximum(n, 1)) for n in (problem.count, problem.count + problem.merged)
    )
    bounds = bounds._replace(
        lower=jnp.minimum(bounds.lower, most),
        upper=jnp.minimum(bounds.upper, most),
        distribution=bounds.distribution * (problem.count > 0),
    )
    # Outcomes that all stand apart can be moved without changing the value.
    sensitivity = jnp.clip(3 * (unmerged - bounds.lower), 0, SENSITIVITY)
    rounding = jnp.minimum(problem.mixture.roundoff * sensitivity, unmerged)
    error = jnp.minimum(integration, most) + MERGING * tol * (problem.merged > 0)
    result = solver.conclude(bounds, tol, integration=error, rounding=rounding)
    return solver.invalidate(result, jnp.isinf(integration), Status.PLAN_TOO_SMALL)
