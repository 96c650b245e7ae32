"""Taking over from `jax.vmap`, for work that must not simply run in lockstep."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

# Warm starts stay within blocks this long. Maps are cut into chunks between blocks, so that their
# values do not depend on the number of cores.
BLOCK = 32


def member(operands: Any, axes: Any, index: Any) -> Any:
    """One member of a batch, or several. Leaves whose axis is None belong to all."""
    leaves, structure = jax.tree.flatten(operands)
    pairs = zip(leaves, structure.flatten_up_to(axes), strict=True)  # type: ignore[attr-defined]
    return jax.tree.unflatten(structure, [x if axis is None else x[index] for x, axis in pairs])


def in_turns(
    function: Callable[[Any, Any], tuple[Any, Any]],
    operands: Any,
    axes: Any,
    order: Int[Array, " member"],
    count: Int[Array, ""] | int,
    lanes: int,
    cold_start: Any = None,
) -> Any:
    """`function` on the first `count` members in `order`, `lanes` at a time. Results in that order.

    The members are traced, so one compilation serves every choice, and the others cost no time.
    `function(member, warm_start)` returns its result and a warm start for the next member. That is
    `cold_start` for the first member in each `BLOCK` of the batch.
    """
    groups = jnp.pad(order, (0, -len(order) % lanes), "edge").reshape(-1, lanes)

    @jax.jit  # So that it is traced once, not once more for its shapes.
    def group(index: Array, warm: Any) -> tuple[Any, Any]:
        if lanes > 1:
            inputs = member(operands, axes, groups[index])
            return jax.vmap(lambda one: function(one, None)[0], (axes,), 0, None, lanes)(
                inputs
            ), warm
        # Not through vmap, which makes a loop mask its whole carry.
        blocks = (groups[k, 0] // BLOCK for k in (index, jnp.maximum(index - 1, 0)))
        warm = jax.tree.map(functools.partial(jnp.where, jnp.equal(*blocks)), warm, cold_start)
        result, after = function(member(operands, axes, groups[index, 0]), warm)
        return jax.tree.map(lambda x: jnp.asarray(x)[None], result), None if warm is None else after

    def store(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        new, warm = group(index, carry[1])
        put = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return jax.tree.map(put, carry[0], new), warm

    shapes = jax.eval_shape(group, jnp.int32(0), cold_start)[0]
    empty = jax.tree.map(lambda x: jnp.zeros((len(groups), *x.shape), x.dtype), shapes)
    trips = jnp.int32((count + lanes - 1) // lanes)
    results = lax.fori_loop(jnp.int32(0), trips, store, (empty, cold_start))[0]
    return jax.tree.map(lambda x: x.reshape(groups.size, *x.shape[2:])[: len(order)], results)


def where_wanted(
    wanted: Bool[Array, " member"],
    function: Callable,
    operands: Any,
    axes: Any,
    lanes: int,
    old: Any,
) -> Any:
    """`function` on the wanted members, `lanes` at a time, and `old` for the others."""
    # In 32 bits, since a program may be lowered after the `jax.enable_x64` that it was traced in.
    everyone, ranks = jnp.arange(len(wanted), dtype="i"), jnp.cumsum(wanted, dtype="i") - 1
    order = jnp.full_like(everyone, lax.argmax(wanted, 0, jnp.int32))
    order = order.at[jnp.where(wanted, ranks, len(wanted))].set(everyone, mode="drop")
    new = in_turns(lambda x, _: (function(x), None), operands, axes, order, wanted.sum(), lanes)
    return jax.tree.map(
        lambda x, y: jnp.where(wanted.reshape(-1, *[1] * (x.ndim - 1)), x[ranks], y), new, old
    )


@jax.custom_batching.custom_vmap
def anywhere(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether it holds for any member of the enclosing vmaps. A branch on that stays a branch."""
    return condition


anywhere.def_vmap(lambda size, batched, conditions: (anywhere(conditions.any()), False))


def collected(on_batch: Callable[[Any, Any, int], Any], operand: Any) -> Any:
    """What `on_batch(operands, axes, size)` gives for one member.

    Enclosing vmaps, however many, only lengthen the batch. `axes` holds 0 for the leaves that
    differ between its members, and None for the others. It cannot be differentiated.
    """
    leaves, structure = jax.tree.flatten(operand)

    def for_batch(batched: list[bool], size: int) -> Callable:
        @jax.custom_batching.custom_vmap
        def run(*leaves: Any) -> Any:
            axes = jax.tree.unflatten(structure, [0 if x else None for x in batched])
            return on_batch(jax.tree.unflatten(structure, leaves), axes, size)

        @run.def_vmap
        def _(count: int, outer: list[bool], *leaves: Any) -> tuple[Any, Any]:
            def merged(x: Any, is_outer: bool, is_inner: bool) -> Any:
                if not (is_outer or is_inner):
                    return x
                x = x if is_outer else x[None]
                x = x if is_inner else x[:, None]
                return jnp.broadcast_to(x, (count, size, *x.shape[2:])).reshape(
                    count * size, *x.shape[2:]
                )

            either = list(map(max, outer, batched))
            found = for_batch(either, count * size)(*map(merged, leaves, outer, batched))
            found = jax.tree.map(lambda x: x.reshape(count, size, *x.shape[1:]), found)
            return found, jax.tree.map(lambda _: True, found)

        return run

    return jax.tree.map(lambda x: x[0], for_batch([False] * len(leaves), 1)(*leaves))
