"""The empowerment of one state."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jempower import checks
from jempower.base import Model, Quantity
from jempower.channels.plans import Plan
from jempower.numerics.pytrees import PyTree
from jempower.quantities import tree
from jempower.quantities.linearised import Linearised
from jempower.quantities.open_loop import OpenLoop
from jempower.results import Result, Status
from jempower.runtime import devices
from jempower.runtime.executor import Executor
from jempower.shortfalls import THIN, shortfalls, warn_once


def require_model(model: Any) -> None:
    if not isinstance(model, Model):
        hint = "; call it first" if callable(model) else ""
        raise TypeError(
            f"model must be a Simulator, a TabularMDP or another Model, got {model!r:.60}{hint}"
        )


def as_quantity(
    quantity: Any, horizon: int | None, plan: Any = None, budget: Any = None, power: Any = None
) -> Quantity:
    """What the options of a public call ask for."""
    if quantity is not None:
        if not isinstance(quantity, Quantity):
            raise TypeError(f"quantity must be one from jempower.quantities, got {quantity!r:.60}")
        if any(x is not None for x in (horizon, plan, budget, power)):
            raise ValueError("with quantity=, give horizon, plan, budget and power to the quantity")
        return quantity
    horizon = 3 if horizon is None else horizon
    if power is None:
        return OpenLoop(horizon, budget, plan)
    if plan is not None or budget is not None:
        raise ValueError("power= is for a simulator, and goes with no plan and no budget")
    return Linearised(horizon, power)


def one_state(model: Model, state: Any) -> PyTree:
    require_model(model)
    state = model.as_states(state, "state")
    if model.state_ndim is not None and state.ndim != model.state_ndim:
        raise ValueError(f"state must be one state, got shape {state.shape}; use empowerment_map")
    return state


def refuse_if_too_large(status: np.ndarray, model: Model) -> None:
    """Raise if not one of these states could be solved in memory."""
    if np.all(status == Status.TOO_LARGE):
        cause = Status.TOO_LARGE.message.partition(";")[0]
        raise checks.TooLargeError(f"{cause}. {tree.advice(max(model.num_actions, 2))}")


@checks.standard_promotion()
def empowerment(
    model: Model,
    state: Any,
    horizon: int | None = None,
    *,
    quantity: Quantity | None = None,
    tol: ArrayLike | None = None,
    plan: Plan | None = None,
    budget: int | None = None,
    power: ArrayLike | None = None,
    key: Any = 0,
) -> Result:
    """The capacity, in nats, from a state's action sequences to what is seen after them.

    Pure: it works under jit, vmap and grad. There, a bad state gives NaN and a status.

    Args:
        model: A `Simulator`, an `Environment`, a `TabularMDP` or a learned model.
        state: One state: a vector, a table's integer or an environment's pytree.
        horizon: The number of actions in a sequence; 3 by default.
        quantity: Another question than that of `horizon`, from `jempower.quantities`.
        tol: The error asked for. By default 1e-5 for tables, 1e-3 for one or two observed
            dimensions, 5e-3 for more, and 0.01 wherever outcomes may be sampled or searched.
        plan: How to integrate a simulator's outcomes. By default it is chosen to meet `tol`.
        budget: For long horizons, the most prefixes to extend at each step. If any are dropped,
            the status says that the value is a lower bound. By default all are kept.
        power: For continuous actions, the limit on the expected sum of their squares over the
            sequence. The dynamics are then linearised. This is another quantity than the
            empowerment of the model's own list of actions.
        key: A seed or a `jax.random` key, for whatever is sampled.

    Returns:
        `.sequences[i]` lists the action indices that have weight `.distribution[i]`. Of several
        sequences with one outcome, only one is listed. Under jit all are, and they may share
        the weight.
    """
    state = one_state(model, state)
    quantity = as_quantity(quantity, horizon, plan, budget, power)
    with devices.suited_to(float64=model.learned):
        result = Executor.reused(quantity, model, state, tol, key).one(state)
    if not checks.is_traced(result):
        refuse_if_too_large(result.status, model)
        warn_once(shortfalls(result) + [f"at this state {THIN}"] * bool(result.thin))
    return result
