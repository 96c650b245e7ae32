"""How far rounding has moved a tree's outcomes, in deviations of the sensor's noise."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jempower.base import Model
from jempower.numerics.angles import turns, wrap
from jempower.numerics.pytrees import PyTree
from jempower.numerics.xla import after
from jempower.quantities import tree
from jempower.quantities.tree import Node

# In roundings. A single one could be rounded away again.
NUDGE = 8
# The few sequences that are simulated again need not be the worst.
MARGIN = 1.5


def probes(count: int) -> np.ndarray:
    """Which of the sequences to simulate again: the two that go furthest, and two that wander."""
    return np.unique((np.array([0, 0.382, 0.707, 1]) * (count - 1)).round().astype(int))


def observed(model: Model, nodes: Node) -> Float[Array, "sequence observed"]:
    return jax.vmap(lambda state: tree.vector(model.observe(state)))(nodes.state)


def _distances(model: Model, seen: Array, other: Array) -> Float[Array, "... observed"]:
    offsets = wrap(other - seen, turns(model.observed_periods))
    return jnp.nan_to_num(jnp.abs(offsets / model.sensor_std), nan=1e30, posinf=1e30)


def in_float64(
    model: Model, state: PyTree, seen: Array, failed: Array, sequences: Array | int
) -> Float[Array, ""]:
    """Measured: by these sequences, or by all of this horizon, with the model in float64."""
    state = after(seen, state)
    if isinstance(sequences, int):
        exact = tree.expand(model, state, sequences)
    else:
        exact = jax.vmap(lambda x: tree.follow(model, state, x))(sequences)
    distances = _distances(model, seen.astype(float), observed(model, exact)).max(1)
    distances = jnp.where(exact.failed != failed, 1e30, jnp.where(failed, 0, distances))
    return (MARGIN * distances.max()).astype(jnp.float32)


def through_sensor(model: Model, nodes: Node, seen: Array) -> Float[Array, ""]:
    """Of one rounding of the state. A sensor may take a small difference of large numbers."""

    def moved(direction: Array) -> Array:
        states = jax.vmap(lambda state: tree.nudged(state, direction))(nodes.state)
        return _distances(model, seen, observed(model, nodes._replace(state=states)))

    # A state that merely sits on a step of the sensor minds a nudge in only one direction.
    least = jax.vmap(moved)(jnp.array([NUDGE, -NUDGE])).min(0)
    return jnp.where(nodes.failed[:, None], 0, least).max() / NUDGE


def amplified(model: Model, state: PyTree, seen: Array, failed: Array, sequences: Array) -> Array:
    """Estimated, where there is no higher precision: by a nudge before every action."""
    state = after(seen, state)

    def moved(direction: Array) -> Array:
        def move(state: PyTree, action: Array, time: Any) -> PyTree:
            return model.step(tree.nudged(state, direction * (time % model.hold == 0)), action)

        ends = jax.vmap(lambda x: tree.follow(model, state, x, move))(sequences)
        distances = _distances(model, seen, observed(model, ends))
        return jnp.where((failed | ends.failed)[:, None], 0, distances)

    least = jax.vmap(moved)(jnp.array([NUDGE, -NUDGE])).min(0).max()
    return least / jnp.where(least > 1, 1, NUDGE)  # Beyond the noise, it no longer scales.
