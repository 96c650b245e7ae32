"""Empowerment of simulators: the tree's leaves as a channel with Gaussian outcomes."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jempower import checks
from jempower.channels import batching, planned, plans, solver, traced
from jempower.channels import mixture as mixtures
from jempower.channels.arithmetic import wrap
from jempower.channels.mixture import Mixture
from jempower.channels.plans import Plan
from jempower.channels.problem import Problem
from jempower.lookahead import tree
from jempower.models.simulator import Simulator
from jempower.results import AnyArray, Result, Status


class Fate(NamedTuple):
    """What became of the sequences that the mixture leaves out."""

    failure: Int[Array, ""]  # the first sequence that failed, or -1
    survivors: Bool[Array, ""]  # whether any did not fail
    status: Int[Array, ""]  # CONVERGED, unless there is no answer


@functools.partial(jax.jit, static_argnames="horizon")
def outcomes(model: Simulator, state: Float[Array, " dim"], horizon: int) -> tuple[Mixture, Fate]:
    """What can be seen after each sequence."""
    leaves, nudged, probes = tree.expand(model, state, horizon)
    seen = jax.vmap(model.observe)(leaves.state)
    valid = jnp.isfinite(state).all() & jnp.all(
        jnp.isfinite(model.sensor_std) & (model.sensor_std > 0)
    )
    std = jnp.broadcast_to(jnp.where(valid, model.sensor_std, 1), seen.shape[1:])
    finite = (jnp.abs(seen / std) < mixtures.FARTHEST).all(1) & jnp.isfinite(leaves.state).all(1)
    diverged = (~finite & ~leaves.failed).any()
    active = ~leaves.failed & valid & ~diverged
    mixture = mixtures.with_shared_noise(
        jnp.where(active[:, None], seen, 0), std, active, model.observed_periods, model.images
    )
    # Each step rounds the state anew, and chaotic dynamics then amplify that. They amplify a nudge
    # in both directions, while a state that merely sits on a threshold minds only one.
    moves = jax.vmap(jax.vmap(model.observe))(nudged) - seen[probes]
    moves = wrap(moves, np.array([p or 0.0 for p in model.observed_periods or [0]])) / std
    amplified = jnp.where(active[probes], jnp.nan_to_num(jnp.abs(moves).max(2)).min(0), 0).mean()
    roundoff = jnp.maximum(
        mixture.roundoff * math.sqrt(horizon * model.hold), amplified / tree.NUDGE
    )
    mixture = dataclasses.replace(mixture, roundoff=jax.lax.stop_gradient(roundoff))
    status = jnp.select(
        [~valid, diverged], [Status.INVALID_INPUT, Status.DIVERGED], Status.CONVERGED
    )
    failure = jnp.where(leaves.failed.any(), jnp.argmax(leaves.failed), -1)
    return mixture, Fate(failure, active.any(), status)


@jax.jit
def _with_fate(result: Result, fate: Fate) -> Result:
    """Add failure, an outcome that is never confused with another: exp(capacity) grows by 1."""
    failed = fate.failure >= 0
    value = jnp.where(failed & fate.survivors, jnp.logaddexp(result.value, 0), result.value)
    share = jnp.where(failed, jnp.exp(-value), 0)
    is_failure = jnp.arange(len(result.distribution)) == fate.failure
    weights = jnp.where(is_failure, share, (1 - share) * result.distribution)
    result = Result(value, result.error, result.status, weights)
    return solver.invalidate(result, fate.status != Status.CONVERGED, fate.status)


_with_fates = jax.jit(jax.vmap(_with_fate))


@functools.partial(jax.jit, static_argnames=("horizon", "lanes", "tidy"))
def survey(
    model: Simulator,
    states: Float[Array, "batch dim"],
    count: Int[Array, ""],
    tol: Array,
    horizon: int,
    lanes: int,
    tidy: bool,
    policy: Float[Array, " sequence"] | None = None,
) -> tuple[Problem, Fate]:
    """The problems of the first `count` states. With `tidy`, equal outcomes are always merged."""

    def one(state: Array, _: None) -> tuple[tuple[Problem, Fate], None]:
        mixture, fate = outcomes(model, state, horizon)
        # On a small lattice, finding the equal rows takes longer than solving for them.
        merge = tidy or mixture.dims > 2 or mixture.rows > 128
        return (Problem.of(mixture, tol, merge, policy), fate), None

    return batching.run_on(one, states, jnp.arange(len(states)), count, lanes)


class ContinuousLookahead:
    """A simulator, a horizon and a tolerance, checked and ready for states."""

    ceiling_advice = (
        "ln(number of distinct outcomes), where the map only counts outcomes: raise sensor_std, "
        "or add actions"
    )

    def __init__(
        self, model: Simulator, dims: int, horizon: int, tol: Any, plan: Plan | None
    ) -> None:
        self.model, self.horizon, self.plan = checks.in_working_precision(model), horizon, plan
        self.count = tree.count_sequences(len(model.actions), horizon, dims)
        observed = dims
        if model.sensor is not None:
            observed = jax.eval_shape(lambda: model.observe(jnp.zeros(dims))).size
        self.tol = checks.tolerance(tol, plans.default_tol(observed))
        # States in a chunk: enough to hide the cost of a call. Their rollouts go in groups that
        # stay in a CPU's cache.
        leaves, group = (2**17, 2**12) if jax.default_backend() == "cpu" else (2**22, 2**20)
        self._lanes = int(np.clip(group // self.count, 1, group // 64))
        self.chunk = self._lanes * int(
            np.clip(leaves // (self.count * self._lanes), 1, leaves // group)
        )

    @property
    def sequences(self) -> np.ndarray:
        return tree.sequences(len(self.model.actions), self.horizon)

    def one(self, state: AnyArray) -> Result:
        """One state, traced or not. A concrete one gets a weight for each distinct outcome."""
        state = state.astype(checks.working_dtype())
        if not checks.is_traced(self.model, state, self.tol):
            surveyed = survey(self.model, state[None], np.int32(1), self.tol, self.horizon, 1, True)
            # Under jit, or if the step function closes over a traced value, this is traced too.
            if not checks.is_traced(surveyed):
                result = jax.tree.map(lambda x: x[0], self._solve(surveyed, 1, True)[0])
                kept = result.distribution != 0
                return dataclasses.replace(
                    result, distribution=result.distribution[kept], sequences=self.sequences[kept]
                )
        mixture, fate = outcomes(self.model, state, self.horizon)
        result = _with_fate(traced.solve(mixture, self.tol, self.plan), fate)
        result = solver.invalidate(result, ~(self.tol > 0), Status.INVALID_INPUT)
        return dataclasses.replace(result, sequences=jnp.asarray(self.sequences))

    def _survey(self, states: np.ndarray, policy: np.ndarray | None = None) -> tuple[Problem, Fate]:
        padded = np.zeros((self.chunk, states.shape[1]), checks.working_dtype())
        padded[: len(states)], padded[len(states) :] = states, states[-1]
        count = np.int32(len(states))
        return survey(self.model, padded, count, self.tol, self.horizon, self._lanes, False, policy)

    def many(self, states: np.ndarray, weights: bool) -> tuple[Result, np.ndarray]:
        """Up to `chunk` concrete states, and the greatest value that each could have had."""
        solved = self._solve(self._survey(states), len(states), weights)
        result, ceilings = jax.tree.map(lambda x: x[: len(states)], solved)
        return result if weights else dataclasses.replace(result, distribution=None), ceilings

    def information(self, states: np.ndarray, policy: np.ndarray) -> Result:
        """Mutual information under chances for each action at every step, or for each sequence."""
        if len(policy) < self.count:
            policy = policy[self.sequences].prod(1)
        problems, fates = self._survey(states, policy)
        found = planned.solve(problems, len(states), self.tol, self.plan, 0)
        # Whether a sequence fails is seen for certain, and the survivors' channel tells the rest.
        alive = np.clip(np.asarray(problems.policy).sum(1), 0, 1) if self.model.terminal else 1.0
        chances = np.maximum(np.array([alive, 1 - alive], float), 1e-300)
        value = alive * found.value - (chances * np.log(chances)).sum(0)
        status = np.where(np.asarray(fates.status) == Status.CONVERGED, found.status, fates.status)
        value, error = np.where(
            np.asarray(fates.status) == Status.CONVERGED, [value, found.error], np.nan
        )
        return Result(*(x[: len(states)] for x in (value, error, status)))

    def first_action_classes(self, state: np.ndarray, within: float) -> np.ndarray:
        """Equal labels for first actions whose outcomes are `within` so many deviations."""
        mixture, fate = jax.device_get(outcomes(self.model, state.astype(float), self.horizon))
        if fate.status != Status.CONVERGED:
            raise ValueError(Status(int(fate.status)).message)
        actions = len(self.model.actions)
        means, alive = (
            mixture.means.reshape(mixture.dims, actions, -1),
            mixture.active.reshape(actions, -1),
        )
        labels = np.full(actions, -1)
        while (labels < 0).any():
            leader = np.argmax(labels < 0)
            squares = sum(
                np.asarray(mixture.along(k, x - x[leader])) ** 2 for k, x in enumerate(means)
            )
            labels[(labels < 0) & ((squares <= within**2) & (alive == alive[leader])).all(1)] = (
                leader
            )
        return labels

    def _solve(
        self, surveyed: tuple[Problem, Fate], count: int, weights: bool
    ) -> tuple[Result, np.ndarray]:
        problems, fates = surveyed
        results = planned.solve(problems, count, self.tol, self.plan, self.count * weights)
        ceilings = np.log(
            np.maximum(np.asarray(problems.distinct) + (np.asarray(fates.failure) >= 0), 1)
        )
        return jax.device_get(_with_fates(results, fates)), ceilings
