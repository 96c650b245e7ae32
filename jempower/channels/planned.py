"""Batches of concrete Gaussian channels: the host picks a plan for each, and redoes the misses."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jempower.channels import batching, plans
from jempower.channels.plans import Plan
from jempower.channels.problem import Attempt, Hint, Problem, attempt, conclude
from jempower.results import Result, Status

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


# Apart from the plans' kernels, so that it is compiled once and runs on whole batches.
_conclude_all = jax.jit(jax.vmap(conclude, (0, 0, None)))


def solve(
    problems: Problem, places: np.ndarray, tol: np.ndarray, plan: Plan | None, kept: int
) -> Result:
    """Solve the problems at these places. Returns NumPy arrays, as long as the batch.

    Only the first `kept` weights of each distribution are returned.
    """
    mixture = problems.mixture
    (batch, dims, _), dtype = mixture.means.shape, mixture.means.dtype
    counts, lengths = np.asarray(problems.distinct), np.asarray(problems.cover.lengths)
    attempts: Attempt | None = None
    solved = np.zeros(batch, bool)

    def run(members: np.ndarray, plan: Plan, thorough: bool) -> None:
        nonlocal attempts
        wanted = np.zeros(batch, bool)
        wanted[members] = solved[members] = True
        arguments = problems, wanted, tol, thorough
        new = batching.call(
            attempt_members, plan.entries(mixture), batch, *arguments, plan=plan, kept=kept
        )
        attempts = attempts or jax.tree.map(np.zeros_like, new)
        for whole, part in zip(jax.tree.leaves(attempts), new, strict=True):
            whole[members] = part[members]

    def results() -> Result:
        nan = np.full((batch, 1 + kept), np.nan, dtype)
        nothing = Result(
            nan[:, 0], nan[:, 0], np.full(batch, Status.TOO_LARGE, np.int8), nan[:, 1:]
        )
        if attempts is None:
            return nothing
        found = _conclude_all(problems, attempts, tol)
        return jax.tree.map(lambda x, y: np.where(solved, np.asarray(x).T, y.T).T, found, nothing)

    pending = places
    if plan is not None:
        run(pending, plans.checked(plan, mixture), thorough=True)
        return results()
    # No plan gets under the rounding, so none is chosen for less.
    aims = np.full(batch, max(tol, 20 * np.finfo(dtype).eps))
    last = np.zeros((batch, 2 + dims * mixture.suits_lattice), int)
    for round_ in range(MAX_ROUNDS):
        chosen = plans.choose(mixture, counts[pending], lengths[pending], aims[pending])
        # A lattice that nearly met tol is solved again thoroughly, which compiles nothing.
        new = (chosen != last[pending]).any(1) | ((round_ == 1) & (chosen[:, 1] == 0))
        last[pending] = chosen
        while new.any():
            row = chosen[np.argmax(new)]
            group = new & (chosen == row).all(1)
            if choice := plans.from_row(row):
                run(pending[group], choice, thorough=round_ > 0)
            new &= ~group
        result = results()
        pending = pending[result.status[pending] == Status.PLAN_TOO_SMALL]
        if not len(pending):
            break
        excess = np.nan_to_num(result.error[pending] / tol)
        aims[pending] /= np.where((excess < 1.5) & (round_ == 0), 1, np.clip(excess, 1.2, 30))
    return result
