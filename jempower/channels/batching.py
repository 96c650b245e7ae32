"""Running a kernel that was written for one channel on some members of a batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int


def lanes_for(batch: int, entries: int) -> int:
    """How many channels of this size to solve in lockstep.

    A batched loop runs until its slowest member ends, and pushes each member out of the cache, so
    a CPU takes one at a time. An accelerator needs many to be busy.
    """
    return 1 if jax.default_backend() == "cpu" else max(1, min(batch, 2**27 // entries))


def run_on(
    kernel: Callable[[Any], Any],
    batch: Any,
    members: Int[Array, " batch"],
    count: Int[Array, ""],
    lanes: int,
) -> Any:
    """`kernel` on the first `count` of `members`, in that order, and zeros for the rest.

    `count` is traced, so one compilation serves every count, and padding costs no time.
    """
    members = jnp.pad(members, (0, -len(members) % lanes), mode="edge").reshape(-1, lanes)

    def group(index: Array | int) -> Any:
        if lanes == 1:  # Not through vmap, which makes a loop mask its whole carry.
            one = kernel(jax.tree.map(lambda x: x[members[index, 0]], batch))
            return jax.tree.map(lambda x: x[None], one)
        return jax.vmap(kernel)(jax.tree.map(lambda x: x[members[index]], batch))

    def store(index: Array, results: Any) -> Any:
        return jax.tree.map(lambda all_, new: all_.at[index].set(new), results, group(index))

    group = jax.jit(group)  # So that it is traced once, not once more for its shapes.
    empty = jax.tree.map(
        lambda x: jnp.zeros((len(members), *x.shape), x.dtype), jax.eval_shape(group, jnp.int32(0))
    )
    results = lax.fori_loop(jnp.int32(0), (count + lanes - 1) // lanes, store, empty)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)


def only_if(needed: Bool[Array, ""], kernel: Callable[[Any], Any], operand: Any, old: Any) -> Any:
    """`kernel(operand)` if `needed`, and otherwise `old`, at no cost, even under vmap.

    A batched `lax.cond` runs both branches for every member and holds all their memory at once.
    Here the members that need the kernel take turns, and the loop around them skips the turns
    when no member does.
    """

    @jax.custom_batching.sequential_vmap
    def in_turn(needed: Array, operand: Any, old: Any) -> Any:
        return lax.cond(needed, lambda: kernel(operand), lambda: old)

    def once(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        return jnp.zeros_like(carry[0]), in_turn(carry[0], operand, carry[1])

    return lax.while_loop(lambda carry: carry[0], once, (needed, old))[1]
