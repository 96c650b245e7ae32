"""From counts to a table, and how far that is from the truth."""

from typing import Any

import numpy as np

from jempower.models.sparse import SparseRows, compressed
from jempower.numerics.pytrees import AnyArray

# An action that was tried this often has half the say that it ever gets.
HALF_SAY = 8
# Actions count as different once their agreement with themselves is so many deviations too high.
SIGNIFICANCE = 3.0
GROUP_ENTRIES = 2**22


def shrink(counts: AnyArray, xp: Any) -> AnyArray:
    """[..., action, outcome]: one state's rows, each drawn toward their mean. Untried rows are 0.

    Chance alone makes the rows of few samples differ, which invents empowerment. So each is the
    posterior mean under a Dirichlet prior about the state's mean row. The prior's weight follows
    from how much more often two samples agree when they come from one action than from two.
    """

    def ratio(a: AnyArray, b: AnyArray) -> AnyArray:
        return a / xp.where(b > 0, b, 1)

    def over_actions(x: AnyArray) -> AnyArray:
        return x.sum(-2, keepdims=True)

    totals = counts.sum(-1, keepdims=True)
    rows, pairs = ratio(counts, totals), totals * (totals - 1)
    squares, says = (rows**2).sum(-1, keepdims=True), totals / (totals + HALF_SAY)
    summed, repeats = over_actions(says * rows), says * (totals > 1)
    repeats = ratio(repeats, over_actions(repeats))
    within = over_actions(repeats * ratio(totals * squares - 1, totals - 1))
    between = ratio(
        (summed**2).sum(-1, keepdims=True) - over_actions(says**2 * squares),
        over_actions(says) ** 2 - over_actions(says**2),
    ).clip(0, 1)
    deviation = xp.sqrt(between * (1 - between) * over_actions(ratio(2 * repeats**2, pairs)))
    differ = within - between > SIGNIFICANCE * deviation
    kinship = (ratio(within - between, 1 - between) * differ).clip(0, 1)
    own = ratio(totals * kinship, totals * kinship + 1 - kinship)
    return (own * rows + (1 - own) * ratio(summed, over_actions(says))) * (totals > 0)


def _shrunk(counts: Any, actions: int) -> Any:
    """`shrink` for every state of a sparse [pair, next state] array."""
    entries, states = counts.tocoo(), counts.shape[1]
    owners, action = np.divmod(entries.row.astype(np.int64), actions)
    seen, column = np.unique(owners * states + entries.col, return_inverse=True)
    starts = np.searchsorted(seen, np.arange(states + 1) * states)
    widths, parts = 2 ** np.ceil(np.log2(np.maximum(np.diff(starts), 1))).astype(int), []
    for width in np.unique(widths):
        alike, size = np.flatnonzero(widths == width), max(GROUP_ENTRIES // (width * actions), 1)
        for group in np.split(alike, range(size, len(alike), size)):
            here, dense = np.isin(owners, group), np.zeros((len(group), actions, width))
            local = column[here] - starts[owners[here]]
            dense[np.searchsorted(group, owners[here]), action[here], local] = entries.data[here]
            dense = shrink(dense, np)
            member, row, local = np.nonzero(dense)
            targets = seen[starts[group[member]] + local] % states
            parts.append((dense[member, row, local], group[member] * actions + row, targets))
    values, *places = map(np.concatenate, zip(*parts, strict=True))
    return compressed((values, tuple(places)), shape=counts.shape)


def _frequencies(counts: Any, actions: int) -> Any:
    """Each row over its sum. A pair that was never tried stays in place."""
    untried = np.flatnonzero(counts.sum(1) == 0)
    stays = compressed((np.ones(len(untried)), (untried, untried // actions)), shape=counts.shape)
    table = counts + stays
    table.data /= table.sum(1).repeat(np.diff(table.indptr))
    return table


def table(counts: Any, corrected: bool) -> SparseRows:
    """The transitions that sparse [pair, next state] counts give."""
    actions = counts.shape[0] // counts.shape[1]
    rows = _frequencies(_shrunk(counts, actions) if corrected else counts, actions)
    name = "the counts of pair {}".format
    return SparseRows.of(np.diff(rows.indptr), rows.indices, rows.data, rows.shape[1], name)


def scores(counts: Any, truth: Any) -> dict[str, float]:
    """Of the raw frequencies, against the true sparse table. See docs/exploration.md."""
    from scipy.special import xlogy

    pairs, states = counts.shape
    estimate, tried = _frequencies(counts, pairs // states), counts.sum(1) > 0
    own, true = (np.arange(pairs).repeat(np.diff(x.indptr)) for x in (estimate, truth))
    _, seen, possible = np.intersect1d(
        own * states + estimate.indices, true * states + truth.indices, True, return_indices=True
    )
    matched = np.zeros(truth.nnz)  # The estimate of each true transition.
    matched[possible] = estimate.data[seen]
    guesses = np.where(tried[true], matched, 1 / states)
    ratios = truth.data / np.where(guesses > 0, guesses, truth.data)
    return {
        "entropy": -xlogy(estimate.data, estimate.data).sum(),
        "distance": np.abs(truth.data * np.log(ratios)).sum(),
        "total_variation": np.maximum(truth.data - matched, 0).sum() / pairs,
    }
