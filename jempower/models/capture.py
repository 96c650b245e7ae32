"""Users' functions as parts of a pytree."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jaxtyping import Array

from jempower import checks

# Marks in a fingerprint, and the operations that earn them.
OPAQUE, LAPACK, LONG = " and a callback", " and LAPACK", " and long"
_MARKED = {
    OPAQUE: "(pure|io)_callback",
    LAPACK: r"= (cholesky|eigh?|geqrf|geqp3|lu|qr|schur|svd|tri(angular|diagonal)_solve)\b",
    LONG: r"\A(.*\n){2000}",
}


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


def digest(arrays: Iterable[Any], text: str = "") -> str:
    """A hash of the text, and of the shapes and contents of the arrays that are not traced."""
    hashed = hashlib.sha256(text.encode())
    for array in arrays:
        if not checks.is_traced(array):
            is_key = isinstance(array, jax.Array) and jnp.issubdtype(
                array.dtype, jax.dtypes.prng_key
            )
            array = np.asarray(jax.random.key_data(array) if is_key else array, order="C")
            hashed.update(str(array.shape).encode())
            hashed.update(array.reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()


def _constants(jaxpr: Any) -> Iterator[Any]:
    """The values that a program holds, at any depth. Its text shows only some of them."""
    yield from getattr(jaxpr, "consts", ())
    for equation in getattr(jaxpr, "eqns", ()):
        yield from (x.val for x in equation.invars if isinstance(x, Literal))
        for param in equation.params.values():
            for inner in param if isinstance(param, tuple | list) else [param]:
                yield from _constants(inner)


def fingerprint(function: Callable, *arguments: Any) -> str:
    """A digest of what `function` computes now, with the values that it closes over.

    It is the same in every process. If it calls back into Python, where nothing can be seen, it
    holds `OPAQUE`. If it factorises matrices, it holds `LAPACK`, and if it is slow to compile,
    `LONG`.
    """
    traced = jax.make_jaxpr(lambda *xs: function(*xs))(*arguments)  # A new function is not cached.
    text = re.sub(r" at (0x[0-9a-f]+|\S+\.py:\d+)", "", str(traced.jaxpr))
    marks = [mark for mark, pattern in _MARKED.items() if re.search(pattern, text)]
    return "".join([digest(_constants(traced), text), *marks])
