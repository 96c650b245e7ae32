"""Empowerment over many states."""

import json
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike

from jempower import __version__, checks
from jempower.channels.plans import Plan
from jempower.lookahead.continuous import ContinuousLookahead
from jempower.lookahead.empowerment import Model, refuse_if_too_large, require_model
from jempower.maps.grid import Grid, require_room
from jempower.maps.result import EmpowermentMap
from jempower.maps.workers import even_chunk, run_chunks
from jempower.results import shortfalls, warn_once

MAX_KEPT_WEIGHTS = 2**29
# A value this near ln(number of distinct outcomes) only counts them.
CEILING_MARGIN = 0.01


def _describe(model: Model, names: tuple[str, ...]) -> dict[str, Any]:
    """What a file records of a model. Large arrays, such as a network's, are given by shape."""

    def brief(array: Any) -> Any:
        return np.asarray(array).tolist() if np.size(array) <= 256 else f"shape {np.shape(array)}"

    def by_name(entries: tuple | None) -> dict[str, Any]:
        return {name: entry for name, entry in zip(names, entries or (), strict=False) if entry}

    params = jax.tree.leaves_with_path(model.params)
    return {
        "model": model.name,
        "actions": brief(model.actions),
        "hold": model.hold,
        "sensor_std": brief(model.sensor_std),
        "params": {
            jax.tree_util.keystr(k, simple=True, separator="."): brief(x) for k, x in params
        },
        "periods": by_name(model.periods),
        "units": by_name(model.units),
    }


def empowerment_map(
    model: Model,
    states: Any = None,
    horizon: int = 3,
    *,
    tol: ArrayLike | None = None,
    plan: Plan | None = None,
    distributions: bool = False,
    progress: bool | None = None,
) -> EmpowermentMap:
    """`empowerment` at many states, in chunks of bounded memory, on all cores.

    A state without an answer gets NaN and a status. One warning counts all that missed `tol`.

    Args:
        model: A `Simulator`.
        states: A `Grid`, or an array of states with any batch shape. By default, `Grid.of(model)`.
        horizon: The number of actions in a sequence.
        tol: The error asked for, as in `empowerment`.
        plan: How to integrate. By default it is chosen for each state.
        distributions: Whether to keep the best weights at every state.
        progress: Whether to show a progress bar. By default, one appears in terminals and
            notebooks once the work has taken two seconds.
    """
    require_model(model)
    horizon = checks.whole_number(horizon, "horizon")
    if checks.is_traced(model, states if isinstance(states, jax.Array) else None, tol):
        raise TypeError("empowerment_map cannot be traced; use jax.vmap over empowerment instead")
    if states is None or isinstance(states, Grid):
        grid, states = states or Grid.of(model), None
        names = grid.state_names(model)
        shape, dims = grid.shape, len(names)
    else:
        grid, states = None, model.as_states(states, "states").copy()
        shape, dims, names = states.shape[:-1], states.shape[-1], model.names or ()
    total = math.prod(shape)
    require_room(total)
    lookahead = ContinuousLookahead(model, dims, horizon, tol, plan)
    if distributions and total * lookahead.count > MAX_KEPT_WEIGHTS:
        raise checks.TooLargeError(
            f"keeping {lookahead.count:,} weights at each of {total:,} states needs "
            f"{4 * total * lookahead.count / 2**30:,.0f} GiB; leave distributions=False"
        )

    dtype = checks.working_dtype()
    value, error, status = np.empty(total, dtype), np.empty(total, dtype), np.empty(total, np.int8)
    weights = np.empty((total, lookahead.count), dtype) if distributions else None
    at_ceiling: list[int] = []

    def work(start: int, stop: int) -> None:
        chunk = grid.states(names, start, stop) if grid else states.reshape(-1, dims)[start:stop]
        result, ceilings = lookahead.many(chunk, distributions)
        if start == 0:
            refuse_if_too_large(result.status, horizon)
        value[start:stop], error[start:stop] = result.value, result.error
        status[start:stop] = result.status
        if weights is not None:
            weights[start:stop] = result.distribution
        at_ceiling.append(np.sum((ceilings > 0) & (result.value > ceilings - CEILING_MARGIN)))

    run_chunks(work, total, even_chunk(total, lookahead.chunk), progress)

    settings = _describe(model, names)
    settings |= {"horizon": horizon, "tol": float(lookahead.tol), "jempower": __version__}
    result = EmpowermentMap(
        value=value.reshape(shape),
        error=error.reshape(shape),
        status=status.reshape(shape),
        grid=grid,
        states=states,
        distribution=None if weights is None else weights.reshape(*shape, lookahead.count),
        sequences=lookahead.sequences if distributions else None,
        settings_json=json.dumps(settings),
    )
    remarks = shortfalls(result)
    if 2 * sum(at_ceiling) > total:
        remarks.append(
            f"{sum(at_ceiling):,} of {total:,} states are at the ceiling, ln(number of distinct "
            "outcomes), where the map only counts outcomes: raise sensor_std, or add actions"
        )
    warn_once(remarks)
    return result
