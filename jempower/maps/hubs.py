"""Hub states: the local peaks of a map."""

import itertools

import numpy as np

from jempower.base import Model
from jempower.maps.grid import Grid, goes_round
from jempower.maps.result import EmpowermentMap
from jempower.models.sparse import compressed
from jempower.quantities.empowerment import require_model


def _grid_edges(grid: Grid, periods: dict[str, float]) -> tuple[np.ndarray, np.ndarray]:
    """Each state with each that is next to it, diagonally too, and round a whole turn."""
    moves = []
    for name, points in grid.axes.items():
        index = np.arange(len(points))
        closes = name in periods and goes_round(points, periods[name])
        moves.append(
            [np.take(index, index + k, mode="wrap" if closes else "clip") for k in (-1, 0, 1)]
        )
    states = np.arange(grid.size).reshape(grid.shape)
    neighbours = [states[np.ix_(*move)].ravel() for move in itertools.product(*moves)]
    return np.tile(states.ravel(), len(neighbours)), np.concatenate(neighbours)


def _peaks(value: np.ndarray, error: np.ndarray, here: np.ndarray, there: np.ndarray) -> np.ndarray:
    """The tops of the regions that cannot be left without going down by more than the errors."""
    from scipy.sparse.csgraph import connected_components

    known = np.isfinite(value[here] + value[there])
    here, there = here[known], there[known]
    level_or_up = value[there] + error[there] >= value[here] - error[here]
    edges = np.ones(level_or_up.sum(), bool), (here[level_or_up], there[level_or_up])
    count, region = connected_components(
        compressed(edges, shape=(len(value),) * 2), connection="strong"
    )
    surely_reached = np.full(count, -np.inf)
    np.fmax.at(surely_reached, region, value - error)
    on_top = value + error >= surely_reached[region]
    leads_on, stands_out = np.zeros((2, count), bool)
    leads_on[region[here[level_or_up & (region[here] != region[there])]]] = True
    # Level ground with nothing below it, such as an absorbing state, is no peak.
    stands_out[region[here[~level_or_up]]] = stands_out[region[~on_top]] = True
    peaks = np.flatnonzero(on_top & (stands_out & ~leads_on)[region])
    return peaks[np.argsort(-value[peaks], kind="stable")]


def hubs(model: Model, result: EmpowermentMap) -> np.ndarray:
    """The states at the local peaks of a model's map, highest first.

    In a table, a state's neighbours are those that one action can lead to. On a grid, they are the
    states beside it. Differences within `.error` count as level, so a flat top gives all its
    states, and numerical ripples give none.

    Args:
        result: A map of all of a table's states, or a simulator's map on a `Grid`.
    """
    require_model(model)
    if not isinstance(result, EmpowermentMap):
        raise TypeError(f"result must be a map from empowerment_map, got {result!r:.60}")
    value, error = result.value.ravel().astype(float), result.error.ravel().astype(float)
    if model.tabular:
        if not np.array_equal(np.ravel(result.states), np.arange(model.num_states)):
            raise ValueError(f"hubs needs a map of all {model.num_states} states, in order")
        return _peaks(value, error, *model.transitions.pattern(model.num_actions).nonzero())
    if result.grid is None:
        raise ValueError("hubs needs a map that was made on a Grid")
    if "sweep" in result.settings:
        raise ValueError("hubs needs the map of one model, not a sweep")
    peaks = _peaks(value, error, *_grid_edges(result.grid, result.settings["periods"]))
    names = result.grid.state_names(model)
    states = result.grid.states(names, peaks)
    # Both ends of an axis that spans a whole turn are one state.
    turns = np.array([result.settings["periods"].get(name, 0) for name in names])
    keys = np.where(turns > 0, (states / np.where(turns > 0, turns, 1)).round(9) % 1, states)
    return states[np.sort(np.unique(keys.round(9), axis=0, return_index=True)[1])]
