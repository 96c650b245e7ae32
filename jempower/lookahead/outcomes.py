"""From a simulator's tree to Gaussian outcomes, and the sequences that give none."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jempower.channels import mixture as mixtures
from jempower.channels import solver
from jempower.channels.arithmetic import wrap
from jempower.channels.mixture import Mixture
from jempower.lookahead import tree
from jempower.models.simulator import Simulator
from jempower.results import Result, Status


class Fate(NamedTuple):
    """What became of the sequences that the mixture leaves out."""

    failure: Int[Array, ""]  # the first sequence that failed, or -1
    survivors: Bool[Array, ""]  # whether any did not fail
    status: Int[Array, ""]  # CONVERGED, unless there is no answer


def _nudge_size(
    model: Simulator, nudged: Float[Array, "2 probe dim"], seen: Float[Array, "probe observed"]
) -> Array:
    """For each probe, how far one rounding moves the observation, in deviations."""
    moves = jax.vmap(jax.vmap(model.observe))(nudged) - seen
    moves = wrap(moves, np.array([p or 0.0 for p in model.observed_periods or [0]]))
    # A state that merely sits on a threshold minds a nudge in only one direction.
    return jnp.nan_to_num(jnp.abs(moves / model.sensor_std).max(2)).min(0) / tree.NUDGE


def _roundoff(model: Simulator, expanded: tree.Tree, seen: Array, once: Array, steps: int) -> Array:
    """How far rounding may have moved an outcome, given how far rounding the observation does."""
    probes, leaves = expanded.probes, expanded.leaves
    if model.sensor is not None:  # It may take a small difference of large numbers.
        nudged = leaves.state[probes] * tree.nudges(leaves.state[0])
        once = jnp.maximum(once, _nudge_size(model, nudged, seen[probes]).max())
    # Every step can round the same way, by half a unit. Chaotic dynamics then amplify that.
    amplified = jnp.where(
        leaves.failed[probes], 0, _nudge_size(model, expanded.nudged, seen[probes])
    )
    # What chaos adds differs from sequence to sequence, so over many it averages out.
    share = min(1, 3 / len(seen) ** 0.5)
    return jnp.maximum(once * (1 + steps) / 2, share * amplified.mean())


@functools.partial(jax.jit, static_argnames="horizon")
def outcomes(model: Simulator, state: Float[Array, " dim"], horizon: int) -> tuple[Mixture, Fate]:
    """What can be seen after each sequence."""
    expanded = tree.expand(model, state, horizon)
    leaves = expanded.leaves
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
    roundoff = _roundoff(model, expanded, seen, mixture.roundoff, horizon * model.hold)
    mixture = dataclasses.replace(mixture, roundoff=jax.lax.stop_gradient(roundoff))
    status = jnp.select(
        [~valid, diverged], [Status.INVALID_INPUT, Status.DIVERGED], Status.CONVERGED
    )
    failure = jnp.where(leaves.failed.any(), jnp.argmax(leaves.failed), -1)
    return mixture, Fate(failure, active.any(), status)


@jax.jit
def with_fate(result: Result, fate: Fate) -> Result:
    """Add failure, an outcome that is never confused with another: exp(capacity) grows by 1."""
    failed = fate.failure >= 0
    value = jnp.where(failed & fate.survivors, jnp.logaddexp(result.value, 0), result.value)
    share = jnp.where(failed, jnp.exp(-value), 0)
    is_failure = jnp.arange(len(result.distribution)) == fate.failure
    weights = jnp.where(is_failure, share, (1 - share) * result.distribution)
    result = Result(value, result.error, result.status, weights)
    return solver.invalidate(result, fate.status != Status.CONVERGED, fate.status)
