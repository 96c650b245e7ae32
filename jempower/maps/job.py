"""What a map is asked to compute: a model, its states and the settings, all checked."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jempower import __version__, checks
from jempower.base import Result
from jempower.channels.plans import Plan
from jempower.maps.grid import Grid, require_room
from jempower.maps.result import EmpowermentMap
from jempower.models import capture, sweeps
from jempower.models.tabular import TabularMDP
from jempower.quantities.empowerment import Model, lookahead_for, require_model


def _describe(model: Model, names: tuple[str, ...], swept: Mapping) -> dict[str, Any]:
    """What a file records of a model. Large arrays, such as a network's, are given by shape."""
    if isinstance(model, TabularMDP):
        sizes = {"num_states": model.num_states, "num_actions": model.num_actions}
        return {"model": model.name, **sizes, "sensor": model.sensor is not None}

    def brief(array: Any) -> Any:
        return np.asarray(array).tolist() if np.size(array) <= 256 else f"shape {np.shape(array)}"

    def by_name(entries: tuple | None) -> dict[str, Any]:
        return {name: entry for name, entry in zip(names, entries or (), strict=False) if entry}

    params = [] if model.learned else jax.tree.leaves_with_path(model.params)
    params = [(path, x) for path, x in params if sweeps.name_of(path) not in swept]
    noise = {} if model.process_std is None else {"process_std": brief(model.process_std)}
    described = noise | {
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
    return {key: x for key, x in described.items() if key not in sweeps.NOISES or key not in swept}


def _sweep_axes(sweep: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
    if not isinstance(sweep, Mapping | None):
        raise TypeError(f"sweep must be a dict, such as {{'mass': [1, 2]}}; got {sweep!r:.60}")
    if held := [name for name, spec in (sweep or {}).items() if not np.iterable(spec)]:
        raise ValueError(f"the sweep of {held[0]} must be (low, high, count) or a list of values")
    return Grid(**sweep).axes if sweep else {}


class Job:
    """A map's states are numbered in row-major order, and made only when they are asked for."""

    def __init__(
        self,
        model: Model,
        states: Any,
        horizon: int,
        tol: Any,
        plan: Plan | None,
        budget: Any = None,
        power: Any = None,
        sweep: Mapping[str, Any] | None = None,
    ) -> None:
        require_model(model)
        if checks.is_traced(model, states if isinstance(states, jax.Array) else None, tol, power):
            raise TypeError("a map cannot be traced; use jax.vmap over empowerment instead")
        self.model, self.grid, self.states = model, None, None
        self.names: tuple[str, ...] = ()
        self.sweep = _sweep_axes(sweep)
        solved = sweeps.prepare(model, self.sweep) if self.sweep else model
        if isinstance(model, TabularMDP):
            if isinstance(states, Grid):
                raise TypeError(
                    "a TabularMDP's states are integers; leave them out to map them all"
                )
            states = np.arange(model.num_states) if states is None else states
        elif states is None or isinstance(states, Grid):
            self.grid = states or Grid.of(model)
            self.names = self.grid.state_names(model)
            if clashes := [name for name in self.sweep if name in self.names]:
                raise ValueError(f"{clashes[0]} names both a sweep and a dimension of the state")
            self.grid = Grid(**self.sweep, **self.grid.dimensions)
            if not self.grid.axes:
                raise ValueError("a Grid needs at least one axis that is not held at a number")
            self.shape, each = self.grid.shape, (len(self.names),)
        else:
            self.names = model.names or ()
        if self.grid is None:
            self.states = model.as_states(states, "states").copy()
            batch_ndim = self.states.ndim - model.state_ndim
            self.shape, each = self.states.shape[:batch_ndim], self.states.shape[batch_ndim:]
            self._flat = self.states.reshape(-1, *each)
            self.shape = (*map(len, self.sweep.values()), *self.shape)
        self.total = math.prod(self.shape)
        require_room(self.total)
        self.lookahead = lookahead_for(solved, each, horizon, tol, plan, budget, power)
        swept = {name: values.tolist() for name, values in self.sweep.items()}
        options = {"budget": self.lookahead.budget, "power": power and float(power), "sweep": swept}
        self.plan, self.settings = plan, _describe(model, self.names, swept)
        self.settings |= {"horizon": self.lookahead.horizon, "tol": float(self.lookahead.tol)}
        self.settings |= {key: value for key, value in options.items() if value}

    @property
    def fields(self) -> dict[str, np.dtype]:
        """What is found for each state."""
        dtype = checks.working_dtype()
        doubt = {"uncertainty": dtype} if getattr(self.model, "learned", False) else {}
        return {"value": dtype, "error": dtype, "status": np.dtype(np.int8)} | doubt

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """These states, each followed by its values of the swept parameters."""
        if self.grid:
            return self.grid.states((*self.names, *self.sweep), numbers)
        if not self.sweep:
            return self._flat[numbers]
        points, states = np.divmod(numbers, len(self._flat))
        return np.hstack([self._flat[states], Grid(**self.sweep).states(tuple(self.sweep), points)])

    def identity(self) -> dict[str, Any]:
        """All that decides the values, as JSON holds it. It is the same in every process."""
        model = self.lookahead.model
        arrays, text = jax.tree.leaves(model), ""
        if not isinstance(model, TabularMDP):
            text = f"{model.code} {model.sensor_periods}"
            if capture.OPAQUE in model.code and self.total:
                # Python's own code is known only by what it does, at a few of the states.
                rows = self.rows(np.linspace(0, self.total - 1, 14).astype(int))
                states = rows[:, : rows.shape[1] - len(self.sweep)]
                arrays += [x for k, state in enumerate(states) for x in model.exercise(state, k)]
        axes = self.grid.dimensions if self.grid else {"states": self.states}
        identity = self.settings | {
            "dynamics": capture.digest(arrays, text),
            "states": capture.digest(axes.values(), str(list(axes))),
            "plan": self.plan and dataclasses.asdict(self.plan),
            "precision": checks.working_dtype().name,
        }
        return json.loads(json.dumps(identity))

    def result(self, found: Result, quantity: str) -> EmpowermentMap:
        """The map of results that are in the order of the states' numbers."""
        found = jax.tree.map(lambda x: x.reshape((*self.shape, *x.shape[1:])), found)
        sequences, layout = found.sequences, getattr(self.model, "layout", None)
        if sequences is None and found.distribution is not None:
            sequences = self.lookahead.sequences
        settings = self.settings | {"quantity": quantity, "jempower": __version__}
        return EmpowermentMap(
            **vars(found) | {"sequences": sequences},
            grid=self.grid,
            states=self.states,
            layout=layout and dataclasses.replace(layout, cells=layout.cells[self.states]),
            settings_json=json.dumps(settings),
        )
