"""Closed-loop empowerment of tables: the capacity from policies to where they lead."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jempower import checks, plot
from jempower.base import Model, Quantity
from jempower.models.layout import Layout
from jempower.numerics.programs import Facts
from jempower.numerics.pytrees import AnyArray, replaced
from jempower.numerics.xla import stored
from jempower.quantities import occupancy, path_trees, policy_search
from jempower.quantities.nearby import Nearby, padded, skills_of_paths, skills_of_sequences
from jempower.quantities.policy_search import TAIL, Sizes, World
from jempower.quantities.sequences import Sequences
from jempower.quantities.tabular import MergedTable
from jempower.results import Result, Status
from jempower.runtime import batching, devices
from jempower.runtime.methods import OnHost

MOST_CANDIDATES = 256
# By default a state gets the rounds that so many products allow, up to so many: with a horizon, and
# with a discount, whose rounds gain less. It gets as many trees as have so many nodes.
WORK, MOST_ROUNDS, NODES = (2**29, 3 * 2**24), (96, 10), 2**11
# Open-loop sequences are policies too. Past so many, they are pruned.
MOST_SEQUENCES, BUDGET = 2**17, 256
NEGLIGIBLE = 1e-6


class Skills(Result):
    """A closed-loop `Result`. The policies that carry its weight are the optimal skills.

    Attributes:
        distribution: A weight for each skill, heaviest first.
        policies: The actions, as [skill, state], or with a horizon [skill, time, state].
        outcomes: [skill, outcome]: where each one ends, or its discounted occupancy.
    """

    policies: AnyArray = None
    outcomes: AnyArray = None
    layout: Layout | None = None

    __repr__ = Result.__repr__

    def plot(self, ax: Any = None, *, count: int = 12) -> Any:
        """Draw where the heaviest skills end, and return the axes. See `jempower.plot.skills`."""
        return plot.skills(self, ax, count=count)


class ClosedLoop(Quantity):
    """The capacity from policies, which see the state, to what is observed later. For tables.

    max over p(z) of I(Z; O_T | s), where Z is a policy. It is what skill-discovery methods bound
    from below. The search for the policies is local, so the status is `CONVERGED` only where an
    upper bound meets the value, and otherwise `LOWER_BOUND`. One state gives `Skills`.

    Args:
        horizon: T.
        discount: Or else T is geometric, from 0: it goes on with this chance at each step.
        rounds: Of the search. By default they are more the smaller the world is.
    """

    horizon: int | None = eqx.field(static=True)
    discount: float | None = eqx.field(static=True)
    rounds: int | None = eqx.field(static=True)

    label = "closed-loop empowerment"  # type: ignore[assignment]

    def __init__(
        self, horizon: int | None = None, discount: float | None = None, rounds: int | None = None
    ) -> None:
        if (horizon is None) == (discount is None):
            raise ValueError("ClosedLoop takes either horizon= or discount=")
        self.horizon = None if horizon is None else checks.whole_number(horizon, "horizon")
        self.discount = None if discount is None else occupancy.as_discount(discount)
        self.rounds = None if rounds is None else checks.whole_number(rounds, "rounds")

    def method(self, model: Model, state: Any, facts: Facts) -> Quantity:
        occupancy.require_table(model, "ClosedLoop")
        if checks.is_traced(model):
            raise TypeError("ClosedLoop is computed on the host, so its model cannot be traced")
        return _Search(self, Nearby(model, self.horizon, self.discount))


def _searched(shared: tuple, member: tuple, _: None, sizes: Sizes, whole: bool) -> tuple:
    key = jax.random.fold_in(checks.as_key(shared[0]), member[1])
    found = policy_search.search(stored(member[0]), key, shared[1], sizes)
    return found if whole else (replaced(found[0], distribution=None),), None


def _by_trees(
    shared: tuple, member: tuple[Array, Array], _: None, sizes: tuple, whole: bool
) -> tuple:
    key = jax.random.fold_in(checks.as_key(shared[0]), member[1])
    found = path_trees.solve(shared[2], stored(member[0]), key, shared[1], *sizes)
    return found if whole else (replaced(found[0], distribution=None),), None


class _Search(OnHost):
    asked: ClosedLoop
    nearby: Nearby = eqx.field(static=True)

    default_tol: ClassVar[float] = 1e-3
    grain: ClassVar[int] = 4

    def sizes(self) -> tuple[int, int]:
        return 32, 1

    def describe(self) -> dict[str, Any]:
        return self.asked.describe()

    def _run(self, function: Any, shared: tuple, members: tuple, *settings: Any) -> tuple:
        count = len(members[1])
        each = 1 if settings[-1] else -(-self.sizes()[0] // len(devices.devices()))
        each = max(each, -(-count // len(devices.devices())))
        return batching.Batch.of(members, each).run(
            function, shared, np.arange(count), *settings, quickly=False
        )

    def _trees(self, states: np.ndarray, key: Any, tol: Any, whole: bool) -> tuple:
        nearby, count = self.nearby, self.nearby.model.num_states
        depths = np.pad(nearby.depths(states), [(0, 0), (0, 1)], constant_values=-1)
        trees = self.asked.rounds or int(np.clip(NODES // count, 1, 8))
        sizes = self.asked.discount, trees, max(nearby.doublings, 1)
        return self._run(_by_trees, (key, tol, nearby.sources), (depths, states), sizes, whole)

    def _policies(self, states: np.ndarray, key: Any, tol: Any, whole: bool) -> tuple:
        """By the search, for states whose worlds are padded to one size."""
        tables = [self.nearby.around(start)[2] for start in states.tolist()]
        kinds, parts, order = [tuple(x.shape[0] for x in own) for own in tables], [], []
        for shapes in dict.fromkeys(kinds):
            group = [k for k, kind in enumerate(kinds) if kind == shapes]
            widths = np.max([[np.diff(x.indptr).max() for x in tables[k]] for k in group], 0)
            worlds = [World(*map(padded, tables[k], shapes, widths)) for k in group]
            candidates = int(np.clip(shapes[3], 32, MOST_CANDIDATES))
            sizes = Sizes(self.asked.horizon, self.asked.discount or 0.0, candidates, 1)
            entries = (
                2
                * candidates
                * max(np.multiply(shapes, widths).max(), shapes[1] * (sizes.horizon or 1))
            )
            checks.require_room(
                entries, "the policies of one state", "lower the horizon or the discount", 2**28
            )
            rounds = np.clip(
                WORK[not sizes.horizon] // (entries * sizes.steps(policy_search.ROUGH_TAIL)),
                3,
                MOST_ROUNDS[not sizes.horizon],
            )
            sizes = sizes._replace(rounds=self.asked.rounds or int(rounds))
            members = jax.tree.map(lambda *xs: np.stack(xs), *worlds), states[group]
            parts.append(self._run(_searched, (key, tol), members, sizes, whole))
            order += group
        return jax.tree.map(lambda *xs: np.concatenate(xs)[np.argsort(order)], *parts)

    def _open_loop(self, states: np.ndarray, tol: Any, whole: bool) -> Result:
        model, horizon = self.nearby.model, self.asked.horizon or 1
        many = horizon * np.log(model.num_actions) > np.log(MOST_SEQUENCES)
        method = MergedTable.of(Sequences(horizon, BUDGET if many else None), model)
        return method.solve_batch(model, states, None, np.minimum(tol, 1e-4), whole)

    def _solved(self, states: np.ndarray, key: Any, tol: Any, whole: bool) -> tuple:
        """The values, and if `whole`, what the skills of the one state are made from."""
        horizon, discount, nearby = self.asked.horizon, self.asked.discount, self.nearby
        listed = self._open_loop(states, tol, whole) if horizon else None
        # Feedback adds nothing where every state on the way is known in advance.
        if listed is not None and (horizon == 1 or nearby.model.transitions.width == 1):
            return (replaced(listed, ceiling=None),)
        found, *parts = (self._trees if nearby.has_trees else self._policies)(
            states, key, tol, whole
        )
        value, error = found.value, found.error + (0 if horizon else 20 * TAIL)
        if listed is not None:
            value = np.maximum(value, listed.value)
            if whole and value[0] > found.value[0]:
                found, parts = listed, []
        gaps = np.array([nearby.ceiling(start, discount) for start in states.tolist()]) - value
        status = np.where(error <= tol, Status.LOWER_BOUND, found.status)
        closed = gaps + 20 * TAIL <= tol
        error = np.where(closed, np.maximum(gaps, 0) + 20 * TAIL, error).astype(value.dtype)
        status = np.where(closed, Status.CONVERGED, status).astype(np.int8)
        return Result(value, error, status, found.distribution, found.sequences), *parts

    def solve_batch(self, model: Any, states: Any, key: Any, tol: Any, weights: bool) -> Result:
        if weights:
            raise ValueError("a closed-loop map keeps no skills; call empowerment for one state's")
        return self._solved(states, key, tol, False)[0]

    def solve_one(self, model: Any, state: Any, key: Any, tol: Any) -> Result:
        found, *parts = jax.tree.map(lambda x: x[0], self._solved(state[None], key, tol, True))
        kept = np.argsort(-found.distribution)[: np.sum(found.distribution > NEGLIGIBLE)]
        if not parts:
            policies, outcomes = skills_of_sequences(self.nearby, int(state), found.sequences[kept])
        elif self.nearby.has_trees:
            policies, outcomes = skills_of_paths(
                self.nearby, parts[0], kept, self.asked.discount or 0
            )
        else:
            near, seen, _ = self.nearby.around(int(state))
            policies = np.zeros((len(kept), parts[0].shape[1], model.num_states), np.int32)
            outcomes = np.zeros((len(kept), self.nearby.sensor.shape[1]))
            policies[..., near], outcomes[:, seen] = (
                parts[0][kept, :, : len(near)],
                parts[1][kept, : len(seen)],
            )
            policies = policies if self.asked.horizon else policies[:, 0]
        weights = found.distribution[kept] / found.distribution[kept].sum()
        layout = None if model.sensor else model.layout
        return Skills(
            found.value,
            found.error,
            found.status,
            weights,
            policies=policies,
            outcomes=outcomes,
            layout=layout,
        )
