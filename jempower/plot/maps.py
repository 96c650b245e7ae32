"""Pictures of maps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from jempower.maps.grid import Grid
from jempower.maps.result import EmpowermentMap
from jempower.plot.cells import draw_panels
from jempower.plot.style import COLOURS, LITERAL
from jempower.results import Status

PANELS_IN_A_ROW = 4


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


def draw_grid(
    ax: Axes | None, grid: Grid, values: np.ndarray, labels: Sequence[str], quantity: str
) -> Axes:
    """A curve over one axis, or a heat map over two."""
    if len(labels) > 2:
        raise ValueError(f"only one or two axes can be drawn, got {len(labels)}")
    ax = ax or _new_axes(1)[0]
    if len(labels) == 1:
        ax.plot(*grid.axes.values(), values)
    else:
        mesh = ax.pcolormesh(
            *grid.axes.values(), values.T, shading="nearest", cmap=COLOURS, rasterized=True
        )
        ax.figure.colorbar(mesh, ax=ax, label=quantity)
    ax.set_xlabel(labels[0], **LITERAL)
    ax.set_ylabel([*labels, quantity][1], **LITERAL)
    return ax


def empowerment_map(
    result: EmpowermentMap,
    ax: Any = None,
    *,
    bits: bool = False,
    panels: Sequence[str] | str | None = None,
) -> Any:
    """Draw a map, and return its axes: a list of them if there are several panels.

    A simulator's grid with one axis gives a curve, and one with two a heat map. A table is drawn
    on its layout, or else against the state's number. States without a value are grey, and the
    title counts all that missed their tolerance. Where a learned model had too little data, it is
    hatched.

    Args:
        ax: The axes to draw on, one for each panel.
        bits: Whether to show bits rather than nats.
        panels: For a table whose layout has several, the names of those to draw.
    """
    grid, layout, settings = result.grid, result.layout, result.settings
    if "num_states" not in settings and (grid is None or len(grid.axes) > 2):
        raise ValueError(
            "a simulator's map can be drawn only on a Grid with one or two axes; hold the other "
            "dimensions at a number, or slice the dataset that .to_xarray() gives"
        )
    if layout is None and panels:
        raise ValueError("this map has no panels to choose from")
    names = (
        [panels]
        if isinstance(panels, str)
        else list(panels or (layout.featured if layout else [""]))
    )
    names = [layout.panels[layout.panel_index(name)] for name in names] if layout else names
    axes = _new_axes(len(names)) if ax is None else list(np.ravel(ax))
    if len(axes) != len(names):
        raise ValueError(f"expected one axes for each of the panels {names}, got {len(axes)}")

    values = result.value / (math.log(2) if bits else 1)
    label = f"{settings['horizon']}-step {settings['quantity']} ({'bits' if bits else 'nats'})"
    if grid is not None:
        units = settings["units"]
        labels = [f"{name} ({units[name]})" if name in units else name for name in grid.axes]
        draw_grid(axes[0], grid, values, labels, label)
        if result.thin.any():
            _hatch(axes[0], list(grid.axes.values()), result.thin)
        names = [", ".join(f"{name} = {x:g}" for name, x in grid.fixed.items())]
    elif layout is not None:
        axes[0].figure.colorbar(draw_panels(axes, layout, values, names), ax=axes, label=label)
    else:
        axes[0].plot(result.states.ravel(), values.ravel(), ".")
        axes[0].set(xlabel="state", ylabel=label)
    remarks = {
        "lower bounds": np.sum(result.status == Status.LOWER_BOUND),
        "capped by the budget": np.sum(result.status == Status.BUDGET_LIMIT),
    }
    remarks["states not converged"] = np.sum(~result.converged) - sum(remarks.values())
    for each, name in zip(axes, names, strict=True):
        title = [settings["model"], name, *(f"{n:,} {text}" for text, n in remarks.items() if n)]
        each.set_title(", ".join(filter(None, title)), **LITERAL)
    return axes[0] if len(axes) == 1 else axes
