"""What all pictures share."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

# Users' names and units are shown as typed: a $ starts no formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
COLOURS = matplotlib.colormaps["viridis"].with_extremes(bad="lightgrey")


def stacked_axes(given: Any, count: int, height: float = 1.6, width: float = 7) -> list[Axes]:
    """The axes given, or as many new ones, one above another."""
    if given is None:
        from matplotlib import pyplot  # Late, since it picks a window system.

        size = width, 1 + height * count
        given = pyplot.subplots(count, sharex=True, figsize=size, layout="constrained")[1]
    axes = list(np.ravel(given))
    if len(axes) != count:
        raise ValueError(f"expected {count} axes, got {len(axes)}")
    return axes
