"""A table as the closed loop's searches take it, and their answers as its own policies."""

from typing import Any

import numpy as np

from jempower import checks
from jempower.quantities import path_trees
from jempower.quantities.policy_search import Padded

MOST_STATES, MOST_SOURCES = 2**16, 16


def padded(matrix: Any, rows: int, width: int) -> Padded:
    matrix = matrix.tocsr()
    lengths = np.diff(matrix.indptr)
    places = (
        np.arange(matrix.nnz) - matrix.indptr[:-1].repeat(lengths),
        np.arange(len(lengths)).repeat(lengths),
    )
    found = Padded(np.zeros((width, rows), np.int32), np.zeros((width, rows)))
    found.columns[places], found.chances[places] = matrix.indices, matrix.data
    return found


def _room(count: int) -> int:
    return 8 * -(-count // 8) if count <= 64 else 2 ** (count - 1).bit_length()


class Nearby:
    """A table, cut down to what one start can reach."""

    def __init__(self, model: Any, horizon: int | None, discount: float | None) -> None:
        from scipy import sparse

        self.model, self.table = model, model.transitions.matrix()
        self.graph = model.transitions.pattern(model.num_actions).astype(float)
        self.sensor = (
            model.sensor.matrix() if model.sensor else sparse.eye_array(model.num_states).tocsr()
        )
        self.steps = horizon or path_trees.deepest(discount or 0)
        into = self.graph.T.tocsr()
        self.has_trees = not (horizon or model.sensor) and model.deterministic
        self.has_trees &= bool(into.diagonal().all() and np.diff(into.indptr).max() <= MOST_SOURCES)
        if self.has_trees:
            if model.num_states > MOST_STATES:
                raise checks.TooLargeError(
                    f"a discounted ClosedLoop takes at most {MOST_STATES:,} states"
                )
            sources = padded(into, model.num_states + 1, np.diff(into.indptr).max())
            self.sources = np.where(sources.chances > 0, sources.columns, model.num_states)
            # If moves reverse, no two states lie farther apart than twice the farthest from one.
            first = self.depths(np.arange(1))[0]
            whole = (self.graph != into).nnz == 0 and first.min() >= 0
            self.doublings = int(
                min(2 * first.max() if whole else model.num_states, self.steps)
            ).bit_length()

    def depths(self, starts: np.ndarray) -> np.ndarray:
        """[start, state], with -1 where it is out of reach."""
        from scipy.sparse.csgraph import dijkstra

        found = dijkstra(self.graph, indices=starts, unweighted=True, limit=self.steps)
        return np.where(np.isfinite(found), found, -1).astype(np.int32)

    def ceiling(self, start: int, discount: float | None) -> float:
        """The log of the number of things that can be seen at the end, averaged over its time."""
        here, logs = np.array([start]), [0.0]
        while len(logs) <= self.steps:
            here, before = np.unique(self.graph[here].indices), here
            logs.append(np.log(len(np.unique(self.sensor[here].indices))))
            if np.array_equal(here, before) or (discount and len(logs) > 4):
                break
        if discount is None:
            return logs[-1]
        last = logs[-1] if np.array_equal(here, before) else np.log(self.sensor.shape[1])
        logs[0] = 0.0  # Whatever is seen of the start tells nothing of the policy.
        return (
            float((1 - discount) * discount ** np.arange(len(logs)) @ logs)
            + discount ** len(logs) * last
        )

    def around(self, start: int) -> tuple[np.ndarray, np.ndarray, list[Any]]:
        """The states, the outcomes, and the tables of a `World`, as sparse matrices."""
        from scipy import sparse

        depths, actions = self.depths(np.array([start]))[0], self.model.num_actions
        near = np.argsort(depths, kind="stable")[np.sum(depths < 0) :]
        size, places = _room(len(near)), np.zeros(len(depths), int)
        places[near] = np.arange(len(near))  # A move that leaves them comes too late to count.
        moves = self.table[(near * actions + np.arange(actions)[:, None]).ravel()].tocoo()
        rows = moves.row // len(near) * size + moves.row % len(near)
        ends = np.where(depths[moves.col] < 0, moves.row % len(near), places[moves.col])
        moves = sparse.csr_array((moves.data, (rows, ends)), (actions * size, size))
        seen = np.unique((sensing := self.sensor[near]).indices)
        (sensing := sensing[:, seen]).resize(size, _room(len(seen)))
        return near, seen, [moves, moves.T.tocsr(), sensing, sensing.T.tocsr()]


def skills_of_sequences(nearby: Nearby, start: int, sequences: np.ndarray) -> tuple:
    states, actions = nearby.model.num_states, nearby.model.num_actions
    checks.require_room(len(sequences) * states, "the skills", "map the values instead", 2**28)
    mass = np.zeros((len(sequences), states))
    mass[:, start] = 1
    for taken in sequences.T:
        for action in np.unique(taken):
            mass[taken == action] = mass[taken == action] @ nearby.table[action::actions]
    return np.broadcast_to(sequences[..., None], (*sequences.shape, states)), mass @ nearby.sensor


def skills_of_paths(
    nearby: Nearby, parents: np.ndarray, rows: np.ndarray, discount: float
) -> tuple:
    """Off its path, a policy stays where it is."""
    states, skills = nearby.model.num_states, np.arange(len(rows))
    checks.require_room(len(rows) * states, "the skills", "map the values instead", 2**28)
    successors = nearby.table.indices.reshape(states, -1)
    policies = np.tile((successors == np.arange(states)[:, None]).argmax(1), (len(rows), 1))
    (trees, here), outcomes = np.divmod(rows, states + 1), np.zeros((len(rows), states))
    outcomes[skills, here] = 1
    while (going := (before := parents[trees, here]) < states).any():
        skills, trees, here, before = (x[going] for x in (skills, trees, here, before))
        policies[skills, before] = (successors[before] == here[:, None]).argmax(1)
        outcomes[skills] *= discount
        outcomes[skills, before], here = 1 - discount, before
    return policies, outcomes
