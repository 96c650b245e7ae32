"""Continuous systems given by a JAX step function."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jempower import checks
from jempower.base import AnyArray, Model, brief
from jempower.models import propagation, sensors, sweeps
from jempower.models.capture import RANDOM_STEPS, REPEATS, Function
from jempower.models.propagation import Moments, Prediction
from jempower.numerics.angles import turns, wrap
from jempower.numerics.programs import Facts, digest
from jempower.runtime import kernels

Periods = tuple[float | None, ...]
Region = tuple[tuple[float, float] | float | None, ...]
# A model that does not show the length of its state is tried with these, to take its snapshot.
USUAL_DIMS = range(1, 17)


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


def _refuse_a_key(step: Any) -> None:
    try:
        parts = inspect.signature(step).parameters.values()
    except (TypeError, ValueError):
        return
    needed = [x.name for x in parts if x.default is x.empty and "POSITIONAL_O" in x.kind.name]
    if len(needed) > 2 and {"key", "rng", "rng_key", "prng_key", "seed"} & {
        x.lower() for x in needed
    }:
        raise TypeError(
            f"a Simulator's step takes a state and an action, but this one takes ({', '.join(needed)}); "
            f"for a random step, {RANDOM_STEPS}"
        )


class Simulator(Model):
    """A system with continuous states, seen through Gaussian noise. An immutable pytree.

    It is a snapshot: its functions keep the values that they read when it was made.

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
        sensor_periods: Like `periods`, for the observation. By default they are worked out.
        names: For each dimension, its name in grids, files and plots.
        units: For each dimension, its unit in files and plots.
        region: For each dimension, the `(low, high)` that a map covers by default, or the
            value at which it is held.
        name: The title of its maps.
    """

    state_ndim: ClassVar[int] = 1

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
        _refuse_a_key(step)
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
        self.name = name
        if self.names and len(set(self.names)) < len(self.names):
            raise ValueError(f"names must all differ, got {self.names}")

        sizes = _state_sizes(self)
        if len(set(sizes.values())) > 1:
            lengths = ", ".join(f"{key} has {size}" for key, size in sizes.items())
            raise ValueError(f"expected one entry for each dimension of the state, but {lengths}")
        vectors = (self._arguments(np.zeros(n)) for n in ([self.dims] if sizes else USUAL_DIMS))
        fitted = self.dynamics.snapshot(vectors, lambda given, found: found.shape == given[0].shape)
        for function in filter(None, (self.terminal, self.sensor)):
            states = [np.zeros(self.dims)] if self.dims else [x[0] for x in [fitted] if x]
            function.snapshot([(x,) for x in states], lambda *_: True)

    def _arguments(self, state: Any, action: Any = None) -> tuple:
        """Those of the user's step, with any action if none is given."""
        if action is None:
            action = np.zeros(self.actions.shape[1:], self.actions.dtype)
        return state, action, *(() if self.params is None else [self.params])

    def __repr__(self) -> str:
        state = ", ".join(self.names or ()) or (f"{self.dims}-D" if self.dims else "any state")
        noises = {
            key: x for key in ("sensor_std", "process_std") if (x := vars(self)[key]) is not None
        }
        parts = [f"{self.name!r} on {state}" if self.name else state, f"{self.num_actions} actions"]
        parts += [f"{key}={checks.one_line(x)}" for key, x in noises.items()]
        return f"Simulator({', '.join(parts + [f'hold={self.hold}'] * (self.hold > 1))})"

    @property
    def dims(self) -> int | None:
        """The length of a state, if any option shows it."""
        return next(iter(_state_sizes(self).values()), None)

    @property
    def noisy(self) -> bool:
        """Whether a step's outcome is uncertain."""
        return self.learned or self.process_std is not None

    @property
    def observed_periods(self) -> Periods:
        return (self.periods if self.sensor is None else self.sensor_periods) or ()

    @property
    def can_fail(self) -> bool:
        return self.terminal is not None

    def observed_size(self, state: Any) -> int:
        if self.sensor is None:
            return len(state)
        return self.sensor.program(np.zeros(len(state))).shapes.size

    def describe(self) -> dict[str, Any]:
        params = [] if self.learned else jax.tree.leaves_with_path(self.params)
        named = {jax.tree_util.keystr(k, simple=True, separator="."): brief(x) for k, x in params}
        noise = {} if self.process_std is None else {"process_std": brief(self.process_std)}
        return noise | {
            "model": self.name,
            "actions": brief(self.actions),
            "hold": self.hold,
            "sensor_std": brief(self.sensor_std),
            "params": named,
        }

    for_sweep, swept = sweeps.for_sweep, sweeps.swept

    def options(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {"step": self.dynamics} | {k: v for k, v in vars(self).items() if k != "dynamics"}

    def replace(self, **changes: Any) -> Self:
        """A copy with some of the constructor's arguments changed."""
        return type(self)(**self.options() | changes)

    def completed(self, params: Any) -> Any:
        """Changed parameters, with any that follow from them brought up to date."""
        return params

    def ready(self, state: Any) -> tuple[Self, Facts]:
        model, zeros = copy.copy(self), np.zeros(len(state))
        changes: dict[str, Any] = {"region": None, "name": "", "names": None, "units": None}
        changes["dynamics"], facts = self.dynamics.bound(*self._arguments(zeros))
        if self.terminal is not None:  # Its threshold is watched in another way.
            changes["terminal"], own = self.terminal.bound(zeros)
            facts = facts.join(own._replace(jumps=False))
        if self.sensor is not None:
            changes["sensor"], own = self.sensor.bound(zeros)
            facts = facts.join(own)
            if self.sensor_periods is None and any(self.periods or ()):
                changes["sensor_periods"] = self._sensor_periods(changes["sensor"], own)
        if facts.draws:
            raise ValueError(
                "the model draws random numbers from a key of its own, so that every draw would be "
                f"the same. Draw fixed constants outside its functions; otherwise {RANDOM_STEPS}"
            )
        if facts.calls_back and not checks.is_traced(self):
            self._require_repeatable(state)
        for name, value in changes.items():
            object.__setattr__(model, name, value)
        return model, facts

    def _sensor_periods(self, sensor: Function, facts: Facts) -> Periods:
        assert self.periods is not None
        findings = {} if sensor.source is None else sensor.source.findings
        if (key := (self.periods, digest(jax.tree.leaves(sensor), facts.digest))) not in findings:
            if checks.is_traced(sensor):
                raise ValueError(sensors.ASK)
            findings[key] = sensors.periods_of(sensor, self.periods)
        return findings[key]

    def _require_repeatable(self, state: Any) -> None:
        """Python's own code is known only by what it does."""
        if self.dynamics.source is not None and "repeatable" not in self.dynamics.source.findings:
            state = np.zeros(len(state)) if checks.is_traced(state) else state
            with jax.core.eval_context():
                ends = [np.asarray(self.step(state, self.actions[-1])) for _ in range(2 * REPEATS)]
            if len({x.tobytes() for x in ends}) > 1:
                raise ValueError(f"step gives different results for the same input; {RANDOM_STEPS}")
            self.dynamics.source.findings["repeatable"] = True

    @checks.standard_promotion()
    def step(self, state: Any, action: Any) -> Float[Array, " dim"]:
        """The next state, without noise. `action` is an entry of `actions`, not its index."""
        state = jnp.asarray(state, float)
        action = jnp.asarray(action, float if self.actions.dtype.kind == "f" else None)
        after = self.dynamics(*checks.in_working_precision(self._arguments(state, action)))
        if after.shape != state.shape:
            raise ValueError(
                f"step must return a state of shape {state.shape}, got shape {after.shape}"
            )
        return after.astype(state.dtype)

    @checks.standard_promotion()
    def sample(self, state: Any, action: Any, key: Array) -> Float[Array, " dim"]:
        """Like `step`, with process noise drawn from a `jax.random` key."""
        after = self.step(state, action)
        if self.process_std is None:
            return after
        return after + jnp.array(self.process_std) * jax.random.normal(key, after.shape)

    def noise_std(self, state: Array, action: Array) -> Float[Array, " dim"]:
        """That of the process noise which is added after this step."""
        return jnp.broadcast_to(0.0 if self.process_std is None else self.process_std, state.shape)

    def successors(self, state: Any, action: Any, key: Array, count: int) -> tuple[Array, Any]:
        after = self.step(state, action)[None]
        if self.process_std is None:
            return after, np.ones(1)
        points, weights = propagation.cubature(len(state), 0, after.dtype)
        return after + points * self.process_std, weights

    @checks.standard_promotion()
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
            unwraps=True,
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
        means, covariances, epistemic = self._branch(mean, covariance, actions)
        return means, self._with_noise(covariances), epistemic

    @checks.standard_promotion()
    def predict(self, state: Any, actions: Any, *, covariance: Any = None) -> Prediction:
        """The Gaussian over the state after each of these actions. Works under jit, vmap and grad.

        Args:
            state: Where to start.
            actions: One for each step: values like the entries of `.actions`, not indices.
            covariance: Of the start, as [dim, dim]. By default it is known exactly.
        """
        state = self.as_states(state, "state")
        actions, dims = checks.as_array(actions, "actions"), state.shape[-1]
        start = np.zeros((dims, dims)) if covariance is None else covariance
        start = checks.as_covariance(start, "covariance", dims)
        checks.require_finite(actions, "actions")
        if state.ndim != 1 or not actions.ndim or actions.shape[1:] != self.actions.shape[1:]:
            raise ValueError(
                f"expected one state, and actions of shape {('step', *self.actions.shape[1:])}; "
                f"got shapes {state.shape} and {actions.shape}"
            )
        arrays = _predict(self.ready(state)[0], state, start, actions)
        return Prediction(**arrays._asdict(), labels=self.labels(dims), periods=self.periods)

    @checks.standard_promotion()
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

    @checks.standard_promotion()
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
        return states.astype(float, copy=False)


@kernels.kernel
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
