"""The two kinds of quantity that take a hand in how concrete states are batched."""

import abc
from typing import Any

import equinox as eqx
import numpy as np

from jempower.base import Model, Quantity
from jempower.numerics.pytrees import PyTree
from jempower.results import Result
from jempower.runtime import batching


class OnHost(Quantity):
    """A quantity that solves concrete states by the batch, on the host."""

    grain: eqx.AbstractClassVar[int]  # Chunks are cut between so many states.

    def traceable(self, model: Model, state: PyTree) -> Quantity:
        """The method for a traced model, state or tolerance."""
        raise TypeError("this quantity is computed on the host, so it cannot be traced")

    @abc.abstractmethod
    def solve_batch(
        self, model: Model, states: PyTree, key: Any, tol: Any, weights: bool
    ) -> Result:
        """NumPy arrays. The distributions are needed only with `weights`."""

    def solve_one(self, model: Model, state: PyTree, key: Any, tol: Any) -> Result | None:
        """One state's result, if that holds more than a batch's."""
        return None


class Planned(Quantity):
    """A quantity that picks each concrete state's plan by its prepared problem.

    Its `solve` and `cold_start` are static methods, so that their kernels serve every model.
    """

    @abc.abstractmethod
    def usual(self, problem: PyTree, tol: float) -> tuple:
        """The plan, if any, that suits most problems of this shape."""

    @abc.abstractmethod
    def menu(self, problems: batching.Batch, tol: float, total: int) -> tuple:
        """The plans that repay their compiling in `total` states, of which these are a sample."""

    @abc.abstractmethod
    def choose(
        self,
        problems: batching.Batch,
        members: np.ndarray,
        tol: float,
        menu: tuple | None,
        round_: int,
    ) -> tuple[list[Any], np.ndarray]:
        """Plans, and for each member the number of one, or -1. Later rounds ask for finer ones.

        Without a menu, these members are the whole job.
        """

    @abc.abstractmethod
    def entries(self, problem: PyTree, plan: Any) -> int:
        """The numbers in the largest array of `solve`."""

    def suits_quick_compiling(self, problem: PyTree, plan: Any) -> bool:
        """Whether `solve` is as fast when it is compiled quickly."""
        return False

    def carried_over(self, problems: batching.Batch, result: Result) -> Result:
        """A blank result with what is known before solving, which a fallback would not find."""
        return result

    def condense(self, problem: PyTree, weights: np.ndarray) -> np.ndarray:
        """A concrete state's weights, gathered on one row for each distinct outcome."""
        return weights
