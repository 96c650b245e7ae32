"""Running a kernel that was written for one channel on some members of a batch."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jempower import checks

# Hints stay within blocks this long. Maps are cut into chunks between blocks, so that their values
# do not depend on the number of cores.
BLOCK = 32
# A small kernel is kept to one core. A large one spreads over all by itself, and threads take
# turns at it so that its memory is needed once.
SMALL_ENTRIES, LARGE_ENTRIES = 2**14, 2**24
_large_kernel = threading.Lock()


def lanes_for(batch: int, entries: int) -> int:
    """How many channels of this size to solve in lockstep.

    A batched loop runs until its slowest member ends, and pushes each member out of the cache, so
    a CPU takes one at a time. An accelerator needs many to be busy.
    """
    return 1 if jax.default_backend() == "cpu" else max(1, min(batch, 2**27 // entries))


@functools.cache
def _one_core_options() -> dict[str, Any]:
    """XLA options that compile small products inline, rather than call a threaded library."""
    options = {"xla_cpu_multi_thread_eigen": False, "xla_cpu_experimental_ynn_fusion_type": ""}
    try:
        jax.jit(jnp.negative, compiler_options=options).lower(1.0).compile()
    except jax.errors.JaxRuntimeError:  # They gain a tenth, and XLA promises nothing of them.
        return {}
    return options


@functools.cache
def _jitted(function: Callable, small: bool, static: tuple[str, ...]) -> Callable:
    options = _one_core_options() if small and jax.default_backend() == "cpu" else None
    return jax.jit(function, static_argnames=static, compiler_options=options)


def on_one_core(function: Callable, *static: str) -> Callable:
    """`function` under jit, as a small kernel unless it is called inside another."""

    def run(*arguments: Any, **options: Any) -> Any:
        outermost = not checks.is_traced(arguments) and not checks.under_jit()
        return _jitted(function, outermost, static)(*arguments, **options)

    return run


def call(function: Callable, entries: int, batch: int, *arguments: Any, **static: Any) -> Any:
    """Run `function(*arguments, lanes=..., **static)` under jit, and wait for its NumPy arrays.

    `entries` is the size of the largest array for one of the `batch` members.
    """
    static["lanes"] = lanes_for(batch, entries)
    jitted = _jitted(function, entries <= SMALL_ENTRIES, tuple(static))
    with _large_kernel if entries > LARGE_ENTRIES else contextlib.nullcontext():
        return jax.device_get(jitted(*arguments, **static))


def run_on(
    kernel: Callable[[Any, Any], tuple[Any, Any]],
    batch: Any,
    members: Int[Array, " batch"],
    count: Int[Array, ""],
    lanes: int,
    blank: Any = None,
) -> Any:
    """`kernel` on the first `count` of `members`, in that order, and zeros for the rest.

    `count` is traced, so one compilation serves every count, and padding costs no time.

    `kernel(member, hint)` returns its result and a hint for the next member. The hint is `blank`
    for the first member in each `BLOCK` of the batch, and for all if several lanes run at once.
    """
    members = jnp.pad(members, (0, -len(members) % lanes), mode="edge").reshape(-1, lanes)

    @jax.jit  # So that it is traced once, not once more for its shapes.
    def group(index: Array, hint: Any) -> tuple[Any, Any]:
        if lanes > 1:
            inputs = jax.tree.map(lambda x: x[members[index]], batch)
            return jax.vmap(lambda one: kernel(one, blank)[0])(inputs), hint
        # Not through vmap, which makes a loop mask its whole carry.
        member = members[index, 0]
        fresh = member // BLOCK != members[jnp.maximum(index - 1, 0), 0] // BLOCK
        hint = jax.tree.map(lambda x, y: jnp.where(fresh, x, y), blank, hint)
        result, hint = kernel(jax.tree.map(lambda x: x[member], batch), hint)
        return jax.tree.map(lambda x: x[None], result), hint

    def store(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        new, hint = group(index, carry[1])
        return jax.tree.map(lambda all_, part: all_.at[index].set(part), carry[0], new), hint

    shapes = jax.eval_shape(group, jnp.int32(0), blank)[0]
    empty = jax.tree.map(lambda x: jnp.zeros((len(members), *x.shape), x.dtype), shapes)
    results, _ = lax.fori_loop(
        jnp.int32(0), jnp.int32((count + lanes - 1) // lanes), store, (empty, blank)
    )
    return jax.tree.map(lambda x: x.reshape(members.size, *x.shape[2:]), results)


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
