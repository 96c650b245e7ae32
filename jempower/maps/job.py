"""What a map is asked to compute: a model, its states and the settings, all checked."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jempower import __version__, checks
from jempower.base import Model, Quantity
from jempower.maps.grid import Grid, require_room
from jempower.maps.result import EmpowermentMap
from jempower.numerics.programs import digest
from jempower.numerics.pytrees import PyTree
from jempower.quantities.empowerment import require_model
from jempower.results import Result
from jempower.runtime.executor import Executor
from jempower.runtime.pure import POLICY


def _sweep_axes(sweep: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
    if not isinstance(sweep, Mapping | None):
        raise TypeError(f"sweep must be a dict, such as {{'mass': [1, 2]}}; got {sweep!r:.60}")
    if held := [name for name, spec in (sweep or {}).items() if not np.iterable(spec)]:
        raise ValueError(f"the sweep of {held[0]} must be (low, high, count) or a list of values")
    return Grid(**sweep).axes if sweep else {}


def _batch_shape(model: Model, states: PyTree) -> tuple[int, ...]:
    if model.state_ndim is not None:
        return states.shape[: states.ndim - model.state_ndim]
    if len(shapes := {x.shape[:1] for x in jax.tree.leaves(states)}) != 1 or () in shapes:
        raise ValueError(
            "states must be stacked along one leading axis, but their arrays begin with the "
            f"shapes {sorted(shapes)}"
        )
    return shapes.pop()


class Job:
    """A map's states are numbered in row-major order, and made only when they are asked for."""

    def __init__(
        self,
        model: Model,
        states: Any,
        quantity: Quantity,
        tol: Any = None,
        key: Any = 0,
        sweep: Mapping[str, Any] | None = None,
    ) -> None:
        self.policies: np.ndarray | None = None  # [state, weight], if each has its own
        require_model(model)
        self.model, self.quantity, self.grid, self.states = model, quantity, None, None
        self.names: tuple[str, ...] = model.names or ()
        self.sweep = _sweep_axes(sweep)
        if self.sweep and not hasattr(model, "for_sweep"):
            raise ValueError("a sweep is for simulators; for other models, make one map for each")
        solved = model.for_sweep(self.sweep) if self.sweep else model
        states = model.default_states if states is None else states
        if states is None or isinstance(states, Grid):
            if model.state_ndim == 0:
                raise TypeError(
                    "a TabularMDP's states are integers; leave them out to map them all"
                )
            self.grid = states or Grid.of(model)
            self.names = self.grid.state_names(model)
            if clashes := [name for name in self.sweep if name in self.names]:
                raise ValueError(f"{clashes[0]} names both a sweep and a dimension of the state")
            self.grid = Grid(**self.sweep, **self.grid.dimensions)
            if not self.grid.axes:
                raise ValueError("a Grid needs at least one axis that is not held at a number")
            self.shape = self.grid.shape
        else:
            self.states = jax.tree.map(lambda x: x.copy(), model.as_states(states, "states"))
            batch = _batch_shape(model, self.states)
            self._flat = jax.tree.map(
                lambda x: x.reshape(math.prod(batch), *x.shape[len(batch) :]), self.states
            )
            self.shape, self._count = (*map(len, self.sweep.values()), *batch), math.prod(batch)
        self.total = math.prod(self.shape)
        require_room(self.total)
        if checks.is_traced(model, self.states, quantity, tol):
            raise TypeError("a map cannot be traced; use jax.vmap over empowerment instead")
        if self.total:
            like = jax.tree.map(lambda x: x[0], self.states_at(np.arange(1))[0])
        else:
            like = jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), self._flat)
        self.executor = Executor(quantity, solved, like, tol, key)
        self.executor.size_for(self.total)
        self.settings = self._settings()

    def _settings(self) -> dict[str, Any]:
        model, executor = self.model, self.executor
        settings = {
            k: x for k, x in model.describe().items() if k not in self.sweep or k == "params"
        }
        if "params" in settings:
            swept = {*self.sweep, *(name.removeprefix("params").lstrip("_") for name in self.sweep)}
            params = settings["params"].items()
            settings["params"] = {k: x for k, x in params if k.replace(".", "_") not in swept}
        if model.state_ndim != 0:
            for key in "periods", "units":
                pairs = zip(self.names, getattr(model, key) or (), strict=False)
                settings[key] = {name: entry for name, entry in pairs if entry}
        settings |= executor.method.describe() | {"tol": float(executor.tol)}
        if self.sweep:
            settings["sweep"] = {name: values.tolist() for name, values in self.sweep.items()}
        return settings | {"quantity": self.quantity.label}

    @property
    def fields(self) -> dict[str, np.dtype]:
        """What is found for each state."""
        dtype = checks.working_dtype()
        learned = {"uncertainty": dtype} if self.model.learned else {}
        return {"value": dtype, "error": dtype, "status": np.dtype(np.int8)} | learned

    def states_at(self, numbers: np.ndarray) -> tuple[PyTree, dict[str, np.ndarray]]:
        """These states, and their values of the swept parameters."""
        points = numbers
        if self.grid:
            states, axes = self.grid.states(self.names, numbers), self.grid
        else:
            points, rows = np.divmod(numbers, self._count)
            states, axes = jax.tree.map(lambda x: x[rows], self._flat), Grid(**self.sweep)
        own = {} if self.policies is None else {POLICY: self.policies[numbers]}
        return states, own | {name: axes.states((name,), points)[:, 0] for name in self.sweep}

    def solve(self, numbers: np.ndarray, weights: bool = False) -> Result:
        return self.executor.batch(*self.states_at(numbers), numbers, weights)

    def identity(self) -> dict[str, Any]:
        """All that decides the values, as JSON holds it. It is the same in every process."""
        model, facts = self.executor.model, self.executor.facts
        arrays = jax.tree.leaves((model, self.quantity))
        if facts.calls_back and self.total:
            # Python's own code is known only by what it does, at a few of the states.
            states = self.states_at(np.linspace(0, self.total - 1, 14).astype(int))[0]
            for k in range(14):
                state = jax.tree.map(lambda x, k=k: x[k], states)
                after = model.sample(state, model.actions[k % model.num_actions], jax.random.key(k))
                arrays += jax.tree.leaves((after, model.observe(after), model.has_failed(after)))
        axes = self.grid.dimensions if self.grid else {"states": self.states}
        plan = getattr(self.quantity, "plan", None)
        identity = self.settings | {
            "angles": [model.periods, model.observed_periods],
            "dynamics": digest(arrays, f"{type(model).__name__} {facts.digest}"),
            "states": digest(jax.tree.leaves([*axes.values()]), str(list(axes))),
            "plan": plan and {k: x for k, x in vars(plan).items() if x or k != "common"},
            "key": np.asarray(self.executor.key).tolist(),
            "precision": checks.working_dtype().name,
        }
        return json.loads(json.dumps(identity))

    def result(self, found: Result) -> EmpowermentMap:
        """The map of results that are in the order of the states' numbers."""
        found = jax.tree.map(lambda x: x.reshape((*self.shape, *x.shape[1:])), found)
        sequences, layout, states = found.sequences, self.model.layout, self.states
        if sequences is None and found.distribution is not None:
            sequences = self.executor.method.sequences
        if not isinstance(
            states, np.ndarray | np.generic | None
        ):  # A pytree is given by its place.
            states = np.arange(self._count)
        return EmpowermentMap(
            **{key: getattr(found, key) for key in (*self.fields, "distribution")},
            sequences=sequences,
            grid=self.grid,
            states=states,
            layout=layout and dataclasses.replace(layout, cells=layout.cells[self.states]),
            settings_json=json.dumps(self.settings | {"jempower": __version__}),
        )
