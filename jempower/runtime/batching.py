"""Running a function that was written for one member on some members of a batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool

from jempower.numerics.programs import is_key
from jempower.numerics.vmaps import BLOCK, collected, in_turns, where_wanted
from jempower.runtime import devices, kernels
from jempower.runtime.lanes import MOST_LANES, Fitted

# Under vmap on an accelerator, members that need more work take it in this many groups at most.
GROUPS = 8


def only_if(
    needed: Bool[Array, ""] | bool, function: Callable, operand: Any, old: Any, groups: int = GROUPS
) -> Any:
    """`function(operand)` if `needed`, and otherwise `old`, at no cost, even under vmap.

    A batched `lax.cond` runs both branches for every member and holds all their memory at once.
    Here only the members that need it run. `old` may be None if all do. It cannot be
    differentiated.
    """
    function = jax.jit(function)  # Each enclosing vmap asks for it again.

    def on_batch(operands: tuple, axes: tuple, size: int) -> Any:
        wanted, inputs, olds = operands
        if not jax.tree.leaves(axes):
            run = functools.partial(function, inputs)
            new = run() if olds is None else lax.cond(wanted, run, lambda: olds)
            return jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), new)
        wanted = jnp.broadcast_to(wanted, size)
        lanes = -(-size // (1 if olds is None else groups)) if devices.in_lockstep() else 1
        if olds is not None:
            return where_wanted(wanted, function, inputs, axes[1], lanes, olds)
        everyone = jnp.arange(size)
        return in_turns(lambda x, _: (function(x), None), inputs, axes[1], everyone, size, lanes)

    return collected(on_batch, (jnp.asarray(needed), operand, old))


def _on_members(
    shared: Any,
    batch: Any,
    order: Array,
    counts: Array,
    *,
    function: Callable,
    start: Callable | None,
    settings: tuple,
    lanes: int,
    mesh: Mesh | None,
) -> Any:
    def on_device(shared: Any, batch: Any, order: Array, counts: Array) -> Any:
        first = jax.tree.map(lambda x: x[0], batch)
        cold = start(shared, first, *settings) if start and lanes == 1 else None
        axes = jax.tree.map(lambda _: 0, batch)

        def one(member: Any, warm: Any) -> tuple[Any, Any]:
            return function(shared, member, warm, *settings)

        return in_turns(one, batch, axes, order, counts[0], lanes, cold)

    if mesh is not None:
        # Devices then never wait for one another, as they would in a loop that XLA had partitioned.
        split = PartitionSpec("batch")
        specs = PartitionSpec(), split, split, split
        on_device = jax.shard_map(
            on_device, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False
        )
    return on_device(shared, batch, order, counts)


def taken(tree: Any, rows: np.ndarray) -> Any:
    """These rows of every array, on the host. Random keys stay JAX's."""
    return jax.tree.map(lambda x: x[rows] if is_key(x) else np.asarray(x).take(rows, 0), tree)


class Batch(NamedTuple):
    """Members that are dealt to the devices in blocks, with padding up to one size."""

    arrays: Any  # a pytree, with the same number of places for each device
    places: np.ndarray  # of the members
    each: int  # places on a device
    mesh: Mesh | None

    @classmethod
    def of(cls, members: Any, each: int) -> "Batch":
        """With `each` places on every device."""
        found, count = devices.devices(), len(jax.tree.leaves(members)[0])
        places = numbers = np.arange(count)
        sources, mesh = np.full(each * len(found), count - 1), None
        if len(found) > 1:
            block = BLOCK if each % BLOCK == 0 else 1
            blocks, within = np.divmod(numbers, block)
            places = blocks % len(found) * each + blocks // len(found) * block + within
            mesh = Mesh(np.array(found), "batch", (AxisType.Auto,))
        sources[places] = numbers
        return cls(taken(members, sources), places, each, mesh)

    def call(
        self,
        function: Callable,
        shared: Any,
        members: np.ndarray,
        *settings: Any,
        lanes: int = 1,
        most: int | None = None,
        start: Callable | None = None,
        widest: bool = False,
        **options: bool,
    ) -> tuple[kernels.Call | Fitted, np.ndarray]:
        """The kernel that runs these members, and where each one's result will lie.

        `function(shared, member, warm_start, *settings)` is as for `in_turns`, and
        `start(shared, member, *settings)` gives its cold start. If all members are run, each result
        lies in its member's place. A CPU runs `lanes` at once, and an accelerator up to `most`:
        with `widest`, as many as for a full batch, so that one kernel serves a whole job.
        """
        hands, each = 1 if self.mesh is None else self.mesh.size, self.each
        owners, local = np.divmod(self.places[members], each)
        order, slots = np.zeros((hands, each), np.int32), np.empty_like(local)
        counts = np.bincount(owners, minlength=hands).astype(np.int32)
        for hand in np.flatnonzero(counts):
            own = owners == hand
            # Spare lanes repeat a member, and so take no longer than it does.
            order[hand], order[hand, : counts[hand]] = local[own][-1], local[own]
            slots[own] = hand * each + np.arange(counts[hand])
        if self.mesh is not None:
            shared = jax.device_put(shared, NamedSharding(self.mesh, PartitionSpec()))
        settled: dict[str, Any] = {"function": function, "start": start, "settings": settings}

        def make(lanes: int) -> kernels.Call:
            arguments = shared, self.arrays, order.ravel(), counts
            return kernels.Call(
                _on_members, *arguments, lanes=lanes, mesh=self.mesh, **settled | options
            )

        if devices.in_lockstep():
            count = each if widest else int(counts.max())
            return Fitted(make, count, each, MOST_LANES if most is None else most), slots
        return make(max(min(lanes, each), 1)), slots

    def run(self, *arguments: Any, **options: Any) -> Any:
        """As for `call`. Gives the members' results as NumPy arrays."""
        call, slots = self.call(*arguments, **options)
        return taken(call.run(), slots)


def each(function: Callable, batch: Any) -> Any:
    """`function` on every member of a traced batch. It can be differentiated."""
    return jax.vmap(function)(batch) if devices.in_lockstep() else lax.map(function, batch)
