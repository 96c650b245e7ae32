"""Dynamics learned from transitions."""

import os
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jempower import checks
from jempower.gp import learning
from jempower.gp.dynamics import Dynamics, Present
from jempower.gp.failure import Failure, outside
from jempower.gp.learning import Fit, Recipe, Stored
from jempower.gp.posterior import Posterior
from jempower.gp.report import Report
from jempower.gp.support import Support
from jempower.gp.transitions import Transitions, marks_of
from jempower.models.capture import Function
from jempower.models.propagation import Moments
from jempower.models.simulator import Simulator
from jempower.numerics import float64
from jempower.numerics.angles import turns, wrap
from jempower.numerics.programs import Facts
from jempower.numerics.pytrees import AnyArray, replaced
from jempower.results import MOST_UNCERTAINTY
from jempower.shortfalls import warn_once

# A limit within reach matters once the deviation is this share of the sensor's.
VISIBLE = 0.1


class LearnedModel(Simulator):
    """A Gaussian process for each dimension's change of state. Made by `fit` or `load`.

    It is a `Simulator` whose `step` is the posterior mean, and whose look-ahead and `predict` also
    carry the posterior's variance. `replace` changes its labels, sensor, actions and hold.

    Attributes:
        report: The held-out scores of the last fit.
        failure: Where episodes fail, or None. `failure.bounds` has each dimension's low and high.
    """

    learned: ClassVar[bool] = True
    smooth: ClassVar[bool] = True

    log: Stored | None
    report: Report | None
    support: Support | None
    failure: Failure | None
    recipe: Recipe = eqx.field(static=True)
    has_limits: bool = eqx.field(static=True)

    def __init__(
        self,
        step: Callable,
        actions: Any,
        *,
        log: Stored | None,
        report: Report | None,
        support: Support,
        failure: Failure | None,
        recipe: Recipe,
        has_limits: bool,
        **options: Any,
    ) -> None:
        step = step if isinstance(step, Function) else Function.built_in(step)
        if step.own.lags and options.get("sensor") is None:
            dims = len(options["params"].weights)
            options["sensor"] = Function.built_in(Present(dims))
            options["sensor_periods"] = step.own.periods[:dims]
        super().__init__(step, actions, **options)
        self.log, self.report, self.support, self.failure = log, report, support, failure
        self.recipe, self.has_limits = recipe, has_limits
        if callable(self.process_std):
            raise TypeError("a learned model's process_std must be numbers")
        if self._dynamics.periods != self.periods:
            raise ValueError("a learned model's periods cannot be changed; fit it again")
        controls = self.params.hyper.lengths.shape[1] - len(self._dynamics.periods)
        if self.actions.size != controls * self.num_actions:
            raise ValueError(
                f"each action must be {controls} number{'s' * (controls > 1)}, as in the log, but "
                f"the actions have shape {self.actions.shape}"
            )

    def __repr__(self) -> str:
        if self.log is None or checks.is_traced(self):
            return "LearnedModel(traced)"
        rows, centres = self.log.count, np.count_nonzero(self.posterior.weights, axis=1).max()
        return (
            f"LearnedModel({self.name!r}, {rows:,} transitions, {centres:,} centres, "
            f"{self.num_actions} actions)"
        )

    @property
    def _dynamics(self) -> Dynamics:
        return self.dynamics.own

    @property
    def lags(self) -> int:
        """The earlier steps in its state, after the present: each one's change and action."""
        return self._dynamics.lags

    @property
    def sees_state(self) -> bool:
        """Whether what is observed is the present state itself."""
        return self.sensor is None or isinstance(self.sensor.own, Present)

    def replace(self, **changes: Any) -> Self:
        if "sensor" in changes and self.sees_state:
            changes = {"sensor_periods": None} | changes
        return Simulator.replace(self, **changes)

    def _with_past(self, states: Any) -> Any:
        """States that are given without their past have been at rest."""
        if not self.lags or jnp.shape(states)[-1:] != (dims := len(self.params.weights),):
            return states
        xp = jnp if checks.is_traced(states, self.actions) else np
        table = xp.reshape(self.actions, (self.num_actions, -1))
        step = xp.append(xp.zeros(dims), xp.clip(0, table.min(0), table.max(0)))
        return xp.concatenate([states, xp.tile(step, (*states.shape[:-1], self.lags))], -1)

    def as_states(self, states: Any, name: str) -> AnyArray:
        return self._vectors(self._with_past(checks.as_array(states, name)), name)

    def step(self, state: Any, action: Any) -> Float[Array, " dim"]:
        return Simulator.step(self, self._with_past(jnp.asarray(state, float)), action)

    @checks.standard_promotion()
    def sample(self, state: Any, action: Any, key: Array) -> Float[Array, " dim"]:
        state = self._with_past(jnp.asarray(state, float))
        if self.process_std is None:
            return self.step(state, action)
        # The model's ignorance is no noise of the system's, so it is divided out.
        noise = self.noise_std(state, action)
        share = noise / (jnp.hypot(noise, self.latent_std(state, action)) + 1e-30)
        return self.perturbed(state, action, share * jax.random.normal(key, state.shape))

    def perturbed(self, state: Any, action: Any, normal: Array) -> Float[Array, " dim"]:
        noise = self.noise_std(state, action)
        return self._dynamics.perturbed(self.params, state, action, noise, normal)

    @property
    def can_fail(self) -> bool:
        return self.terminal is not None or self.failure is not None

    @checks.standard_promotion()
    def has_failed(self, state: Any) -> Bool[Array, ""]:
        if self.failure is None:
            return Simulator.has_failed(self, state)
        dims, failure = len(self.params.weights), checks.in_working_precision(self.failure)
        present = jnp.asarray(state, float)[:dims]
        return Simulator.has_failed(self, state) | failure.holds(
            present, self._dynamics.periods[:dims]
        )

    def doubt(self, added: Array, state: Array, ends: Array, alive: Array) -> Array:
        """A result's `uncertainty`, given the entropy that the posterior adds to these ends."""
        if self.support is None:
            return added
        # Beyond the data, a failure that was learned is a guess. One that the user stated is not.
        periods, stated = self._dynamics.periods, Simulator.has_failed(self, state)
        if (given := self.recipe.fail) is not None:
            stated |= outside(wrap(state, turns(periods))[: len(given)], np.transpose(given))
        lacks = self.support.lacks(state, periods, ends, alive, stated)
        return jnp.maximum(added, lacks * 1.25 * MOST_UNCERTAINTY)

    @property
    def posterior(self) -> Posterior:
        """The arrays, in float64."""
        return float64.unpack(self.params)

    @property
    def transitions(self) -> Transitions:
        """All that it has learned from: `.states`, `.actions` and `.next_states`."""
        if self.log is None or checks.is_traced(self):
            raise TypeError("a model's data is handled on the host, so it cannot be traced")
        return float64.unpack(self.log.padded).take(slice(int(self.log.count)))

    @property
    def limits(self) -> np.ndarray:
        """[dim, 2]: the low and high values at which each dimension is clipped, or infinity."""
        return self.posterior.limits.T

    def ready(self, state: Any) -> tuple[Self, Facts]:
        model, facts = Simulator.ready(self, state)
        return replaced(model, log=None, report=None), facts._replace(substeps=1)

    def _moments(self, mean: Array, covariance: Array, action: Array) -> Moments:
        noise = self.noise_std(mean, action)
        return self._dynamics.exact(self.params, mean, covariance, noise, action)

    def branch(self, mean: Array, covariance: Array, actions: Array) -> tuple[Array, ...]:
        """As for a simulator, but the third is the variance that the model's ignorance added."""
        noise = self.noise_std(mean, actions[0])
        *found, straddled = self._dynamics.branch(self.params, mean, covariance, noise, actions)
        visible = VISIBLE * self.sensor_std if self.sees_state else 0
        present = straddled[:, : len(self.params.weights)]
        return *found, (present > visible).any(1) & self.has_limits

    @checks.standard_promotion()
    def latent_std(self, state: Any, action: Any) -> Float[Array, " dim"]:
        return self._dynamics.latent_std(
            self.params, self._with_past(jnp.asarray(state, float)), jnp.asarray(action)
        )

    def add(self, states: Any, actions: Any, next_states: Any, terminated: Any = None) -> Self:
        """A model that also knows one more transition, or several, with the same hyperparameters.

        Its arrays keep their shapes, so nothing is compiled again, until its centres outgrow them.
        If a transition shows a new limit, or passes one that was found, the model is refitted.
        """
        old = self.transitions
        if np.shape(states) == old.states.shape[1:] == np.shape(next_states):
            states, actions, next_states = [states], [np.ravel(actions)], [next_states]
            terminated = None if terminated is None else np.ravel(terminated)
        new = Transitions.of(states, actions, next_states)
        for name, known, given in zip(old._fields, old, new, strict=True):
            if known.shape[1] != given.shape[1]:
                raise ValueError(
                    f"{name} must have shape [row, {known.shape[1]}], got shape {given.shape}"
                )
        data = Transitions.of(*map(np.concatenate, zip(old, new, strict=True)))
        marks = np.append(self._fit.marks, marks_of(terminated, len(new.states)))
        return self._from(learning.again(self._fit._replace(data=data, marks=marks), search=False))

    def refit(self) -> Self:
        """A model whose hyperparameters and report are those of all its data."""
        model = self.relearned()
        assert model.report is not None
        warn_once(model.report.remarks())
        return model

    def relearned(self) -> Self:
        """`refit`, without its warnings."""
        return self._from(learning.again(self._fit, search=True))

    @property
    def _fit(self) -> Fit:
        data = self.transitions
        assert self.log is not None
        marks = np.asarray(self.log.marks)[: len(data.states)]
        return Fit(self._dynamics, self.recipe, data, marks, self.posterior, self.report)

    def _from(self, fit: Fit) -> Self:
        parts = fit.parts()
        if self.recipe.process_noise and fit.report is not self.report:
            noise = fit.posterior.hyper.noise
            parts["process_std"] = np.pad(noise, (0, len(fit.dynamics.periods) - len(noise)))
        return self.replace(**parts)

    def save(self, path: str | os.PathLike) -> None:
        """Write a NetCDF file of plain arrays, which `jempower.gp.load` reads."""
        from jempower.gp import files

        files.save(self, path)
