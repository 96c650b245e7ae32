"""Counting what can be reached in exactly n steps, which is all a deterministic world needs.

Each state carries one bit for each of many start states, so one pass over the edges advances
them all.
"""

from typing import Any

import numpy as np

SOURCES = 512  # start states in one pass
GATHERED = 8  # predecessors of a state that are read by whole-array gathers


class _Edges:
    """A boolean [from, to] matrix, arranged for passing bits along it."""

    def __init__(self, graph: Any) -> None:
        into = graph.T.tocsr()
        degrees = np.diff(into.indptr)
        targets = np.repeat(np.arange(len(degrees)), degrees)
        ranks = np.arange(into.nnz) - into.indptr[targets]
        # -1 is the row of zeros that ends every array of bits.
        self.table = np.full((min(degrees.max(initial=1), GATHERED), len(degrees) + 1), -1)
        first = ranks < GATHERED
        self.table[ranks[first], targets[first]] = into.indices[first]
        self.others = into.indices[~first]
        self.crowded, self.cuts = np.unique(targets[~first], return_index=True)

    def advance(self, bits: np.ndarray) -> np.ndarray:
        after = bits.take(self.table[0], axis=0)
        for predecessors in self.table[1:]:
            after |= bits.take(predecessors, axis=0)
        if len(self.others):
            after[self.crowded] |= np.bitwise_or.reduceat(bits[self.others], self.cuts)
        return after


def _around(graph: Any, sources: np.ndarray, steps: int) -> tuple[np.ndarray, Any]:
    """The states at most `steps` from any source, in order, and their part of the graph.

    A world of few states is taken whole.
    """
    if graph.shape[0] <= 4 * len(sources):
        return np.arange(graph.shape[0]), graph
    seen, frontier = np.zeros(graph.shape[0], bool), np.unique(sources)
    seen[frontier] = True
    while steps and len(frontier):
        ahead = graph[frontier].indices
        frontier, steps = np.unique(ahead[~seen[ahead]]), steps - 1
        seen[frontier] = True
    near = np.flatnonzero(seen)
    return near, graph[near][:, near]


def _after(edges: _Edges, bits: np.ndarray, steps: int) -> np.ndarray:
    """Advance, and skip whole cycles once the bits repeat (Brent's method)."""
    saved, saved_at, done = bits, 0, 0
    while done < steps:
        bits, done = edges.advance(bits), done + 1
        if np.array_equal(bits, saved):
            steps = done + (steps - done) % (done - saved_at)
        if done - saved_at > saved_at // 4:
            saved, saved_at = bits, done
    return bits


def count_reached(graph: Any, sensor: Any, sources: np.ndarray, steps: int) -> np.ndarray:
    """For each source, the number of states, or of observations, after exactly `steps` steps.

    Args:
        graph: A boolean sparse [state, state] matrix: whether some action leads there.
        sensor: A boolean sparse [state, observation] matrix, or None.
    """
    counts = []
    for start in range(0, len(sources), SOURCES):
        group = sources[start : start + SOURCES]
        near, local = _around(graph, group, steps)
        bits, index = (
            np.zeros((len(near) + 1, -(-len(group) // 64)), np.uint64),
            np.arange(len(group)),
        )
        np.bitwise_or.at(
            bits.view(np.uint8),
            (np.searchsorted(near, group), index // 8),
            np.uint8(128) >> (index % 8).astype(np.uint8),
        )
        bits = _after(_Edges(local), bits, steps)
        if sensor is not None:
            seen = sensor[near]
            bits = _Edges(seen[:, np.unique(seen.indices)]).advance(bits)
        blocks = np.array_split(bits.view(np.uint8), len(bits) // 4096 + 1)
        counts.append(
            sum(np.unpackbits(b, axis=1, count=len(group)).sum(0, np.int32) for b in blocks)
        )
    return np.concatenate(counts)
