"""Continuous systems given by a JAX step function."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jempower import checks
from jempower.base import AnyArray
from jempower.channels.mixture import images_needed
from jempower.models import propagation
from jempower.models.capture import Function, Memo, fingerprint
from jempower.models.propagation import Moments, Prediction
from jempower.numerics.angles import turns, wrap

Periods = tuple[float | None, ...]
Region = tuple[tuple[float, float] | float | None, ...]
_DERIVED = "dynamics", "images", "code", "_codes"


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


def _process_std(values: Any) -> AnyArray:
    """None if there is no noise."""
    std = checks.as_floats(0 if values is None else values, "process_std").copy()
    if checks.is_traced(std):
        return std
    if not np.all((std >= 0) & np.isfinite(std)):
        raise ValueError(f"process_std must be finite and not negative, got {std.tolist()}")
    return std if std.any() else None


def _state_sizes(model: "Simulator") -> dict[str, int]:
    fields, keys = vars(model), ["periods", "names", "units", "region"]
    keys += ["sensor_std"] * (fields["sensor"] is None) + ["process_std"]
    return {k: len(x) for k in keys if (x := fields[k]) is not None and getattr(x, "ndim", True)}


def _is_ready(model: "Simulator") -> bool:
    return bool(model.code) and model.sensor_std.dtype == checks.working_dtype()


class Simulator(eqx.Module):
    """A system with continuous states, seen through Gaussian noise. An immutable pytree.

    Args:
        step: `step(state, action) -> next_state`, for one state vector and one action.
        actions: One entry, scalar or vector, for each action.
        sensor_std: The noise on the final observation, in its units: the resolution at which
            outcomes are told apart. A scalar, or one value for each observed dimension.
        process_std: Gaussian noise that is added to the state after every step: a scalar, or one
            value for each dimension. It grows through later steps by Gaussian propagation.
        periods: For each dimension of the state, its period, or None. Outcomes a whole period
            apart are one outcome.
        params: A pytree of numbers, passed as `step(state, action, params)`. They can be
            changed and differentiated without compiling again.
        terminal: `terminal(state) -> bool`. Sequences that pass through such a state fail, and
            all that fail are one outcome.
        hold: The steps for which each look-ahead action is repeated.
        sensor: `sensor(state) -> observation`, if not the whole state counts.
        sensor_periods: Like `periods`, for the observation.
        names: For each dimension, its name in grids, files and plots.
        units: For each dimension, its unit in files and plots.
        region: For each dimension, the `(low, high)` that a map covers by default, or the
            value at which it is held.
        name: The title of its maps.
    """

    state_ndim: ClassVar[int] = 1
    learned: ClassVar[bool] = False

    dynamics: Function
    actions: AnyArray
    sensor_std: AnyArray
    process_std: AnyArray
    params: Any
    terminal: Function | None
    sensor: Function | None
    periods: Periods | None = eqx.field(static=True)
    sensor_periods: Periods | None = eqx.field(static=True)
    hold: int = eqx.field(static=True)
    names: tuple[str, ...] | None = eqx.field(static=True)
    units: tuple[str, ...] | None = eqx.field(static=True)
    region: Region | None = eqx.field(static=True)
    name: str = eqx.field(static=True)
    images: int = eqx.field(static=True, repr=False)
    code: str = eqx.field(static=True, repr=False)
    _codes: Memo = eqx.field(static=True, repr=False)

    def __init__(
        self,
        step: Callable,
        actions: Any,
        *,
        sensor_std: Any,
        process_std: Any = None,
        periods: Sequence[float | None] | None = None,
        params: Any = None,
        terminal: Callable | None = None,
        hold: int = 1,
        sensor: Callable | None = None,
        sensor_periods: Sequence[float | None] | None = None,
        names: Sequence[str] | None = None,
        units: Sequence[str] | None = None,
        region: Sequence[Any] | None = None,
        name: str = "",
    ) -> None:
        self.dynamics = Function.of(step, "step")
        self.actions = checks.as_array(actions, "actions").copy()
        if not self.actions.ndim or not self.actions.size:
            raise ValueError(f"actions must have one entry for each action, got {actions!r}")
        checks.require_finite(self.actions, "actions")
        self.sensor_std = checks.positive(sensor_std, "sensor_std").copy()
        self.process_std = _process_std(process_std)
        for key in "sensor_std", "process_std":
            if len(shape := np.shape(getattr(self, key))) > 1:
                raise ValueError(f"{key} must be a scalar or a vector, got shape {shape}")
        self.params = jax.tree.map(lambda x: checks.as_array(x, "params").copy(), params)
        for path, leaf in jax.tree.leaves_with_path(self.params):
            if not checks.is_traced(leaf) and np.isnan(leaf).any():
                raise ValueError(f"params{jax.tree_util.keystr(path)} is NaN")
        self.terminal = None if terminal is None else Function.of(terminal, "terminal")
        self.sensor = None if sensor is None else Function.of(sensor, "sensor")
        self.periods = as_periods(periods, "periods")
        self.sensor_periods = as_periods(sensor_periods, "sensor_periods")
        if sensor is None and sensor_periods is not None:
            raise ValueError("sensor_periods needs a sensor; the state's angles go in periods")
        self.hold = checks.whole_number(hold, "hold")
        self.names, self.units = _per_dimension(names, "names"), _per_dimension(units, "units")
        self.region = _region(region)
        self.name, self.code, self._codes = name, "", Memo()

        sizes = _state_sizes(self)
        if len(set(sizes.values())) > 1:
            lengths = ", ".join(f"{key} has {size}" for key, size in sizes.items())
            raise ValueError(f"expected one entry for each dimension of the state, but {lengths}")
        turns, self.images = self.observed_periods, 0
        if any(turns) and checks.is_traced(self.sensor_std):
            self.images = 1  # Enough for noise of up to a quarter turn. Past it, the error grows.
        elif any(turns) and self.sensor_std.size in (1, len(turns)):
            self.images = images_needed(np.broadcast_to(self.sensor_std, len(turns)), turns)

    def __hash__(self) -> int:
        return id(self)  # jax.jit hashes a bound method, and so this object. Arrays have no hash.

    def __repr__(self) -> str:
        state = ", ".join(self.names or ()) or (f"{self.dims}-D" if self.dims else "any state")
        noises = {
            key: x for key in ("sensor_std", "process_std") if (x := vars(self)[key]) is not None
        }
        parts = [f"{self.name!r} on {state}" if self.name else state, f"{self.num_actions} actions"]
        parts += [f"{key}={checks.brief(x)}" for key, x in noises.items()]
        return f"Simulator({', '.join(parts + [f'hold={self.hold}'] * (self.hold > 1))})"

    @property
    def dims(self) -> int | None:
        """The length of a state, if any option shows it."""
        return next(iter(_state_sizes(self).values()), None)

    @property
    def num_actions(self) -> int:
        return len(self.actions)

    @property
    def noisy(self) -> bool:
        """Whether a step's outcome is uncertain."""
        return self.learned or self.process_std is not None

    @property
    def observed_periods(self) -> Periods:
        return (self.periods if self.sensor is None else self.sensor_periods) or ()

    def observed_dims(self, dims: int) -> int:
        """The length of an observation, given that of a state."""
        if self.sensor is None:
            return dims
        return jax.eval_shape(lambda: self.observe(jnp.zeros(dims))).size

    def labels(self, dims: int) -> tuple[str, ...]:
        """Each dimension's name with its unit."""
        names, units = self.names or [f"x{k}" for k in range(dims)], self.units or [""] * dims
        return tuple(f"{n} ({unit})" if unit else n for n, unit in zip(names, units, strict=True))

    def options(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {"step": self.dynamics} | {k: v for k, v in vars(self).items() if k not in _DERIVED}

    def replace(self, **changes: Any) -> Self:
        """A copy with some of the constructor's arguments changed."""
        return type(self)(**self.options() | changes)

    def completed(self, params: Any) -> Any:
        """Changed parameters, with any that follow from them brought up to date."""
        return params

    def exercise(self, state: Any, turn: int = 0) -> tuple[Array, ...]:
        """What each of the user's functions gives for a state. Each turn takes the next action."""
        state, action = (
            jnp.asarray(state, float),
            jnp.asarray(self.actions)[turn % self.num_actions],
        )
        return self.step(state, action), self.has_failed(state), self.observe(state)

    def for_kernels(self, dims: int, *purpose: Hashable) -> Self:
        """A copy to compile for, in the working precision.

        JAX knows a function by its identity alone, so a new model whose step function reads a
        changed global or attribute would get an old kernel. The copy is marked with what the
        functions compute now. Given a `purpose`, it is what they computed when this model first
        served it, which is when those kernels were traced.
        """
        if _is_ready(self):
            return self
        model, dtype = checks.in_working_precision(self), checks.working_dtype()
        if (use := (dims, dtype, purpose)) not in self._codes or not purpose:
            self._codes[use] = model._fingerprint(np.zeros(dims, dtype))
        for key, value in ("code", self._codes[use]), ("region", None), ("name", ""):
            object.__setattr__(model, key, value)
        return model

    def _fingerprint(self, state: np.ndarray) -> str:
        return fingerprint(Simulator.exercise, self, state)

    def step(self, state: Any, action: Any) -> Float[Array, " dim"]:
        """The next state, without noise. `action` is an entry of `actions`, not its index."""
        state = jnp.asarray(state, float)
        extra = () if self.params is None else (checks.in_working_precision(self.params),)
        after = self.dynamics(state, jnp.asarray(action), *extra)
        if after.shape != state.shape:
            raise ValueError(
                f"step must return a state of shape {state.shape}, got shape {after.shape}"
            )
        return after.astype(state.dtype)

    def sample(self, state: Any, action: Any, key: Array) -> Float[Array, " dim"]:
        """Like `step`, with process noise drawn from a `jax.random` key."""
        after = self.step(state, action)
        if self.process_std is None:
            return after
        return after + jnp.array(self.process_std) * jax.random.normal(key, after.shape)

    def latent_std(self, state: Any, action: Any) -> Float[Array, " dim"]:
        """How unsure the model is of one step from a known state: 0, unless it is learned."""
        return jnp.zeros(jnp.shape(state))

    def _moments(self, mean: Array, covariance: Array, action: Array) -> Moments:
        """Of the next state, before process noise, at the best accuracy."""
        return propagation.through(
            lambda state: self.step(state, action),
            mean,
            covariance,
            periods=self.periods,
            follows_input=True,
        )

    def _branch(self, mean: Array, covariance: Array, actions: Array) -> tuple[Array, Array, Array]:
        moments = jax.vmap(self._moments, (None, None, 0))(mean, covariance, actions)
        return moments.mean, moments.covariance, jnp.zeros_like(moments.mean)

    def _with_noise(self, covariance: Array) -> Array:
        if self.process_std is None:
            return covariance
        return covariance + jnp.eye(covariance.shape[-1]) * jnp.array(self.process_std) ** 2

    def branch(self, mean: Array, covariance: Array, actions: Array) -> tuple[Array, Array, Array]:
        """For each of several actions, the Gaussian that a Gaussian state becomes in one step.

        Returns the means, the covariances, and the variances that the model's ignorance added.
        """
        means, covariances, doubts = self._branch(mean, covariance, actions)
        return means, self._with_noise(covariances), doubts

    def predict(self, state: Any, actions: Any, *, covariance: Any = None) -> Prediction:
        """The Gaussian over the state after each of these actions. Works under jit, vmap and grad.

        Args:
            state: Where to start.
            actions: One for each step: values like the entries of `.actions`, not indices.
            covariance: Of the start, as [dim, dim]. By default it is known exactly.
        """
        state = self.as_states(state, "state")
        actions, dims = checks.as_array(actions, "actions"), state.shape[-1]
        spread = np.zeros((dims, dims)) if covariance is None else covariance
        spread = checks.as_covariance(spread, "covariance", dims)
        checks.require_finite(actions, "actions")
        if state.ndim != 1 or not actions.ndim or actions.shape[1:] != self.actions.shape[1:]:
            raise ValueError(
                f"expected one state, and actions of shape {('step', *self.actions.shape[1:])}; "
                f"got shapes {state.shape} and {actions.shape}"
            )
        arrays = _predict(
            self.for_kernels(dims, "predict", len(actions)), state.astype(float), spread, actions
        )
        return Prediction(**arrays._asdict(), labels=self.labels(dims), periods=self.periods)

    def has_failed(self, state: Float[Array, " dim"]) -> Bool[Array, ""]:
        """Whether the state is terminal."""
        if self.terminal is None:
            return jnp.array(False)
        failed = self.terminal(state)
        if failed.shape != () or failed.dtype != bool:
            raise ValueError(
                f"terminal must return one bool, got {failed.dtype} of shape {failed.shape}"
            )
        return failed

    def observe(self, state: Float[Array, " dim"]) -> Float[Array, " observed"]:
        """The observation, before noise."""
        if self.sensor is None:
            return state
        seen = jnp.atleast_1d(self.sensor(state)).astype(state.dtype)
        if seen.ndim != 1 or not seen.size:
            raise ValueError(f"sensor must return a scalar or a vector, got shape {seen.shape}")
        for name, entries in (
            ("sensor_std", self.sensor_std),
            ("sensor_periods", self.sensor_periods),
        ):
            if np.ndim(entries) and len(entries) != len(seen):  # type: ignore[arg-type]
                raise ValueError(
                    f"{name} must have one entry for each of the sensor's {len(seen)} outputs, "
                    f"got {len(entries)}"  # type: ignore[arg-type]
                )
        return seen

    def as_states(self, states: Any, name: str) -> AnyArray:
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
        return states


@jax.jit
def _predict(model: Simulator, mean: Array, covariance: Array, actions: Array) -> Moments:
    def advance(before: tuple[Array, Array], action: Array) -> tuple[tuple, Moments]:
        after = model._moments(*before, action)
        unbroken = before[0] + wrap(after.mean - before[0], turns(model.periods))
        after = after._replace(mean=unbroken, covariance=model._with_noise(after.covariance))
        return after[:2], after

    later = jax.lax.scan(advance, (mean, covariance), actions)[1]
    return later._replace(
        mean=jnp.concatenate([mean[None], later.mean]),
        covariance=jnp.concatenate([covariance[None], later.covariance]),
    )
