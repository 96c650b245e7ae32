"""Continuous actions under a power limit: the dynamics linearised about doing the least."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jempower import checks
from jempower.base import AnyArray, Model, Quantity, Result, Status, invalidate
from jempower.channels import solver
from jempower.channels.water_filling import MOST_TURNED, water_fill
from jempower.numerics.linalg import cholesky, invert_triangular, product
from jempower.numerics.programs import Facts
from jempower.quantities import rounding, tree


def idle_action(model: Model) -> Array:
    """The point of the actions' range that is nearest to 0."""
    actions = jnp.asarray(model.actions, float)
    return jnp.clip(0, actions.min(0), actions.max(0))


def _lacks_slope(model: Model, state: Array, pushes: Float[Array, "step dim control"]) -> Array:
    """Whether a control has no slope anywhere on the path, yet moves the state at either end."""
    idle, actions = idle_action(model), jnp.asarray(model.actions, float)
    alone = jnp.eye(idle.size, dtype=bool).reshape(-1, *idle.shape)
    tried = [jnp.where(alone, end, idle) for end in (actions.min(0), actions.max(0))]
    after = jax.vmap(model.step, (None, 0))(state, jnp.concatenate([idle[None], *tried]))
    moves = (after[1:] != after[0]).any(1).reshape(2, -1).any(0)
    return (moves & ~pushes.any((0, 1))).any()


def _sensitivities(
    model: Model, state: Array, horizon: int
) -> tuple[Float[Array, "observed input"], Array, Array, Array, Array]:
    """How the observation moves with each action.

    Also the covariances that process noise and the model's ignorance give it, whether the path
    fails, and how each step moves with the action.
    """
    idle = idle_action(model)

    def forward(before: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        after = model.step(before, idle)
        failed = model.has_failed(after)
        return jnp.where(failed, lax.stop_gradient(state), after), (before, failed)

    def backward(effect: Array, slope: Array) -> tuple[Array, Array]:
        return product(effect, slope), effect

    end, (path, failed) = lax.scan(forward, state, length=horizon * model.hold)
    # Only the path has to be found step by step. Its slopes are found all at once.
    slopes, pushes = jax.vmap(jax.jacfwd(model.step, (0, 1)), (0, None))(path, idle)
    pushes = pushes.reshape(*path.shape, -1)
    unsure = jax.vmap(model.latent_std, (0, None))(path, idle)[:, None] if model.learned else None
    carried = lax.scan(
        backward, jax.jacfwd(lambda x: tree.vector(model.observe(x)))(end), slopes, reverse=True
    )[1]
    gains = product(carried, pushes).reshape(horizon, model.hold, carried.shape[1], -1).sum(1)
    chance, epistemic = (
        jnp.zeros((carried.shape[1],) * 2)
        if std is None
        else product(carried * std, (carried * std).mT).sum(0)
        for std in (model.process_std, unsure)
    )
    return jnp.hstack(gains), chance, epistemic, failed.any() | model.has_failed(state), pushes


def _capacity(model: Model, state: Array, power: Array, horizon: int) -> tuple[Array, ...]:
    """The value, which is NaN if the path diverges; the rounding of one step; the uncertainty.

    Then the last two of `_sensitivities`.
    """
    gains, chance, epistemic, failed, pushes = _sensitivities(model, state, horizon)
    std = jnp.broadcast_to(model.sensor_std, len(gains))
    gains, uncertainty = gains / std[:, None], 0 * power
    if model.noisy:
        whole, rest = (
            cholesky(jnp.eye(len(std)) + x / jnp.outer(std, std))
            for x in (chance + epistemic, chance)
        )
        gains = product(invert_triangular(whole), gains)
        uncertainty = lax.stop_gradient(jnp.log(whole.diagonal() / rest.diagonal()).sum())
    sound = (jnp.abs(gains) < 1e15).all()
    value, roundoff = water_fill(jnp.where(sound & ~failed, gains, 0), power)
    return jnp.where(sound | failed, value, jnp.nan), roundoff, uncertainty, failed, pushes


class Linearised(Quantity):
    """The capacity of continuous actions whose squares, summed, have an expectation of `power`.

    The final observation is linearised in the actions, about the point of their range that is
    nearest to 0, and whitened by the noise. With its singular values s, and powers p that are
    water-filled over them, the value is the sum of ln(1 + s^2 p) / 2. It is what `power=` asks for,
    of a simulator or a learned model.
    """

    power: AnyArray
    horizon: int = eqx.field(static=True)
    entries: int = eqx.field(static=True, repr=False)

    label = "empowerment"  # type: ignore[assignment]

    def __init__(self, horizon: int = 3, power: ArrayLike = 1.0) -> None:
        self.horizon, self.entries = checks.whole_number(horizon, "horizon"), 0
        self.power = checks.scalars({"power": power}, {})["power"]

    def describe(self) -> dict[str, Any]:
        return {"horizon": self.horizon, "power": float(self.power)}

    def method(self, model: Model, state: Any, facts: Facts) -> Quantity:
        if model.sensor_std is None or facts.draws or jnp.ndim(state) != 1:
            raise ValueError("power= is for a simulator or a learned model, whose step has slopes")
        steps, dims, controls = self.horizon * model.hold, len(state), model.actions[0].size
        entries = steps * dims * (dims + controls)
        checks.require_room(entries, f"the slopes of {steps:,} steps", "shorten the horizon", 2**26)
        if model.actions.dtype.kind != "f":
            try:
                jax.eval_shape(lambda: model.step(state, idle_action(model)))
            except (TypeError, IndexError) as error:
                raise TypeError(
                    f"power= needs a step that takes any real action, but it fails for floats: {error}"
                ) from error
        method = Linearised(self.horizon, self.power)
        object.__setattr__(method, "entries", entries)
        return method

    def factorises(self, model: Model, state: Any) -> bool:
        return min(model.observed_size(state), self.horizon * model.actions[0].size) > MOST_TURNED

    def sizes(self) -> tuple[int, int]:
        chunk = max(min(2**19 // self.entries, 2048), 1)
        return chunk // 32 * 32 or chunk, max(2**15 // self.entries, 1)

    def solve(
        self, problem: tuple, plan: None, tol: Array, warm_start: None
    ) -> tuple[Result, None]:
        model, state, _ = problem
        value, roundoff, uncertainty, failed, pushes = _capacity(
            model, state, self.power, self.horizon
        )
        # A start that is a few roundings away shows how far the dynamics amplify them.
        fixed = lax.stop_gradient((model, tree.nudged(state, rounding.NUDGE), self.power))
        steps, exact = self.horizon * model.hold, lax.stop_gradient(value)
        moved = jnp.abs(_capacity(*fixed, self.horizon)[0] - exact)
        roundoff = moved * max(1, steps**0.5 / 2) + roundoff * (2 + steps**0.5)
        found = solver.conclude(solver.Bounds(exact, exact, exact), tol, rounding=roundoff)
        # If the path fails, others beside it may not.
        beside = failed & ~model.has_failed(state) & found.converged
        status = jnp.where(beside, Status.LOWER_BOUND, found.status)
        result = Result(
            value, found.error, status, uncertainty=uncertainty if model.learned else None
        )
        if not model.smooth:
            flat = _lacks_slope(fixed[0], lax.stop_gradient(state), pushes) & ~failed
            result = invalidate(result, flat & jnp.isfinite(value), Status.NO_SLOPE)
        valid = jnp.isfinite(state).all() & (self.power > 0) & jnp.all(model.sensor_std > 0)
        status = jnp.where(valid, Status.DIVERGED, Status.INVALID_INPUT)
        return invalidate(result, ~valid | ~jnp.isfinite(found.error), status), None
