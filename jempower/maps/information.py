"""Mutual information under a given distribution, to compare with empowerment."""

import math
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jempower import checks
from jempower.base import Model, Result
from jempower.channels import discrete, stacked
from jempower.maps.driver import compute
from jempower.maps.job import Job
from jempower.maps.result import EmpowermentMap
from jempower.models.sparse import compressed
from jempower.quantities import tree
from jempower.quantities.empowerment import require_model
from jempower.quantities.open_loop import Information
from jempower.shortfalls import shortfalls, warn_once


def _policy(distribution: Any, actions: int, horizon: int) -> np.ndarray:
    """Chances for each action, or for each sequence in dictionary order."""
    if isinstance(distribution, Result) and distribution.sequences is not None:
        if distribution.sequences.shape[1] != horizon:
            raise ValueError(
                f"the distribution is for horizon {distribution.sequences.shape[1]}, not {horizon}"
            )
        count = tree.count_sequences(actions, horizon, way_out="or give a weight for each action")
        places = distribution.sequences @ tree.place_values(actions, horizon)
        distribution = np.bincount(places, distribution.distribution, count)
    policy = (
        np.ones(actions) / actions
        if distribution is None
        else checks.as_floats(distribution, "distribution")
    )
    if checks.is_traced(policy):
        raise TypeError("mutual_information cannot be traced")
    listed = horizon * math.log(actions) < 40 and policy.shape in (
        (actions**horizon,),
        (actions,) * min(horizon, 64),
    )
    if policy.shape != (actions,) and not listed:
        raise ValueError(
            f"distribution must have a weight for each of the {actions} actions, or for each of "
            f"the {actions}^{horizon} sequences; got shape {policy.shape}. "
            "For the best weights of a state, pass its whole result"
        )
    return discrete.as_weights(policy.ravel(), "distribution", policy.size) / policy.sum()


@checks.standard_promotion()
def mutual_information(
    source: Any,
    states: Any = None,
    horizon: int = 3,
    *,
    distribution: Any = None,
    tol: ArrayLike | None = None,
    progress: bool | None = None,
) -> EmpowermentMap | Result:
    """What the outcome tells of actions that are drawn from a given distribution, in nats.

    Empowerment is its maximum over distributions. It cannot be traced.

    Args:
        source: A model, for which the result is a map, as from `empowerment_map`; or a channel
            of shape [action, outcome].
        states: One state or many, as for `empowerment_map`.
        distribution: A weight for each action, drawn anew at every step; or one for each sequence,
            with an axis for each step or flattened; or a whole result of `empowerment`, whose
            weights belong to its merged sequences. Uniform by default.
    """
    if isinstance(source, Model) or callable(source) or states is not None:
        require_model(source)
        horizon = checks.whole_number(horizon, "horizon")
        quantity = Information(_policy(distribution, source.num_actions, horizon), horizon)
        return compute(Job(source, states, quantity, tol), progress)
    rows = discrete.as_channel(source).astype(float)
    if checks.is_traced(rows):
        raise TypeError("mutual_information cannot be traced")
    stack = stacked.Stack(compressed(rows / rows.sum(1, keepdims=True)), np.array([0, len(rows)]))
    value = stack.information(_policy(distribution, len(rows), 1))[0]
    result = stacked.exact(value, checks.tolerance(tol, discrete.DEFAULT_TOL))
    warn_once(shortfalls(result))
    return result
