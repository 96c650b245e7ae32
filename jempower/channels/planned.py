"""Batches of concrete Gaussian channels: the host picks a plan for each, and redoes the misses."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jempower.base import Result, Status
from jempower.channels import neighbours, plans, solver
from jempower.channels.mixture import Mixture
from jempower.channels.plans import Plan
from jempower.channels.problem import Attempt, Hint, Problem, attempt, conclude
from jempower.numerics.xla import stored
from jempower.runtime import batching

MAX_ROUNDS = 10


def attempt_members(
    problems: Problem,
    wanted: Array,
    tol: Array,
    thorough: Array,
    plan: Plan,
    kept: int,
    spread: batching.Spread,
) -> Attempt:
    def kernel(problem: Problem, hint: Hint | None) -> tuple[Attempt, Hint | None]:
        found, hint = attempt(problem, hint, tol=tol, plan=plan, thorough=thorough)
        return found._replace(distribution=found.distribution[:kept]), hint

    # Neighbouring states have similar channels, but only while their rows stay in place.
    rows = problems.mixture.rows
    in_turn = len(wanted) > 1 and spread.lanes == 1
    hinted = in_turn and plan.room(rows) == rows and problems.policy is None
    blank = Hint(*jnp.zeros((3, rows))) if hinted else None
    return batching.run_on(kernel, problems, wanted, spread, blank)


def crowd_members(problems: Problem, wanted: Array, tol: Array, spread: batching.Spread) -> Array:
    def kernel(mixture: Mixture, _: None) -> tuple[Array, None]:
        return neighbours.crowding(stored(mixture), tol), None

    return batching.run_on(kernel, problems.mixture, wanted, spread)


@jax.jit  # Apart from the plans' kernels, so that it is compiled once and runs on whole batches.
@functools.partial(jax.vmap, in_axes=(0, 0, 0, None))
def _conclude_all(problem: Problem, found: Attempt, solved: Array, tol: Array) -> Result:
    return solver.invalidate(conclude(problem, found, tol), ~solved, Status.TOO_LARGE)


def solve(
    problems: Problem, places: np.ndarray, tol: np.ndarray, plan: Plan | None, kept: int
) -> Result:
    """Solve the problems at these places. The result is as long as the batch.

    Only the first `kept` weights of each distribution are returned.
    """
    mixture = problems.mixture
    (batch, dims, rows), dtype = mixture.means.shape, mixture.means.dtype
    counts, lengths = np.asarray(problems.distinct), np.asarray(problems.cover.lengths)
    blanks: Any = (np.zeros((batch, *each), dtype) for each in ((), (), (kept,), ()))
    attempts = Attempt(*blanks)
    solved = np.zeros(batch, bool)

    def on(members: np.ndarray, kernel: Callable, entries: int, *more: Any, **static: Any) -> Any:
        wanted = np.zeros(batch, bool)
        wanted[members] = True
        return batching.call(kernel, entries, batch, problems, wanted, tol, *more, **static)

    def run(members: np.ndarray, plan: Plan, thorough: bool) -> None:
        new = on(members, attempt_members, plan.entries(mixture), thorough, plan=plan, kept=kept)
        for whole, part in zip(attempts, new, strict=True):
            whole[members] = part[members]
        solved[members] = True

    # Until a mixture's crowding is measured it is 0, and the most hopeful plan is chosen.
    crowds = np.zeros(batch, int)

    def choose(members: np.ndarray) -> np.ndarray:
        chosen = plans.choose(mixture, *(x[members] for x in (counts, lengths, crowds, aims)))
        unknown = members[(chosen[:, 2] > 0) & (crowds[members] == 0)]
        if not len(unknown):
            return chosen
        if rows**2 > plans.MAX_ENTRIES:
            crowds[unknown] = rows
        else:
            crowds[unknown] = np.maximum(on(unknown, crowd_members, rows**2)[unknown], 1)
        return choose(members)

    pending = places
    if plan is not None:
        run(pending, plans.checked(plan, mixture), thorough=True)
        return _conclude_all(problems, attempts, solved, tol)
    # No plan gets under the rounding, so none is chosen for less.
    aims = np.full(batch, max(tol, 20 * np.finfo(dtype).eps))
    last = np.zeros((batch, 3 + dims * mixture.suits_lattice), int)
    for round_ in range(MAX_ROUNDS):
        chosen = choose(pending)
        # A lattice that nearly met tol is solved again thoroughly, which compiles nothing.
        new = (chosen != last[pending]).any(1) | ((round_ == 1) & (chosen[:, 1] == 0))
        last[pending] = chosen
        while new.any():
            row = chosen[np.argmax(new)]
            group = new & (chosen == row).all(1)
            if choice := plans.from_row(*row.tolist()):
                run(pending[group], choice, thorough=round_ > 0)
            new &= ~group
        result = _conclude_all(problems, attempts, solved, tol)
        pending = pending[np.asarray(result.status)[pending] == Status.PLAN_TOO_SMALL]
        if not len(pending):
            break
        excess = np.nan_to_num(np.asarray(result.error)[pending] / tol)
        aims[pending] /= np.where((excess < 1.5) & (round_ == 0), 1, np.clip(excess, 1.2, 30))
        crowds[pending] *= 1 + 3 * (round_ > 1)  # What the neighbours neglect may be the cause.
    return result
