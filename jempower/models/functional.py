"""What the models that are given by a user's functions have in common."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jempower import checks
from jempower.base import Model, brief
from jempower.models.box import Box
from jempower.models.capture import Function
from jempower.numerics.pytrees import AnyArray, PyTree, replaced

Periods = tuple[float | None, ...]
Region = tuple[tuple[float, float] | float | None, ...]


def _per_dimension(values: Any, name: str) -> tuple | None:
    if values is not None and (isinstance(values, str) or not np.iterable(values)):
        raise TypeError(f"{name} must have one entry for each dimension, got {values!r}")
    return None if values is None else tuple(values)


def as_periods(periods: Any, name: str) -> Periods | None:
    entries = _per_dimension(periods, name)
    if entries is None:
        return None
    return tuple(None if p is None else float(checks.positive(p, name)) for p in entries)


def _region(region: Any) -> Region | None:
    def entry(value: Any) -> tuple[float, float] | float:
        span = checks.as_floats(value, "region")
        checks.require_finite(span, "region")
        if span.ndim and not (span.shape == (2,) and span[0] < span[1]):
            raise ValueError(f"each entry of region must be (low, high) or a number, got {value}")
        return (float(span[0]), float(span[1])) if span.ndim else float(span)

    entries = _per_dimension(region, "region")
    return None if entries is None else tuple(None if e is None else entry(e) for e in entries)


class Functional(Model):
    """A step function, its actions, and the options of `Simulator` and `Environment`."""

    dynamics: Function
    actions: AnyArray  # of a box, its two ends
    sensor_std: AnyArray
    params: Any
    terminal: Function | None
    sensor: Function | None
    periods: Periods | None = eqx.field(static=True)
    sensor_periods: Periods | None = eqx.field(static=True)
    boxed: bool = eqx.field(static=True)
    hold: int = eqx.field(static=True)
    names: tuple[str, ...] | None = eqx.field(static=True)
    units: tuple[str, ...] | None = eqx.field(static=True)
    region: Region | None = eqx.field(static=True)
    name: str = eqx.field(static=True)

    def __init__(self, on_vectors: bool, **given: Any) -> None:
        """The options, checked and copied. Functions `on_vectors` serve both precisions."""
        for field, key in ("dynamics", "step"), ("terminal", "terminal"), ("sensor", "sensor"):
            absent = given[key] is None and key != "step"
            setattr(self, field, None if absent else Function.of(given[key], key, on_vectors))
        actions = given["actions"]
        self.boxed = isinstance(actions, Box)
        if self.boxed and not on_vectors:
            raise TypeError("an Environment takes a list of actions; a Box needs a Simulator")
        actions = [actions.low, actions.high] if self.boxed else actions
        self.actions = checks.as_array(actions, "actions").copy()
        if not self.actions.ndim or not self.actions.size:
            raise ValueError(
                f"actions must have one entry for each action, got {given['actions']!r}"
            )
        checks.require_finite(self.actions, "actions")
        std = given["sensor_std"]
        self.sensor_std = (
            None if std is None and not on_vectors else checks.positive(std, "sensor_std").copy()
        )
        if np.ndim(self.sensor_std) > 1:
            raise ValueError(f"sensor_std must be a scalar or a vector, got shape {np.shape(std)}")
        self.params = jax.tree.map(lambda x: checks.as_array(x, "params").copy(), given["params"])
        for path, leaf in jax.tree.leaves_with_path(self.params):
            if not checks.is_traced(leaf) and np.isnan(leaf).any():
                raise ValueError(f"params{jax.tree_util.keystr(path)} is NaN")
        self.periods = as_periods(given["periods"], "periods")
        self.sensor_periods = as_periods(given["sensor_periods"], "sensor_periods")
        if self.sensor is None and self.sensor_periods is not None:
            raise ValueError("sensor_periods needs a sensor; the state's angles go in periods")
        self.hold = checks.whole_number(given["hold"], "hold")
        self.names, self.units = (_per_dimension(given[key], key) for key in ("names", "units"))
        if self.names and len(set(self.names)) < len(self.names):
            raise ValueError(f"names must all differ, got {self.names}")
        self.region, self.name = _region(given["region"]), given["name"]

    def _sizes(self) -> dict[str, int]:
        """The length of a state, by each option that shows it."""
        fields, keys = vars(self), ["periods", "names", "units", "region", "process_std"]
        keys += ["sensor_std"] * (fields["sensor"] is None and "process_std" in fields)
        sized: Any = ((k, fields.get(k)) for k in keys)
        return {k: len(x) for k, x in sized if isinstance(x, tuple) or getattr(x, "ndim", 0)}  # type: ignore[arg-type]

    def __check_init__(self) -> None:
        if len(set((sizes := self._sizes()).values())) > 1:
            lengths = ", ".join(f"{key} has {size}" for key, size in sizes.items())
            raise ValueError(f"expected one entry for each dimension of the state, but {lengths}")

    @property
    def dims(self) -> int | None:
        """The length of a state, if any option shows it."""
        return next(iter(self._sizes().values()), None)

    @property
    def can_fail(self) -> bool:
        return self.terminal is not None

    @property
    def observed_periods(self) -> Periods:
        return (self.periods if self.sensor is None else self.sensor_periods) or ()

    def options(self) -> dict[str, Any]:
        """The constructor's arguments."""
        fields = {k: v for k, v in vars(self).items() if k not in ("dynamics", "boxed")}
        return fields | {"step": self.dynamics, "actions": self.box or self.actions}

    @property
    def box(self) -> Box | None:
        """Its actions, if they are continuous."""
        return Box(*self.actions) if self.boxed else None

    def replace(self, **changes: Any) -> Self:
        """A copy with some of the constructor's arguments changed."""
        return type(self)(**self.options() | changes)

    @checks.standard_promotion()
    def has_failed(self, state: PyTree) -> Bool[Array, ""]:
        """Whether the state is terminal."""
        if self.terminal is None:
            return jnp.array(False)
        failed = jnp.asarray(self.terminal(state))
        if failed.shape != () or failed.dtype != bool:
            raise ValueError(
                f"terminal must return one bool, got {failed.dtype} of shape {failed.shape}"
            )
        return failed

    def describe(self) -> dict[str, Any]:
        params = [] if self.learned else jax.tree.leaves_with_path(self.params)
        named = {jax.tree_util.keystr(k, simple=True, separator="."): brief(x) for k, x in params}
        noise = {} if self.process_std is None else {"process_std": self.process_std}
        noise = {k: "a function" if callable(x) else brief(x) for k, x in noise.items()}
        return (
            noise
            | ({"box": True} if self.boxed else {})
            | {
                "model": self.name,
                "actions": brief(self.actions),
                "hold": self.hold,
                "sensor_std": None if self.sensor_std is None else brief(self.sensor_std),
                "params": named,
            }
        )

    def _as_vector(self, seen: Array) -> Float[Array, " observed"]:
        """A sensor's reading, checked against the options that have an entry for each output."""
        if seen.ndim > 1 or not seen.size:
            raise ValueError(f"sensor must return a scalar or a vector, got shape {seen.shape}")
        for name in "sensor_std", "sensor_periods":
            if np.ndim(entries := getattr(self, name)) and len(entries) != seen.size:
                raise ValueError(
                    f"{name} must have one entry for each of the sensor's {seen.size} outputs, "
                    f"got {len(entries)}"
                )
        return jnp.atleast_1d(seen).astype(float)

    def _vectors(self, states: Any, name: str) -> AnyArray:
        """States along the last axis, checked."""
        states = checks.as_array(states, name)
        if not states.ndim or not states.shape[-1]:
            raise ValueError(
                f"a state must be a vector, such as [0.5], but {name} has shape {states.shape}"
            )
        if self.dims not in (None, states.shape[-1]):
            raise ValueError(
                f"{name} must have a last axis of length {self.dims}, got shape {states.shape}"
            )
        checks.require_finite(states, name)
        return states.astype(float, copy=False)

    def _bound(self, changes: dict[str, Any]) -> Self:
        """A copy for kernels, without the labels, which would only make JAX compile again."""
        return replaced(self, **{"region": None, "name": "", "units": None} | changes)
