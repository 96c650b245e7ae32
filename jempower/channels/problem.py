"""One Gaussian channel, solved by one plan. Everything here is pure."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jempower.channels import common, plans, solver
from jempower.channels.lattice import Cover, Lattice, half_lengths
from jempower.channels.mixture import Mixture, first_of_equals
from jempower.channels.neighbours import Neighbours
from jempower.channels.plans import Plan
from jempower.channels.pooled import Pool
from jempower.channels.search import Attempt, Integrator, Overlap, Search, WarmStart, evened
from jempower.channels.solver import Bounds
from jempower.channels.tiled import Tiled, tiles
from jempower.numerics.arithmetic import safe_log
from jempower.numerics.pytrees import AnyArray, replaced
from jempower.numerics.xla import dot, stored
from jempower.results import Result, Status, invalidate

# Moving each mean by a small distance, in deviations, moves the capacity by about this much of it.
SENSITIVITY = 0.5


class Context(NamedTuple):
    """What a result takes from beyond the Gaussians."""

    # The first row that failed, or -1. Failure is one outcome, never confused with another.
    failure: AnyArray = -1
    fault: AnyArray = 0  # the status if there is no answer, or else CONVERGED
    met: AnyArray = 0  # the status if tol is met
    uncertainty: AnyArray = None
    sequences: AnyArray = None
    bias: AnyArray = None  # in nats, from taking the outcomes to be Gaussian


def resolution(dtype: Any) -> float:
    """Means this close on every axis, in deviations, are one outcome."""
    return 2e-5 if jnp.finfo(dtype).bits == 32 else 1e-10


class Problem(NamedTuple):
    """A mixture with its equal rows merged and padded to a bucket, and what plans are chosen by."""

    mixture: Mixture
    distinct: Int[Array, ""]  # rows that remain
    merged: Int[Array, ""]  # rows that were dropped
    halves: Float[Array, "2 dim"]  # `half_lengths`
    turns: Float[Array, " dim"]
    radius: Float[Array, ""] | None  # if common points could serve it
    context: Context
    policy: Float[Array, " action"] | None  # fixed weights, to give their information instead

    @classmethod
    def of(
        cls, mixture: Mixture, context: Context, merge: bool = False, policy: Array | None = None
    ) -> "Problem":
        rows, padded = jnp.arange(mixture.rows), plans.rows_for(mixture.rows)
        leaders = rows
        # On a small lattice, finding the equal rows takes longer than solving for them.
        if merge or mixture.dims > 2 or mixture.rows > 128:
            fixed, cell = lax.stop_gradient(mixture), resolution(mixture.means.dtype)
            if fixed.factors is not None:
                cell *= jnp.diagonal(fixed.factors, axis1=1, axis2=2).min()
            leaders = first_of_equals(fixed, cell)
        active = mixture.active & (leaders == rows)
        merged = mixture.active.sum() - active.sum()
        if policy is not None:
            policy = jnp.zeros(padded).at[leaders].add(policy * mixture.active)
            active &= policy[: mixture.rows] > 0
        # The kernels need a row to work on, even if its weight is then set to 0.
        some = active | (~active.any() & (rows == 0))
        whole = replaced(mixture, active=some).padded(padded)
        radius = common.radius(mixture) if mixture.suits_common else None
        sizes = half_lengths(mixture), lax.stop_gradient(mixture.turns), radius
        context = Context(*map(jnp.int32, context[:3]), *context[3:])  # type: ignore[call-arg]
        return cls(whole, active.sum(), merged, *sizes, context, policy)


def cold_start(problem: Problem, plan: Plan) -> WarmStart | None:
    """Neighbouring states have similar channels, but only while their rows stay in place."""
    rows = problem.mixture.rows
    if plan.room(rows) < rows or problem.policy is not None:
        return None
    return WarmStart(*jnp.zeros((3, rows)))


def _fit_rows(mixture: Mixture, rows: int | None) -> tuple[Mixture, Array | None]:
    """The active rows moved into this many, and the old index of each, if any moved."""
    if rows is None or rows >= mixture.rows:
        return stored(mixture), None
    index = jnp.nonzero(mixture.active, size=rows, fill_value=mixture.rows)[0]
    return stored(mixture.take(index)), index


def _take_weights(weights: Array, index: Array | None) -> Array:
    """The weights of the rows as `_fit_rows` left them."""
    return weights if index is None else weights.at[index].get(mode="fill", fill_value=0)


def integrator_of(
    mixture: Mixture,
    cover: Cover,
    plan: Plan,
    policy: Array | None = None,
    tol: Array | None = None,
) -> tuple[Integrator, Array, Overlap | None]:
    """The plan's integrator, weights to start from, and the overlaps if they are worth having."""
    overlap = None
    if not plan.lattice or mixture.rows <= min(math.prod(plan.lattice), 2048):
        overlap = Overlap.of(lax.stop_gradient(mixture))
    start = evened(mixture.active.astype(mixture.means.dtype), overlap)
    if plan.common:
        return common.Common(mixture, plan.common), start, overlap
    if plan.points:
        shares = start if policy is None else start + policy
        near = Neighbours.of(mixture, plan.neighbours) if plan.neighbours else None
        return Pool(mixture, plan.points, shares, near), start, overlap
    if isinstance(plan, plans.AtMost):
        needed = Lattice.over(mixture, cover, tuple(plan.needed(cover.lengths, tol)))
        return Tiled(needed, functools.partial(tiles, plan.lattice)), start, overlap
    return Lattice.over(mixture, cover, plan.lattice), start, overlap


def _in_a_block(search: Search, even: Array, plan: Plan) -> Attempt:
    from jempower.channels import block  # Late, since Pallas is slow to import.

    def elsewhere() -> Attempt:
        """The caller's own jit may be for another device than the default one."""
        last = search.attempts(search.integrator.channel, search.first(even, None))
        return last._replace(forecast=None)

    return lax.platform_dependent(cuda=lambda: block.run(search, plan.lattice), default=elsewhere)


def _bias(problem: Problem) -> AnyArray:
    return 0 if problem.context.bias is None else jnp.minimum(problem.context.bias, 20)


def solve(
    problem: Problem, plan: Plan, tol: Array, warm: WarmStart | None
) -> tuple[Result, WarmStart | None]:
    mixture, index = _fit_rows(problem.mixture, plan.rows)
    policy = None
    if problem.policy is not None:
        policy = _take_weights(problem.policy, index)
        policy = jnp.where(policy.any(), policy / policy.sum(), mixture.active)
    cover = Cover.of(problem.halves, problem.turns, tol)
    integrator, even, overlap = integrator_of(mixture, cover, plan, policy, tol)
    room = tol - SENSITIVITY * mixture.roundoff - _bias(problem)
    hopeless = (problem.distinct > mixture.rows) | integrator.too_coarse
    if policy is not None:
        channel = integrator.channel()
        divergences = jnp.where(mixture.active, channel.divergences(policy), 0)
        found = Bounds(dot(policy, divergences), dot(policy, divergences), policy, divergences)
        bounds, integration = integrator.refine(channel, found, room)
    else:
        search = Search(integrator, overlap, room, jnp.where(hopeless, jnp.inf, tol))
        if plans.fits_a_block(plan, mixture):
            last = _in_a_block(search, even, plan)
        else:
            last, warm = search.run(even, warm)
        bounds, integration = Bounds(last.lower, last.upper, last.weights), last.error
    if index is not None:
        weights = jnp.zeros(problem.mixture.rows).at[index].set(bounds.distribution, mode="drop")
        bounds = bounds._replace(distribution=weights)
    return _conclude(problem, bounds, integration, hopeless, tol), warm


def _conclude(
    problem: Problem, bounds: Bounds, integration: Array, hopeless: Array, tol: Array
) -> Result:
    """The value and its error. Without an active row the value is 0."""
    mixture, context, failed = problem.mixture, problem.context, problem.context.failure >= 0
    counts = jnp.stack([0, problem.merged, failed, problem.merged + failed]) + problem.distinct
    most, unmerged, ceiling, highest = jnp.log(jnp.maximum(counts, 1))
    lower, upper = jnp.minimum(bounds.lower, most), jnp.minimum(bounds.upper, most)
    # Outcomes that all stand apart can be moved a little without changing the value.
    sensitivity = jnp.clip(3 * (unmerged - lower), 0, SENSITIVITY)
    sensitivity = jnp.where(mixture.roundoff > 1, SENSITIVITY, sensitivity)
    merging = (problem.merged > 0) * resolution(lower.dtype) * min(mixture.dims, 16) ** 0.5
    rounding = jnp.minimum((mixture.roundoff + merging) * sensitivity, jnp.maximum(highest, 1))
    result = solver.conclude(
        Bounds(lower, upper, bounds.distribution),
        tol,
        integration=jnp.minimum(integration, most) + _bias(problem),
        rounding=rounding,
    )
    value, alive = result.value, problem.distinct > 0
    if problem.policy is None:  # One more outcome that stands apart adds 1 to exp(capacity).
        value = jnp.where(failed & alive, value + jnp.log1p(jnp.exp(-value)), value)
        share = jnp.where(failed, jnp.exp(-value), 0)
    else:  # Whether it failed is seen for certain, and the survivors' channel tells the rest.
        share = failed * jnp.clip(1 - problem.policy.sum(), 0, 1)
        value = (1 - share) * (value - safe_log(1 - share)) - share * safe_log(share)
    weights = (1 - share) * alive * bounds.distribution
    weights = jnp.where(jnp.arange(mixture.rows) == context.failure, share, weights)
    if context.sequences is not None:
        weights = weights[: len(context.sequences)]
    status = jnp.where(result.status == Status.CONVERGED, context.met, result.status)
    result = Result(
        value, result.error, status, weights, context.sequences, context.uncertainty, ceiling
    )
    faulty = context.fault != Status.CONVERGED
    return invalidate(
        result, faulty | hopeless, jnp.where(faulty, context.fault, Status.PLAN_TOO_SMALL)
    )


def slopes(plan: Plan, operand: tuple) -> tuple:
    """The gradient of the information in the means, factors, periods and policy, by one plan."""
    live, weights, problem, tol = operand
    weights = problem.mixture.active * jnp.pad(weights, (0, problem.mixture.rows - len(weights)))

    def information(live: tuple) -> Array:
        whole = replaced(problem.mixture, means=live[0], factors=live[1], periods=live[2])
        part, index = _fit_rows(whole, plan.rows)
        own = weights if live[3] is None else live[3]
        alive = own.sum()
        p = jnp.where(alive > 0, _take_weights(own, index) / jnp.maximum(alive, 1e-30), part.active)
        cover = Cover.of(problem.halves, whole.turns, tol)
        channel = integrator_of(part, cover, plan)[0].channel()
        found = alive * dot(p, jnp.where(part.active, channel.divergences(p), 0))
        failing = (problem.context.failure >= 0) * (1 - alive)
        return found - alive * safe_log(alive) - failing * safe_log(failing)

    return jax.grad(information)(live)
