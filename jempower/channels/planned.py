"""Gaussian channels as quantities: which plans to compile, and which one each state gets."""

import abc
import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jempower import checks
from jempower.channels import neighbours, plans
from jempower.channels import problem as problems
from jempower.channels.lattice import Cover
from jempower.channels.plans import Needs, Plan
from jempower.channels.problem import Problem
from jempower.numerics import envelope
from jempower.numerics.pytrees import replaced
from jempower.numerics.xla import stored
from jempower.results import Result
from jempower.runtime import batching, devices
from jempower.runtime.methods import Planned

# A plan takes about a second to compile. It is worth that if it saves a job this many
# microseconds, since jobs tend to be repeated or enlarged.
COMPILING = 8e4
# An accelerator's plans compile longer and run sooner. This is a rough guess at both together.
LOCKSTEP_GAIN = 2000
# A job's plans are chosen by at most so many of its states.
SAMPLE = 512
# Each round after a miss aims this many times lower.
TIGHTENING = 1.8
# On a lattice finer than this, in deviations, the gradient no longer aliases.
GRADIENT_SPACING = 0.8
# The fewest common points for a gradient.
GRADIENT_COMMON = 2048


def _crowding(tol: Array, problem: Problem, _: None) -> tuple[Array, None]:
    return neighbours.crowding(stored(problem.mixture), tol), None


def _needs(batch: batching.Batch, members: np.ndarray, tol: float, round_: int) -> Needs:
    problem: Problem = batch.arrays
    mixture, places = problem.mixture, batch.places[members]
    sizes = batching.taken(
        (problem.distinct, problem.halves, problem.turns, problem.radius), places
    )
    # NumPy is slow along a short last axis.
    distinct, halves, turns, radius = jax.tree.map(np.asfortranarray, sizes)
    # No plan gets under the rounding, so none is chosen for less.
    aim = (
        max(
            tol / (1 if problem.context.bias is None else 2), 20 * np.finfo(mixture.means.dtype).eps
        )
        / TIGHTENING**round_
    )
    lengths = Cover.of(halves, turns, tol, np).lengths
    return Needs(mixture, aim, distinct, lengths, radius, np.full(len(members), mixture.rows))  # type: ignore[arg-type]


def _with_crowds(
    needs: Needs, batch: batching.Batch, members: np.ndarray, tol: float, round_: int
) -> Needs:
    """Measure the crowding where a plan with neighbours might be the cheapest."""
    if (needs.crowds < needs.like.rows).any():
        return needs
    if not needs.like.suits_neighbours or needs.like.rows**2 > checks.MAX_ENTRIES:
        return needs
    if (hopeful := needs._replace(crowds=0 * needs.crowds).cheapest()[:, 2] > 0).any():
        found = batch.run(_crowding, np.float64(tol), members[hopeful])
        # After two misses, what the neighbours neglect may be the cause.
        needs.crowds[hopeful] = found * 4 ** max(round_ - 1, 0)
    return needs


def _time(costs: np.ndarray, total: int) -> float:
    """What a job's states cost beside `COMPILING`, from the costs of some."""
    return total * costs.mean() / (LOCKSTEP_GAIN if devices.in_lockstep() else 1)


def _suffices(needs: Needs, usual: tuple[Plan, ...], total: int) -> bool:
    """Whether the usual plan serves all so soon that no other could repay its compiling."""
    return bool(usual) and _time(needs.costs(usual[0]), total) < COMPILING / 2


class GaussianChannel(Planned):
    """A quantity whose `prepare` gives a `Problem`."""

    @property
    @abc.abstractmethod
    def plan(self) -> Plan | None:
        """The user's."""

    solve = staticmethod(problems.solve)  # type: ignore[assignment]
    cold_start = staticmethod(problems.cold_start)  # type: ignore[assignment]

    def entries(self, problem: Problem, plan: Plan) -> int:
        return plan.entries(problem.mixture)

    def suits_quick_compiling(self, problem: Problem, plan: Plan) -> bool:
        return problem.mixture.shared and not plan.points

    def plans(self, problem: Problem, tol: float) -> tuple[Plan, ...]:
        if self.plan is not None:
            return (plans.checked(self.plan, problem.mixture),)
        return plans.general(problem.mixture, tol)

    def usual(self, problem: Problem, tol: float) -> tuple[Plan, ...]:
        if self.plan is not None:
            return self.plans(problem, tol)
        return plans.usual(problem.mixture, tol)

    def menu(self, batch: batching.Batch, tol: float, total: int) -> tuple[Plan, ...]:
        if self.plan is not None:
            return self.plans(batch.arrays, tol)
        members = np.arange(len(batch.places))
        needs = _with_crowds(_needs(batch, members, tol, 0), batch, members, tol, 0)
        return self._menu(needs, self.usual(batch.arrays, tol), total)

    def _menu(self, needs: Needs, usual: tuple[Plan, ...], total: int) -> tuple[Plan, ...]:
        if _suffices(needs, usual, total):
            return usual
        needs = needs.some(SAMPLE)
        rows = np.unique(needs.cheapest(), axis=0)
        pairs = itertools.combinations_with_replacement(rows[:: len(rows) // 12 + 1], 2)
        joins = [np.maximum(a, b) for a, b in pairs if ((a > 0) == (b > 0)).all()]
        # A coarse plan is the likelier to serve a later job too.
        prices = dict.fromkeys(map(plans.from_row, joins), COMPILING)
        prices |= dict.fromkeys(map(needs.coarse, [*rows, rows.max(0)]), 0.7 * COMPILING)
        prices |= dict.fromkeys(usual, 0.0)
        costs = {plan: needs.costs(plan) for plan in prices if plan is not None}

        def cost(menu: tuple[Plan, ...]) -> float:
            best = np.min([np.full(len(needs.distinct), 1e13), *(costs[x] for x in menu)], 0)
            return _time(best, total) + sum(map(prices.get, menu))  # type: ignore[arg-type]

        menu: tuple[Plan, ...] = ()
        while costs:  # Add, exchange or drop a plan, for as long as that saves time.
            kept = [menu, *itertools.combinations(menu, max(len(menu) - 1, 0))]
            best = min([*kept, *((*x, plan) for x in kept for plan in costs)], key=cost)
            if best == menu:
                break
            menu = best
        return menu

    def choose(
        self,
        batch: batching.Batch,
        members: np.ndarray,
        tol: float,
        menu: tuple | None,
        round_: int,
    ) -> tuple[list[Plan], np.ndarray]:
        if self.plan is not None:
            return [*self.plans(batch.arrays, tol)], 0 * members
        needs = _needs(batch, members, tol, round_)
        if menu is None:
            menu = self.usual(batch.arrays, tol)
            if _suffices(needs, menu, len(members)):
                return [*menu], 0 * members
            if len(members) > 1:
                needs = _with_crowds(needs, batch, members, tol, round_)
                menu = self._menu(needs, menu, len(members))
        found = list(menu)

        def by_menu() -> np.ndarray:
            best, least = np.full(len(members), -1), np.full(len(members), np.inf)
            for number, costs in enumerate(map(needs.costs, menu)):
                best[costs < least], least = number, np.minimum(costs, least)
            return best

        if (chosen := by_menu()).min() < 0 or any(plan.points for plan in menu):
            needs = _with_crowds(needs, batch, members, tol, round_)
            chosen = by_menu()
        if len(rest := np.flatnonzero(chosen < 0)):
            rows, numbers = np.unique(needs.cheapest()[rest], axis=0, return_inverse=True)
            for number, plan in enumerate(map(needs.coarse, rows)):
                if plan is not None:
                    chosen[rest[numbers == number]] = len(found)
                    found.append(plan)
        return found, chosen

    def defers(self, problem: Problem, tol: Any) -> Any:
        bias = problem.context.bias
        return (
            False
            if bias is None
            else (bias if checks.is_traced(bias) else np.asarray(bias)) > tol / 2
        )

    def carried_over(self, batch: batching.Batch, result: Result) -> Result:
        if (uncertainty := batch.arrays.context.uncertainty) is None:
            return result
        return replaced(result, uncertainty=np.asarray(uncertainty)[batch.places])

    def condense(self, problem: Problem, weights: np.ndarray) -> np.ndarray:
        mixture, count = problem.mixture, len(weights)
        cells = np.floor(mixture.means.T / problems.resolution(mixture.means.dtype) + 0.5) + 0.0
        if mixture.factors is not None:
            cells = np.hstack([cells, mixture.factors.reshape(len(cells), -1)])
        rows = np.flatnonzero(
            mixture.active[:count] & (np.arange(count) != problem.context.failure)
        )
        keys = np.ascontiguousarray(cells[rows]).view(f"V{cells[0].nbytes}").ravel()
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        leaders = np.arange(count)
        leaders[rows] = rows[firsts[groups]]
        return np.bincount(leaders, weights, count)

    def with_gradient(self, problem: Problem, result: Result, tol: Array, plans: tuple) -> Result:
        live = (
            problem.mixture.means,
            problem.mixture.factors,
            problem.mixture.periods,
            problem.policy,
        )
        gradient = functools.partial(_gradient, ladder=plans)
        return envelope.with_gradient(result, gradient, live, lax.stop_gradient(problem), tol)


def _gradient(live: tuple, weights: Array, problem: Problem, tol: Array, ladder: tuple) -> Any:
    """On the first lattice that, made finer, is fine enough. Failing that, on pooled points."""
    tol = jnp.minimum(tol / 30, 1e-4)
    operand, lengths = (
        (live, weights, problem, tol),
        Cover.of(problem.halves, problem.turns, tol)[0],
    )
    slopes, pending = None, jnp.array(True)
    for plan in ladder:
        fine, is_last = jnp.array(True), plan == ladder[-1]
        if plan.common:
            if not is_last:
                continue
            plan = dataclasses.replace(plan, common=max(8 * plan.common, GRADIENT_COMMON))
        if isinstance(plan, plans.AtMost):  # A loop of unknown length has no gradient.
            plan = plan.fixed(usual=not is_last)
        if plan.lattice:
            # The added points also reach further into the tails.
            finer = tuple(8 * math.ceil((1.25 * n + 12) / 8) for n in plan.lattice)
            fine = (lengths <= GRADIENT_SPACING * jnp.array(finer)).all() | is_last
            plan = dataclasses.replace(plan, lattice=finer)
        kernel = functools.partial(problems.slopes, plan)
        slopes = batching.only_if(slopes is None or pending & fine, kernel, operand, slopes)
        pending &= ~fine
        if plan.points:
            break
    return slopes
