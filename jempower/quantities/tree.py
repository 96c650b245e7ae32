"""The ends of every action sequence, with each prefix simulated once."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jempower import checks
from jempower.base import Model
from jempower.channels.plans import MOST_POOLED_ROWS
from jempower.models import propagation
from jempower.numerics.hashing import numbers_of
from jempower.numerics.pytrees import PyTree
from jempower.numerics.xla import stored

MAX_SEQUENCES = 2**20
MAX_TREE_ENTRIES = 2**26
# A state this many roundings from a terminal one may have been put on the wrong side.
THRESHOLD_ROUNDINGS = 16
# `move(state, action, time)`: a step along one path of the noise, which all sequences share.
Move = Callable[[PyTree, Array, Any], PyTree]


class Node(NamedTuple):
    """The end of a prefix. The last two are None unless Gaussians are propagated."""

    state: PyTree  # or its mean
    failed: Bool[Array, "*sequence"]
    marginal: Bool[Array, "*sequence"]  # whether a rounding, or the noise, might decide otherwise
    covariance: Float[Array, "*sequence dim dim"] | None = None
    # Summed over the steps: for a learned model the epistemic variance, and for a simulator the
    # share of the variance that came about nonlinearly.
    excess: Float[Array, "*sequence dim"] | None = None


def count_sequences(actions: int, horizon: int, dims: int = 1, way_out: str = "") -> int:
    """actions^horizon, or a refusal if they cannot all be held."""
    limit = min(MAX_SEQUENCES, MAX_TREE_ENTRIES // dims)
    if horizon * math.log(actions) > math.log(limit) + 1e-9:
        digits = horizon * math.log10(actions)
        count = f"{actions**horizon:,}" if digits < 15 else f"about 10^{digits:.0f}"
        raise checks.TooLargeError(
            f"horizon {horizon} with {actions} actions makes {count} action sequences, and at most "
            f"{limit:,} fit in memory. {advice(actions, limit, way_out)}"
        )
    return actions**horizon


def advice(actions: int, limit: int = MAX_SEQUENCES, way_out: str = "") -> str:
    """What will fit, even if no two sequences have the same outcome."""
    most = min(limit, MOST_POOLED_ROWS)
    way_out = way_out or (
        "look further with hold=, or get a lower bound by pruning with "
        f"budget={max(min(256, most // 2 // actions), 1)}"
    )
    return f"Use a horizon of at most {max(int(math.log(most, actions) + 1e-9), 1)}, {way_out}"


def place_values(actions: int, horizon: int) -> np.ndarray:
    """A sequence's number is its action indices, as digits, times these."""
    return actions ** np.arange(horizon - 1, -1, -1, dtype=np.int32)


@functools.lru_cache(maxsize=4)
def sequences(actions: int, horizon: int) -> np.ndarray:
    """[sequence, step]: the action indices of each leaf, in the order that `expand` gives."""
    places = place_values(actions, horizon)
    table = np.arange(actions**horizon, dtype=np.int32)[:, None] // places % actions
    table.flags.writeable = False
    return table


def size_of(state: PyTree) -> int:
    return sum(math.prod(np.shape(x)) for x in jax.tree.leaves(state))


def vector(tree: PyTree) -> Float[Array, " number"]:
    """All the numbers of a state or an observation."""
    return jnp.concatenate([jnp.asarray(x, float).ravel() for x in numbers_of(tree)])


def nudged(state: PyTree, roundings: Any) -> PyTree:
    """A state that is so many roundings off. A number with few digits was never rounded."""

    def nudge(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        # The sizes differ between dimensions, as roundings do.
        pattern = 1 + np.cos(2.4 * np.arange(x.size)).reshape(x.shape) / 2
        move = jnp.abs(x) * (jnp.finfo(x.dtype).eps * roundings * pattern).astype(x.dtype)
        return jnp.where(lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, 12) == x, x, x + move)

    return jax.tree.map(nudge, state)


def _is_marginal(model: Model, state: PyTree, failed: Array) -> Array:
    state = lax.stop_gradient(state)
    if not jax.enable_x64.value:
        ends = (nudged(state, x * THRESHOLD_ROUNDINGS) for x in (-1, 1))
        return jnp.not_equal(*map(model.has_failed, ends))

    def decimal(x: Array) -> Array:
        """No higher precision can settle it, but 0.1 + 0.2 was surely meant to be 0.3."""
        if x.dtype != jnp.float64:
            return x
        short = jnp.round(x * 1e9) / jnp.where(x == x, 1e9, 1)  # Or XLA multiplies by 1e-9.
        return jnp.where(jnp.abs(x - short) < 4e-15 * jnp.maximum(jnp.abs(x), 0.1), short, x)

    return model.has_failed(jax.tree.map(decimal, state)) != failed


def _judged(model: Model, before: Node, after: Node, start: PyTree) -> Node:
    """A sequence that fails is put back at the start, and stays failed.

    Beyond where it failed the step may be undefined, which would spoil the gradient.
    """
    if not model.can_fail:
        return after
    fails = model.has_failed(after.state)
    if after.covariance is None:
        marginal = ~before.failed & _is_marginal(model, after.state, fails)
    else:
        near = propagation.within_reach(*lax.stop_gradient((after.state, after.covariance)))
        marginal = ~before.failed & (jax.vmap(model.has_failed)(near) != fails).any()
    failed = before.failed | fails
    state = jax.tree.map(
        functools.partial(jnp.where, failed), lax.stop_gradient(start), after.state
    )
    covariance = None if after.covariance is None else jnp.where(failed, 0, after.covariance)
    return Node(state, failed, after.marginal | marginal, covariance, after.excess)


def root(model: Model, state: PyTree, gaussian: bool = False) -> Node:
    node = Node(state, jnp.array(False), jnp.array(False))
    node = _judged(model, node, node, state)._replace(state=state)
    if not gaussian:
        return node
    return node._replace(covariance=jnp.diag(0 * state), excess=0 * state)


def _repeat(count: int, function: Callable[[Any, Any], Any], value: Any) -> Any:
    if count < 2:
        return function(0, value) if count else value
    return lax.fori_loop(0, count, function, value)


def advance(
    model: Model, start: PyTree, node: Node, action: Array, hold: int, move: Move | None = None
) -> Node:
    """One node after holding an action for so many steps, by `move` or else without noise."""

    def step(tick: Any, node: Node) -> Node:
        if move is None:
            return _judged(model, node, node._replace(state=model.step(node.state, action)), start)
        return _judged(model, node, node._replace(state=move(node.state, action, tick)), start)

    return _repeat(hold, step, node)


def at_level(move: Move | None, level: Any, hold: int) -> Move | None:
    """The move whose time counts from the start of this level."""
    return move and (lambda state, action, tick: move(state, action, level * hold + tick))


def follow(
    model: Model, state: PyTree, sequence: Array, move: Move | None = None, gaussian: bool = False
) -> Node:
    """The end of one sequence: of action indices or, for a box, of the actions themselves."""

    def step(node: Node, at: tuple[Array, Array]) -> tuple[Node, None]:
        def spread(_: Any, node: Node) -> Node:
            return jax.tree.map(lambda x: x[0], _branch(model, state, node, at[1][None]))

        if gaussian:
            return _repeat(model.hold, spread, node), None
        own = at_level(move, at[0], model.hold)
        return advance(model, state, node, at[1], model.hold, own), None

    actions = sequence if model.boxed else jnp.asarray(model.actions)[sequence]
    return lax.scan(step, root(model, state, gaussian), (jnp.arange(len(sequence)), actions))[0]


def _branch(model: Model, start: PyTree, node: Node, actions: Array) -> Node:
    """One step of a Gaussian under several actions, which may share their work."""
    means, covariances, excess, split = model.branch(node.state, node.covariance, actions)
    failed, marginal = node.failed.repeat(len(actions)), node.marginal | (split & ~node.failed)
    after = Node(means, failed, marginal, covariances, node.excess + excess)
    return jax.vmap(lambda child: _judged(model, node, child, start))(after)


def children(
    model: Model, start: PyTree, parents: Node, hold: int, move: Move | None = None
) -> Node:
    """Each parent's, in order of their action."""
    count, actions = model.num_actions, jnp.asarray(model.actions)
    taken = actions[np.arange(len(parents.failed) * count) % count]
    if parents.covariance is None:
        # Unless they are stored, each parent would be fetched again for every operation.
        nodes, taken = stored((jax.tree.map(lambda x: x.repeat(count, 0), parents), taken))
        return jax.vmap(lambda node, action: advance(model, start, node, action, hold, move))(
            nodes, taken
        )

    def level(nodes: Node, actions: Array, axis: int | None) -> Node:
        found = jax.vmap(functools.partial(_branch, model, start), (0, axis))(nodes, actions)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), found)

    return _repeat(
        hold - 1, lambda _, x: level(x, taken[:, None], 0), level(parents, actions, None)
    )


def expand(
    model: Model, state: PyTree, horizon: int, gaussian: bool = False, move: Move | None = None
) -> Node:
    """Simulate every sequence, in groups of one size, so that the step is compiled only once.

    A level overwrites the one before from its end, since no node comes before its parent.
    """
    count, first = model.num_actions, root(model, state, gaussian)
    levels, hold = (1, horizon * model.hold) if count == 1 else (horizon, model.hold)

    def turns(size: int) -> list[tuple[int, int]]:
        return [(k, n) for k in range(levels) for n in range(0, count**k, size)[::-1]]

    # The largest group that the first levels, which do not fill it, waste little of.
    size, waste = 1, 1.02 if model.learned else 1.15
    while size < count ** (levels - 1) and (
        sum(max(count**k, size * count) for k in range(levels))
        <= waste * sum(count**k for k in range(levels))
    ):
        size *= count

    def grow(nodes: Node, turn: Array) -> tuple[Node, None]:
        at, own = turn[1], at_level(move, turn[0].astype(int), hold)
        parents = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, at, size), nodes)
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=at * count, axis=0)
        return jax.tree.map(put, nodes, stored(children(model, state, parents, hold, own))), None

    nodes = jax.tree.map(lambda x: jnp.broadcast_to(x, (count**levels, *jnp.shape(x))), first)
    return lax.scan(grow, nodes, jnp.array(turns(size), np.uint32))[0]
