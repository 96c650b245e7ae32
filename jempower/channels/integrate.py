"""The capacity of a `Mixture`: with one plan, with a ladder of plans, or planned on the host."""

import contextlib
import dataclasses
import functools
import math
import threading
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jempower import checks
from jempower.channels import batching, lattice, plans, solver
from jempower.channels.arithmetic import dot
from jempower.channels.envelope import with_gradient
from jempower.channels.lattice import Lattice
from jempower.channels.mixture import Mixture, first_of_equals
from jempower.channels.plans import Plan
from jempower.channels.pooled import Pool
from jempower.results import Result, Status

# Shares of tol. On a lattice the solver is the cost, and with pooled points the integration is.
WIDE_GAP, NARROW_GAP, MERGING = 0.72, 0.12, 0.02
# Moving each mean by a small distance, in deviations, moves the capacity by about this much of it.
SENSITIVITY = 0.5
# Finer than this, a lattice no longer aliases in the gradient.
GRADIENT_SPACING = 0.8
MAX_ATTEMPTS = 8
# Kernels this large spread over the cores by themselves, and threads take turns for their memory.
LARGE_ENTRIES = 2**24
_large_kernel = threading.Lock()


class Problem(NamedTuple):
    """A mixture whose equal rows are merged, and what a plan is chosen from."""

    mixture: Mixture
    count: Int[Array, ""]  # of distinct rows
    merged: Int[Array, ""]  # rows that were dropped
    lengths: Float[Array, " dim"]  # that a lattice must cover

    @classmethod
    def of(cls, mixture: Mixture, tol: ArrayLike, merge: bool = True) -> "Problem":
        fixed, tol = lax.stop_gradient((mixture, jnp.asarray(tol)))
        cell = MERGING * tol / (SENSITIVITY * math.sqrt(mixture.dims))
        if fixed.factors is not None:
            cell *= jnp.diagonal(fixed.factors, axis1=1, axis2=2).min()
        distinct = first_of_equals(fixed, cell) if merge else fixed.active
        count = distinct.sum()
        lengths = Lattice.over(fixed, (1,) * mixture.dims, tol).steps
        merged = dataclasses.replace(mixture, active=distinct)
        return cls(merged, count, mixture.active.sum() - count, lengths)


def _fit_rows(mixture: Mixture, rows: int) -> tuple[Mixture, Array]:
    """The mixture with exactly this many rows, and the old index of each (past the end if none)."""
    size = mixture.rows
    if rows >= size:
        index = jnp.arange(rows)
    else:
        index = jnp.nonzero(mixture.active, size=rows, fill_value=size)[0]
    return mixture.take(index), index


def _integrator(mixture: Mixture, plan: Plan, tol: ArrayLike, shares: Array) -> Lattice | Pool:
    if plan.lattice:
        return Lattice.over(mixture, plan.lattice, tol)
    return Pool(mixture, plan.points, shares)


def _first_guess(mixture: Mixture, overlap: Array | None) -> Array:
    """Weights that spread evenly over the outcomes, rather than over the actions."""
    ones = mixture.active.astype(mixture.means.dtype)
    return ones if overlap is None else ones / jnp.maximum(dot(overlap, ones), 1)


def solve(problem: Problem, tol: Array, plan: Plan, thorough: ArrayLike = False) -> Result:
    """The capacity by one plan. Without an active row it is 0, with weights of 0.

    `thorough` closes the solver's gap further, which leaves more of `tol` for the integration.
    """
    size = problem.mixture.rows
    mixture, index = _fit_rows(problem.mixture, plan.rows or size)
    rows = len(index)
    mixture = dataclasses.replace(mixture, active=mixture.active.at[0].max(problem.count == 0))
    cheaper_than_channel = plan.points or rows <= min(math.prod(plan.lattice), 2048)
    overlap = mixture.overlap() if cheaper_than_channel else None
    start = _first_guess(mixture, overlap)
    integrator = _integrator(mixture, plan, tol, start)
    channel = integrator.channel()
    hopeless = problem.count > rows
    if isinstance(integrator, Lattice):
        hopeless |= integrator.too_coarse
    bounds = solver.blahut_arimoto(
        channel,
        start,
        gap=jnp.where(hopeless, jnp.inf, tol * jnp.where(thorough | bool(plan.points), NARROW_GAP, WIDE_GAP)),
        overlap=overlap,
    )
    bounds, integration = integrator.refine(channel, bounds)  # type: ignore[arg-type]

    # No capacity exceeds the ceiling, and outcomes that all stand apart can move freely.
    ceiling = jnp.log(jnp.maximum(problem.count + problem.merged, 1))
    bounds = bounds._replace(lower=jnp.minimum(bounds.lower, jnp.log(jnp.maximum(problem.count, 1))))
    sensitivity = jnp.clip(3 * (ceiling - bounds.lower), 0, SENSITIVITY)
    rounding = jnp.minimum(mixture.roundoff * sensitivity, ceiling)
    integration += MERGING * tol * (problem.merged > 0)
    integration = jnp.where(problem.count <= 1, 0, jnp.minimum(integration, ceiling))
    result = solver.conclude(bounds, tol, integration=integration, rounding=rounding)
    weights = bounds.distribution[:size] * (problem.count > 0)
    if rows < size:
        weights = jnp.zeros(size).at[index].set(weights, mode="drop")
    result = dataclasses.replace(result, distribution=weights)
    return solver.invalidate(result, hopeless, Status.PLAN_TOO_SMALL)


def _information_gradient(
    live: tuple, weights: Array, mixture: Mixture, tol: Array, ladder: tuple[Plan, ...]
) -> tuple:
    """On the first lattice that is fine enough, and otherwise by the last plan that is not one."""

    def gradient(plan: Plan, operand: tuple) -> tuple:
        live, weights, mixture, tol = operand

        def information(live: tuple) -> Array:
            whole = dataclasses.replace(mixture, means=live[0], factors=live[1], periods=live[2])
            part, index = _fit_rows(whole, plan.rows or len(weights))
            p = weights.at[index].get(mode="fill", fill_value=0)
            fixed = lax.stop_gradient(part)
            shares = _first_guess(fixed, fixed.overlap() if plan.points else None)
            divergences = _integrator(part, plan, tol, shares).channel().divergences(p)
            return dot(p, jnp.where(part.active, divergences, 0))

        return jax.grad(information)(live)

    operand = live, weights, mixture, jnp.minimum(tol / 30, 1e-4)
    slopes, pending = jax.tree.map(jnp.zeros_like, live), jnp.array(True)
    for rung, plan in enumerate(ladder):
        fine = jnp.array(True)
        if plan.lattice:
            plan = dataclasses.replace(plan, lattice=tuple(7 * n // 4 for n in plan.lattice))
            if rung + 1 < len(ladder):
                fine = Lattice.over(mixture, plan.lattice, operand[3]).steps.max() <= GRADIENT_SPACING
        if rung:
            slopes = batching.only_if(pending & fine, functools.partial(gradient, plan), operand, slopes)
        else:
            slopes = gradient(plan, operand)
        pending &= ~fine
        if plan.points:
            break
    return slopes


@functools.partial(jax.jit, static_argnames="ladder")
def solve_traced(mixture: Mixture, tol: Array, ladder: tuple[Plan, ...]) -> Result:
    """Try each plan until one is large enough. Pure and differentiable."""
    tol = lax.stop_gradient(tol)
    problem = Problem.of(lax.stop_gradient(mixture), tol)
    result = solve(problem, tol, ladder[0])
    for plan in ladder[1:]:
        result = batching.only_if(
            result.status == Status.PLAN_TOO_SMALL,
            lambda operand, plan=plan: solve(*operand, plan, thorough=True),  # type: ignore[misc]
            (problem, tol),
            result,
        )
    gradient = functools.partial(_information_gradient, ladder=ladder)
    live = mixture.means, mixture.factors, mixture.periods
    return with_gradient(result, gradient, live, problem.mixture, tol)


def ladder_for(mixture: Mixture, tol: ArrayLike, plan: Plan | None) -> tuple[Plan, ...]:
    """The user's plan, checked, or the general ones."""
    rows, dims = mixture.rows, mixture.dims
    if plan is None:
        aim = plans.default_tol(dims) if checks.is_traced(tol) else float(tol)  # type: ignore[arg-type]
        return plans.general(rows, dims, mixture.separable, aim)
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be a jempower.Plan, got {plan!r}")
    plan.check(rows, dims, mixture.separable)
    return (plan,)


@functools.partial(jax.jit, static_argnames=("plan", "lanes"))
def solve_members(
    problems: Problem,
    members: Array,
    count: Array,
    tol: Array,
    thorough: Array,
    plan: Plan,
    lanes: int,
) -> Result:
    kernel = functools.partial(solve, tol=tol, plan=plan, thorough=thorough)
    return batching.run_on(kernel, problems, members, count, lanes)


def solve_planned(problems: Problem, count: int, tol: np.ndarray, plan: Plan | None) -> Result:
    """Solve the first `count` of a batch of concrete problems, each by the cheapest plan.

    Those that miss `tol` are planned again for a smaller error. Returns NumPy arrays, as long as
    the batch.
    """
    mixture = problems.mixture
    batch, dims, rows = mixture.means.shape
    dtype = mixture.means.dtype
    counts, lengths = np.asarray(problems.count), np.asarray(problems.lengths)
    results = Result(
        value=np.full(batch, np.nan, dtype),
        error=np.full(batch, np.nan, dtype),
        status=np.full(batch, Status.TOO_LARGE, np.int8),
        distribution=np.full((batch, rows), np.nan, dtype),
    )
    # No plan gets under the rounding, so none is chosen for less.
    aims = np.full(count, max(tol, 20 * np.finfo(dtype).eps))
    tried: set[tuple[int, Plan, bool]] = set()
    pending = np.arange(count)
    for attempt in range(MAX_ATTEMPTS):
        if plan is None:
            needs = lengths[pending] if mixture.separable else None
            chosen = plans.choose(counts[pending], needs, dims, aims[pending])
        else:
            chosen = list(ladder_for(mixture, tol, plan)) * len(pending)
        groups: dict[Plan, list[int]] = {}
        for member, choice in zip(pending.tolist(), chosen, strict=True):
            if choice is None:
                continue
            run = member, choice, attempt > 0 or bool(choice.points)
            if run not in tried:
                groups.setdefault(choice, []).append(member)
                tried.add(run)
        for choice, members in groups.items():
            entries = choice.entries(rows)
            padded = np.resize(np.array(members, np.int32), batch)
            lanes = batching.lanes_for(batch, entries)
            with _large_kernel if entries > LARGE_ENTRIES else contextlib.nullcontext():
                solved = jax.device_get(
                    solve_members(problems, padded, np.int32(len(members)), tol, attempt > 0, choice, lanes)
                )
            for whole, part in zip(*map(jax.tree.leaves, (results, solved)), strict=True):
                whole[members] = part[: len(members)]
        pending = pending[results.status[pending] == Status.PLAN_TOO_SMALL]
        if not len(pending):
            break
        # A near miss first gets the same plan, solved thoroughly, which compiles nothing.
        excess = np.nan_to_num(results.error[pending] / tol)
        aims[pending] /= np.where((excess < 1.5) & (attempt == 0), 1, np.clip(excess, 1.4, 30))
    return results
