"""Learning curves, and the states that explorers visited."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jempower.plot.cells import draw_panels
from jempower.plot.style import LITERAL

LABELS = {
    "entropy": "entropy of the model (nats)",
    "distance": "distance to the true table",
    "total_variation": "mean total variation",
    "cost": "cost of the episode",
}
MOST_DOTS = 20_000


def _draw_curve(ax: Axes, results: Sequence[Any], name: str) -> None:
    for result in results:
        x = result.steps if result.states is None else np.arange(1, len(result.steps) + 1)
        low, middle, high = np.quantile(result.curves[name], [0.1, 0.5, 0.9], axis=0)
        (line,) = ax.plot(x, middle, ".-", ms=3, label=result.explorer)
        ax.fill_between(x, low, high, color=line.get_color(), alpha=0.2, lw=0)
    ax.set(xscale="log", xlabel="episode" if name == "cost" else "steps", ylabel=LABELS[name])
    if name != "entropy" and all((result.curves[name] > 0).all() for result in results):
        ax.set_yscale("log")


def _draw_visits(ax: Axes, result: Any) -> None:
    world = result.world
    if not world.tabular:
        assert result.states is not None
        states = result.states[0, :: -(-result.states.shape[1] // MOST_DOTS)]
        labels = [*world.labels(states.shape[1]), "step"]
        heights = states[:, 1] if states.shape[1] > 1 else np.arange(len(states))
        ax.plot(states[:, 0], heights, ".", ms=2, rasterized=True)
        ax.set_xlabel(labels[0], **LITERAL)
        ax.set_ylabel(labels[1], **LITERAL)
        for limit, span in zip((ax.set_xlim, ax.set_ylim), world.region or (), strict=False):
            if isinstance(span, tuple):
                limit(span + np.ptp(span) / 40 * np.array([-1, 1]))  # type: ignore[operator]
    elif world.layout is None:
        ax.stairs(
            100 * result.visits.mean(0) / result.steps[-1],
            np.arange(world.num_states + 1) - 0.5,
            fill=True,
        )
        ax.set(xlabel="state", ylabel="share of visits (%)")
    else:  # Summed over the panels.
        layout = world.layout
        places = np.unique(layout.cells[:, 1:], axis=0, return_inverse=True)[1].ravel()
        shares = np.bincount(places, 100 * result.visits.mean(0) / result.steps[-1])[places]
        ax.figure.colorbar(
            draw_panels([ax], layout, shares, layout.featured[:1]), label="share of visits (%)"
        )
    first = ", first seed" * (result.states is not None and len(result.states) > 1)
    ax.set_title(f"visited: {result.explorer}{first}", **LITERAL)


def exploration(results: Sequence[Any], ax: Any = None) -> list[Axes]:
    """Draw explorers of one world side by side, and return the list of axes.

    A curve is the median over seeds, in a band from the 10th to the 90th percentile.

    Args:
        ax: The axes to draw on: one for each kind of curve, then one for each explorer's visits.
    """
    names = list(results[0].curves)
    if ax is None:
        from matplotlib import pyplot  # Late, since it picks a window system.

        counts = list(filter(None, (len(names), len(results))))
        figure = pyplot.figure(
            figsize=(4.2 * max(*counts, 1.5), 3.6 * len(counts)), layout="constrained"
        )
        rows = zip(figure.subfigures(len(counts), squeeze=False).ravel(), counts, strict=True)
        ax = np.hstack([row.subplots(1, count) for row, count in rows])
    axes = list(np.ravel(ax))
    if len(axes) != len(names) + len(results):
        raise ValueError(f"expected {len(names) + len(results)} axes, got {len(axes)}")
    for each, name in zip(axes, names, strict=False):
        _draw_curve(each, results, name)
    if names:
        axes[0].legend()
        axes[0].set_title(results[0].world.name, **LITERAL)
    for each, result in zip(axes[len(names) :], results, strict=True):
        _draw_visits(each, result)
    return axes
