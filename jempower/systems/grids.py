"""Worlds on a grid of cells: mazes, the taxi, and Klyubin's box."""

import os
import re
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from jempower import checks
from jempower.models.layout import FLOOR, TAXI_STOPS, WALL, Layout, taxi_layout
from jempower.models.tabular import TabularMDP

# North, south, east, west and stay, as (row, column) steps; and the moves to each side of a move.
MOVES = np.array([(-1, 0), (1, 0), (0, 1), (0, -1), (0, 0)])
SIDEWAYS = np.array([(0, 2, 3), (1, 2, 3), (2, 0, 1), (3, 0, 1), (4, 4, 4)])
MARKERS = "SG"
MAX_CELLS = 2**22


def _slipping(slip: float) -> np.ndarray:
    """The chances of a move and of the two beside it."""
    slip = checks.scalars({}, {"slip": slip})["slip"]
    if not 0 <= slip <= 1:
        raise ValueError(f"slip must be between 0 and 1, got {slip}")
    return np.array([1 - slip, slip / 2, slip / 2])


def _from_movingai(text: str) -> str:
    """A map of Sturtevant's MovingAI benchmarks. Only ground and swamp can be walked on."""
    header, body = re.split(r"(?im)^\s*map\s*$", text, maxsplit=1)
    rows = body.upper().split()
    for name, found in ("height", len(rows)), ("width", max(map(len, rows), default=0)):
        if (given := re.search(rf"(?im)^\s*{name}\s+(\d+)", header)) and int(given[1]) != found:
            raise ValueError(f"the map's header gives a {name} of {given[1]}, but it has {found}")
    return body.upper().translate(str.maketrans("GS@OTW", 2 * FLOOR + 4 * WALL))


def _as_text(drawing: Any) -> str:
    if isinstance(drawing, os.PathLike):
        try:
            with open(drawing, encoding="utf-8-sig") as file:
                drawing = file.read(2 * MAX_CELLS + 1)
        except UnicodeDecodeError:
            raise ValueError(f"{drawing} is not UTF-8 text; save it as that") from None
    if isinstance(drawing, str):
        if re.fullmatch(r"[^\n#]*\w\.(map|txt)", drawing):
            return _as_text(Path(drawing))
        if len(drawing) <= 2 * MAX_CELLS and re.search(r"(?im)^[ \t]*map[ \t\r]*$", drawing):
            return _from_movingai(drawing)
        if not re.fullmatch(r"[01\s,;]*[01][01\s,;]*", drawing[:4096]):
            return drawing
        drawing = [list(re.sub(r"[\s,;]", "", row)) for row in drawing.splitlines() if row.strip()]
    rows: list[Any] = list(drawing) if np.iterable(drawing) else [None]
    if all(np.iterable(row) and all(isinstance(x, str) for x in row) for row in rows):
        return "\n".join(map("".join, rows)).translate(str.maketrans("01", FLOOR + WALL))
    cells = checks.as_array(drawing, "the maze")
    if cells.ndim != 2 or not np.isin(cells, (0, 1)).all():
        raise ValueError("a maze's array must have two axes, and hold 1 for wall and 0 for floor")
    return "\n".join(map("".join, np.where(cells, WALL, FLOOR)))


def read_drawing(text: str) -> tuple[str, ...]:
    """The rows of a maze, without the blank lines and the indentation around it."""
    if len(text) > 2 * MAX_CELLS:
        raise checks.TooLargeError(f"the drawing is past the limit of {MAX_CELLS:,} cells")
    raw = text.splitlines()
    lines = textwrap.dedent("\n".join(raw)).split("\n")
    filled = [n for n, line in enumerate(lines) if line.strip()]
    if not filled:
        raise ValueError("the drawing is empty")
    # Spaces are floor only in a drawing without dots. Beside dots they could be mere separators.
    spaces = FLOOR not in text
    width, rows = len(lines[filled[0]].rstrip()), []
    if spaces:
        width = max(len(line.rstrip()) for line in lines)
    for n in range(filled[0], filled[-1] + 1):
        line = lines[n].rstrip()
        indent = len(raw[n].rstrip()) - len(line)
        if spaces and len(raw[n]) - indent >= width:
            line = line.ljust(width)
        if unknown := set(line) - set(WALL + FLOOR + MARKERS + MARKERS.lower() + " " * spaces):
            column = min(map(line.index, unknown))
            raise ValueError(
                f"unknown character {line[column]!r} at line {n + 1}, "
                f"column {indent + column + 1}: "
                "walls are '#', floor is '.' (or only spaces), and markers are S and G"
            )
        if line and len(line) != width:
            raise ValueError(
                f"line {n + 1} has {len(line)} cells, but another has {width}: the drawing must be "
                "a rectangle, with any floor at its edge drawn as '.'"
            )
        rows.append(line.upper().replace(" ", FLOOR))
    if set("".join(rows)) == {WALL}:
        raise ValueError("the drawing has only walls")
    return tuple(filter(None, rows))


def grid_world(drawing: Any, *, slip: float = 0.0, stay: bool = True) -> TabularMDP:
    """A maze. Its states are the cells that are no walls, row by row.

    The actions are north, south, east, west and stay. A move into a wall, or off the edge, stays.

    Args:
        drawing: Text or a list of rows, in which "#" is a wall, "." or a space is floor, and "S"
            and "G" label floor in pictures. Or an array with 1 for wall and 0 for floor, a MovingAI
            map, or the path of a file that holds one of these.
        slip: The chance that a move goes to one side, half each way. Staying never slips.
        stay: Whether there is an action for staying.
    """
    layout = Layout.of(read_drawing(_as_text(drawing)))
    places, states = layout.cells[:, 1:] + 1, np.arange(len(layout.cells))
    numbers = np.full((len(layout.drawing) + 2, len(layout.drawing[0]) + 2), -1)
    numbers[*places.T] = states
    targets = numbers[*(places[:, None] + MOVES).T].T
    successors = np.where(targets < 0, states[:, None], targets)[:, SIDEWAYS[: 5 if stay else 4]]
    chances = np.broadcast_to(_slipping(slip), successors.shape)
    return TabularMDP.from_successors(successors, chances, layout=layout, name="grid world")


def taxi(*, slip: float = 0.2) -> TabularMDP:
    """Jung and Polani's taxi, whose episodes follow each other without end.

    The actions are north, south, east, west, pick up and drop off. The last two do nothing at the
    wrong place. A drop-off puts the taxi at the centre, and draws the passenger's stop and
    destination independently. `state_at(row, column, "in the car, bound for R")` finds a state.

    Args:
        slip: The chance that a move goes to one side, half each way.
    """
    layout, stops, in_car = taxi_layout(), list(TAXI_STOPS.values()), 4
    numbers = np.arange(500).reshape(5, 5, 5, 4)
    fresh = numbers[2, 2, :in_car].ravel().tolist()
    successors, chances = [], []
    for (row, column, passenger, destination), state in np.ndenumerate(numbers):
        ends = []
        for down, right in MOVES[:4]:
            to = row + down, column + right
            fenced = right and (row, min(column, to[1])) in layout.fences
            free = min(to) >= 0 and max(to) < 5 and not fenced
            ends.append(numbers[*to, passenger, destination] if free else state)
        waiting_here = passenger != in_car and stops[passenger] == (row, column)
        picked = numbers[row, column, in_car, destination] if waiting_here else state
        dropped = fresh if passenger == in_car and stops[destination] == (row, column) else [state]
        successors.append([*np.array(ends)[SIDEWAYS[:4]], [picked], dropped])
        chances.append([*[_slipping(slip)] * 4, [1.0], [1 / len(dropped)] * len(dropped)])
    return TabularMDP.from_successors(successors, chances, layout=layout, name="taxi")


def box_world(*, size: int = 15, pushable: bool = True, sensed: bool = True) -> TabularMDP:
    """An agent and one box, after Klyubin, Polani and Nehaniv (2005).

    The actions are those of `grid_world`. The grid wraps round, so it acts as their endless one
    up to a horizon of (size - 1) / 2. The agent may start on the box, but never steps onto it.
    Pictures show the states with the box at the centre.

    Args:
        size: The cells on each side. With a pushable box there are size^4 states.
        pushable: Whether walking into the box moves it, or is blocked.
        sensed: Whether the box's place is seen as well as the agent's.
    """
    area = checks.whole_number(size, "size", 3) ** 2
    if area ** (2 if pushable else 1) > MAX_CELLS:
        raise checks.TooLargeError(
            f"size {size} makes more than {MAX_CELLS:,} states; use a smaller one"
        )
    centre = size // 2 * (size + 1)
    boxes = np.arange(area) if pushable else np.array([centre])
    numbers = np.arange(len(boxes) * area).reshape(-1, area)
    panel, agent = np.divmod(numbers.ravel(), area)
    rows, columns = np.divmod(np.arange(area)[:, None], size)
    beside = (rows + MOVES[:, 0]) % size * size + (columns + MOVES[:, 1]) % size
    bumps = beside[agent] == boxes[panel, None]
    if pushable:
        successors = numbers[np.where(bumps, beside[panel], panel[:, None]), beside[agent]]
    else:
        successors = numbers[0, np.where(bumps, agent[:, None], beside[agent])]
    names = {box: "box at row {}, column {}".format(*divmod(box, size)) for box in boxes.tolist()}
    layout = Layout(
        np.column_stack([panel, *np.divmod(agent, size)]),
        (FLOOR * size,) * size,
        panels=tuple(names.values()),
        featured=(names[centre],),
    )
    return TabularMDP.from_successors(
        successors, sensor=None if sensed else agent, layout=layout, name="box world"
    )
