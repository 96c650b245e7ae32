"""The chain worlds of Storck, Hochreiter and Schmidhuber (1995)."""

import numpy as np

from jempower import checks
from jempower.models.sparse import SparseRows
from jempower.models.tabular import TabularMDP

MAX_PAIRS = 2**24


def chain(size: int = 10, *, actions: int | None = None) -> TabularMDP:
    """A row of states in which only the last has anything to teach.

    The last action moves one state on, and all others stay. From the last state, every action
    leads to any state with the same chance. The paper has sizes 10 and 100.

    Args:
        actions: Their number. By default `size`.
    """
    size = checks.whole_number(size, "size")
    actions = checks.whole_number(size if actions is None else actions, "actions")
    if size * actions > MAX_PAIRS:
        raise checks.TooLargeError(f"a chain has at most {MAX_PAIRS:,} pairs of state and action")
    certain = (np.arange(size - 1)[:, None] + (np.arange(actions) == actions - 1)).ravel()
    lengths = np.append(np.ones(len(certain), int), np.full(actions, size))
    columns = np.append(certain, np.tile(np.arange(size), actions))
    rows = SparseRows.of(lengths, columns, 1 / lengths.repeat(lengths), size, str)
    return TabularMDP(rows, name="chain")
