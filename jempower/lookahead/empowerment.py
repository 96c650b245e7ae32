"""The empowerment of one state."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jempower import checks
from jempower.channels.plans import Plan
from jempower.lookahead.continuous import ContinuousLookahead
from jempower.models.simulator import Simulator
from jempower.results import Result, Status, shortfalls, warn_once

Model = Simulator


def require_model(model: Any) -> None:
    if not isinstance(model, Model):
        hint = "; call it first" if callable(model) else ""
        raise TypeError(
            f"model must be a jempower model, such as a Simulator, got {model!r:.60}{hint}"
        )


def refuse_if_too_large(status: np.ndarray, horizon: int) -> None:
    """Raise if not one of these states could be solved in memory."""
    if np.all(status == Status.TOO_LARGE):
        raise checks.TooLargeError(f"at horizon {horizon}, {Status.TOO_LARGE.message}")


def empowerment(
    model: Model,
    state: Any,
    horizon: int = 3,
    *,
    tol: ArrayLike | None = None,
    plan: Plan | None = None,
) -> Result:
    """The capacity, in nats, from a state's action sequences to what is seen after them.

    Pure: it works under jit, vmap and grad. There, a bad state gives NaN and a status.

    Args:
        model: A `Simulator`.
        state: One state. For many, use `empowerment_map`.
        horizon: The number of actions in a sequence.
        tol: The error asked for. By default 1e-3 for one or two observed dimensions, and 5e-3
            for more.
        plan: How to integrate. By default it is chosen to meet `tol`.

    Returns:
        `.sequences[i]` lists the action indices that have weight `.distribution[i]`. Of several
        sequences with one outcome, only one is listed; under jit the others have weight 0.
    """
    require_model(model)
    horizon = checks.whole_number(horizon, "horizon")
    state = model.as_states(state, "state")
    if state.ndim != 1:
        raise ValueError(f"state must be one state, got shape {state.shape}; use empowerment_map")
    result = ContinuousLookahead(model, len(state), horizon, tol, plan).one(state)
    if not checks.is_traced(result):
        refuse_if_too_large(result.status, horizon)
        warn_once(shortfalls(result))
    return result
