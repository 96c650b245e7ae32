"""Dynamics learned from transitions."""

import os
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jempower import checks
from jempower.base import AnyArray
from jempower.gp import transitions
from jempower.gp.dynamics import Dynamics
from jempower.gp.posterior import MAX_CENTRES, Hyperparameters, Posterior
from jempower.gp.report import Report
from jempower.gp.transitions import Transitions
from jempower.models.capture import Function
from jempower.models.propagation import Moments
from jempower.models.simulator import Simulator
from jempower.numerics import float64
from jempower.numerics.programs import Facts
from jempower.shortfalls import warn_once

FEWEST_STORED = 4096


class Recipe(NamedTuple):
    """How a model was made, so that it can be made again from more data."""

    process_noise: bool
    max_centres: int
    finds_limits: bool

    @classmethod
    def of(cls, process_noise: bool, max_centres: Any, finds_limits: bool) -> "Recipe":
        if (most := checks.whole_number(max_centres, "max_centres")) > MAX_CENTRES:
            raise checks.TooLargeError(f"max_centres can be at most {MAX_CENTRES:,}, got {most:,}")
        return cls(process_noise, most, finds_limits)


class Stored(NamedTuple):
    """The transitions, packed, and padded so that adding to them seldom changes their shape."""

    padded: Transitions
    count: AnyArray

    @classmethod
    def of(cls, data: Transitions) -> "Stored":
        count = len(data.states)
        padding = (0, max(FEWEST_STORED, 2 ** (count - 1).bit_length()) - count), (0, 0)
        return cls(float64.pack(Transitions(*(np.pad(x, padding) for x in data))), np.int32(count))


class LearnedModel(Simulator):
    """A Gaussian process for each dimension's change of state. Made by `fit` or `load`.

    It is a `Simulator` whose `step` is the posterior mean, and whose look-ahead and `predict` also
    carry the posterior's variance. `replace` changes its labels, sensor, actions and hold.

    Attributes:
        report: The held-out scores of the last fit.
    """

    learned: ClassVar[bool] = True
    smooth: ClassVar[bool] = True

    log: Stored | None
    report: Report | None
    recipe: Recipe = eqx.field(static=True)

    def __init__(
        self,
        step: Callable,
        actions: Any,
        *,
        log: Stored | None,
        report: Report | None,
        recipe: Recipe,
        **options: Any,
    ) -> None:
        super().__init__(
            step if isinstance(step, Function) else Function.built_in(step), actions, **options
        )
        self.log, self.report, self.recipe = log, report, recipe
        if callable(self.process_std):
            raise TypeError("a learned model's process_std must be numbers")
        if self.dynamics.own != self._dynamics:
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
        return Dynamics(self.periods or ())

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

    @property
    def has_limits(self) -> bool:
        return False

    def ready(self, state: Any) -> tuple[Self, Facts]:
        model, facts = Simulator.ready(self, state)
        object.__setattr__(model, "log", None)
        object.__setattr__(model, "report", None)
        return model, facts._replace(substeps=1)

    def _moments(self, mean: Array, covariance: Array, action: Array) -> Moments:
        return self._dynamics.exact(self.params, mean, covariance, action)

    def branch(self, mean: Array, covariance: Array, actions: Array) -> tuple[Array, Array, Array]:
        """The means, the covariances, and the variances that the model's ignorance added."""
        means, covariances, epistemic = self._dynamics.branch(
            self.params, mean, covariance, actions
        )
        return means, covariances + self._noise(mean, covariance, actions[0])[0], epistemic

    @checks.standard_promotion()
    def latent_std(self, state: Any, action: Any) -> Float[Array, " dim"]:
        return self._dynamics.latent_std(
            self.params, jnp.asarray(state, float), jnp.asarray(action)
        )

    def add(self, states: Any, actions: Any, next_states: Any) -> Self:
        """A model that also knows one more transition, or several, with the same hyperparameters.

        Its arrays keep their shapes, so nothing is compiled again, until its centres outgrow them.
        If a transition passes a limit that was found in the data, the model is refitted.
        """
        old = self.transitions
        if np.shape(states) == old.states.shape[1:] == np.shape(next_states):
            states, actions, next_states = [states], [np.ravel(actions)], [next_states]
        new = Transitions.of(states, actions, next_states)
        for name, known, given in zip(old._fields, old, new, strict=True):
            if known.shape[1] != given.shape[1]:
                raise ValueError(
                    f"{name} must have shape [row, {known.shape[1]}], got shape {given.shape}"
                )
        data = Transitions.of(*map(np.concatenate, zip(old, new, strict=True)))
        return self.relearned(data, search=False)

    def refit(self) -> Self:
        """A model whose hyperparameters and report are those of all its data."""
        model = self.relearned(self.transitions, search=True)
        assert model.report is not None
        warn_once(model.report.remarks())
        return model

    def relearned(self, data: Transitions, search: bool) -> Self:
        """A model of this data. With `search`, its hyperparameters and report are found anew."""
        old, periods = self.posterior, self._dynamics.periods
        limits = old.limits
        if self.recipe.finds_limits:
            beyond = np.array(
                [limits[0] - data.next_states.min(0), data.next_states.max(0) - limits[1]]
            )
            holds = np.isfinite(limits) & (beyond <= old.hyper.noise)
            # The hyperparameters were fitted without the rows that a false limit hid.
            search |= bool((np.isfinite(limits) & ~holds).any())
            limits = np.where(holds, limits, transitions.find_limits(data, periods))
        names = self.report.names if self.report else ()
        size = old.weights.shape[1]
        return self.replace(
            **learn(data, periods, limits, self.recipe, names, old.hyper, search, size)
        )

    def save(self, path: str | os.PathLike) -> None:
        """Write a NetCDF file of plain arrays, which `jempower.gp.load` reads."""
        from jempower.gp import files

        files.save(self, path)


@checks.standard_promotion()
def learn(
    data: Transitions,
    periods: tuple[float | None, ...],
    limits: np.ndarray,
    recipe: Recipe,
    names: tuple[str, ...],
    hyper: Hyperparameters | None = None,
    search: bool = True,
    fewest_centres: int = 0,
) -> dict[str, Any]:
    """What a `LearnedModel` takes from the data. `hyper` is kept, or starts the search."""
    from jempower.gp import (
        conditioning,
        hyperparameters,  # Late, for SciPy's sake.
    )

    if search or hyper is None:
        hyper, converged = hyperparameters.learn(data, periods, limits, hyper)
    posterior, scores = conditioning.condition(
        data,
        periods,
        hyper,
        limits,
        most_centres=recipe.max_centres,
        fewest_centres=fewest_centres,
        test=search,
    )
    parts: dict[str, Any] = {"params": float64.pack(posterior), "log": Stored.of(data)}
    if search:
        rmse, change_std, coverage = np.array(scores).T
        parts["report"] = Report(rmse, change_std, coverage, hyper.noise, converged, names)
        if recipe.process_noise:
            parts["process_std"] = hyper.noise
    return parts
