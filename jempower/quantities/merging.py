"""The distinct outcome distributions of a table's action sequences, found on the host.

Sequences that lead to the same distribution over states have the same future, so they are merged
at every step. Many start states advance together, as the rows of one sparse matrix.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jempower import checks
from jempower.models.sparse import SparseRows, compressed
from jempower.models.tabular import TabularMDP
from jempower.quantities import pruning

# Two distributions are one if two random projections of them agree this well. Rounding moves a
# projection by about 1e-16 a step.
SAME = 1e-13
# Start states are split into groups whose next step makes at most this many entries.
GROUP_ENTRIES = 2**22
# The limits for one start state.
MAX_ROWS, MAX_ENTRIES, MAX_HISTORY = 2**18, 2**26, 2**26
MAX_HORIZON = 100_000


class Step(NamedTuple):
    """A table to advance by: the transitions, or the sensor as a step with one action."""

    matrix: Any  # [state * action, outcome]
    actions: int
    probes: np.ndarray  # [state, action * 3]: two projections of each row, and its length

    @classmethod
    def of(cls, table: SparseRows, actions: int) -> "Step":
        matrix = table.matrix()
        projections = matrix @ np.random.default_rng(0).random((table.outcomes, 2))
        probes = np.column_stack([projections, np.diff(matrix.indptr)])
        return cls(matrix, actions, probes.reshape(-1, 3 * actions))


class Level(NamedTuple):
    """How one step's rows came about. A child's number is parent * actions + action."""

    children: np.ndarray  # for each row, the first child that led to it
    merged_into: np.ndarray  # for each child, its row
    before: "Level | None"


class Frontier(NamedTuple):
    """A row for each distinct distribution, in order of the start state that owns it."""

    matrix: Any
    owners: np.ndarray
    level: Level | None
    masses: np.ndarray  # of each row, if actions are drawn independently at each step
    radii: np.ndarray  # of each row: the farthest that its owner's dropped prefixes lay

    @property
    def starts(self) -> np.ndarray:
        """The first row of each owner, and the end."""
        return np.searchsorted(self.owners, np.arange(self.owners[0], self.owners[-1] + 2))

    def part(self, rows: slice | np.ndarray) -> "Frontier":
        level = self.level and self.level._replace(children=self.level.children[rows])
        return Frontier(
            self.matrix[rows], self.owners[rows], level, self.masses[rows], self.radii[rows]
        )

    def levels(self) -> list[Level]:
        """From the last step back to the first."""
        found, level = [], self.level
        while level is not None:
            found.append(level)
            level = level.before
        return found


def _merge(owners: np.ndarray, projections: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first child of each group of equals, in order, and each child's group."""
    order = np.argsort(2 * (owners - owners[0]) + projections[:, 0])
    moves = np.abs(np.diff(projections[order], axis=0))
    new = np.concatenate(
        [[True], (moves[:, 0] > SAME) | (moves[:, 1] > SAME) | (np.diff(owners[order]) != 0)]
    )
    firsts = np.minimum.reduceat(order, np.flatnonzero(new))
    is_first = np.zeros(len(order), bool)
    is_first[firsts] = True
    groups = np.empty_like(order)
    groups[order] = (np.cumsum(is_first) - 1)[firsts][np.cumsum(new) - 1]
    return np.flatnonzero(is_first), groups


def _prune(frontier: Frontier, budget: int) -> Frontier:
    """Each owner's `budget` rows that lie farthest apart.

    Rows are as far apart as two Gaussians with the same overlap (Bhattacharyya's), in deviations.
    """
    kept, radii = [], frontier.radii.copy()
    for start, stop in itertools.pairwise(frontier.starts):
        picked = np.arange(stop - start)
        if len(picked) > budget:
            roots = frontier.matrix[start:stop].sqrt()
            row = np.zeros(roots.shape[1])

            def squares_from(index: int, roots: Any = roots, row: np.ndarray = row) -> np.ndarray:
                entries = slice(*roots.indptr[index : index + 2])
                row[roots.indices[entries]] = roots.data[entries]
                overlaps = roots @ row
                row[roots.indices[entries]] = 0
                return -8 * np.log(np.maximum(overlaps, 1e-300))

            picked, radius = pruning.farthest_first(squares_from, len(picked), budget, on_host=True)
            # The rows are distinct, however near.
            radii[start:stop] = max(radii[start], radius, 2 * pruning.SAME)
        kept.append(start + np.unique(picked))
    return frontier._replace(radii=radii).part(np.concatenate(kept))


class Merger:
    """Expands start states of one model to one horizon."""

    def __init__(self, model: TabularMDP, horizon: int, budget: int | None = None) -> None:
        self.model, self.horizon, self.budget = model, horizon, budget
        self.states, self.actions = model.num_states, model.num_actions

    @functools.cached_property
    def graphs(self) -> tuple[Any, Any]:
        """Which states can follow each state, and which observations."""
        sensor = self.model.sensor
        return self.model.transitions.pattern(self.actions), sensor and sensor.pattern()

    @functools.cached_property
    def steps(self) -> list[Step]:
        if self.horizon > MAX_HORIZON:
            raise checks.TooLargeError(
                f"sequences of {self.horizon:,} actions are too long to list; the limit is "
                f"{MAX_HORIZON:,}, except for maps of deterministic worlds without distributions"
            )
        first, *sensing = (Step.of(*stage) for stage in self.model.stages(1))
        return [first] * self.horizon + sensing

    def expand(
        self, states: np.ndarray, *, history: bool, policy: np.ndarray | None = None
    ) -> Iterator[Frontier]:
        """The final frontiers of consecutive groups of the states. Owners index `states`.

        Args:
            history: Whether to keep the levels, from which sequences are read.
            policy: The chance of each action at every step, for the masses.
        """
        count = len(states)
        ones, owners = np.ones(count), np.arange(count)
        matrix = compressed((ones, states, np.arange(count + 1)), shape=(count, self.states))
        waiting = [(Frontier(matrix, owners, None, ones, 0 * ones), 0, 0)]
        while waiting:
            frontier, done, kept = waiting.pop()
            if done == len(self.steps):
                yield frontier
                continue
            if self.budget and done < self.horizon and np.diff(frontier.starts).max() > self.budget:
                frontier = _prune(frontier, self.budget)
            step, starts = self.steps[done], frontier.starts
            rows = frontier.matrix
            pattern = compressed((np.ones(rows.nnz), rows.indices, rows.indptr), shape=rows.shape)
            sizes = np.minimum(pattern @ step.probes[:, 2::3], step.matrix.shape[1])
            if len(starts) > 2 and (sizes.sum() > GROUP_ENTRIES or kept > GROUP_ENTRIES * 4):
                middle = starts[len(starts) // 2]
                halves = slice(middle, None), slice(middle)
                waiting += [(frontier.part(half), done, kept // 2) for half in halves]
                continue
            projections = (rows @ step.probes).reshape(-1, 3)[:, :2]
            children, groups = _merge(frontier.owners.repeat(step.actions), projections)
            kept += len(groups) * history
            entries = sizes.ravel()[children].sum()
            if len(starts) == 2 and (
                len(children) > MAX_ROWS or entries > MAX_ENTRIES or kept > MAX_HISTORY
            ):
                raise checks.TooLargeError(
                    f"at horizon {self.horizon}, the outcomes of state "
                    f"{states[frontier.owners[0]]} do not fit in memory: step "
                    f"{min(done + 1, self.horizon)} gives {len(children):,} distinct "
                    f"distributions with up to {entries:,.0f} entries. Use a horizon of at most "
                    f"{min(done, self.horizon - 1)}, or get a lower bound by pruning with "
                    "budget=256"
                )
            parents, actions = np.divmod(children, step.actions)
            chosen = rows[parents]
            columns = chosen.indices.astype(int) * step.actions + actions.repeat(
                np.diff(chosen.indptr)
            )
            chosen = compressed(
                (chosen.data, columns, chosen.indptr), shape=(len(children), step.matrix.shape[0])
            )
            chances = (
                policy
                if policy is not None and done < self.horizon
                else np.ones(step.actions) / step.actions
            )
            after = Frontier(
                chosen @ step.matrix,
                frontier.owners[parents],
                Level(children, groups, frontier.level) if history else None,
                np.bincount(groups, np.outer(frontier.masses, chances).ravel()),
                frontier.radii[parents],
            )
            waiting.append((after, done + 1, kept))

    def sequences(self, frontier: Frontier) -> np.ndarray:
        """[row, step]: for each row, the first sequence in dictionary order that leads to it."""
        rows, taken = np.arange(len(frontier.owners)), []
        for level, step in zip(frontier.levels(), reversed(self.steps), strict=True):
            rows, actions = np.divmod(level.children[rows], step.actions)
            taken.append(actions.astype(np.int32))
        return np.column_stack(taken[::-1][: self.horizon])

    def rows_of_sequences(self, frontier: Frontier) -> np.ndarray:
        """The row that each of all sequences leads to. For a frontier of one start state."""
        rows = np.zeros(1, int)
        for level, step in zip(reversed(frontier.levels()), self.steps, strict=True):
            rows = level.merged_into.reshape(-1, step.actions)[rows].ravel()
        return rows

    def first_action_classes(self, frontier: Frontier) -> np.ndarray:
        """Equal labels for first actions with equal outcomes under every continuation.

        For a frontier of one start state.
        """
        *later, first = frontier.levels()
        labels = np.arange(len(frontier.owners))
        for level, step in zip(later, reversed(self.steps), strict=False):
            futures = labels[level.merged_into].reshape(-1, step.actions)
            labels = np.unique(futures, axis=0, return_inverse=True)[1].ravel()
        return labels[first.merged_into]
