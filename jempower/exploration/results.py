"""The results of an exploration, and their files."""

import dataclasses
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from jempower import __version__, plot, storage
from jempower.base import Model
from jempower.models import estimates
from jempower.models.tabular import TabularMDP

if TYPE_CHECKING:
    import xarray

FORMAT, FORMAT_VERSION = "jempower exploration", 1


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Exploration:
    """What an explorer learned, for each seed.

    Attributes:
        steps: [checkpoint]: the steps taken by then.
        complete: Whether the last checkpoint was reached.
        curves: Arrays of [seed, checkpoint]. A table has "entropy", "distance" and
            "total_variation". A simulator has "cost", if one was given.
        states: For a simulator, [seed, step, dim]: the state after each step.
        learned: For each seed, a table's sparse counts, or a simulator's learned model if any.
    """

    world: Model
    explorer: str
    steps: np.ndarray
    complete: bool
    curves: dict[str, np.ndarray]
    states: np.ndarray | None
    learned: list[Any]

    def __repr__(self) -> str:
        means = "".join(f", {name} {x[:, -1].mean():.4g}" for name, x in self.curves.items())
        seeds = f"{len(self.learned)} seed{'s' * (len(self.learned) > 1)}"
        return f"Exploration({self.explorer}, {seeds}, {self.steps[-1]:,} steps{means})"

    @property
    def visits(self) -> np.ndarray:
        """[seed, state]: how often it acted in each state of a table."""
        if not isinstance(self.world, TabularMDP):
            raise TypeError("only a table has visits; a simulator's are in .states")
        return np.array([c.sum(1).reshape(self.world.num_states, -1).sum(1) for c in self.learned])

    def model(self, seed: int = 0, *, corrected: bool = True) -> Model:
        """What one seed learned. `corrected` is for tables, as in their explorers' `model`."""
        world, learned = self.world, self.learned[seed]
        if isinstance(world, TabularMDP):
            labels: dict[str, Any] = {
                "sensor": world.sensor,
                "layout": world.layout,
                "name": world.name,
            }
            return TabularMDP(estimates.table(learned, corrected), **labels)
        if learned is None:
            raise ValueError(f"the explorer {self.explorer} has no model of the simulator")
        return learned

    def plot(self, ax: Any = None) -> Any:
        """Draw the curves and the states visited. See `jempower.plot.exploration`."""
        return plot.exploration([self], ax)

    def to_xarray(self) -> "xarray.Dataset":
        """The results as a labelled dataset, in the layout of their file."""
        import xarray

        variables: dict[str, tuple] = {
            name: (("seed", "steps"), x) for name, x in self.curves.items()
        }
        if self.states is not None:
            variables["states"] = ("seed", "time", "dim"), self.states
        elif isinstance(self.world, TabularMDP):
            variables["visits"] = ("seed", "state"), self.visits
            rows = [
                [np.full(c.nnz, seed), *np.divmod(c.row, self.world.num_actions), c.col, c.data]
                for seed, c in enumerate(counts.tocoo() for counts in self.learned)
            ]
            variables["counts"] = ("transition", "seed_state_action_next_count"), np.hstack(rows).T
        attrs = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "jempower": __version__,
            "world": self.world.name,
            "explorer": self.explorer,
            "complete": int(self.complete),
        }
        return xarray.Dataset(variables, {"steps": self.steps}, attrs)

    def save(self, path: str | os.PathLike) -> None:
        """Write a NetCDF file, which `xarray.open_dataset` reads."""
        storage.save(self.to_xarray(), path)
