"""Users' functions as parts of a pytree."""

import hashlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jempower import checks


class Function(eqx.Module):
    """Any callable as a pytree of arrays. A neural network's weights stay leaves."""

    arrays: Any
    rest: Any = eqx.field(static=True)

    @classmethod
    def of(cls, function: Any, name: str) -> "Function":
        if not callable(function):
            raise TypeError(f"{name} must be a function, got {function!r:.60}")
        if isinstance(function, cls):
            return function
        return cls(*eqx.partition(function, eqx.is_array))

    def __call__(self, *args: Any) -> Array:
        with jax.default_matmul_precision("highest"):
            return jnp.asarray(eqx.combine(self.arrays, self.rest)(*args))


class Memo(dict):
    """A model's own cache. All are equal, so that it is no part of what JAX compiles for."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Memo)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return 0


def fingerprint(function: Callable, *arguments: Any) -> str:
    """A digest of what `function` computes now, with the values that it closes over."""
    traced = jax.make_jaxpr(lambda *xs: function(*xs))(*arguments)  # A new function is not cached.
    digest = hashlib.sha256(str(traced.jaxpr).encode())
    for constant in traced.consts:
        if not checks.is_traced(constant):
            is_key = jnp.issubdtype(constant.dtype, jax.dtypes.prng_key)
            digest.update(
                np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes()
            )
    return digest.hexdigest()
