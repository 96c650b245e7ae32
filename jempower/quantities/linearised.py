"""Continuous actions under a power limit: the dynamics linearised about doing the least."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jempower import checks
from jempower.base import Model, Quantity
from jempower.channels import solver
from jempower.channels.water_filling import MOST_TURNED, water_fill
from jempower.numerics import xla
from jempower.numerics.linalg import cholesky, invert_triangular, product
from jempower.numerics.programs import Facts
from jempower.numerics.pytrees import AnyArray, replaced
from jempower.quantities import rounding, tree
from jempower.results import Result, Status, invalidate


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


class _Path(NamedTuple):
    """The final observation, linearised."""

    gains: Float[Array, "observed input"]
    chance: Float[Array, "observed observed"]  # the covariance that process noise gives it
    epistemic: Float[Array, "observed observed"]  # and that of a learned model's ignorance
    failed: Array
    pushes: Float[Array, "step dim control"]  # how each step moves with the action


def _linearise(model: Model, state: Array, horizon: int) -> _Path:
    idle, steps = idle_action(model), horizon * model.hold

    def forward(before: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        after = model.step(before, idle)
        failed = model.has_failed(after)
        return jnp.where(failed, lax.stop_gradient(state), after), (before, failed)

    def backward(effect: Array, slope: Array) -> tuple[Array, Array]:
        return product(effect, slope), effect

    end, (path, failed) = lax.scan(forward, state, length=steps)
    # Only the path has to be found step by step. Its slopes are found all at once.
    slopes, pushes = jax.vmap(jax.jacfwd(model.step, (0, 1)), (0, None))(path, idle)
    pushes = pushes.reshape(*path.shape, -1)
    sensing = jax.jacfwd(lambda x: tree.vector(model.observe(x)))(end)
    carried = lax.scan(backward, sensing, slopes, reverse=True)[1]
    gains = product(carried, pushes).reshape(horizon, model.hold, len(sensing), -1).sum(1)
    unsure = jax.vmap(model.latent_std, (0, None))(path, idle) if model.learned else None
    noise = None
    if model.process_std is not None:
        noise = jax.vmap(model.noise_std, (0, None))(path, idle)
    chance, epistemic = (
        jnp.zeros((len(sensing),) * 2)
        if std is None
        else product(carried * std[:, None], (carried * std[:, None]).mT).sum(0)
        for std in (noise, unsure)
    )
    failed = failed.any() | model.has_failed(state)
    gains = gains.swapaxes(0, 1).reshape(len(sensing), -1)
    return _Path(gains, chance, epistemic, failed, pushes)


def _drift(model: Model, state: Array, gains: Array, horizon: int) -> Float[Array, ""]:
    """The share by which rounding may have changed the gains.

    It is seen in the response to one sequence of actions, on a path that is nudged at every step.
    """
    idle, rng = idle_action(model), np.random.default_rng(0)
    signs = rng.choice([-1.0, 1.0], (horizon, *idle.shape)).astype(state.dtype)
    nudges = rng.choice([-1.0, 1.0], horizon * model.hold).astype(state.dtype) * rounding.NUDGE

    def forward(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
        before = tree.nudged(carry[0], inputs[0])
        return jax.jvp(model.step, (before, idle), (carry[1], inputs[1])), None

    end, moved = lax.scan(forward, (state, 0 * state), (nudges, signs.repeat(model.hold, 0)))[0]
    response = jax.jvp(lambda x: tree.vector(model.observe(x)), (end,), (moved,))[1]
    change = (response - (gains * signs.ravel()).sum(1)) / model.sensor_std
    size = jnp.linalg.norm(gains / jnp.reshape(model.sensor_std, (-1, 1)))
    return jnp.nan_to_num(jnp.linalg.norm(change) / (size + 1), nan=1.0)


def _capacity(model: Model, path: _Path, power: Array) -> tuple[Array, Array, Array]:
    """The value, which is NaN if the path diverges; the effect of one rounding; the uncertainty."""
    std = jnp.broadcast_to(model.sensor_std, len(path.gains))
    gains, uncertainty = path.gains / std[:, None], 0 * power
    if model.noisy:
        whole, rest = (
            cholesky(jnp.eye(len(std)) + x / jnp.outer(std, std))
            for x in (path.chance + path.epistemic, path.chance)
        )
        gains = product(invert_triangular(whole), gains)
        uncertainty = lax.stop_gradient(jnp.log(whole.diagonal() / rest.diagonal()).sum())
    sound = (jnp.abs(gains) < 1e15).all()
    value, roundoff = water_fill(jnp.where(sound & ~path.failed, gains, 0), power)
    return jnp.where(sound | path.failed, value, jnp.nan), roundoff, uncertainty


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
                    f"power= needs a step that takes any real action, but floats fail: {error}"
                ) from error
        return replaced(self, entries=entries)

    def factorises(self, model: Model, state: Any) -> bool:
        return min(model.observed_size(state), self.horizon * model.actions[0].size) > MOST_TURNED

    def sizes(self) -> tuple[int, int]:
        chunk = max(min(2**20 // self.entries, 8192), 1)
        return chunk // 32 * 32 or chunk, max(2**15 // self.entries, 1)

    def solve(
        self, problem: tuple, plan: None, tol: Array, warm_start: None
    ) -> tuple[Result, None]:
        model, state, _ = problem
        path, steps = _linearise(model, state, self.horizon), self.horizon * model.hold
        value, roundoff, uncertainty = _capacity(model, path, self.power)
        exact, failed = lax.stop_gradient(value), path.failed
        roundoff *= 2 + steps**0.5
        drift = _drift(
            *lax.stop_gradient((model, xla.after(path.gains, state), path.gains)), self.horizon
        )
        roundoff += jnp.where(failed, 0, drift * min(path.gains.shape) / 2)
        found = solver.conclude(solver.Bounds(exact, exact, exact), tol, rounding=roundoff)
        # If the path fails, others beside it may not.
        beside = failed & ~model.has_failed(state) & found.converged
        status = jnp.where(beside, Status.LOWER_BOUND, found.status)
        doubt = (
            model.doubt(uncertainty, state, state[None], ~failed[None]) if model.learned else None
        )
        result = Result(value, found.error, status, uncertainty=doubt)
        if not model.smooth:
            flat = (
                _lacks_slope(*lax.stop_gradient((model, xla.after(drift, state), path.pushes)))
                & ~failed
            )
            result = invalidate(result, flat & jnp.isfinite(value), Status.NO_SLOPE)
        valid = jnp.isfinite(state).all() & (self.power > 0) & jnp.all(model.sensor_std > 0)
        status = jnp.where(valid, Status.DIVERGED, Status.INVALID_INPUT)
        return invalidate(result, ~valid | ~jnp.isfinite(found.error), status), None
