"""Integration and linear control, shared by the mechanical systems."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jempower import checks
from jempower.models.simulator import Simulator
from jempower.numerics.pytrees import AnyArray

TURN = 2 * math.pi
SUBSTEPS = 4
SIGNED = "gravity", "friction", "gains"


class Mechanism(Simulator):
    """A built-in system, whose sizes must be positive in a sweep too."""

    __init__, __repr__ = Simulator.__init__, Simulator.__repr__

    @property
    def smooth(self) -> bool:
        return self.dynamics.source is None

    def completed(self, params: dict[str, Array]) -> dict[str, Array]:
        checks.scalars({key: x for key, x in params.items() if key not in SIGNED}, {})
        return params


def runge_kutta(rates: Callable[..., tuple], state: Array, duration: ArrayLike) -> tuple:
    """The state's dimensions after `duration`, by four classical Runge-Kutta substeps.

    They stay apart throughout, since XLA vectorises a loop poorly if it ends in a stack.
    """
    h = duration / SUBSTEPS

    def substep(_: int, x: tuple) -> tuple:
        k = [rates(*x)]
        for share in 0.5, 0.5, 1.0:
            k.append(rates(*(at + share * h * rate for at, rate in zip(x, k[-1], strict=True))))
        return tuple(
            at + h / 6 * (a + 2 * b + 2 * c + d) for at, a, b, c, d in zip(x, *k, strict=True)
        )

    # Unrolled, the substeps compile several times slower and XLA recomputes their shared terms.
    return lax.fori_loop(0, SUBSTEPS, substep, tuple(state))


def sin(x: Array) -> Array:
    """jnp.sin, within two roundings. In float32 it is a series, since XLA's is scalar on CPU."""
    if x.dtype != jnp.float32:
        return jnp.sin(x)
    half_turns = lax.round(x / math.pi, lax.RoundingMethod.TO_NEAREST_EVEN)
    # Pi in two parts, of which the first is so short that its multiples are exact.
    rest = (x - half_turns * 3.140625) - half_turns * (math.pi - 3.140625)
    series: ArrayLike = 0.0
    for power in range(11, 1, -2):
        series = (series + (-1) ** (power // 2) / math.factorial(power)) * rest**2
    value = rest + rest * series
    return jnp.where(half_turns.astype(int) & 1, -value, value)


def lqr_gains(a: AnyArray, b: AnyArray) -> AnyArray:
    """K such that u = -K x minimises the integral of |x|^2 + u^2, where dx/dt = a x + b u.

    Newton's iteration for the sign of the Hamiltonian matrix, which is differentiable for JAX
    arrays and exact to float64 for NumPy's.
    """
    xp, n = a.__array_namespace__(), len(a)
    sign = xp.block([[a, -xp.outer(b, b)], [-xp.eye(n), -a.T]])
    for _ in range(14):
        scale = xp.abs(xp.linalg.det(sign)) ** (0.5 / n)
        sign = (sign / scale + scale * xp.linalg.inv(sign)) / 2
    # The stable subspace, spanned by [I; P], is the null space of sign + I.
    shifted = sign + xp.eye(2 * n)
    q, r = xp.linalg.qr(shifted[:, n:])
    return b @ xp.linalg.solve(r, -q.T @ shifted[:, :n])
