"""Empowerment over many states."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jempower.base import Result
from jempower.channels.plans import Plan
from jempower.maps.driver import compute
from jempower.maps.job import Job
from jempower.maps.result import EmpowermentMap
from jempower.models.simulator import Simulator
from jempower.quantities.empowerment import Model
from jempower.shortfalls import shortfalls, warn_once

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
    sweep: Mapping[str, Any] | None = None,
    distributions: bool = False,
    out: str | os.PathLike | None = None,
    progress: bool | None = None,
) -> EmpowermentMap:
    """`empowerment` at many states, in chunks of bounded memory, on all cores and devices.

    A state without an answer gets NaN and a status. One warning counts all that missed `tol`.
    Processes that `jax.distributed` has joined must all make the same call. They share the work,
    and each gets the whole map. Inside `jax.default_device`, the map stays on that device.

    Args:
        model: A `Simulator`, a learned model or a `TabularMDP`.
        states: An array of states with any batch shape or, for a simulator, a `Grid`. By default,
            `Grid.of(model)` or all of a table's states.
        horizon: The number of actions in a sequence.
        tol: The error asked for, as in `empowerment`.
        plan: How to integrate a simulator's outcomes. By default it is chosen for each state.
        budget: For long horizons, the most prefixes to extend, as in `empowerment`.
        power: For continuous actions, the limit on their power, as in `empowerment`.
        sweep: Extra axes, which come first: for each name, `(low, high, count)` or a list of
            increasing values. A name is `sensor_std`, `process_std` or a number in `params`.
        distributions: Whether to keep the best weights at every state.
        out: A folder ending in .zarr, to which each chunk is written as it finishes. If it holds
            part of this map, only the rest is computed. If it holds anything else, it is refused.
        progress: Whether to show a progress bar. By default, one appears in terminals and
            notebooks once the work has taken two seconds.
    """
    if distributions and out is not None:
        raise ValueError("out= stores no distributions; leave it out, and call .save on the map")
    if out is not None and isinstance(model, Simulator):
        model = model.replace()  # A store must be told apart by what the step computes now.
    job, at_ceiling = Job(model, states, horizon, tol, plan, budget, power, sweep), []
    swept: dict[str, Any] = {"swept": tuple(job.sweep)} if job.sweep else {}

    def solve(chunk: np.ndarray) -> Result:
        result, ceilings = job.lookahead.many(chunk, distributions, **swept)
        count = np.sum((ceilings > 0) & (result.value > ceilings - CEILING_MARGIN))
        at_ceiling.append((count, len(chunk)))
        return result

    result = compute(job, solve, "empowerment", progress, out)
    remarks = shortfalls(result)
    count, solved = np.reshape(at_ceiling, (-1, 2)).sum(0, dtype=int)
    if 2 * count > solved > 1:
        remarks.append(
            f"{count:,} of {solved:,} states are at the ceiling, {job.lookahead.ceiling_advice}"
        )
    if 2 * (thin := result.thin_count) > job.total:
        remarks.append(
            f"at {thin:,} of {job.total:,} states the data is too thin to trust the value; log "
            "more transitions there, or raise sensor_std"
        )
    warn_once(remarks)
    return result
