"""Kernels that run in float64 inside a float32 program, with no global switch.

A Gaussian process's weights are large and of both signs, so float32 loses its predictions. But JAX
narrows float64 arguments, and batches and differentiates a traced function only after any
`jax.enable_x64` block has ended. So arrays travel as their bits, and a kernel brings its own rules.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float


def pack(tree: Any) -> Any:
    """float64 arrays as pairs of 32-bit integers, which pass through JAX unchanged."""
    return jax.tree.map(lambda x: np.array(x, float, order="C")[..., None].view(np.uint32), tree)


def unpack(tree: Any) -> Any:
    """The NumPy arrays that `pack` was given."""
    return jax.tree.map(lambda x: np.ascontiguousarray(x).view(float)[..., 0], tree)


Kernel = Callable[[Any, Array], Array]


def _batched(kernel: Kernel, lanes: int) -> Callable:
    @jax.custom_batching.custom_vmap
    def run(packed: Any, rows: Array) -> Array:
        with jax.enable_x64():
            return in_double(packed, rows)

    @jax.jit
    def in_double(packed: Any, rows: Array) -> Array:
        arrays = jax.tree.map(lambda x: lax.bitcast_convert_type(x, jnp.float64), packed)
        # Groups of equal size, since a remainder would be compiled on its own.
        groups = -(-len(rows) // lanes)
        width = -(-len(rows) // groups)
        padded = jnp.pad(rows, [(0, groups * width - len(rows)), (0, 0)], "edge")
        found = lax.map(
            functools.partial(kernel, arrays),
            padded.astype(jnp.float64),
            batch_size=width if lanes > 1 else None,
        )
        return found[: len(rows)].astype(rows.dtype)

    @run.def_vmap
    def _(size: int, batched: list, packed: Any, rows: Array) -> tuple[Array, bool]:
        def spread(x: Array, is_batched: bool) -> Array:
            return x if is_batched else jnp.broadcast_to(x, (size, *x.shape))

        rows = spread(rows, batched[1])
        if any(jax.tree.leaves(batched[0])):
            models = jax.tree.map(spread, packed, batched[0])
            return lax.map(lambda one: run(*one), (models, rows)), True
        found = run(packed, rows.reshape(-1, rows.shape[2]))
        return found.reshape(size, -1, *found.shape[1:]), True

    return run


def _with_slopes(kernel: Kernel) -> Kernel:
    def extended(arrays: Any, row: Array) -> Array:
        slopes, value = jax.jacfwd(lambda x: (kernel(arrays, x),) * 2, has_aux=True)(row)
        return jnp.concatenate([value[..., None], slopes], -1)

    return extended


def rowwise(kernel: Kernel, lanes: int) -> Callable[[Any, Float[Array, "row input"]], Array]:
    """`kernel(arrays, row)` in float64 on every row, for any use under jit, vmap and grad.

    The result takes packed arrays and rows, and is differentiable in the rows. Up to `lanes` rows
    run at once; with 1, a branch in the kernel stays a branch.
    """
    run = jax.custom_jvp(_batched(kernel, lanes))
    derivative = functools.cache(lambda: rowwise(_with_slopes(kernel), max(lanes // 4, 1)))

    @run.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        both = derivative()(*primals)
        moves = jnp.expand_dims(tangents[1], range(1, both.ndim - 1))
        return both[..., 0], (both[..., 1:] * moves).sum(-1)

    return run
