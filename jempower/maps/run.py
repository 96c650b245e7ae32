"""Empowerment, or mutual information, over many states."""

import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike

from jempower import __version__, checks
from jempower.channels import discrete, stacked
from jempower.channels.plans import Plan
from jempower.lookahead import tabular, tree
from jempower.lookahead.empowerment import Model, lookahead_for, refuse_if_too_large, require_model
from jempower.maps.grid import Grid, require_room
from jempower.maps.result import EmpowermentMap
from jempower.maps.workers import even_chunk, run_chunks
from jempower.models.sparse import compressed
from jempower.models.tabular import TabularMDP
from jempower.results import Result, shortfalls, warn_once

MAX_KEPT_BYTES = 2**31
# A value this near its ceiling only counts outcomes.
CEILING_MARGIN = 0.01


def _describe(model: Model, names: tuple[str, ...]) -> dict[str, Any]:
    """What a file records of a model. Large arrays, such as a network's, are given by shape."""
    if isinstance(model, TabularMDP):
        sizes = {"num_states": model.num_states, "num_actions": model.num_actions}
        return {"model": model.name, **sizes, "sensor": model.sensor is not None}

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


class _Job:
    """A model and its states, checked, and the means to run a function over them in chunks."""

    def __init__(
        self, model: Model, states: Any, horizon: int, tol: Any, plan: Plan | None
    ) -> None:
        require_model(model)
        if checks.is_traced(model, states if isinstance(states, jax.Array) else None, tol):
            raise TypeError("a map cannot be traced; use jax.vmap over empowerment instead")
        self.model, self.grid, self.states = model, None, None
        self.names: tuple[str, ...] = ()
        if isinstance(model, TabularMDP):
            if isinstance(states, Grid):
                raise TypeError(
                    "a TabularMDP's states are integers; leave them out to map them all"
                )
            states = np.arange(model.num_states) if states is None else states
        elif states is None or isinstance(states, Grid):
            self.grid = states or Grid.of(model)
            self.names = self.grid.state_names(model)
            self.shape, each = self.grid.shape, (len(self.names),)
        else:
            self.names = model.names or ()
        if self.grid is None:
            self.states = model.as_states(states, "states").copy()
            batch_ndim = self.states.ndim - model.state_ndim
            self.shape, each = self.states.shape[:batch_ndim], self.states.shape[batch_ndim:]
            self._flat = self.states.reshape(-1, *each)
        self.total = math.prod(self.shape)
        require_room(self.total)
        self.lookahead = lookahead_for(model, each, horizon, tol, plan)

    def run(
        self, solve: Callable[[np.ndarray], Result], quantity: str, progress: bool | None
    ) -> EmpowermentMap:
        """`solve` on every chunk of states, gathered into a map."""
        lookahead, dtype = self.lookahead, checks.working_dtype()
        value, error, status = (np.empty(self.total, t) for t in (dtype, dtype, np.int8))
        kept: dict[int, Result] = {}

        def work(start: int, stop: int) -> None:
            part = solve(
                self.grid.states(self.names, np.arange(start, stop))
                if self.grid
                else self._flat[start:stop]
            )
            if start == 0:
                refuse_if_too_large(part.status, lookahead.horizon)
            value[start:stop], error[start:stop], status[start:stop] = (
                part.value,
                part.error,
                part.status,
            )
            if part.distribution is not None:
                size = sum(x.nbytes for x in jax.tree.leaves(part)) / (stop - start) * self.total
                if size > MAX_KEPT_BYTES:
                    raise checks.TooLargeError(
                        f"keeping the distributions of {self.total:,} states needs "
                        f"{size / 2**30:,.1f} GiB; map fewer, or leave distributions=False"
                    )
                kept[start] = jax.tree.map(np.copy, part)

        run_chunks(work, self.total, even_chunk(self.total, lookahead.chunk), progress)

        def shaped(x: np.ndarray) -> np.ndarray:
            return x.reshape((*self.shape, *x.shape[1:]))

        weights = sequences = layout = None
        if kept:
            whole = tabular.join([kept[start] for start in sorted(kept)])
            weights = shaped(whole.distribution)
            sequences = lookahead.sequences if whole.sequences is None else shaped(whole.sequences)
        if isinstance(self.model, TabularMDP) and self.model.layout is not None:
            layout = dataclasses.replace(
                self.model.layout, cells=self.model.layout.cells[self.states]
            )
        settings = _describe(self.model, self.names)
        settings |= {
            "quantity": quantity,
            "horizon": lookahead.horizon,
            "tol": float(lookahead.tol),
        }
        return EmpowermentMap(
            value=shaped(value),
            error=shaped(error),
            status=shaped(status),
            grid=self.grid,
            states=self.states,
            layout=layout,
            distribution=weights,
            sequences=sequences,
            settings_json=json.dumps(settings | {"jempower": __version__}),
        )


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
        model: A `Simulator` or a `TabularMDP`.
        states: An array of states with any batch shape or, for a simulator, a `Grid`. By default,
            `Grid.of(model)` or all of a table's states.
        horizon: The number of actions in a sequence.
        tol: The error asked for, as in `empowerment`.
        plan: How to integrate a simulator's outcomes. By default it is chosen for each state.
        distributions: Whether to keep the best weights at every state.
        progress: Whether to show a progress bar. By default, one appears in terminals and
            notebooks once the work has taken two seconds.
    """
    job, at_ceiling = _Job(model, states, horizon, tol, plan), []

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
    warn_once(remarks)
    return result


def _policy(distribution: Any, actions: int, horizon: int) -> np.ndarray:
    """Chances for each action, or for each sequence in dictionary order."""
    if isinstance(distribution, Result) and distribution.sequences is not None:
        if distribution.sequences.shape[1] != horizon:
            raise ValueError(
                f"the distribution is for horizon {distribution.sequences.shape[1]}, not {horizon}"
            )
        count = tree.count_sequences(actions, horizon, way_out="or give a weight for each action")
        places = distribution.sequences @ actions ** np.arange(horizon - 1, -1, -1)
        distribution = np.bincount(places, distribution.distribution, count)
    policy = (
        np.ones(actions) / actions
        if distribution is None
        else checks.as_floats(distribution, "distribution")
    )
    if checks.is_traced(policy):
        raise TypeError("mutual_information cannot be traced")
    listed = horizon * math.log(actions) < 40 and policy.shape in (
        (actions**horizon,),
        (actions,) * min(horizon, 64),
    )
    if policy.shape != (actions,) and not listed:
        raise ValueError(
            f"distribution must have a weight for each of the {actions} actions, or for each of "
            f"the {actions}^{horizon} sequences; got shape {policy.shape}. "
            "For the best weights of a state, pass its whole result"
        )
    return discrete.as_weights(policy.ravel(), "distribution", policy.size) / policy.sum()


def mutual_information(
    source: Any,
    states: Any = None,
    horizon: int = 3,
    *,
    distribution: Any = None,
    tol: ArrayLike | None = None,
    progress: bool | None = None,
) -> EmpowermentMap | Result:
    """What the outcome tells of actions that are drawn from a given distribution, in nats.

    Empowerment is its maximum over distributions. It cannot be traced.

    Args:
        source: A model, for which the result is a map, as from `empowerment_map`; or a channel
            of shape [action, outcome].
        states: One state or many, as for `empowerment_map`.
        distribution: A weight for each action, drawn anew at every step; or one for each sequence,
            with an axis for each step or flattened; or a whole result of `empowerment`, whose
            weights belong to its merged sequences. Uniform by default.
    """
    result: EmpowermentMap | Result
    if isinstance(source, Model) or callable(source) or states is not None:
        job = _Job(source, states, horizon, tol, None)
        policy = _policy(distribution, source.num_actions, horizon)
        result = job.run(
            lambda chunk: job.lookahead.information(chunk, policy), "mutual information", progress
        )
    else:
        rows = discrete.as_channel(source).astype(float)
        if checks.is_traced(rows):
            raise TypeError("mutual_information cannot be traced")
        stack = stacked.Stack(
            compressed(rows / rows.sum(1, keepdims=True)), np.array([0, len(rows)])
        )
        value = stack.information(_policy(distribution, len(rows), 1))[0]
        result = stacked.exact(value, checks.tolerance(tol, discrete.DEFAULT_TOL))
    warn_once(shortfalls(result))
    return result
