"""Mutual information under a given distribution, to compare with empowerment."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jempower import checks
from jempower.base import Model
from jempower.channels import discrete, gaussian, stacked
from jempower.maps.driver import compute
from jempower.maps.job import Job
from jempower.maps.result import EmpowermentMap
from jempower.models.sparse import compressed
from jempower.numerics.pytrees import AnyArray
from jempower.quantities import tree
from jempower.quantities.empowerment import require_model
from jempower.quantities.open_loop import Information
from jempower.quantities.outcomes import Channel
from jempower.results import Result, Status, invalidate
from jempower.runtime.executor import Executor
from jempower.shortfalls import shortfalls, warn_once


def _as_weights(distribution: Any, actions: int, horizon: int) -> AnyArray:
    if isinstance(distribution, Result) and distribution.sequences is not None:
        if distribution.sequences.shape[1] != horizon:
            raise ValueError(
                f"the distribution is for horizon {distribution.sequences.shape[1]}, not {horizon}"
            )
        count = tree.count_sequences(actions, horizon, way_out="or give a weight for each action")
        places = distribution.sequences @ tree.place_values(actions, horizon)
        if checks.is_traced(distribution):
            return jnp.zeros(count).at[places].add(distribution.distribution)
        return np.bincount(places, distribution.distribution, count)
    if distribution is None:
        return np.ones(actions) / actions
    return checks.as_floats(distribution, "distribution")


def _policy(distribution: Any, actions: int, horizon: int, batch: tuple = ()) -> AnyArray:
    """Chances for each action, or for each sequence in dictionary order; perhaps by state."""
    policy = _as_weights(distribution, actions, horizon)
    shapes = [(actions,)]
    if horizon * math.log(actions) < 40:
        shapes += [(actions**horizon,), (actions,) * min(horizon, 64)]
    if policy.shape in shapes:
        return discrete.as_weights(policy.ravel(), "distribution", policy.size) / policy.sum()
    if policy.shape not in [(*batch, *shape) for shape in shapes]:
        raise ValueError(
            f"distribution must have a weight for each of the {actions} actions, or for each of "
            f"the {actions}^{horizon} sequences, perhaps for each state; got shape {policy.shape}. "
            "For the best weights of a state, pass its whole result"
        )
    policy = policy.reshape(math.prod(batch), -1)
    if not checks.is_traced(policy) and not (good := checks.are_distributions(policy)).all():
        discrete.as_weights(
            policy[good.argmin()], f"distribution[{good.argmin()}]", policy.shape[1]
        )
    return policy / policy.sum(1, keepdims=True)


def _checked(result: Result, given: Any, actions: int, horizon: int, policy: Array) -> Result:
    """Under a trace, weights that are no distribution give NaN."""
    totals = _as_weights(given, actions, horizon).reshape(policy.shape).sum(-1)
    valid = (policy >= 0).all(-1) & (abs(totals - 1) <= checks.SUM_TOLERANCE)
    plain = Result(result.value, result.error, result.status)
    return invalidate(plain, ~valid, Status.INVALID_INPUT)


def _traced(model: Model, states: Any, horizon: int, distribution: Any, tol: Any) -> Result:
    """A pytree is one state, as for `empowerment`."""
    states = model.as_states(model.default_states if states is None else states, "states")
    batch = () if model.state_ndim is None else states.shape[: states.ndim - model.state_ndim]
    policy = _policy(distribution, model.num_actions, horizon, batch)

    def one(state: Any, policy: Array) -> Result:
        found = Executor(Information(policy, horizon), model, state, tol).traced(state)
        return Result(found.value, found.error, found.status)

    if batch:
        flat = jnp.reshape(states, (-1, *states.shape[len(batch) :]))
        found = jax.vmap(one, (0, 0 if policy.ndim > 1 else None))(flat, policy)
    else:
        found = one(states, policy)
    found = _checked(found, distribution, model.num_actions, horizon, policy)
    return jax.tree.map(lambda x: x.reshape(batch), found)


def _of_model(
    model: Any, states: Any, horizon: int, distribution: Any, tol: Any, progress: Any
) -> Any:
    require_model(model)
    horizon, actions = checks.whole_number(horizon, "horizon"), model.num_actions
    if checks.is_traced(model, states, distribution, tol):
        return _traced(model, states, horizon, distribution, tol)
    job = Job(model, states, Information(np.ones(actions) / actions, horizon), tol)
    policy = _policy(distribution, actions, horizon, job.shape)
    job = Job(model, states, Information(policy[0] if policy.ndim > 1 else policy, horizon), tol)
    job.policies = policy if policy.ndim > 1 else None
    return compute(job, progress)


def _of_table(channel: Any, distribution: Any, tol: Any) -> Result:
    rows, tol = (
        discrete.as_channel(channel).astype(float),
        checks.tolerance(tol, discrete.DEFAULT_TOL),
    )
    policy = _policy(distribution, len(rows), 1)
    if checks.is_traced(rows, policy, tol):
        found = discrete.table_information(*checks.in_working_precision((rows, policy, tol)))
        found = invalidate(found, ~checks.are_distributions(rows).all(), Status.INVALID_INPUT)
        return _checked(found, distribution, len(rows), 1, policy)
    stack = stacked.Stack(compressed(rows / rows.sum(1, keepdims=True)), np.array([0, len(rows)]))
    warn_once(shortfalls(result := stacked.exact(stack.information(policy)[0], tol)))
    return result


@checks.standard_promotion()
def mutual_information(
    source: Any,
    states: Any = None,
    horizon: int = 3,
    *,
    distribution: Any = None,
    covariances: Any = None,
    tol: ArrayLike | None = None,
    progress: bool | None = None,
) -> EmpowermentMap | Result:
    """What the outcome tells of actions that are drawn from a given distribution, in nats.

    Empowerment is its maximum over distributions. It works under jit, vmap and grad, and then
    gives a `Result`.

    Args:
        source: A model, for which the result is a map, as from `empowerment_map`; a `Channel`; a
            table of shape [action, outcome]; or, with `covariances`, means of shape [action, dim].
        states: One state or many, as for `empowerment_map`.
        distribution: A weight for each action, drawn anew at every step; or one for each sequence,
            with an axis for each step or flattened; or either of those for each state; or a whole
            result of `empowerment`, whose weights belong to its merged sequences. By default, even.
        covariances: As for `gaussian_mixture_capacity`.
    """
    if isinstance(source, Channel):
        (model, state), horizon = source.source, source.sequences.shape[1]
        if model.state_ndim is None and not checks.is_traced(model, state, distribution, tol):
            state = jax.tree.map(lambda x: x[None], state)
        found = _of_model(model, state, horizon, distribution, tol, False)
        return Result(*(x.reshape(()) for x in (found.value, found.error, found.status)))
    if covariances is not None:
        policy = _policy(distribution, len(source), 1)
        found = gaussian.solve(source, covariances, tol, policy=policy)
        return (
            _checked(found, distribution, len(source), 1, policy)
            if checks.is_traced(policy)
            else found
        )
    if isinstance(source, Model) or callable(source) or states is not None:
        return _of_model(source, states, horizon, distribution, tol, progress)
    return _of_table(source, distribution, tol)
