"""Where a table's states lie in a drawing."""

import equinox as eqx
import numpy as np

from jempower.numerics.pytrees import AnyArray

WALL, FLOOR = "#", "."


class Layout(eqx.Module):
    """One drawing of a grid, repeated in panels for whatever else the state holds.

    Attributes:
        cells: [state, 3]: each state's panel, row and column, from 0 at the top left.
        drawing: A string for each row: "#" is a wall, "." is floor, and a letter labels its cell.
        fences: The (row, column) of each cell with a thin wall on its right.
        panels: The panels' names.
        featured: The names of those that are drawn by default.
    """

    cells: AnyArray
    drawing: tuple[str, ...] = eqx.field(static=True, repr=False)
    fences: tuple[tuple[int, int], ...] = eqx.field(static=True, default=())
    panels: tuple[str, ...] = eqx.field(static=True, default=("",), repr=False)
    featured: tuple[str, ...] = eqx.field(static=True, default=("",))

    @classmethod
    def of(cls, drawing: tuple[str, ...]) -> "Layout":
        """One panel, with a state for each cell that is no wall, row by row."""
        places = np.argwhere(np.array([list(row) for row in drawing]) != WALL)
        return cls(np.insert(places, 0, 0, axis=1), drawing)

    @property
    def walls(self) -> np.ndarray:
        return np.array([list(row) for row in self.drawing]) == WALL

    def panel_index(self, name: str) -> int:
        """The number of the panel with this name, in any letter case."""
        names = [panel.lower() for panel in self.panels]
        if name.lower() not in names:
            examples = " and ".join(map(repr, self.featured))
            raise ValueError(f"there is no panel {name!r}; names are like {examples}")
        return names.index(name.lower())


TAXI_DRAWING = ("R...G", ".....", ".....", ".....", "Y..B.")
TAXI_STOPS = {"R": (0, 0), "G": (0, 4), "Y": (4, 0), "B": (4, 3)}


def taxi_layout() -> Layout:
    """State ((row * 5 + column) * 5 + passenger) * 4 + destination, as Gymnasium numbers it too."""
    place, panel = np.divmod(np.arange(500), 20)
    passengers = [*(f"waiting at {stop}" for stop in TAXI_STOPS), "in the car"]
    return Layout(
        np.column_stack([panel, *np.divmod(place, 5)]),
        TAXI_DRAWING,
        fences=((0, 1), (1, 1), (3, 0), (4, 0), (3, 2), (4, 2)),
        panels=tuple(f"{where}, bound for {stop}" for where in passengers for stop in TAXI_STOPS),
        featured=("waiting at B, bound for R", "in the car, bound for R"),
    )
