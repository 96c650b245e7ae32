"""The empowerment of one state."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jempower import checks
from jempower.base import AnyArray, Result, Status
from jempower.channels.plans import Plan
from jempower.models.simulator import Simulator
from jempower.models.tabular import TabularMDP
from jempower.quantities.continuous import ContinuousLookahead
from jempower.quantities.linearised import LinearLookahead
from jempower.quantities.tabular import TabularLookahead
from jempower.shortfalls import shortfalls, warn_once

Model = Simulator | TabularMDP
Lookahead = ContinuousLookahead | LinearLookahead | TabularLookahead


def require_model(model: Any) -> None:
    if not isinstance(model, Model):
        hint = "; call it first" if callable(model) else ""
        raise TypeError(f"model must be a Simulator or a TabularMDP, got {model!r:.60}{hint}")


def lookahead_for(
    model: Model,
    state_shape: tuple[int, ...],
    horizon: int,
    tol: Any,
    plan: Plan | None,
    budget: int | None = None,
    power: ArrayLike | None = None,
) -> Lookahead:
    """What solves this kind of model."""
    horizon = checks.whole_number(horizon, "horizon")
    if power is not None:
        if not isinstance(model, Simulator) or plan is not None or budget is not None:
            raise ValueError("power= is for a simulator, and goes with no plan and no budget")
        return LinearLookahead(model, state_shape[0], horizon, tol, power)
    if isinstance(model, Simulator):
        return ContinuousLookahead(model, state_shape[0], horizon, tol, plan, budget)
    if plan is not None:
        raise ValueError("a plan is for Gaussian outcomes; a TabularMDP takes none")
    return TabularLookahead(model, horizon, tol, budget)


def one_state(model: Model, state: Any) -> AnyArray:
    require_model(model)
    state = model.as_states(state, "state")
    if state.ndim != model.state_ndim:
        raise ValueError(f"state must be one state, got shape {state.shape}; use empowerment_map")
    return state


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
    budget: int | None = None,
    power: ArrayLike | None = None,
) -> Result:
    """The capacity, in nats, from a state's action sequences to what is seen after them.

    Pure: it works under jit, vmap and grad. There, a bad state gives NaN and a status.

    Args:
        model: A `Simulator`, a learned model or a `TabularMDP`.
        state: One state: a vector, or for a table an integer. For many, use `empowerment_map`.
        horizon: The number of actions in a sequence.
        tol: The error asked for. By default 1e-5 for tables, 1e-3 for one or two observed
            dimensions, and 5e-3 for more.
        plan: How to integrate a simulator's outcomes. By default it is chosen to meet `tol`.
        budget: For long horizons, the most prefixes to extend at each step. If any are dropped,
            the status says that the value is a lower bound. By default all are kept.
        power: For continuous actions, the limit on the expected sum of their squares over the
            sequence. The dynamics are then linearised about actions of 0. This is another
            quantity than the empowerment of the model's own list of actions.

    Returns:
        `.sequences[i]` lists the action indices that have weight `.distribution[i]`. Of several
        sequences with one outcome, only one is listed. Under jit all are, and they may share
        the weight.
    """
    state = one_state(model, state)
    result = lookahead_for(model, state.shape, horizon, tol, plan, budget, power).one(state)
    if not checks.is_traced(result):
        refuse_if_too_large(result.status, horizon)
        warn_once(shortfalls(result))
    return result
