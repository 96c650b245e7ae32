"""Continuous systems given by a JAX step function."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jempower import checks
from jempower.models import propagation, sensors, sweeps
from jempower.models.capture import RANDOM_STEPS, REPEATS, Function
from jempower.models.functional import Functional, Periods
from jempower.models.propagation import Moments, Prediction
from jempower.numerics.angles import turns, wrap
from jempower.numerics.programs import Facts, digest
from jempower.numerics.pytrees import AnyArray
from jempower.runtime import devices, kernels

# A model that does not show the length of its state is tried with these, to take its snapshot.
USUAL_DIMS = range(1, 17)


def _process_std(values: Any) -> AnyArray:
    """None if there is no noise."""
    if callable(values):
        return Function.of(values, "process_std")
    std = checks.as_floats(0 if values is None else values, "process_std").copy()
    if std.ndim > 1:
        raise ValueError(f"process_std must be a scalar or a vector, got shape {std.shape}")
    if checks.is_traced(std):
        return std
    if not np.all((std >= 0) & np.isfinite(std)):
        raise ValueError(f"process_std must be finite and not negative, got {std.tolist()}")
    return std if std.any() else None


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
            f"a Simulator's step takes a state and an action, but this one takes "
            f"({', '.join(needed)}); for a random step, {RANDOM_STEPS}"
        )


class Simulator(Functional):
    """A system with continuous states, seen through Gaussian noise. An immutable pytree.

    It is a snapshot: its functions keep the values that they read when it was made.

    Args:
        step: `step(state, action) -> next_state`, for one state vector and one action.
        actions: One entry, scalar or vector, for each action; or a `Box`.
        sensor_std: The noise on the final observation, in its units: the resolution at which
            outcomes are told apart. A scalar, or one value for each observed dimension.
        process_std: Gaussian noise that is added to the state after every step: a scalar, one
            value for each dimension, or a function `process_std(state, action)` that gives either.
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

    process_std: AnyArray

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
        _refuse_a_key(step)
        Functional.__init__(self, True, **{k: x for k, x in locals().items() if k != "self"})
        self.process_std = _process_std(process_std)
        dims = self.dims
        vectors = (self._arguments(np.zeros(n)) for n in ([dims] if dims else USUAL_DIMS))
        fitted = self.dynamics.snapshot(vectors, lambda given, found: found.shape == given[0].shape)
        states = [np.zeros(dims)] if dims else [x[0] for x in [fitted] if x]
        for function, count in (self.terminal, 1), (self.sensor, 1), (self.process_std, 2):
            if isinstance(function, Function):
                function.snapshot([self._arguments(x)[:count] for x in states], lambda *_: True)

    @property
    def _action_type(self) -> Any:
        return float if self.actions.dtype.kind == "f" else None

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
        parts = [
            f"{self.name!r} on {state}" if self.name else state,
            str(self.box or f"{self.num_actions} actions"),
        ]
        parts += [
            f"{key}={'a function' if callable(x) else checks.one_line(x)}"
            for key, x in noises.items()
        ]
        return f"Simulator({', '.join(parts + [f'hold={self.hold}'] * (self.hold > 1))})"

    @property
    def noisy(self) -> bool:
        """Whether a step's outcome is uncertain."""
        return self.learned or self.process_std is not None

    def observed_size(self, state: Any) -> int:
        if self.sensor is None:
            return len(state)
        return self.sensor.program(np.zeros(len(state))).shapes.size

    for_sweep, swept = sweeps.for_sweep, sweeps.swept

    def completed(self, params: Any) -> Any:
        """Changed parameters, with any that follow from them brought up to date."""
        return params

    def ready(self, state: Any) -> tuple[Self, Facts]:
        zeros = np.zeros(len(state))
        changes: dict[str, Any] = {}
        changes["dynamics"], facts = self.dynamics.bound(*self._arguments(zeros))
        if self.terminal is not None:  # Its threshold is watched in another way.
            changes["terminal"], own = self.terminal.bound(zeros)
            facts = facts.join(own._replace(jumps=False))
        if self.sensor is not None:
            changes["sensor"], own = self.sensor.bound(zeros)
            facts = facts.join(own)
            if self.sensor_periods is None and any(self.periods or ()):
                changes["sensor_periods"] = self._sensor_periods(changes["sensor"], own)
        if isinstance(self.process_std, Function):
            changes["process_std"], own = self.process_std.bound(*self._arguments(zeros)[:2])
            facts = facts.join(own)
        if facts.draws:
            raise ValueError(
                "the model draws random numbers from a key of its own, so that every draw would be "
                f"the same. Draw fixed constants outside its functions; otherwise {RANDOM_STEPS}"
            )
        if facts.calls_back and not checks.is_traced(self):
            self._require_repeatable(state)
        return self._bound(changes | {"names": None}), facts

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
        action = jnp.asarray(action, self._action_type)
        after = self.dynamics(*checks.in_working_precision(self._arguments(state, action)))
        if after.shape != state.shape:
            raise ValueError(
                f"step must return a state of shape {state.shape}, got shape {after.shape}"
            )
        return after.astype(state.dtype)

    @checks.standard_promotion()
    def sample(self, state: Any, action: Any, key: Array) -> Float[Array, " dim"]:
        """Like `step`, with process noise drawn from a `jax.random` key."""
        if self.process_std is None:
            return self.step(state, action)
        return self.perturbed(state, action, jax.random.normal(key, np.shape(state)))

    def perturbed(self, state: Any, action: Any, normal: Array) -> Float[Array, " dim"]:
        """The next state, given a standard normal number for each dimension."""
        state = jnp.asarray(state, float)
        return self.step(state, action) + self.noise_std(state, action) * normal

    def noise_std(self, state: Array, action: Array) -> Float[Array, " dim"]:
        """That of the process noise which is added after this step."""
        std = 0.0 if self.process_std is None else checks.narrowed(self.process_std)
        if callable(std) and (
            std := jnp.abs(std(state, jnp.asarray(action, self._action_type)))
        ).shape not in ((), state.shape):
            raise ValueError(f"process_std must give shape () or {state.shape}, got {std.shape}")
        return jnp.broadcast_to(std, state.shape).astype(state.dtype)

    def successors(self, state: Any, action: Any, key: Array, count: int) -> tuple[Array, Any]:
        after = self.step(state, action)[None]
        if self.process_std is None:
            return after, np.ones(1)
        points, weights = propagation.cubature(
            len(state), 9 * (len(state) < 3 and self.can_fail), after.dtype
        )
        return after + points * self.noise_std(state, action), weights

    @checks.standard_promotion()
    def latent_std(self, state: Any, action: Any) -> Float[Array, " dim"]:
        """How unsure the model is of one step from a known state: 0, unless it is learned."""
        return jnp.zeros(np.shape(state))

    def _through(self, mean: Array, covariance: Array, action: Array) -> tuple[Moments, Array]:
        step = functools.partial(self.step, action=action)
        return propagation.through(step, mean, covariance, periods=self.periods, unwraps=True)

    def _moments(self, mean: Array, covariance: Array, action: Array) -> Moments:
        """Of the next state, at the best accuracy."""
        after, noise = (
            self._through(mean, covariance, action)[0],
            self._noise(mean, covariance, action),
        )
        return after._replace(covariance=after.covariance + noise[0])

    def _noise(self, mean: Array, covariance: Array, action: Array) -> tuple[Array, Array]:
        """The covariance that process noise adds, and the variance of its deviations."""
        if not callable(self.process_std):
            return jnp.diag(self.noise_std(mean, action) ** 2), 0 * mean
        std = propagation.through(lambda x: self.noise_std(x, action), mean, covariance)[0]
        return jnp.diag(std.mean**2 + std.covariance.diagonal()), std.covariance.diagonal()

    def branch(self, mean: Array, covariance: Array, actions: Array) -> tuple[Array, ...]:
        """For each of several actions, the Gaussian that a Gaussian state becomes in one step.

        Returns the means, the covariances, the shares of the variances that are not linear, and
        whether a known limit splits them.
        """

        def one(action: Array) -> tuple[Array, ...]:
            after, curved = self._through(mean, covariance, action)
            noise, uneven = self._noise(mean, covariance, action)
            total = lax.stop_gradient(after.covariance + noise).diagonal()
            # What is no more than the rounding of the mean is no curvature.
            floor = (30 * jnp.finfo(mean.dtype).eps * lax.stop_gradient(after.mean)) ** 2 + 1e-30
            share = (curved + lax.stop_gradient(uneven)) / (total + floor)
            return after.mean, after.covariance + noise, share, jnp.array(False)

        return jax.vmap(one)(actions)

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
        with devices.suited_to(float64=self.learned):
            arrays = _predict(self.ready(state)[0], state, start, actions)
        return Prediction(**arrays._asdict(), labels=self.labels(dims), periods=self.periods)

    @checks.standard_promotion()
    def observe(self, state: Float[Array, " dim"]) -> Float[Array, " observed"]:
        """The observation, before noise."""
        if self.sensor is None:
            return state
        return self._as_vector(self.sensor(state))

    as_states = Functional._vectors


@kernels.kernel
def _predict(model: Simulator, mean: Array, covariance: Array, actions: Array) -> Moments:
    def advance(before: tuple[Array, Array], action: Array) -> tuple[tuple, Moments]:
        after = model._moments(*before, action)
        unbroken = before[0] + wrap(after.mean - before[0], turns(model.periods))
        after = after._replace(mean=unbroken)
        return after[:2], after

    later = jax.lax.scan(advance, (mean, covariance), actions)[1]
    return later._replace(
        mean=jnp.concatenate([mean[None], later.mean]),
        covariance=jnp.concatenate([covariance[None], later.covariance]),
    )
