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
# In roundings. A single one could be rounded away again.
NUDGE = 8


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


def place_values(actions: int, horizon: int) -> np.ndarray:
    """A sequence's number is its action indices, as digits, times these."""
    return actions ** np.arange(horizon - 1, -1, -1, dtype=np.int32)


def sequences(actions: int, horizon: int) -> np.ndarray:
    """[sequence, step]: the action indices of each leaf, in the order that `expand` gives."""
    places = place_values(actions, horizon)
    return np.arange(actions**horizon, dtype=np.int32)[:, None] // places % actions


class Tree(NamedTuple):
    """The end of every sequence, and a measure of how the dynamics amplify rounding.

    A few sequences are simulated twice more, nudged up and down before each action.
    """

    leaves: Node
    nudged: Float[Array, "2 probe dim"]
    probes: np.ndarray  # the leaves that they shadow


def nudges(state: Float[Array, " dim"]) -> Float[np.ndarray, "2 probe dim"]:
    """Factors near 1, and their opposites. They differ between dimensions, as roundings do."""
    pattern = np.cos(np.outer([1.0, 2.4], np.arange(len(state))))
    pattern += np.sign(pattern) / 2
    return (1 + NUDGE * jnp.finfo(state.dtype).eps * np.array([pattern, -pattern])).astype(
        state.dtype
    )


def expand(model: Simulator, state: Float[Array, " dim"], horizon: int) -> Tree:
    """Simulate every sequence. One that fails is put back at the start, and stays failed.

    Beyond where it failed the step may be undefined, which would spoil the gradient.
    """
    count = model.num_actions
    levels, hold = (horizon, model.hold) if count > 1 else (1, horizon * model.hold)

    @jax.jit  # Traced once for all levels.
    def advance(node: Node, action: Array) -> Node:
        def tick(_: int, node: Node) -> Node:
            after = model.step(node.state, action)
            if model.terminal is None:
                return Node(after, node.failed)
            failed = node.failed | model.has_failed(after)
            return Node(jnp.where(failed, lax.stop_gradient(state), after), failed)

        return tick(0, node) if hold == 1 else lax.fori_loop(0, hold, tick, node)

    probes = np.array([np.arange(levels), -1 - np.arange(levels) // 2]) % count
    # The last four nodes are the nudged ones, so that they need no pass of their own.
    nodes = jax.tree.map(lambda x: jnp.stack([x] * 5), Node(state, model.has_failed(state)))
    for level in range(levels):
        width = count**level
        parents = jax.tree.map(lambda x: jnp.concatenate([x[:-4].repeat(count, 0), x[-4:]]), nodes)
        parents = parents._replace(
            state=parents.state.at[-4:].multiply(nudges(state).reshape(4, -1))
        )
        taken = np.concatenate([np.arange(width * count) % count, *[probes[:, level]] * 2])
        # Fused into the next level, each prefix would be simulated again for every leaf.
        nodes = stored(jax.vmap(advance)(*stored((parents, jnp.asarray(model.actions)[taken]))))
    leaves = jax.tree.map(lambda x: x[:-4], nodes)
    return Tree(leaves, nodes.state[-4:].reshape(2, 2, -1), probes @ place_values(count, levels))
