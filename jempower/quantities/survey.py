"""The states within some steps of a world's starts, and the counts of their transitions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jempower import checks
from jempower.base import Model
from jempower.channels.sampled import GROUPS
from jempower.models import estimates
from jempower.models.sparse import compressed
from jempower.models.tabular import TabularMDP
from jempower.numerics import hashing
from jempower.numerics.programs import is_key
from jempower.numerics.pytrees import PyTree
from jempower.quantities import tree
from jempower.quantities.draws import Draws
from jempower.runtime import kernels

MAX_STATES, MAX_BYTES = 2**21, 2**30
# The numbers in one call's next states.
CALL_ENTRIES = 2**19


class Overflow(Exception):
    """There are more states than there is room for."""


def _without_keys(state: PyTree) -> list[Array | None]:
    return [None if is_key(x) else x for x in jax.tree.leaves(state)]


def _filled(like: PyTree, leaves: list) -> PyTree:
    pairs = zip(jax.tree.leaves(like), leaves, strict=True)
    return jax.tree.unflatten(jax.tree.structure(like), [x if y is None else y for x, y in pairs])


@kernels.kernel
def _describe(model: Model, like: PyTree, leaves: list) -> tuple[Array, Array]:
    """The hashes of states, and of what is seen in them."""

    def one(leaves: list) -> tuple[Array, Array]:
        failed = model.has_failed(state := _filled(like, leaves))
        return tuple(jnp.stack(hashing.hash_of(x, failed)) for x in (state, model.observe(state)))  # type: ignore[return-value]

    return jax.vmap(one)(leaves)


def _step(
    model: Model, like: PyTree, leaves: list, key: Array, firsts: Array, *, samples: int
) -> tuple:
    """[state, action, sample]: the next states, and their hashes. `key` may be `Draws.keys`."""

    def one(state: PyTree, action: Array, key: Array) -> tuple:
        def move(state: PyTree, action: Array, tick: Any) -> PyTree:
            own = jax.random.fold_in(key, tick) if model.hold > 1 else key
            return model.sample(state, action, own)

        start = tree.Node(state, jnp.array(False), jnp.array(False))
        node = tree.advance(model, state, start, action, model.hold, move)
        return _without_keys(node.state), hashing.hash_of(node.state, node.failed)

    def from_state(leaves: list, first: Array) -> tuple:
        """All its actions share their keys, which depend on no other state."""
        state = _filled(like, leaves)
        if key.ndim == 2:
            keys = jax.vmap(checks.as_key)(lax.dynamic_slice_in_dim(key, first, samples))
        else:
            words = *hashing.hash_of(state), first
            keys = jax.random.split(
                functools.reduce(jax.random.fold_in, words, checks.as_key(key)), samples
            )
        each = jax.vmap(jax.vmap(one, (None, None, 0)), (None, 0, None))
        return each(state, jnp.asarray(model.actions), keys)

    return jax.vmap(from_state)(leaves, firsts)


class Survey:
    """States are numbered as they are found.

    Args:
        key: None if the step ignores it.
        room: The most states to find.
    """

    def __init__(self, model: Model, starts: PyTree, key: Any, room: float) -> None:
        starts = checks.in_working_precision(starts)
        self.model, self._like = model, jax.tree.map(lambda x: x[0], starts)
        self._is_random, self._key = key is not None, np.zeros(2, np.uint32) if key is None else key
        self.draws = Draws.of(model, self._like, key) if self._is_random else None
        leaves = jax.tree.map(np.asarray, _without_keys(starts))
        size = max(sum(x[0].nbytes for x in jax.tree.leaves(leaves)), 1)
        self.room, self._size = min(room, MAX_STATES, MAX_BYTES // size), tree.size_of(self._like)
        entries = CALL_ENTRIES / (model.num_actions * max(self._size, 8))
        self.block = 2 ** int(np.clip(math.log2(entries / 4), 3, 9)) if self._is_random else 1
        self.block = GROUPS if self.draws else self.block
        self._lanes = int(np.clip(entries // self.block, 1, 256))
        self._numbers: dict[int, int] = {}
        self._leaves = jax.tree.map(lambda x: x[:0], leaves)
        self._hashes, self._seen = np.zeros((2, 0), np.uint64)
        self._drawn = np.zeros(0, int)
        # Rows of pair, next state, group and count. With `draws`, a kind takes the group's place.
        self._counts = [np.zeros((4, 0), int)]
        self.starts = self._number(self._described(leaves)[0], leaves, lambda new: new)

    @property
    def count(self) -> int:
        return len(self._numbers)

    @property
    def numbers_in_a_sample(self) -> int:
        """Of every state that has been sampled, under every action."""
        if self.draws:
            return 16
        return (
            max(int((self._drawn > 0).sum()), 1)
            * self.model.num_actions
            * self.model.hold
            * max(self._size, 16)
        )

    def _described(self, leaves: list) -> np.ndarray:
        count, parts = len(jax.tree.leaves(leaves)[0]), []
        for start in range(0, count, self._lanes):
            rows = np.minimum(np.arange(start, start + self._lanes), count - 1)
            parts.append(
                _describe(
                    self.model, self._like, jax.tree.map(lambda x, rows=rows: x[rows], leaves)
                )
            )
        return hashing.joined(*np.moveaxis(np.concatenate(parts, 1)[:, :count], -1, 0), GROUPS)  # type: ignore[call-arg]

    def _number(self, hashes: np.ndarray, leaves: list, places: Callable) -> np.ndarray:
        """The numbers of these states. New ones are kept, from their places in the leaves."""
        distinct, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        before, known = self.count, self._numbers
        numbers = np.array([known.setdefault(x, len(known)) for x in distinct.tolist()], int)
        if self.count > self.room:
            raise Overflow(f"the search passed its limit of {self.room:,} states")
        if len(new := firsts[numbers >= before]):
            at = places(new)
            found = jax.tree.map(lambda x: np.asarray(x)[at], leaves)
            ended = hashes[new] >> np.uint64(63) == 0  # It failed, or holds NaN.
            seen = np.where(ended, hashes[new], self._described(found)[1])

            def append(old: np.ndarray, more: np.ndarray) -> np.ndarray:
                if len(old) < self.count:
                    old = np.concatenate(
                        [old[:before], np.zeros((self.count, *old.shape[1:]), old.dtype)]
                    )
                old[before : self.count] = more
                return old

            olds = self._leaves, self._hashes, self._seen, self._drawn
            news = found, hashes[new], seen, np.zeros(len(new), int)
            self._leaves, self._hashes, self._seen, self._drawn = jax.tree.map(append, olds, news)
        return numbers[inverse]

    def _sample(self, states: np.ndarray, samples: int) -> None:
        """Bring these states up to so many samples."""
        blocks = (samples - self._drawn[states]) // self.block
        owners, actions = states.repeat(blocks), self.model.num_actions
        firsts = samples - self.block * (np.cumsum(blocks).repeat(blocks) - np.arange(len(owners)))
        groups, key = (
            np.arange(self.block, dtype=np.uint64) % GROUPS,
            self.draws.keys if self.draws else self._key,
        )

        def call(start: int) -> kernels.Call:
            rows = np.minimum(np.arange(start, start + self._lanes), len(owners) - 1)
            leaves = jax.tree.map(lambda x: x[owners[rows]], self._leaves)
            arguments = self.model, self._like, leaves, key, firsts[rows].astype(np.uint32)
            return kernels.Call(_step, *arguments, samples=self.block, quickly=self.block <= GROUPS)

        def count(start: int, result: tuple) -> np.ndarray:
            hashes = hashing.joined(*result[1], GROUPS)[: len(owners) - start].reshape(  # type: ignore[call-arg]
                -1, self.block
            )
            ordered = np.sort(hashes | groups, axis=1)
            is_first = np.ones(ordered.shape, bool)
            is_first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
            runs = np.flatnonzero(is_first)
            rows, found = runs // self.block, ordered.ravel()[runs]
            (lane, action), group = np.divmod(rows, actions), found % GROUPS
            found -= group

            def places(new: np.ndarray) -> tuple:
                return lane[new], action[new], (hashes[rows[new]] == found[new, None]).argmax(1)

            after, counts = (
                self._number(found, result[0], places),
                np.diff(runs, append=hashes.size),
            )
            group = group.astype(int) + (firsts[start + lane] if self.draws else 0)
            return np.stack([owners[start + lane] * actions + action, after, group, counts])

        starts = range(0, len(owners), self._lanes)
        self._counts += map(count, starts, kernels.ahead(map(call, starts)))
        self._drawn[states] = samples

    def _matrix(self, groups: int) -> Any:
        """[pair, next state]: the counts, in a copy of the world for each group."""
        pairs, after, group, counts = np.concatenate(self._counts, 1)
        if self.draws:
            sizes = self.draws.counts.reshape(-1, GROUPS // groups, groups).sum(1)
            which, own = np.nonzero(sizes[group])
            pairs, after, group, counts = pairs[which], after[which], own, sizes[group[which], own]
        shift, actions = self.count * (group % groups), self.model.num_actions
        places = pairs + shift * actions, after + shift
        return compressed(
            (counts.astype(float), places),
            shape=(groups * self.count * actions, groups * self.count),
        )

    def extend(self, starts: np.ndarray, steps: int, samples: int) -> None:
        """Sample every state that can be met before the last step."""
        frontier, met = np.unique(starts), np.zeros(0, bool)
        if self.draws:
            if not self.draws.extend(samples):
                raise Overflow("the kinds of random draws are too many")
            samples = len(self.draws.counts)
        old = self._graph()
        for _ in range(steps):
            frontier = frontier[self._hashes[frontier] >> np.uint64(63) == 1]
            if not len(frontier):
                break
            done = len(self._counts)
            self._sample(frontier[self._drawn[frontier] < samples], samples)
            met = np.pad(met, (0, self.count - len(met)))
            met[frontier] = True
            ahead = [
                old[frontier[frontier < old.shape[0]]].indices,
                *(x[1] for x in self._counts[done:]),
            ]
            frontier = np.unique(np.concatenate(ahead))
            frontier = frontier[~met[frontier]]
        if self.block > GROUPS:  # Equal entries are summed, so that they take no more room.
            entries, actions = self._matrix(GROUPS).tocoo(), self.model.num_actions
            group, after = np.divmod(entries.col, self.count)
            self._counts = [
                np.stack(
                    [entries.row % (self.count * actions), after, group, entries.data.astype(int)]
                )
            ]

    def _graph(self) -> Any:
        pairs, after = np.concatenate(self._counts, 1)[:2]
        edges = np.ones(len(after), bool), (pairs // self.model.num_actions, after)
        return compressed(edges, shape=(self.count, self.count))

    @property
    def is_certain(self) -> bool:
        """Whether each pair's samples have all been alike."""
        return np.diff(self._matrix(1).indptr).max() <= 1

    def table(self, groups: int) -> TabularMDP:
        """By all samples, or a copy by each group's. A state that was not sampled stays put."""
        seen = np.unique(self._seen[: self.count], return_inverse=True)[1]
        rows = estimates.table(self._matrix(groups), corrected=False)
        return TabularMDP(
            rows, sensor=None if seen.max() + 1 == self.count else np.tile(seen, groups)
        )

    def reaches_nan(self, starts: np.ndarray, steps: int) -> np.ndarray:
        broken = self._seen[: self.count] >> np.uint64(32) == hashing.NOT_A_NUMBER
        graph = self._graph() if broken.any() else None
        for _ in range(min(steps, self.count) if broken.any() else 0):
            broken |= graph @ broken
        return broken[starts]
