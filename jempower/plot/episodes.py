"""Pictures and animations of episodes."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes

from jempower.numerics.hashing import named_arrays
from jempower.plot.cells import draw_panels
from jempower.plot.style import LITERAL, stacked_axes

MOST_FRAMES, MOST_DIMS = 300, 12


def _single(result: Any) -> np.ndarray:
    if result.scores.ndim != 1:
        raise ValueError("draw one episode at a time, such as result[0]")
    if result.world.state_ndim is not None:
        return np.asarray(result.states)
    return np.hstack([x.reshape(len(x), -1) for x in named_arrays(result.states).values()])


def labels(result: Any) -> tuple[str, ...]:
    """Of each number in a state."""
    if list(leaves := named_arrays(result.states)) == [""]:
        return result.world.labels(leaves[""][0].size)
    return tuple(
        f"{name}[{k}]" if x.ndim > 1 else name
        for name, x in leaves.items()
        for k in range(x[0].size)
    )


def _broken(x: np.ndarray, period: float | None) -> np.ndarray:
    """Positions between which a line should not be drawn, since the angle wraps there."""
    return np.flatnonzero(np.abs(np.diff(x)) > (period or np.inf) / 2) + 1


def curves(result: Any) -> list[tuple[str, np.ndarray, float | None]]:
    """The label, values and period of each curve that describes the state."""
    states, world = _single(result).astype(float), result.world
    if world.tabular:
        columns: list = [("state", states, None)]
        if world.layout is not None:
            cells = world.layout.cells[result.states].T.astype(float)
            columns = [("row", cells[1], None), ("column", cells[2], None)]
    else:
        dims = states.shape[1]
        columns = list(zip(labels(result), states.T, world.periods or [None] * dims, strict=True))
        if (joints := _joints(world.name, states)) is not None:
            columns.insert(
                0, ("height (1 is upright)", joints[:, -1].imag / (joints.shape[1] - 1), None)
            )
    return columns[:MOST_DIMS]


def episode(result: Any, ax: Any = None, *, score: str | None = None) -> Any:
    """Draw each dimension of the state, the action and the score against the step.

    Returns the list of axes.

    Args:
        ax: The axes to draw on: one for each dimension, and two more. A built-in mechanism
            takes a third, for the height of its tip.
        score: The label of the agent's score. By default, what the agent maximised.
    """
    columns, steps = curves(result), np.arange(len(result.scores) + 1, dtype=float)
    axes = stacked_axes(ax, len(columns) + 2)
    for each, (label, x, period) in zip(axes, columns, strict=False):
        cuts = _broken(x, period)
        each.plot(np.insert(steps, cuts, np.nan), np.insert(x, cuts, np.nan), ".-", ms=2, lw=1)
        each.set_ylabel(label.replace(" (", "\n("), **LITERAL)
    axes[-2].step(steps[:-1], np.reshape(result.actions, (len(steps) - 1, -1)), where="post", lw=1)
    name, unit, ahead = result.scoring
    if score is None:
        score = textwrap.fill(name, 14) + f" ({unit})" * bool(unit)
    axes[-1].plot(steps[:-1] + ahead, result.scores)
    axes[-2].set_ylabel("action")
    axes[-1].set_ylabel(score.replace(" (", "\n("), **LITERAL)
    axes[-1].set_xlabel("step")
    axes[0].set_title(result.world.name, **LITERAL)
    return axes


def phase(result: Any, ax: Axes | None = None, *, dims: tuple[int, int] = (0, 1)) -> Axes:
    """Draw a simulator's path in the plane of two dimensions, such as over a map of them."""
    states, world = _single(result), result.world
    if world.tabular or not all(0 <= k < states.shape[1] for k in dims):
        raise ValueError(f"a phase plot needs a simulator with the dimensions {dims}")
    (ax,), names = stacked_axes(ax, 1, height=4), labels(result)
    periods, path = world.periods or [None] * len(names), states[:, dims].astype(float)
    cuts = np.union1d(*(_broken(states[:, k], periods[k]) for k in dims))
    ax.plot(*np.insert(path, cuts, np.nan, 0).T, ".-", color="crimson", ms=3, lw=1)
    ax.plot(*path[0], "o", color="white", mec="black", label="start")
    ax.plot(*path[-1], "*", color="black", ms=10, label="end")
    ax.set_xlabel(names[dims[0]], **LITERAL)
    ax.set_ylabel(names[dims[1]], **LITERAL)
    ax.legend(loc="upper right")
    return ax


def _joints(name: str, states: np.ndarray) -> np.ndarray | None:
    """[step, joint] as x + iy, for the built-in mechanisms."""
    origin = np.zeros(len(states))
    match name, states.shape[1]:
        case "pendulum", 2:
            links = [origin, 1j * np.exp(-1j * states[:, 0])]
        case "acrobot", 4:
            links = [origin, *(-1j * np.exp(1j * states[:, :2].cumsum(1).T))]
        case "cartpole", 4:
            links = [states[:, 0], 1j * np.exp(-1j * states[:, 1])]
        case _:
            return None
    return np.cumsum(links, 0).T


def animation(result: Any, ax: Axes | None = None) -> FuncAnimation:
    """The episode in up to 300 frames: a built-in mechanism, a grid, or a dot in the phase plane.

    Write it with `.save("run.gif")`, or show it in a notebook with `.to_jshtml()`.
    """
    states, world = _single(result), result.world
    (ax,), reach = stacked_axes(ax, 1, height=4, width=5), 0.0
    captions = [""] * len(states)
    if world.layout is not None:
        layout = world.layout
        draw_panels([ax], layout, np.full(world.num_states, np.nan), layout.panels[:1])
        panels, rows, columns = layout.cells[states].T
        points, captions = (columns + 1j * rows)[:, None], [layout.panels[k] for k in panels]
    elif states.ndim == 1 or states.shape[1] == 1:
        ax.plot(states.ravel(), lw=1)
        points = (np.arange(len(states)) + 1j * states.ravel())[:, None]
    elif (joints := _joints(world.name, states)) is None:
        phase(result, ax)
        points = (states[:, 0] + 1j * states[:, 1])[:, None]
    else:
        points, reach = joints, joints.shape[1] - 0.8
        ax.set(aspect="equal", ylim=(-reach, reach))
    (line,) = ax.plot([], [], "o-", lw=4, ms=11, color="tab:orange")

    def draw(step: int) -> list:
        line.set_data(points[step].real, points[step].imag)
        if reach:  # The view follows the base.
            ax.set_xlim(np.nan_to_num(points[step, 0].real) + np.array([-reach, reach]))
        ax.set_title(f"step {step} {captions[step]}", **LITERAL)
        return [line]

    frames = np.unique(np.linspace(0, len(states) - 1, MOST_FRAMES).round().astype(int))
    return FuncAnimation(ax.figure.figure, draw, frames.tolist(), interval=100)
