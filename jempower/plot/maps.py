"""Pictures of maps."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from jempower.plot.cells import draw_panels
from jempower.plot.style import COLOURS, LITERAL
from jempower.results import Status, unit_of
from jempower.shortfalls import census

PANELS_IN_A_ROW, MOST_PANELS = 4, 16
# A longer axis is drawn at every second point, or every third, and so on.
MOST_POINTS = 1024


def _new_axes(count: int) -> list[Axes]:
    from matplotlib import pyplot  # Late, since it picks a window system.

    columns = min(count, PANELS_IN_A_ROW)
    rows = math.ceil(count / columns)
    size = None if count == 1 else (4 * columns + 1, 4.2 * rows)
    figure = pyplot.figure(figsize=size, layout="constrained")
    return [figure.add_subplot(rows, columns, k + 1) for k in range(count)]


def _hatch(ax: Axes, axes: list[np.ndarray], thin: np.ndarray) -> None:
    """Hatch the cells that rest on too little data."""
    # Each cell is drawn as its two edges, so that a lone one is hatched whole.
    wider = [np.pad(x, 1, "reflect", reflect_type="odd") for x in axes]
    edges = [(x[1:] + x[:-1]).repeat(2)[1:-1] / 2 for x in wider]
    style: dict[str, Any] = {"facecolor": (1, 1, 1, 0.35), "edgecolor": "black", "hatch": "////"}
    if len(axes) == 1:
        height = ax.get_xaxis_transform()
        ax.fill_between(edges[0], 0, 1, where=thin.repeat(2), transform=height, lw=0, **style)
    else:
        cells = thin.repeat(2, 0).repeat(2, 1).T.astype(float)
        ax.contourf(*edges, cells, [0.5, 1.5], colors=[style["facecolor"]], hatches=["////"])
    ax.legend(handles=[Patch(label="too little data", **style)], loc="upper right")


def _thinned(axes: Sequence[np.ndarray], values: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    most = MOST_POINTS ** (3 - len(axes))
    steps = tuple(slice(None, None, math.ceil(len(x) / most)) for x in axes)
    return [x[step] for x, step in zip(axes, steps, strict=True)], values[steps]


def _draw(ax: Axes, axes: list, values: np.ndarray, labels: Sequence[str], **style: Any) -> Any:
    """`labels` has one for each axis, and then the values'."""
    ax.set_xlabel(labels[0], **LITERAL)
    ax.set_ylabel(labels[1], **LITERAL)
    if len(axes) == 1:
        return ax.plot(*axes, values)
    return ax.pcolormesh(*axes, values.T, shading="nearest", cmap=COLOURS, rasterized=True, **style)


def grid(
    ax: Axes | None, grid: Any, values: np.ndarray, labels: Sequence[str], quantity: str
) -> Axes:
    """A curve over one axis, or a heat map over two."""
    if len(labels) > 2:
        raise ValueError(f"only one or two axes can be drawn, got {len(labels)}")
    ax = ax or _new_axes(1)[0]
    drawn = _draw(ax, *_thinned(list(grid.axes.values()), values), [*labels, quantity])
    if len(labels) == 2:
        ax.figure.colorbar(drawn, ax=ax, label=quantity)
    return ax


def _swept_panels(result: Any) -> dict[str, Any]:
    """Each panel's title and its index in the map. A sweep over two more axes has several."""
    assert result.grid is not None
    held = [f"{name} = {x:g}" for name, x in result.grid.fixed.items()]
    if len(result.grid.axes) <= 2:
        return {", ".join(held): ...}
    name, values = next(iter(result.grid.axes.items()))
    return {", ".join([f"{name} = {x:.12g}", *held]): k for k, x in enumerate(values)}


def _draw_map(panels: list[Axes], result: Any, scale: float, label: str) -> None:
    assert result.grid is not None
    units, found = result.settings["units"], result.summary()
    axes = dict(list(result.grid.axes.items())[-2:])
    labels = [f"{name} ({units[name]})" if name in units else name for name in axes]
    limits = {"vmin": found.least * scale, "vmax": found.most * scale} if found else {}
    for ax, index in zip(panels, _swept_panels(result).values(), strict=True):
        ticks, values = _thinned(list(axes.values()), result.value[index])
        drawn = _draw(ax, ticks, values * scale, [*labels, label], **limits)
        if result.thin_count and (thin := _thinned([*axes.values()], result.thin[index])[1]).any():
            _hatch(ax, ticks, thin)
    if len(axes) == 2:
        panels[0].figure.colorbar(drawn, ax=panels if len(panels) > 1 else panels[0], label=label)


def can_draw(result: Any) -> bool:
    """Whether it is a table's map, or on a grid of one or two axes and perhaps a short sweep."""
    if result.grid is None:
        return "sweep" not in result.settings and result.states.size == result.value.size
    shape = result.grid.shape
    return len(shape) <= 2 + ("sweep" in result.settings and shape[0] <= MOST_PANELS)


def empowerment_map(
    result: Any,
    ax: Any = None,
    *,
    bits: bool = False,
    panels: Sequence[str] | str | None = None,
) -> Any:
    """Draw a map, and return its axes: a list of them if there are several panels.

    A simulator's grid with one axis gives a curve, and one with two a heat map, with a panel
    for each value of a sweep. A table is drawn on its layout, or else against the state's number.
    States without a value are grey, and the title counts all that missed their tolerance. Where a
    learned model had too little data, it is hatched.

    Args:
        ax: The axes to draw on, one for each panel.
        bits: Whether to show bits rather than nats.
        panels: For a table whose layout has several, the names of those to draw.
    """
    grid, layout, settings = result.grid, result.layout, result.settings
    if not can_draw(result):
        raise ValueError(
            "a simulator's map can be drawn only on a Grid with one or two axes; hold the other "
            "dimensions at a number in a Grid, or slice the dataset that .to_xarray() gives"
        )
    if layout is None and panels:
        raise ValueError("this map has no panels to choose from")
    names = (
        [panels]
        if isinstance(panels, str)
        else list(panels or (layout.featured if layout else [""]))
    )
    names = [layout.panels[layout.panel_index(name)] for name in names] if layout else names
    names = list(_swept_panels(result)) if grid else names
    axes = _new_axes(len(names)) if ax is None else list(np.ravel(ax))
    if len(axes) != len(names):
        raise ValueError(f"expected one axes for each of the panels {names}, got {len(axes)}")

    unit, scale = unit_of(settings, bits)
    label = f"{settings['horizon']}-step " if "horizon" in settings else ""
    label += f"{settings['quantity']} ({unit})"
    if grid is not None:
        _draw_map(axes, result, scale, label)
    elif layout is not None:
        drawn = draw_panels(axes, layout, result.value * scale, names)
        axes[0].figure.colorbar(drawn, ax=axes, label=label)
    else:
        axes[0].plot(result.states.ravel(), result.value.ravel() * scale, ".")
        axes[0].set(xlabel="state", ylabel=label)
    counts = census(result)[0]
    remarks = {
        "lower bounds": counts[Status.LOWER_BOUND],
        "capped by the budget": counts[Status.BUDGET_LIMIT],
    }
    remarks["states not converged"] = counts[1:].sum() - sum(remarks.values())
    for each, name in zip(axes, names, strict=True):
        title = [settings["model"], name, *(f"{n:,} {text}" for text, n in remarks.items() if n)]
        each.set_title(", ".join(filter(None, title)), **LITERAL)
    return axes[0] if len(axes) == 1 else axes


def skills(found: Any, ax: Any = None, *, count: int = 12) -> Any:
    """Draw where each of the heaviest skills of a closed-loop result ends, and return the axes.

    With a layout, each gets a panel, summed over the layout's own. Otherwise each is a row.

    Args:
        ax: The axes to draw on: with a layout, one for each skill.
        count: The most skills to draw.
    """
    rows, layout = found.outcomes[:count], found.layout
    titles = [f"weight {weight:.3f}" for weight in found.distribution[:count]]
    if layout is None:
        ax = ax or _new_axes(1)[0]
        image = ax.imshow(rows, cmap=COLOURS, aspect="auto", interpolation="nearest")
        ax.set(xlabel="outcome", ylabel="skill", yticks=range(len(rows)), yticklabels=titles)
        ax.figure.colorbar(image, ax=ax, label="chance")
        return ax
    axes = _new_axes(len(rows)) if ax is None else list(np.ravel(ax))
    places, cells = np.unique(layout.cells * [0, 1, 1], axis=0, return_inverse=True)
    merged = dataclasses.replace(layout, cells=places)
    for each, row, title in zip(axes, rows, titles, strict=False):
        draw_panels([each], merged, np.bincount(cells.ravel(), row), layout.panels[:1])
        each.set_title(title)
    return axes
