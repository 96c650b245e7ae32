"""Work in float64 inside a float32 program, with no global switch.

JAX narrows float64 arguments, and batches and differentiates a traced function only after any
`jax.enable_x64` block has ended. So arrays travel as their bits, and a kernel brings its own rules.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jempower.numerics.vmaps import collected, in_turns, member, where_wanted


def pack(tree: Any) -> Any:
    """float64 arrays as pairs of 32-bit integers, which pass through JAX unchanged."""
    return jax.tree.map(lambda x: np.array(x, float, order="C")[..., None].view(np.uint32), tree)


def unpack(tree: Any) -> Any:
    """The NumPy arrays that `pack` was given."""
    return jax.tree.map(lambda x: np.ascontiguousarray(x).view(float)[..., 0], tree)


class Bits(eqx.Module):
    """The float64 leaves of a pytree, packed into one array that can travel beside it."""

    packed: Any  # [*batch, number, 2]
    leaves: tuple[int, ...] = eqx.field(static=True, default=())

    @classmethod
    def of(cls, tree: Any, batch: tuple[int, ...] = ()) -> "Bits":
        found = {
            k: x.reshape(*batch, -1)
            for k, x in enumerate(jax.tree.leaves(tree))
            if isinstance(x, np.ndarray | np.generic) and x.dtype == np.float64 and x.size
        }
        return cls(pack(np.concatenate([*found.values()], -1)) if found else None, tuple(found))

    def widen(self, tree: Any) -> Any:
        """The pytree in float64, with all the digits that it had. Inside `jax.enable_x64`."""
        (leaves, structure), start = jax.tree.flatten(tree), 0
        for k, x in enumerate(leaves):
            if k in self.leaves:
                bits = self.packed[start : (start := start + math.prod(x.shape))]
                leaves[k] = lax.bitcast_convert_type(bits, jnp.float64).reshape(x.shape)
            elif x.dtype == np.float32:
                leaves[k] = x.astype(jnp.float64)
        return jax.tree.unflatten(structure, leaves)


def in_float64(function: Callable[[Any], Any], operand: Any) -> Any:
    """`function(operand)` inside `jax.enable_x64`, under vmap too. It must return 32-bit arrays."""
    function = jax.jit(function)  # Each enclosing vmap asks for it again.

    def on_batch(operands: Any, axes: Any, size: int) -> Any:
        with jax.enable_x64():
            return jax.jit(jax.vmap(function, (axes,), axis_size=size))(operands)

    return collected(on_batch, lax.stop_gradient(operand))


Kernel = Callable[[Any, Array], Array]


def _batched(kernel: Kernel, lanes: int, wanted: Kernel | None) -> Callable:
    kernel = jax.jit(kernel)  # Each enclosing vmap asks for it again.

    @jax.jit
    def on_rows(packed: Any, rows: Array) -> Array:
        arrays = jax.tree.map(lambda x: lax.bitcast_convert_type(x, jnp.float64), packed)
        # Groups of equal size, since the last is filled up.
        width = -(-len(rows) // -(-len(rows) // lanes))
        wide, order, count = rows.astype(jnp.float64), jnp.arange(len(rows)), len(rows)

        def one(row: Array, _: None) -> tuple[Array, None]:
            return kernel(arrays, row).astype(rows.dtype), None

        if wanted is None:
            return in_turns(one, wide, 0, order, count, width)
        chosen = jax.vmap(functools.partial(wanted, arrays))(wide)
        return where_wanted(chosen, lambda x: one(x, None)[0], wide, 0, width, 0)

    def on_batch(operands: tuple, axes: tuple, size: int) -> Array:
        with jax.enable_x64():
            if jax.tree.leaves(axes[0]):  # Several models take turns.
                return lax.map(lambda k: on_rows(*member(operands, axes, k)), jnp.arange(size))
            packed, rows = operands
            rows = jnp.broadcast_to(rows, (size, *rows.shape[-2:]))
            found = on_rows(packed, rows.reshape(-1, rows.shape[2]))
            return found.reshape(size, -1, *found.shape[1:])

    return lambda packed, rows: collected(on_batch, (packed, rows))


def _with_slopes(kernel: Kernel) -> Kernel:
    def extended(arrays: Any, row: Array) -> Array:
        slopes, value = jax.jacfwd(lambda x: (kernel(arrays, x),) * 2, has_aux=True)(row)
        return jnp.concatenate([value[..., None], slopes], -1)

    return extended


def rowwise(
    kernel: Kernel, lanes: int, wanted: Kernel | None = None
) -> Callable[[Any, Float[Array, "row input"]], Array]:
    """`kernel(arrays, row)` in float64 on every row, for any use under jit, vmap and grad.

    The result takes packed arrays and rows, and is differentiable in the rows. Up to `lanes` rows
    run at once. Rows that are not `wanted(arrays, row)` give zeros, and cost nothing.
    """
    run = jax.custom_jvp(_batched(kernel, lanes, wanted))
    derivative = functools.cache(lambda: rowwise(_with_slopes(kernel), max(lanes // 4, 1), wanted))

    @run.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        both = derivative()(*primals)
        moves = jnp.expand_dims(tangents[1], range(1, both.ndim - 1))
        return both[..., 0], (both[..., 1:] * moves).sum(-1)

    return run
