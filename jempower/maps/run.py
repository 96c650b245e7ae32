"""Empowerment over many states."""

import os
from collections.abc import Mapping
from typing import Any

from jaxtyping import ArrayLike

from jempower import checks
from jempower.base import Model, Quantity
from jempower.channels.plans import Plan
from jempower.maps.driver import compute
from jempower.maps.job import Job
from jempower.maps.result import EmpowermentMap
from jempower.quantities.empowerment import as_quantity
from jempower.runtime import devices


@checks.standard_promotion()
def empowerment_map(
    model: Model,
    states: Any = None,
    horizon: int | None = None,
    *,
    quantity: Quantity | None = None,
    tol: ArrayLike | None = None,
    plan: Plan | None = None,
    budget: int | None = None,
    power: ArrayLike | None = None,
    key: Any = 0,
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
        model: A `Simulator`, an `Environment`, a `TabularMDP` or a learned model.
        states: An array of states with any batch shape or, for a simulator, a `Grid`. By default,
            `Grid.of(model)` or all of a table's states.
        horizon: The number of actions in a sequence; 3 by default.
        quantity: Another question than that of `horizon`, from `jempower.quantities`.
        tol: The error asked for, as in `empowerment`.
        plan: How to integrate a simulator's outcomes. By default it is chosen for each state.
        budget: For long horizons, the most prefixes to extend, as in `empowerment`.
        power: For continuous actions, the limit on their power, as in `empowerment`.
        key: For whatever is sampled. Each state gets its own from it, by its number in the map.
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
    if distributions and power is not None:
        raise ValueError("continuous actions have no list of sequences to keep weights for")
    quantity = as_quantity(quantity, horizon, plan, budget, power)
    with devices.suited_to(float64=getattr(model, "learned", False)):
        return compute(Job(model, states, quantity, tol, key, sweep), progress, out, distributions)
