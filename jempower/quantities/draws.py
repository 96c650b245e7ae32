"""The few things that a step's key can decide, where they are few: a coin, a die, a random move.

Keys that decide the same lead every state to the same place. So millions of keys can be sorted
once, without the step, and each state is then stepped with one key of each kind.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jempower import checks
from jempower.base import Model
from jempower.channels.sampled import GROUPS
from jempower.numerics import hashing, programs
from jempower.numerics.pytrees import PyTree
from jempower.runtime import kernels

BLOCK, MOST_KINDS = 2**14, 2**10


def _decided(model: Model, state: PyTree, key: Array) -> list[Array]:
    action = jnp.asarray(model.actions)[0]

    def step(key: Array, state: PyTree, action: Array) -> list[Array]:
        return hashing.numbers_of(model.sample(state, action, key))

    traced = jax.make_jaxpr(step)(key, state, action)
    return programs.owed_to_first(traced, key)


def _sort_keys(model: Model, state: PyTree, key: Any, block: Array) -> tuple[Array, tuple]:
    keys = jax.random.split(jax.random.fold_in(checks.as_key(key), block), BLOCK)
    hashes = jax.vmap(lambda key: hashing.hash_of(_decided(model, state, key)))(keys)
    return jax.random.key_data(keys), hashes


class Draws:
    """The kinds of keys that have been met.

    Attributes:
        keys: One of each kind, as words. They come in blocks of `GROUPS`, with padding.
        counts: [kind, group].
    """

    def __init__(self, model: Model, state: PyTree, key: Any) -> None:
        self._given, self._kinds, self._blocks = (model, state, key), {}, 0  # type: ignore[var-annotated]
        self.keys, self.counts = np.zeros((MOST_KINDS, 2), np.uint32), np.zeros((0, GROUPS))

    @classmethod
    def of(cls, model: Model, state: PyTree, key: Any) -> "Draws | None":
        """None if they are many."""
        decided = kernels.Call(_decided, model, state, checks.as_key(key)).shapes()
        if model.hold > 1 or any(programs.is_key(x) or x.size > 64 for x in decided):
            return None
        draws = cls(model, state, key)
        return draws if draws.extend(BLOCK) and len(draws.counts) <= MOST_KINDS // 4 else None

    def extend(self, samples: int) -> bool:
        """Sort keys until there are so many, and say whether their kinds still fit."""
        numbers = range(self._blocks, samples // BLOCK)
        calls = (
            kernels.Call(_sort_keys, *self._given, np.uint32(k), quickly=False) for k in numbers
        )
        self._blocks, groups = (
            max(numbers.stop, self._blocks),
            np.arange(BLOCK, dtype=np.uint64) % GROUPS,
        )
        for keys, halves in kernels.ahead(calls):
            hashes = hashing.joined(halves[0], halves[1], GROUPS)
            found, counts = np.unique(hashes | groups, return_counts=True)
            kinds = (found - found % GROUPS).tolist()
            new, used = sorted(set(kinds) - self._kinds.keys()), len(self.counts)
            if used + len(new) > MOST_KINDS:
                return False
            if new:
                self._kinds |= {kind: used + k for k, kind in enumerate(new)}
                self.counts = np.pad(self.counts, [(0, len(new) + -len(new) % GROUPS), (0, 0)])
                firsts = [np.argmax(hashes == kind) for kind in new]
                self.keys[used : len(self.counts)] = np.resize(
                    np.asarray(keys)[firsts], (len(self.counts) - used, 2)
                )
            self.counts[[self._kinds[x] for x in kinds], found % GROUPS] += counts
        return True
