"""Taking over from `jax.vmap`, for work that must not simply run in lockstep."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def member(operands: Any, axes: Any, index: Any) -> Any:
    """One member of a batch, or several. Leaves whose axis is None belong to all."""
    leaves, structure = jax.tree.flatten(operands)
    pairs = zip(leaves, structure.flatten_up_to(axes), strict=True)  # type: ignore[attr-defined]
    return jax.tree.unflatten(structure, [x if axis is None else x[index] for x, axis in pairs])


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
