"""Maps of tables, drawn on their grids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from jempower.plot.style import COLOURS, LITERAL

WALL_COLOUR = "#303030"
MOST_LABELLED = 13  # cells on a side, for values to be written in them
MOST_LETTERED = 60


def _draw_panel(ax: Axes, layout: Any, values: np.ndarray, norm: Normalize) -> AxesImage:
    letters = np.array([list(row) for row in layout.drawing])
    image = ax.imshow(values, cmap=COLOURS, norm=norm, interpolation="nearest")
    walls = np.where(layout.walls, 1, np.nan)
    ax.imshow(walls, cmap=ListedColormap([WALL_COLOUR]), interpolation="nearest")
    for row, column in layout.fences:
        ax.plot(
            [column + 0.5] * 2,
            [row - 0.5, row + 0.5],
            color="black",
            linewidth=5,
            solid_capstyle="butt",
        )

    def write(row: int, column: int, text: str, lift: float, size: float, weight: str) -> None:
        colour = "white" if norm(values[row, column]) < 0.55 else "black"
        ax.text(
            column,
            row - lift,
            text,
            ha="center",
            va="center",
            color=colour,
            size=size,
            weight=weight,
            **LITERAL,
        )

    labelled, size = max(values.shape) <= MOST_LABELLED, min(10, 85 / max(values.shape))
    if labelled:
        for row, column in np.argwhere(np.isfinite(values)).tolist():
            write(row, column, f"{values[row, column]:.2f}", 0, size, "normal")
    if max(values.shape) <= MOST_LETTERED:
        for row, column in np.argwhere(np.char.isalpha(letters)).tolist():
            write(row, column, letters[row, column], 0.28 * labelled, max(size, 6), "bold")
    ax.set(xlabel="column", ylabel="row")
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return image


def draw_panels(
    axes: Sequence[Axes], layout: Any, values: np.ndarray, panels: Sequence[str]
) -> AxesImage:
    """Draw each panel on its axes, all on one colour scale. Cells that were not mapped are grey."""
    cells, values = layout.cells.reshape(-1, 3), values.ravel()
    grids = np.full((len(panels), len(layout.drawing), len(layout.drawing[0])), np.nan)
    for grid, panel in zip(grids, panels, strict=True):
        here = cells[:, 0] == layout.panel_index(panel)
        grid[*cells[here, 1:].T] = values[here]
    norm = Normalize()
    norm.autoscale(np.ma.masked_invalid(grids))
    return [_draw_panel(ax, layout, grid, norm) for ax, grid in zip(axes, grids, strict=True)][-1]
