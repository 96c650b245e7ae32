"""Sums, logarithms and exponentials that keep their accuracy in float32."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jempower.numerics.xla import at_least, dot, in_block


def tree_sum(x: Float[Array, "... term"]) -> Float[Array, "..."]:
    """x.sum(-1) in blocks, and blocks of blocks. Added in turn, n terms can be n roundings off."""
    block = 128
    while x.shape[-1] > block:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % block)])
        x = dot(x.reshape(-1, block), jnp.ones(block, x.dtype)).reshape(*x.shape[:-1], -1)
    return dot(x, jnp.ones(x.shape[-1], x.dtype))


def safe_log(x: Array) -> Array:
    """log(x), but finite at 0, in value and in gradient."""
    return jnp.log(_positive(x))


def _positive(x: Array) -> Array:
    return at_least(x, jnp.finfo(x.dtype).tiny ** 0.9)


def _polynomial(function: Callable, low: float, high: float, degree: int) -> Callable:
    """Close to `function` on this interval, and 0 at 0."""
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.linspace(0, np.pi, 64))
    terms = np.linalg.lstsq(x[:, None] ** np.arange(degree, 0, -1), function(x))[0].tolist()
    return lambda x: functools.reduce(lambda y, term: (y + term) * x, terms[1:], terms[0] * x)


_log1p = _polynomial(np.log1p, 0.5**0.5 - 1, 2**0.5 - 1, 7)
_exp2m1 = _polynomial(lambda x: 2**x - 1, -0.5, 0.5, 5)


@jax.custom_jvp
@functools.partial(jax.jit, inline=True)
def _log(x: Array) -> Array:
    bits = lax.bitcast_convert_type(x, jnp.int32)
    power = (bits - np.float32(0.5**0.5).view(np.int32)) >> 23
    rest = lax.bitcast_convert_type(bits - (power << 23), x.dtype)
    return _log1p(rest - 1) + math.log(2) * power.astype(x.dtype)


@jax.custom_jvp
@functools.partial(jax.jit, inline=True)
def _exp(x: Array) -> Array:
    x = at_least(x / math.log(2), -126.0)
    power = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    scale = lax.bitcast_convert_type((power.astype(jnp.int32) + 127) << 23, x.dtype)
    return scale + scale * _exp2m1(x - power)


_log.defjvps(lambda change, _, x: change / x)
_exp.defjvps(lambda change, value, _: change * value)


def quick_log(x: Array) -> Array:
    """`safe_log` of finite numbers, to a few roundings. A CPU takes half the time."""
    return _log(_positive(x)) if x.dtype == np.float32 and not in_block.value else safe_log(x)


def quick_exp(x: Array) -> Array:
    """exp(x) up to x = 88, as if x were rounded once more. A CPU takes half the time."""
    return _exp(x) if x.dtype == np.float32 and not in_block.value else jnp.exp(x)
