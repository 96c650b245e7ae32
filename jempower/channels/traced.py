"""Gaussian channels that are not known at compile time: a ladder of plans, and gradients."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jempower import checks
from jempower.base import Result, Status
from jempower.channels import plans
from jempower.channels import problem as problems
from jempower.channels.envelope import with_gradient
from jempower.channels.lattice import Cover
from jempower.channels.mixture import Mixture
from jempower.channels.plans import Plan
from jempower.channels.problem import Problem
from jempower.numerics.xla import dot
from jempower.runtime import batching

# On a lattice finer than this, in deviations, the gradient no longer aliases.
GRADIENT_SPACING = 0.8


def _slopes(plan: Plan, operand: tuple) -> tuple:
    """The gradient of the information in the means, factors and periods, by one plan."""
    live, weights, mixture, tol = operand

    def information(live: tuple) -> Array:
        whole = dataclasses.replace(mixture, means=live[0], factors=live[1], periods=live[2])
        part, index = problems.fit_rows(whole, plan.rows)
        p = problems.take_weights(weights, index)
        integrator = problems.prepare(part, Cover.of(whole, tol), plan)[0]
        return dot(p, jnp.where(part.active, integrator.channel().divergences(p), 0))

    return jax.grad(information)(live)


def _gradient(
    live: tuple, weights: Array, mixture: Mixture, tol: Array, ladder: tuple[Plan, ...]
) -> tuple:
    """On the first lattice that, made finer, is fine enough. Failing that, on pooled points."""
    tol = jnp.minimum(tol / 30, 1e-4)
    operand, lengths = (live, weights, mixture, tol), Cover.of(mixture, tol).lengths
    slopes, pending = None, jnp.array(True)
    for plan in ladder:
        fine = jnp.array(True)
        if plan.lattice:
            # The added points also reach further into the tails.
            finer = tuple(8 * math.ceil((1.25 * n + 12) / 8) for n in plan.lattice)
            fine = (lengths <= GRADIENT_SPACING * jnp.array(finer)).all() | (plan == ladder[-1])
            plan = dataclasses.replace(plan, lattice=finer)
        kernel = functools.partial(_slopes, plan)
        slopes = (
            kernel(operand)
            if slopes is None
            else batching.only_if(pending & fine, kernel, operand, slopes)
        )
        pending &= ~fine
        if plan.points:
            break
    assert slopes is not None
    return slopes


def _solve(plan: Plan, thorough: bool, operand: tuple[Problem, Array]) -> Result:
    problem, tol = operand
    attempt, _ = problems.attempt(problem, None, tol=tol, plan=plan, thorough=thorough)
    return problems.conclude(problem, attempt, tol)


@functools.partial(jax.jit, static_argnames="ladder")
def solve_by(mixture: Mixture, tol: Array, ladder: tuple[Plan, ...]) -> Result:
    """Try each plan until one is large enough."""
    fixed, tol = lax.stop_gradient((mixture, tol))
    problem = Problem.of(
        fixed, tol, tidy=any(plan.room(fixed.rows) < fixed.rows for plan in ladder)
    )
    result = _solve(ladder[0], len(ladder) == 1, (problem, tol))
    for plan in ladder[1:]:
        missed = result.status == Status.PLAN_TOO_SMALL
        result = batching.only_if(
            missed, functools.partial(_solve, plan, True), (problem, tol), result
        )
    live = mixture.take(jnp.arange(problem.mixture.rows))
    gradient = functools.partial(_gradient, ladder=ladder)
    result = with_gradient(
        result, gradient, (live.means, live.factors, live.periods), problem.mixture, tol
    )
    return dataclasses.replace(result, distribution=result.distribution[: mixture.rows])


def roughly(mixture: Mixture) -> Result:
    """A quick answer with an honest error, which is usually under `plans.ROUGH_TOL`; or NaN."""
    problem, tol = Problem.of(mixture, jnp.array(plans.ROUGH_TOL)), jnp.array(plans.ROUGH_TOL)
    result = _solve(plans.rough(mixture), False, (problem, tol))
    return dataclasses.replace(result, distribution=result.distribution[: mixture.rows])


def solve(mixture: Mixture, tol: ArrayLike, plan: Plan | None) -> Result:
    """The capacity by the user's plan, or by the general ones. Pure and differentiable."""
    if plan is not None:
        return solve_by(mixture, tol, (plans.checked(plan, mixture),))
    aim = plans.default_tol(mixture.dims) if checks.is_traced(tol) else float(tol)  # type: ignore[arg-type]
    return solve_by(mixture, tol, plans.general(mixture, aim))
