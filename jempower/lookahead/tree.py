"""The outcomes of every action sequence of a simulator, with each prefix simulated once."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jempower import checks
from jempower.channels.arithmetic import stored
from jempower.models.simulator import Simulator

MAX_SEQUENCES = 2**20
MAX_TREE_ENTRIES = 2**26


class Node(NamedTuple):
    state: Float[Array, "*sequence dim"]
    failed: Bool[Array, "*sequence"]


def count_sequences(
    actions: int,
    horizon: int,
    dims: int = 1,
    *,
    way_out: str = "and look further with hold= or fewer actions",
) -> int:
    """actions^horizon, or a refusal if they cannot all be held."""
    limit = min(MAX_SEQUENCES, MAX_TREE_ENTRIES // dims)
    if horizon * math.log(actions) > math.log(limit) + 1e-9:
        digits = horizon * math.log10(actions)
        count = f"{actions**horizon:,}" if digits < 15 else f"about 10^{digits:.0f}"
        raise checks.TooLargeError(
            f"horizon {horizon} with {actions} actions makes {count} action sequences, and at most "
            f"{limit:,} fit in memory. Use a horizon of at most "
            f"{int(math.log(limit, actions) + 1e-9)}, {way_out}"
        )
    return actions**horizon


def sequences(actions: int, horizon: int) -> np.ndarray:
    """[sequence, step]: the action indices of each leaf, in the order that `expand` gives."""
    places = actions ** np.arange(horizon - 1, -1, -1, dtype=np.int32)
    return np.arange(actions**horizon, dtype=np.int32)[:, None] // places % actions


def expand(model: Simulator, state: Float[Array, " dim"], horizon: int) -> Node:
    """The end of every sequence. One that fails stays where it failed."""
    levels, hold = (horizon, model.hold) if len(model.actions) > 1 else (1, horizon * model.hold)

    @jax.jit  # Traced once for all levels.
    def advance(node: Node, action: Array) -> Node:
        def tick(_: int, node: Node) -> Node:
            after = model.step(node.state, action)
            if model.terminal is None:
                return Node(after, node.failed)
            return Node(
                jnp.where(node.failed, node.state, after), node.failed | model.has_failed(after)
            )

        return tick(0, node) if hold == 1 else lax.fori_loop(0, hold, tick, node)

    nodes = Node(state[None], model.has_failed(state)[None])
    for _ in range(levels):
        actions = jnp.asarray(model.actions)[None].repeat(len(nodes.state), 0)
        parents = jax.tree.map(lambda x: x.repeat(len(model.actions), 0), nodes)
        actions = actions.reshape(-1, *model.actions.shape[1:])
        # Fused into the next level, each prefix would be simulated again for every leaf.
        nodes = stored(jax.vmap(advance)(*stored((parents, actions))))
    return nodes
