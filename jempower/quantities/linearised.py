"""Continuous actions under a power limit: the dynamics linearised about doing nothing."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jempower import checks
from jempower.base import AnyArray, Result, Status
from jempower.channels import plans, solver
from jempower.channels.water_filling import MOST_TURNED, water_fill
from jempower.models import sweeps
from jempower.models.capture import LAPACK
from jempower.models.simulator import Simulator
from jempower.numerics.linalg import cholesky, invert_triangular, product
from jempower.quantities import tree
from jempower.runtime import batching

MAX_ENTRIES = 2**26


def _sensitivities(
    model: Simulator, state: Array, horizon: int
) -> tuple[Float[Array, "observed input"], Array, Array, Array]:
    """How the observation moves with each action.

    Also the covariances that process noise and the model's ignorance give it, and whether the
    path fails.
    """
    idle = jnp.zeros(model.actions.shape[1:], state.dtype)

    def forward(before: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        after = model.step(before, idle)
        failed = model.has_failed(after)
        return jnp.where(failed, lax.stop_gradient(state), after), (before, failed)

    def backward(reach: Array, slope: Array) -> tuple[Array, Array]:
        return product(reach, slope), reach

    end, (path, failed) = lax.scan(forward, state, length=horizon * model.hold)
    # Only the path has to be found step by step. Its slopes are found all at once.
    slopes, pushes = jax.vmap(jax.jacfwd(model.step, (0, 1)), (0, None))(path, idle)
    pushes, doubts = (
        pushes.reshape(*path.shape, -1),
        jax.vmap(model.latent_std, (0, None))(path, idle),
    )
    reaches = lax.scan(backward, jax.jacfwd(model.observe)(end), slopes, reverse=True)[1]
    gains = product(reaches, pushes).reshape(horizon, model.hold, reaches.shape[1], -1).sum(1)
    chance, doubt = (
        jnp.zeros((reaches.shape[1],) * 2)
        if std is None
        else product(reaches * std, (reaches * std).mT).sum(0)
        for std in (model.process_std, doubts[:, None] if model.learned else None)
    )
    return jnp.hstack(gains), chance, doubt, failed.any() | model.has_failed(state)


def capacity(
    model: Simulator, state: Array, power: Array, horizon: int
) -> tuple[Array, Array, Array]:
    """The value, which is NaN if the path diverges; the rounding of one step; the uncertainty."""
    gains, chance, doubt, failed = _sensitivities(model, state, horizon)
    std = jnp.broadcast_to(model.sensor_std, len(gains))
    gains, uncertainty = gains / std[:, None], 0 * power
    if model.noisy:
        whole, rest = (
            cholesky(jnp.eye(len(std)) + x / jnp.outer(std, std)) for x in (chance + doubt, chance)
        )
        gains = product(invert_triangular(whole), gains)
        uncertainty = lax.stop_gradient(jnp.log(whole.diagonal() / rest.diagonal()).sum())
    sound = (jnp.abs(gains) < 1e15).all()
    value, rounding = water_fill(jnp.where(sound & ~failed, gains, 0), power)
    return jnp.where(sound | failed, value, jnp.nan), rounding, uncertainty


@functools.partial(jax.jit, static_argnames="horizon")
def solve(model: Simulator, state: Array, power: Array, tol: Array, horizon: int) -> Result:
    value, rounding, uncertainty = capacity(model, state, power, horizon)
    # A start that is a few roundings away shows how far the dynamics amplify them.
    fixed = lax.stop_gradient((model, state * tree.nudges(state)[0, 0], power))
    steps, exact = horizon * model.hold, lax.stop_gradient(value)
    moved = jnp.abs(capacity(*fixed, horizon)[0] - exact)
    rounding = moved * max(1, steps**0.5 / 2) + rounding * (2 + steps**0.5)
    result = solver.conclude(solver.Bounds(exact, exact, exact), tol, rounding=rounding)
    result = Result(
        value, result.error, result.status, uncertainty=uncertainty if model.learned else None
    )
    valid = jnp.isfinite(state).all() & (power > 0) & (tol > 0) & jnp.all(model.sensor_std > 0)
    status = jnp.where(valid, Status.DIVERGED, Status.INVALID_INPUT)
    return solver.invalidate(result, ~valid | ~jnp.isfinite(result.error), status)


def solve_all(
    model: Simulator,
    states: Array,
    wanted: Array,
    power: Array,
    tol: Array,
    horizon: int,
    spread: batching.Spread,
    swept: tuple[str, ...] = (),
) -> Result:
    def one(model: Simulator, row: Array, _: None) -> tuple[Result, None]:
        return solve(*sweeps.split(model, row, swept), power, tol, horizon), None

    return batching.run_on(one, states, wanted, spread, common=(model,))


class LinearLookahead:
    """A simulator, a horizon and a power, checked and ready for states."""

    ceiling_advice, sequences, budget = "", None, None

    def __init__(self, model: Simulator, dims: int, horizon: int, tol: Any, power: Any) -> None:
        self.model, self.horizon = model.for_kernels(dims, "linear", horizon), horizon
        self.power = checks.scalars({"power": power}, {})["power"]
        self.tol = checks.tolerance(tol, plans.default_tol(1))
        entries = horizon * model.hold * dims * (dims + model.actions[0].size)
        if entries > MAX_ENTRIES:
            raise checks.TooLargeError(
                f"{horizon * model.hold:,} steps need {entries:.2g} numbers for their slopes, and "
                f"the limit is {MAX_ENTRIES:.2g}; shorten the horizon"
            )
        rank = min(self.model.observed_dims(dims), horizon * model.actions[0].size)
        self.code = self.model.code + LAPACK * (rank > MOST_TURNED)
        room = batching.accelerator_room() // 8 or 2**19
        self.chunk = batching.batch_size(min(room // entries, room // 256))
        self._entries = entries
        self.grain = max(self.chunk // len(batching.devices()) // 2, 1)

    def one(self, state: AnyArray) -> Result:
        return solve(
            self.model, state.astype(checks.working_dtype()), self.power, self.tol, self.horizon
        )

    def many(
        self, states: np.ndarray, weights: bool, swept: tuple[str, ...] = ()
    ) -> tuple[Result, np.ndarray]:
        """Up to `chunk` concrete states. No value has a ceiling."""
        if weights:
            raise ValueError("continuous actions have no list of sequences to keep weights for")
        dealt, wanted, places = batching.deal(states.astype(checks.working_dtype()), self.chunk)
        spread = batching.Spread.of(self.chunk, self._entries, 2**15)
        settings = self.power, self.tol, self.horizon, spread, swept
        kernel = batching.on_one_core(solve_all, "horizon", "spread", "swept")
        found = kernel(spread.replicated(self.model), dealt, wanted, *settings)
        return jax.tree.map(lambda x: np.asarray(x)[places], found), np.zeros(len(states))
