"""The outcomes of every action sequence of a simulator, with each prefix simulated once."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jempower import checks
from jempower.models.capture import LONG
from jempower.models.simulator import Simulator
from jempower.numerics.xla import stored

MAX_SEQUENCES = 2**20
MAX_TREE_ENTRIES = 2**26
# In roundings. A single one could be rounded away again.
NUDGE = 8
GROUP = 64


class Node(NamedTuple):
    """The end of a prefix. The last two are None unless the model is noisy."""

    state: Float[Array, "*sequence dim"]  # or its mean
    failed: Bool[Array, "*sequence"]
    covariance: Float[Array, "*sequence dim dim"] | None = None
    doubt: Float[Array, "*sequence dim"] | None = None  # what the model's ignorance added, summed


def count_sequences(
    actions: int,
    horizon: int,
    dims: int = 1,
    *,
    way_out: str = "look further with hold=, or get a lower bound by pruning with budget=256",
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

    Two sequences are simulated three more times: plainly, and nudged up and down before each
    action. A noisy model has no such probes, since its noise is amplified just as much.
    """

    leaves: Node
    probes: Node | None  # [3 * 2]


def nudges(state: Float[Array, " dim"]) -> Float[np.ndarray, "2 probe dim"]:
    """Factors near 1, and their opposites. They differ between dimensions, as roundings do."""
    pattern = np.cos(np.outer([1.0, 2.4], np.arange(len(state))))
    pattern += np.sign(pattern) / 2
    return (1 + NUDGE * jnp.finfo(state.dtype).eps * np.array([pattern, -pattern])).astype(
        state.dtype
    )


def _survive(model: Simulator, before: Node, after: Node, start: Array) -> Node:
    """A sequence that fails is put back at the start, and stays failed.

    Beyond where it failed the step may be undefined, which would spoil the gradient.
    """
    if model.terminal is None:
        return after
    failed = before.failed | model.has_failed(after.state)
    after = after._replace(failed=failed, state=jnp.where(failed, start, after.state))
    if after.covariance is None:
        return after
    return after._replace(covariance=jnp.where(failed, 0, after.covariance))


class Grower:
    """Takes a tree from one level to the next."""

    def __init__(self, model: Simulator, state: Float[Array, " dim"], hold: int) -> None:
        self.model, self.state, self.hold = model, state, hold
        self.start = lax.stop_gradient(state)
        self._advance = jax.jit(self._certain)  # Traced once for all levels.

    def root(self) -> Tree:
        node = Node(self.state, self.model.has_failed(self.state))
        if not self.model.noisy:
            return Tree(*(jax.tree.map(lambda x, n=n: jnp.stack([x] * n), node) for n in (1, 6)))
        zeros = jnp.zeros_like(self.state)
        node = node._replace(covariance=jnp.diag(zeros), doubt=zeros)
        return Tree(jax.tree.map(lambda x: x[None], node), None)

    def _certain(self, node: Node, action: Array) -> Node:
        def tick(_: int, node: Node) -> Node:
            after = node._replace(state=self.model.step(node.state, action))
            return _survive(self.model, node, after, self.start)

        return tick(0, node) if self.hold == 1 else lax.fori_loop(0, self.hold, tick, node)

    def _uncertain(self, node: Node, actions: Array) -> Node:
        """One step of one node under several actions, which may share their work."""
        assert node.covariance is not None and node.doubt is not None
        means, covariances, doubts = self.model.branch(node.state, node.covariance, actions)
        after = Node(means, node.failed.repeat(len(actions)), covariances, node.doubt + doubts)
        return jax.vmap(lambda child: _survive(self.model, node, child, self.start))(after)

    def grow(self, tree: Tree, level: ArrayLike) -> Tree:
        """Each leaf's children, in order of their action."""
        count, actions = self.model.num_actions, jnp.asarray(self.model.actions)
        taken = np.arange(len(tree.leaves.state) * count) % count
        if tree.probes is None:

            def branch(nodes: Node, actions: Array, axis: int | None) -> Node:
                children = jax.vmap(self._uncertain, (0, axis))(nodes, actions)
                return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), children)

            nodes = branch(tree.leaves, actions, None)
            if self.hold > 1:
                held = actions[taken, None]
                nodes = lax.fori_loop(1, self.hold, lambda _, nodes: branch(nodes, held, 0), nodes)
            return Tree(stored(nodes), None)
        parents = jax.tree.map(lambda x: x.repeat(count, 0), tree.leaves)
        return self._step_all(Tree(parents, tree.probes), taken, level)

    def _step_all(self, tree: Tree, taken: np.ndarray, level: ArrayLike) -> Tree:
        """Each leaf after the action that it takes, and the probes after this level's."""
        assert tree.probes is not None
        count, actions = self.model.num_actions, jnp.asarray(self.model.actions)
        # The probes ride behind the leaves, so that they need no pass of their own.
        factors = np.concatenate([np.ones_like(nudges(self.state)[0]), *nudges(self.state)])
        probes = tree.probes._replace(state=tree.probes.state * factors)
        parents = jax.tree.map(lambda x, y: jnp.concatenate([x, y]), tree.leaves, probes)
        xp: Any = jnp if checks.is_traced(level) else np
        taken = xp.concatenate([taken, xp.array([level, -1 - level // 2] * 3) % count])  # type: ignore[operator]
        # Fused into the next level, each prefix would be simulated again for every leaf.
        nodes = stored(jax.vmap(self._advance)(*stored((parents, actions[taken]))))
        return Tree(jax.tree.map(lambda x: x[:-6], nodes), jax.tree.map(lambda x: x[-6:], nodes))

    def in_groups(self, levels: int) -> Tree:
        """All levels in groups of one size, so that the step is compiled once, not for each level.

        A level overwrites the one before from its end, since no node comes before its parent.
        """
        count = self.model.num_actions
        size = count ** np.clip(int(math.log(GROUP, count)), 1, levels)
        turns = [(k, n) for k in range(levels) for n in range(0, count ** (k + 1), size)[::-1]]

        def turn(tree: Tree, at: Array) -> tuple[Tree, None]:
            level, start = at
            parents = jax.tree.map(lambda x: x[(start + np.arange(size)) // count], tree.leaves)
            new = self._step_all(Tree(parents, tree.probes), np.arange(size) % count, level)
            put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            probes = jax.tree.map(functools.partial(jnp.where, start == 0), new.probes, tree.probes)
            return Tree(jax.tree.map(put, tree.leaves, new.leaves), probes), None

        root = self.root()
        leaves = jax.tree.map(lambda x: x.repeat(count**levels, 0), root.leaves)
        return lax.scan(turn, Tree(leaves, root.probes), jnp.array(turns, jnp.int32))[0]


def expand(model: Simulator, state: Float[Array, " dim"], horizon: int) -> Tree:
    """Simulate every sequence."""
    single = model.num_actions == 1
    levels, hold = (1, horizon * model.hold) if single else (horizon, model.hold)
    grower = Grower(model, state, hold)
    if LONG in model.code and levels > 1 and not model.noisy:
        return grower.in_groups(levels)
    return functools.reduce(grower.grow, range(levels), grower.root())
