"""Empowerment over many states."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jempower.channels.plans import Plan
from jempower.lookahead.empowerment import Model
from jempower.maps.job import Job
from jempower.maps.result import EmpowermentMap
from jempower.results import Result, shortfalls, warn_once

# A value this near its ceiling only counts outcomes.
CEILING_MARGIN = 0.01


def empowerment_map(
    model: Model,
    states: Any = None,
    horizon: int = 3,
    *,
    tol: ArrayLike | None = None,
    plan: Plan | None = None,
    budget: int | None = None,
    power: ArrayLike | None = None,
    distributions: bool = False,
    progress: bool | None = None,
) -> EmpowermentMap:
    """`empowerment` at many states, in chunks of bounded memory, on all cores.

    A state without an answer gets NaN and a status. One warning counts all that missed `tol`.

    Args:
        model: A `Simulator`, a learned model or a `TabularMDP`.
        states: An array of states with any batch shape or, for a simulator, a `Grid`. By default,
            `Grid.of(model)` or all of a table's states.
        horizon: The number of actions in a sequence.
        tol: The error asked for, as in `empowerment`.
        plan: How to integrate a simulator's outcomes. By default it is chosen for each state.
        budget: For long horizons, the most prefixes to extend, as in `empowerment`.
        power: For continuous actions, the limit on their power, as in `empowerment`.
        distributions: Whether to keep the best weights at every state.
        progress: Whether to show a progress bar. By default, one appears in terminals and
            notebooks once the work has taken two seconds.
    """
    job, at_ceiling = Job(model, states, horizon, tol, plan, budget, power), []

    def solve(chunk: np.ndarray) -> Result:
        result, ceilings = job.lookahead.many(chunk, distributions)
        at_ceiling.append(np.sum((ceilings > 0) & (result.value > ceilings - CEILING_MARGIN)))
        return result

    result = job.run(solve, "empowerment", progress)
    remarks = shortfalls(result)
    if 2 * sum(at_ceiling) > job.total > 1:
        remarks.append(
            f"{sum(at_ceiling):,} of {job.total:,} states are at the ceiling, "
            f"{job.lookahead.ceiling_advice}"
        )
    if result.uncertainty is not None and 2 * (thin := result.thin.sum()) > job.total:
        remarks.append(
            f"at {thin:,} of {job.total:,} states the data is too thin to trust the value; log "
            "more transitions there, or raise sensor_std"
        )
    warn_once(remarks)
    return result
