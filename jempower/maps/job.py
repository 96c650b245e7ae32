"""Running a function over many states in chunks, and gathering a map."""

import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jempower import __version__, checks
from jempower.channels.plans import Plan
from jempower.lookahead import tabular
from jempower.lookahead.empowerment import Model, lookahead_for, refuse_if_too_large, require_model
from jempower.maps.grid import Grid, require_room
from jempower.maps.result import EmpowermentMap
from jempower.maps.workers import even_chunk, run_chunks
from jempower.models.tabular import TabularMDP
from jempower.results import Result

MAX_KEPT_BYTES = 2**31


def _describe(model: Model, names: tuple[str, ...]) -> dict[str, Any]:
    """What a file records of a model. Large arrays, such as a network's, are given by shape."""
    if isinstance(model, TabularMDP):
        sizes = {"num_states": model.num_states, "num_actions": model.num_actions}
        return {"model": model.name, **sizes, "sensor": model.sensor is not None}

    def brief(array: Any) -> Any:
        return np.asarray(array).tolist() if np.size(array) <= 256 else f"shape {np.shape(array)}"

    def by_name(entries: tuple | None) -> dict[str, Any]:
        return {name: entry for name, entry in zip(names, entries or (), strict=False) if entry}

    params = [] if model.learned else jax.tree.leaves_with_path(model.params)
    noise = {} if model.process_std is None else {"process_std": brief(model.process_std)}
    return noise | {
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


class Job:
    """A model and its states, checked, and the means to run a function over them in chunks."""

    def __init__(
        self,
        model: Model,
        states: Any,
        horizon: int,
        tol: Any,
        plan: Plan | None,
        budget: Any = None,
        power: Any = None,
    ) -> None:
        require_model(model)
        if checks.is_traced(model, states if isinstance(states, jax.Array) else None, tol, power):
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
        self.lookahead = lookahead_for(model, each, horizon, tol, plan, budget, power)
        options = {"budget": self.lookahead.budget, "power": power and float(power)}
        self.options = {key: value for key, value in options.items() if value}

    def run(
        self, solve: Callable[[np.ndarray], Result], quantity: str, progress: bool | None
    ) -> EmpowermentMap:
        """`solve` on every chunk of states, gathered into a map."""
        lookahead, dtype = self.lookahead, checks.working_dtype()
        value, error, status = (np.empty(self.total, t) for t in (dtype, dtype, np.int8))
        uncertainty = np.empty(self.total, dtype) if getattr(self.model, "learned", False) else None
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
            if uncertainty is not None:
                uncertainty[start:stop] = part.uncertainty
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
        settings |= self.options
        return EmpowermentMap(
            value=shaped(value),
            error=shaped(error),
            status=shaped(status),
            uncertainty=None if uncertainty is None else shaped(uncertainty),
            grid=self.grid,
            states=self.states,
            layout=layout,
            distribution=weights,
            sequences=sequences,
            settings_json=json.dumps(settings | {"jempower": __version__}),
        )
