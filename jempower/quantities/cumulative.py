"""Empowerment summed along the way, with or without a reward, for tables."""

import functools
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jempower import checks
from jempower.base import Model, Quantity, brief
from jempower.channels import solver, stacked
from jempower.channels.discrete import Table
from jempower.numerics.programs import Facts
from jempower.numerics.pytrees import AnyArray, replaced
from jempower.numerics.xla import stored
from jempower.quantities import occupancy
from jempower.results import Result, Status, unit_of
from jempower.runtime import batching, devices, workers
from jempower.runtime.methods import OnHost

MOST_ROUNDS = 500
# In nats. An action with a lower bonus than this is as good as never taken.
LEAST_BONUS = -200.0


class Cumulative(Quantity):
    """V(s) = max over p(a) of weight * I(A; S' | s) + E[reward + discount * V(S')]. For tables.

    It is the objective of Leibfried, Pascual-Diaz and Grau-Moya (2019). A result's `.distribution`
    is the best policy at that state, which `jempower.control.follow` follows. With a sensor, the
    information is that of the observation.

    Args:
        discount: From 0, which gives 1-step empowerment, up to but not 1.
        reward: Of shape [state, action], [state], or [state, action, next state]. By default none.
        weight: The reward for one nat. At 0 it is value iteration.
    """

    reward: AnyArray
    discount: float = eqx.field(static=True)
    weight: float = eqx.field(static=True)

    label = "cumulative empowerment"  # type: ignore[assignment]

    def __init__(self, discount: float = 0.9, reward: Any = None, weight: float = 1.0) -> None:
        if checks.is_traced(reward, weight):
            raise TypeError("Cumulative is computed on the host, so it cannot be traced")
        self.reward = None if reward is None else checks.as_floats(reward, "reward").copy()
        self.discount = occupancy.as_discount(discount)
        self.weight = float(checks.scalars({}, {"weight": weight})["weight"])
        if self.weight < 0:
            raise ValueError(f"weight must not be negative, got {weight}")

    def describe(self) -> dict[str, Any]:
        return {"discount": self.discount, "weight": self.weight, "reward": brief(self.reward)}

    @property
    def unit(self) -> str:  # type: ignore[override]
        return unit_of(self.describe())[0]

    def _rewards(self, model: Any) -> np.ndarray:
        """[state, action]"""
        shape, given = (model.num_states, model.num_actions), self.reward
        if given is None:
            return np.zeros(shape)
        checks.require_finite(given, "reward")
        if given.shape not in (shape[:1], shape, (*shape, shape[0])):
            raise ValueError(
                f"reward must have shape {shape}, {shape[:1]} or {(*shape, shape[0])}, "
                f"got {given.shape}"
            )
        if given.ndim == 3:
            given = (model.transitions.matrix() * given.reshape(-1, shape[0])).sum(1)
        return np.broadcast_to(given.reshape(shape[0], -1), shape)

    def method(self, model: Model, state: Any, facts: Facts) -> Quantity:
        occupancy.require_table(model, "Cumulative")
        solve = functools.partial(
            _policy_iteration, model, self._rewards(model), self.discount, self.weight
        )
        return _AllStates(self, functools.cache(solve))


def _backup(gap: Array, member: tuple, _: None) -> tuple[tuple, None]:
    rows, bonus, start = stored(member)
    table = Table.of(rows)
    found = solver.blahut_arimoto(table, start, gap=gap, bonus=bonus, surrogate=table)
    return (found.distribution, found.upper), None


def _backups(members: tuple, gap: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each state's best policy and its upper bound, in float64, on all cores."""
    better, upper = np.empty(members[1].shape), np.empty(len(members[1]))
    chunk = max(-(-len(upper) // devices.thread_count()), 256)

    def work(first: int, stop: int, _: Any) -> None:
        each = -(-min(chunk, len(upper)) // len(devices.devices()))
        batch = batching.Batch.of([x[first:stop] for x in members], each)
        better[first:stop], upper[first:stop] = batch.run(_backup, gap, np.arange(stop - first))

    with jax.enable_x64(), devices.suited_to(float64=True):
        workers.run_chunks(work, len(upper), chunk)
    return better, upper


def _policy_iteration(
    model: Any, rewards: np.ndarray, discount: float, weight: float, tol: float
) -> tuple:
    """A policy, its values, and how far the best may lie above them.

    If one backup raises no value by more than e, all are within e / (1 - discount) of the best.
    """
    table, (states, actions) = model.transitions.matrix(), rewards.shape
    seen = table if model.sensor is None else table @ model.sensor.matrix()
    stack = stacked.Stack(seen, np.arange(states + 1) * actions)
    rows, policy, error = stack.dense(), np.full(rewards.shape, 1 / actions), np.inf
    # Not a weight of 0, but one too small to matter.
    scale = max(weight, 0.01 * tol * (1 - discount) / np.log(actions + 1))
    for _ in range(MOST_ROUNDS):
        gains = (policy * rewards).sum(1) + weight * stack.information(policy.ravel())
        values = occupancy.discounted(model, policy, discount).solve(gains)
        futures = rewards + discount * (table @ values).reshape(rewards.shape)
        bonus = np.maximum((futures - futures.max(1, keepdims=True)) / scale, LEAST_BONUS)
        start = 0.9 * policy * (bonus > -30) + 0.1 * np.exp(np.maximum(bonus, -60))
        gap = np.clip((1 - discount) * max(tol / 4, error / 1000) / scale, 1e-13, 1e-2)
        better, upper = _backups((rows, bonus, start), gap)
        residual = (futures.max(1) + scale * upper - values).max()
        error = max(residual, 1e-15 * abs(values).max()) / (1 - discount)
        if error <= tol / 2:
            break
        policy = better
    return policy, values, error


class _AllStates(OnHost):
    asked: Cumulative
    solved: Any = eqx.field(static=True)

    default_tol: ClassVar[float] = 1e-4
    grain: ClassVar[int] = 2**30

    def sizes(self) -> tuple[int, int]:
        return self.grain, 1

    def describe(self) -> dict[str, Any]:
        return self.asked.describe()

    def solve_batch(self, model: Any, states: Any, key: Any, tol: Any, weights: bool) -> Result:
        policy, values, error = self.solved(float(tol))
        rounding = np.finfo(checks.working_dtype()).eps / 2 * abs(values[states])
        status = np.where(
            error + rounding <= tol,
            Status.CONVERGED,
            Status.PRECISION_LIMIT if error <= tol else Status.ITERATION_LIMIT,
        )
        dtype = checks.working_dtype()
        result = Result(
            values[states].astype(dtype), (error + rounding).astype(dtype), status.astype(np.int8)
        )
        if not weights:
            return result
        sequences = np.broadcast_to(model.actions[:, None], (*policy[states].shape, 1))
        return replaced(result, distribution=policy[states].astype(dtype), sequences=sequences)
