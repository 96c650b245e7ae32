"""A table's channel with fixed shapes, for a traced state or table. Every sequence is a row."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jempower import checks
from jempower.base import Quantity
from jempower.channels.discrete import DEFAULT_TOL, solve_table, table_information
from jempower.models.tabular import TabularMDP
from jempower.numerics.pytrees import AnyArray
from jempower.numerics.xla import dot
from jempower.quantities import reach, tree
from jempower.quantities.sequences import Sequences
from jempower.results import Result, Status, invalidate


def _widths(model: TabularMDP, state: AnyArray, horizon: int) -> tuple[int, ...]:
    """Room for the states after each step, and for the observations."""
    table, widths = model.transitions, [1]
    known = not checks.is_traced(table.offsets, table.columns) and model.fanout < model.num_states
    graph = table.pattern(model.num_actions) if known else None
    sources = np.arange(model.num_states) if checks.is_traced(state) else state[None]
    for steps in range(1, horizon + 1):
        bound = min(widths[-1] * model.fanout, model.num_states)
        widths.append(
            int(reach.count_reached(graph, None, sources, steps).max())
            if known and steps > 1
            else bound
        )
    if model.sensor is not None:
        widths.append(min(widths[-1] * model.sensor.width, model.sensor.outcomes))
    return tuple(widths[1:])


def _solve(
    model: TabularMDP, state: Int[Array, ""], tol: Array, asked: Sequences, widths: tuple[int, ...]
) -> Result:
    valid = (state >= 0) & (state < model.num_states) & (tol > 0)
    support, rows = jnp.where(valid, state, 0).astype(int)[None], jnp.ones((1, 1))
    for (table, actions), width in zip(model.stages(asked.horizon), widths, strict=True):
        columns, values = table.gather(support[:, None] * actions + jnp.arange(actions))
        inside = (columns >= 0) & (columns < table.outcomes)
        sound = (checks.are_distributions(values) & (inside | (values == 0)).all(-1)).all(1)
        valid &= (sound | ~rows.any(0)).all()  # Only the states that can be reached matter.
        values = jnp.where(sound[:, None, None], values, 0)
        values /= jnp.where(sound[:, None, None], values.sum(-1, keepdims=True), 1)
        columns = jnp.where(inside, columns, 0)
        if width == table.outcomes:
            support = jnp.arange(width)
        else:
            support, columns = jnp.unique(columns, return_inverse=True, size=width)
        here, action = np.ogrid[: len(values), :actions]
        local = jnp.zeros((len(values), actions, width))
        local = local.at[here[..., None], action[..., None], columns.reshape(values.shape)].add(
            values
        )
        rows = dot(rows, local.reshape(len(values), -1)).reshape(-1, width)
    if (policy := asked.policy_of_sequences(model.num_actions)) is None:
        result = solve_table(jnp.where(valid, rows, 1), tol)
    else:
        result = table_information(jnp.where(valid, rows, 1), policy, tol)
    return invalidate(result, ~valid, Status.INVALID_INPUT)


class UnmergedTable(Quantity):
    """The capacity, on the states that can be reached. Pure and differentiable."""

    asked: Sequences
    actions: int = eqx.field(static=True)
    widths: tuple[int, ...] = eqx.field(static=True)

    default_tol: ClassVar[float] = DEFAULT_TOL

    @classmethod
    def of(cls, asked: Sequences, model: Any, state: AnyArray) -> "UnmergedTable":
        actions, way_out = model.num_actions, "or call it outside jit, where equal ones are merged"
        count = tree.count_sequences(actions, asked.horizon, way_out=way_out)
        widths = _widths(model, state, asked.horizon)
        checks.require_room(
            max(count, actions * max(widths)) * max(widths),
            f"under jit, the distributions at horizon {asked.horizon}",
            "shorten it, close over the model rather than pass it, or look values up in a map",
            2**26,
        )
        return cls(asked, actions, widths)

    @property
    def sequences(self) -> np.ndarray:
        return tree.sequences(self.actions, self.asked.horizon)

    def solve(
        self, problem: tuple, plan: None, tol: Array, warm_start: None
    ) -> tuple[Result, None]:
        return _solve(problem[0], problem[1], tol, self.asked, self.widths), None
