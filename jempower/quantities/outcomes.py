"""From a simulator's tree to Gaussian outcomes, and the sequences that give none."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jempower.base import Result, Status
from jempower.channels import mixture as mixtures
from jempower.channels import own_noise, solver
from jempower.channels.mixture import Mixture
from jempower.models import propagation
from jempower.models.simulator import Simulator
from jempower.numerics.angles import turns, wrap
from jempower.numerics.linalg import cholesky
from jempower.quantities import pruning, tree


class Fate(NamedTuple):
    """What became of the sequences that the mixture leaves out, and how far to trust the rest."""

    failure: Int[Array, ""]  # the first sequence that failed, or -1
    survivors: Bool[Array, ""]  # whether any did not fail
    status: Int[Array, ""]  # CONVERGED, unless there is no answer
    uncertainty: Float[Array, ""] | None  # of a learned model, in nats
    pruned: pruning.Pruned | None


def _nudge_size(
    model: Simulator, nudged: Float[Array, "2 probe dim"], seen: Float[Array, "probe observed"]
) -> Array:
    """For each probe, how far one rounding moves the observation, in deviations."""
    moves = jax.vmap(jax.vmap(model.observe))(nudged) - seen
    moves = wrap(moves, turns(model.observed_periods))
    # A state that merely sits on a threshold minds a nudge in only one direction.
    return jnp.nan_to_num(jnp.abs(moves / model.sensor_std).max(2)).min(0) / tree.NUDGE


def _roundoff(model: Simulator, expanded: tree.Tree, once: Array, steps: int) -> Array:
    """How far rounding may have moved an outcome, given how far rounding the observation does."""
    # Every step can round the same way, by half a unit. Chaotic dynamics then amplify that.
    if expanded.probes is None:
        return once * (1 + steps) / 2
    states = expanded.probes.state.reshape(3, 2, -1)
    plain = jax.vmap(model.observe)(states[0])
    if model.sensor is not None:  # It may take a small difference of large numbers.
        nudged = states[0] * tree.nudges(states[0, 0])
        once = jnp.maximum(once, _nudge_size(model, nudged, plain).max())
    amplified = jnp.where(expanded.probes.failed[:2], 0, _nudge_size(model, states[1:], plain))
    # What chaos adds differs from sequence to sequence, so over many it averages out.
    share = min(1, 3 / len(expanded.leaves.state) ** 0.5)
    return jnp.maximum(once * (1 + steps) / 2, share * amplified.mean())


def _observe(model: Simulator, leaves: tree.Node) -> tuple[Array, Array | None]:
    """The observations' means, and their covariances before the sensor's noise."""
    if leaves.covariance is None or model.sensor is None:
        return jax.vmap(model.observe)(leaves.state), leaves.covariance
    through = functools.partial(propagation.through, model.observe, periods=model.sensor_periods)
    return jax.vmap(through)(leaves.state, leaves.covariance)[:2]


def _uncertain_mixture(
    model: Simulator, seen: Array, spreads: Array, std: Array, active: Array
) -> Mixture:
    periods = model.observed_periods or (None,) * len(std)
    order = np.argsort([bool(period) for period in periods], kind="stable")
    factors = cholesky((spreads + jnp.diag(std**2))[:, order][:, :, order])
    # Where a spread dwarfs the sensor's noise, rounding can lose that noise from the factor.
    diagonal = jnp.maximum(factors.diagonal(0, 1, 2), std[order])
    factors = jnp.where(np.eye(len(std), dtype=bool), diagonal[:, None], factors)
    return mixtures.with_own_noise(seen[:, order], factors, active, [periods[k] for k in order])


def _uncertainty(
    model: Simulator, leaves: tree.Node, spreads: Array, std: Array, steps: int
) -> Array:
    """The mean entropy that the model's ignorance adds to an outcome."""
    assert leaves.doubt is not None
    chance = 0 if model.process_std is None else steps * model.process_std**2
    shares = (leaves.doubt / jnp.maximum(leaves.doubt + chance, 1e-30)).max(1)[:, None, None]
    whole, rest = (
        own_noise.log_volumes(cholesky(x / jnp.outer(std, std) + jnp.eye(len(std))))
        for x in (spreads, (1 - shares) * spreads)
    )
    added = jnp.where(leaves.failed, 0, jnp.nan_to_num(whole - rest, nan=20, neginf=20))
    return added.sum() / jnp.maximum((~leaves.failed).sum(), 1)


@functools.partial(jax.jit, static_argnames=("horizon", "budget"))
def outcomes(
    model: Simulator, state: Float[Array, " dim"], horizon: int, budget: int | None = None
) -> tuple[Mixture, Fate]:
    """What can be seen after each sequence, or after those that a budget of prefixes keeps."""
    if budget is None:
        expanded, pruned = tree.expand(model, state, horizon), None
    else:
        expanded, pruned = pruning.expand(model, state, horizon, budget)
    leaves, steps = expanded.leaves, horizon * model.hold
    seen, spreads = _observe(model, leaves)
    valid = jnp.isfinite(state).all() & jnp.all(
        jnp.isfinite(model.sensor_std) & (model.sensor_std > 0)
    )
    std = jnp.broadcast_to(jnp.where(valid, model.sensor_std, 1), seen.shape[1:])
    finite = (jnp.abs(seen / std) < mixtures.FARTHEST).all(1) & jnp.isfinite(leaves.state).all(1)
    if spreads is not None:
        finite &= (spreads.diagonal(0, 1, 2) ** 0.5 < mixtures.FARTHEST * std).all(1)
    diverged = (~finite & ~leaves.failed).any()
    active = ~leaves.failed & valid & ~diverged
    seen, uncertainty = jnp.where(active[:, None], seen, 0), None
    if spreads is None:
        mixture = mixtures.with_shared_noise(
            seen, std, active, model.observed_periods, model.images
        )
    else:
        spreads = jnp.where(active[:, None, None], spreads, 0)
        mixture = _uncertain_mixture(model, seen, spreads, std, active)
        if model.learned:
            uncertainty = jax.lax.stop_gradient(_uncertainty(model, leaves, spreads, std, steps))
    roundoff = _roundoff(model, expanded, mixture.roundoff, steps)
    mixture = dataclasses.replace(mixture, roundoff=jax.lax.stop_gradient(roundoff))
    status = jnp.select(
        [~valid, diverged], [Status.INVALID_INPUT, Status.DIVERGED], Status.CONVERGED
    )
    failure = jnp.where(leaves.failed.any(), jnp.argmax(leaves.failed), -1)
    return mixture, Fate(failure, active.any(), status, uncertainty, pruned)


@jax.jit
def with_fate(result: Result, fate: Fate) -> Result:
    """Add failure, an outcome that is never confused with another: exp(capacity) grows by 1."""
    failed = fate.failure >= 0
    value = jnp.where(failed & fate.survivors, jnp.logaddexp(result.value, 0), result.value)
    share = jnp.where(failed, jnp.exp(-value), 0)
    is_failure = jnp.arange(len(result.distribution)) == fate.failure
    weights = jnp.where(is_failure, share, (1 - share) * result.distribution)
    result = Result(value, result.error, result.status, weights, uncertainty=fate.uncertainty)
    if fate.pruned is not None:
        status = pruning.status_after(result.status, fate.pruned.radius)
        result = dataclasses.replace(result, status=status, sequences=fate.pruned.sequences)
    return solver.invalidate(result, fate.status != Status.CONVERGED, fate.status)
