"""What a kernel does for one member of a batch. Everything here is pure."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jempower import checks
from jempower.base import Model, Quantity
from jempower.numerics import envelope, float64
from jempower.numerics.pytrees import AnyArray, PyTree, replaced
from jempower.results import Result, Status
from jempower.runtime import batching

# Among a member's swept values, the name of its own distribution over sequences.
POLICY = "own policy"


class Shared(NamedTuple):
    """What all states have in common, as a kernel takes it."""

    quantity: Quantity
    model: Any
    bits: float64.Bits | None  # of the model, if its rounding is measured
    key: AnyArray
    tol: AnyArray
    fallback_tol: AnyArray = None  # if it differs


class Member(NamedTuple):
    state: PyTree
    swept: dict[str, AnyArray]  # its own values of the model's numbers
    bits: float64.Bits | None = None  # of those two
    number: AnyArray = np.uint32(0)


def _asked(shared: Shared, one: Member) -> Quantity:
    return shared.quantity.for_member(one.swept[POLICY]) if POLICY in one.swept else shared.quantity


def prepare(shared: Shared, one: Member) -> PyTree:
    def model_at(model: Any, swept: dict[str, Array]) -> Model:
        swept = {name: x for name, x in swept.items() if name != POLICY}
        return model.swept(swept) if swept else model

    def wide(function: Callable, *arguments: Any) -> Any:
        def run(operand: tuple) -> Any:
            model, bits, own, own_bits, arguments = operand
            state, swept = own_bits.widen(own)
            return function(model_at(bits.widen(model), swept), state, *arguments)

        return float64.in_float64(run, (shared.model, shared.bits, one[:2], one.bits, arguments))

    key = jax.random.fold_in(checks.as_key(shared.key), one.number)
    model = model_at(shared.model, one.swept)
    if shared.bits is None:
        return _asked(shared, one).prepare(model, one.state, key)
    return _asked(shared, one).prepare_exactly(model, one.state, key, wide)


def _typed(result: Result) -> Result:
    value, error = (jnp.asarray(x, checks.working_dtype()) for x in (result.value, result.error))
    return replaced(result, value=value, error=error, status=jnp.int8(result.status))


def trimmed(result: Result, quantity: Quantity) -> Result:
    """Without the weights of padding."""
    if result.distribution is None or (sequences := quantity.sequences) is None:
        return result
    return replaced(result, distribution=result.distribution[..., : len(sequences)])


def prepare_member(shared: Shared, one: Member, _: None) -> tuple[PyTree, None]:
    return prepare(shared, one), None


def solve_member(shared: Shared, one: Member, warm: Any, plan: Any) -> tuple[Result, Any]:
    result, warm = _asked(shared, one).solve(prepare(shared, one), plan, shared.tol, warm)
    return _typed(result), warm


def start_member(shared: Shared, one: Member, plan: Any) -> Any:
    return shared.quantity.cold_start(jax.eval_shape(prepare, shared, one), plan)


def solve_prepared(tol: Array, problem: PyTree, warm: Any, plan: Any, *methods: Callable) -> tuple:
    return methods[0](problem, plan, tol, warm)


def start_prepared(tol: Array, problem: PyTree, plan: Any, *methods: Callable) -> Any:
    return methods[1](problem, plan)


def answer(shared: Shared, one: Member, *, aim: float) -> tuple[Result, Array]:
    """Also whether it lacks a gradient."""
    problem = prepare(shared, one)
    return walk(shared, one, problem, aim), shared.quantity.lacks_gradient(problem, shared.tol)


def _has_gradient(quantity: Quantity) -> bool:
    return type(quantity).with_gradient is not Quantity.with_gradient


def walk(shared: Shared, one: Member, problem: PyTree, aim: float, sparing: bool = False) -> Result:
    """Try each plan until one is large enough. Pure and differentiable.

    With `sparing` there is only the first, and what needs more or a fallback is `PLAN_TOO_SMALL`.
    """
    quantity = shared.quantity
    plans = quantity.plans(problem, aim)[: 1 if sparing else None]

    def solve(plan: Any, operand: tuple) -> Result:
        return _typed(operand[0].solve(operand[1], plan, operand[2], None)[0])

    operand, result = (quantity, problem, shared.tol), None
    deferred = jnp.asarray(quantity.defers(lax.stop_gradient(problem), shared.tol))
    own_gradient = _has_gradient(quantity)
    if len(plans) == 1 and not own_gradient:
        result = solve(plans[0], operand)
    else:
        branch = batching.only_if if own_gradient else _differentiable_if
        operand = lax.stop_gradient(operand) if own_gradient else operand
        for plan in plans:
            missed = result is None or (result.status == Status.PLAN_TOO_SMALL) & ~deferred
            result = branch(missed, functools.partial(solve, plan), operand, result)
    assert result is not None
    if own_gradient:
        result = quantity.with_gradient(problem, result, lax.stop_gradient(shared.tol), plans)
    result = trimmed(result, quantity)
    if quantity.fallback is not None and sparing:
        status = jnp.where(deferred, jnp.int8(Status.PLAN_TOO_SMALL), result.status)
        result = replaced(result, status=status)
    elif quantity.fallback is not None:
        old, other = result, quantity.fallback
        tol = shared.tol if shared.fallback_tol is None else shared.fallback_tol
        aim = aim if shared.fallback_tol is None else other.default_tol

        def fall_back(operand: tuple) -> Result:
            found = answer(*operand, aim=aim)[0]
            return replaced(found, uncertainty=None, ceiling=None)

        def known(operand: tuple, found: Result) -> Result:
            own = prepare(*operand)
            return operand[0].quantity.with_gradient(
                own, found, operand[0].tol, other.plans(own, aim)
            )

        plain = replaced(old, uncertainty=None, ceiling=None)
        both = Shared(other, shared.model, None, shared.key, tol), one._replace(bits=None)
        missed = deferred | (old.status == Status.PLAN_TOO_SMALL)
        result = _differentiable_if(
            missed, fall_back, both, plain, known if _has_gradient(other) else None
        )
        result = replaced(result, uncertainty=old.uncertainty)
    return result


def _differentiable_if(
    needed: Any, function: Callable, operand: Any, old: Any, known: Callable | None = None
) -> Result:
    """`batching.only_if` for results, whose value can be differentiated in the operand.

    `known(operand, result)` stands for the function in its gradient, to spare solving again.
    """
    needed, fixed = jnp.asarray(needed), lax.stop_gradient(operand)
    new = batching.only_if(needed, function, fixed, lax.stop_gradient(old))

    def gradient(floats: Any, _: Any, needed: Array, rest: Any, found: Result) -> Any:
        def value(floats: Any, rest: Any, found: Result) -> Array:
            whole = eqx.combine(floats, rest)
            return (known(whole, found) if known else function(whole)).value

        zeros = jax.tree.map(jnp.zeros_like, floats)
        return batching.only_if(needed, lambda x: jax.grad(value)(*x), (floats, rest, found), zeros)

    floats, rest = eqx.partition(operand, eqx.is_inexact_array)
    new = envelope.with_gradient(new, gradient, floats, needed, rest, new)
    value = new.value if old is None else jnp.where(needed, new.value, old.value)
    return replaced(new, value=value)
