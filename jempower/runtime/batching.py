"""Running a kernel that was written for one channel on some members of a batch, on every device."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool

from jempower import checks

# Hints stay within blocks this long. Maps are cut into chunks between blocks, so that their values
# do not depend on the number of cores.
BLOCK = 32
# A small kernel is kept to one core, as is a middling one in a batch, whose other chunks fill the
# rest. A large one spreads over all by itself, and threads take turns at it so that its memory is
# needed once.
SMALL_ENTRIES, LARGE_ENTRIES = 2**17, 2**24
_large_kernel = threading.Lock()


def devices() -> list[Any]:
    """Those of this process, unless `jax.default_device` names one."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def accelerator_room() -> int:
    """The numbers that a batch's largest array may hold on one accelerator, or 0 on a CPU.

    It is a thirty-second of the memory: a kernel holds several such arrays, and two kernels may be
    under way.
    """
    if devices()[0].platform == "cpu":
        return 0
    memory = min((device.memory_stats() or {}).get("bytes_limit", 2**33) for device in devices())
    return 2 ** (memory // (32 * checks.working_dtype().itemsize)).bit_length() // 2


class Spread(NamedTuple):
    """How a batch is run: an equal stretch on each device, and there `lanes` members at a time."""

    lanes: int = 1
    mesh: Mesh | None = None

    @classmethod
    def of(cls, batch: int, entries: int, cpu_room: int = 0) -> "Spread":
        """For members whose largest array has this many entries.

        A batched loop runs until its slowest member ends, and pushes each member out of the cache,
        so by default a CPU takes one at a time. An accelerator needs many to be busy.
        """
        found = devices()
        shared = len(found) > 1 and batch % len(found) == 0
        mesh = Mesh(np.array(found), "batch", axis_types=(AxisType.Auto,)) if shared else None
        each = batch // len(found) if shared else batch
        return cls(max(1, min(each, (accelerator_room() or cpu_room) // entries)), mesh)

    def replicated(self, tree: Any) -> Any:
        """A copy on each device."""
        if self.mesh is None:
            return tree
        return jax.device_put(tree, NamedSharding(self.mesh, PartitionSpec()))


def batch_size(each: int) -> int:
    """A batch that gives every device up to `each` members, in whole blocks if there is room."""
    return len(devices()) * (each // BLOCK * BLOCK or max(each, 1))


def deal(members: np.ndarray, batch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A batch in which the devices get a block of the members each in turn, and then padding.

    Also which of its places are taken, and the place of each member.
    """
    hands = len(devices()) if batch % len(devices()) == 0 else 1
    block = BLOCK if batch % (hands * BLOCK) == 0 else 1
    blocks, within = np.divmod(np.arange(len(members)), block)
    places = blocks % hands * (batch // hands) + blocks // hands * block + within
    dealt, taken = np.repeat(members[-1:], batch, 0), np.zeros(batch, bool)
    dealt[places], taken[places] = members, True
    return dealt, taken, places


@functools.cache
def _one_core_options() -> dict[str, Any]:
    """XLA options that compile small products inline, in the widest vectors that there are."""
    options = {
        "xla_cpu_multi_thread_eigen": False,
        "xla_cpu_experimental_ynn_fusion_type": "",
        "xla_cpu_prefer_vector_width": 512,
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    }
    try:
        jax.jit(jnp.negative, compiler_options=options).lower(1.0).compile()
    except jax.errors.JaxRuntimeError:  # They gain a third, and XLA promises nothing of them.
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
    """Run `function(*arguments, spread=..., **static)` under jit, and wait for its NumPy arrays.

    `entries` is the size of the largest array for one of the `batch` members.
    """
    static["spread"] = Spread.of(batch, entries)
    small = entries <= (LARGE_ENTRIES if batch > 1 else SMALL_ENTRIES)
    jitted = _jitted(function, small, tuple(static))
    with _large_kernel if entries > LARGE_ENTRIES else contextlib.nullcontext():
        return jax.tree.map(np.asarray, jitted(*arguments, **static))


def run_on(
    kernel: Callable[..., tuple[Any, Any]],
    batch: Any,
    wanted: Bool[Array, " batch"],
    spread: Spread,
    blank: Any = None,
    common: tuple = (),
) -> Any:
    """`kernel` on the wanted members of a batch. The results in other places mean nothing.

    `wanted` is traced, so one compilation serves every choice, and the others cost no time. Devices
    never wait for one another, as they would at each iteration of a loop that XLA had partitioned.

    `kernel(member, hint)` returns its result and a hint for the next member. The hint is `blank`
    for the first member in each `BLOCK` of the batch, and for all if several lanes run at once.
    Arrays that are replicated over the devices must reach it as `common`, which precede the member.
    """
    lanes, mesh = spread
    if mesh is not None:

        def on_one(batch: Any, wanted: Array, common: tuple) -> Any:
            return run_on(kernel, batch, wanted, Spread(lanes), blank, common)

        split = PartitionSpec("batch")
        specs = split, split, PartitionSpec()
        sharded = jax.shard_map(on_one, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
        return sharded(batch, wanted, common)
    kernel = functools.partial(kernel, *common)
    if len(wanted) == 1:
        result = kernel(jax.tree.map(lambda x: x[0], batch), blank)[0]
        return jax.tree.map(lambda x: x[None], result)
    ranks, index = jnp.cumsum(wanted) - 1, jnp.arange(len(wanted))
    # Spare lanes repeat the first member, and so take no longer than it does.
    members = jnp.full(len(wanted) + -len(wanted) % lanes, jnp.argmax(wanted))
    members = members.at[jnp.where(wanted, ranks, members.size)].set(index, mode="drop")
    members = members.reshape(-1, lanes)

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
        jnp.int32(0), jnp.int32(ranks[-1] // lanes + 1), store, (empty, blank)
    )
    return jax.tree.map(lambda x: x.reshape(members.size, *x.shape[2:])[ranks], results)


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
