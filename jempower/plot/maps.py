"""Pictures of empowerment maps."""

import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable

from jempower.maps.result import EmpowermentMap

# Users' names and units are shown as typed: a $ starts no formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
COLOURS = matplotlib.colormaps["viridis"].with_extremes(bad="lightgrey")


def new_axes() -> Axes:
    from matplotlib import pyplot  # Late, since it picks a window system.

    return pyplot.subplots(layout="constrained")[1]


def in_units(result: EmpowermentMap, bits: bool) -> tuple[np.ndarray, str]:
    """The values, and a label for them."""
    label = f"{result.settings['horizon']}-step empowerment ({'bits' if bits else 'nats'})"
    return result.value / (math.log(2) if bits else 1), label


def add_colour_bar(ax: Axes, image: ScalarMappable, label: str) -> None:
    ax.figure.colorbar(image, ax=ax, label=label)


def empowerment_map(result: EmpowermentMap, ax: Axes | None = None, *, bits: bool = False) -> Axes:
    """A curve for a grid with one axis, and a heat map for one with two.

    States without a value are grey, and the title counts all that missed their tolerance.
    """
    grid = result.grid
    if grid is None or len(grid.axes) > 2:
        raise ValueError(
            "only a map on a Grid with one or two axes can be drawn; hold the other dimensions "
            "at a number, or slice the dataset that .to_xarray() gives"
        )
    ax = ax or new_axes()
    values, label = in_units(result, bits)
    units = result.settings["units"]
    names = [f"{name} ({units[name]})" if name in units else name for name in grid.axes]
    if len(names) == 1:
        ax.plot(*grid.axes.values(), values)
        names.append(label)
    else:
        x, y = grid.axes.values()
        mesh = ax.pcolormesh(x, y, values.T, shading="nearest", cmap=COLOURS, rasterized=True)
        add_colour_bar(ax, mesh, label)
    ax.set_xlabel(names[0], **LITERAL)
    ax.set_ylabel(names[1], **LITERAL)
    title = [result.settings["model"], *(f"{name} = {x:g}" for name, x in grid.fixed.items())]
    if missed := np.sum(~result.converged):
        title.append(f"{missed:,} states not converged")
    ax.set_title(", ".join(filter(None, title)), **LITERAL)
    return ax
