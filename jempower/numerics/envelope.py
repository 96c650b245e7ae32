"""Gradients of a capacity, without differentiating through the solver.

By the envelope theorem, the capacity has the gradient of the mutual information at the best
weights, with those weights held fixed.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jempower.numerics.pytrees import replaced


@jax.custom_jvp
def _first_order_only(channel: Any) -> Any:
    return channel


@_first_order_only.defjvp
def _refuse(primals: tuple, tangents: tuple) -> tuple:
    raise NotImplementedError(
        "second derivatives of a capacity are not available: they depend on how the best "
        "distribution moves. Take finite differences of the gradient"
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach(gradient: Callable, value: Array, channel: Any, *context: Any) -> Array:
    return value


@_attach.defjvp
def _attach_jvp(gradient: Callable, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value, channel, *context = primals
    slopes = gradient(_first_order_only(channel), *context)
    # A value of NaN has a gradient of NaN, rather than that of the stand-in that was solved.
    terms = jax.tree.map(
        lambda slope, move: ((slope + 0 * value) * move).sum(), slopes, tangents[1]
    )
    return value, functools.reduce(jnp.add, jax.tree.leaves(terms))


def with_gradient(result: Any, gradient: Callable, channel: Any, *context: Any) -> Any:
    """Make `result.value` differentiable in `channel`, a pytree of floats.

    `gradient(channel, result.distribution, *context)` gives the gradient of the information.
    It runs only under differentiation.
    """
    value = _attach(gradient, result.value, channel, result.distribution, *context)
    return replaced(result, value=value)


def refused_if(lacks: Any, value: Array, reason: str) -> Array:
    """The value, whose gradient is an error if it `lacks` one, or NaN if that is not yet known."""

    @jax.custom_jvp
    def guarded(value: Array, lacks: Any) -> Array:
        return value

    @guarded.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        if not isinstance(primals[1], jax.core.Tracer) and primals[1]:
            raise ValueError(reason)
        return primals[0], tangents[0] * jnp.where(primals[1], jnp.nan, 1)

    return guarded(value, lacks)
