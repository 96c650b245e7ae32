"""Empowerment of simulators: the tree's leaves as a channel with Gaussian outcomes."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jempower import checks
from jempower.base import AnyArray, Result, Status
from jempower.channels import planned, plans, solver, traced
from jempower.channels.plans import Plan
from jempower.channels.problem import Problem, attempt, conclude
from jempower.models import sweeps
from jempower.models.simulator import Simulator
from jempower.quantities import pruning, tree
from jempower.quantities.outcomes import Fate, outcomes, with_fate
from jempower.runtime import batching

# One state with up to this many sequences takes less time to solve than to plan for.
FEW_SEQUENCES = 128

_with_fates = jax.jit(jax.vmap(with_fate))


def survey(
    model: Simulator,
    states: Float[Array, "batch column"],
    wanted: Bool[Array, " batch"],
    tol: Array,
    *,
    horizon: int,
    spread: batching.Spread,
    tidy: bool = False,
    policy: Float[Array, " sequence"] | None = None,
    budget: int | None = None,
    swept: tuple[str, ...] = (),
) -> tuple[Problem, Fate]:
    """The problems of the wanted states. With `tidy`, equal outcomes are always merged."""

    def one(model: Simulator, row: Array, _: None) -> tuple[tuple[Problem, Fate], None]:
        mixture, fate = outcomes(*sweeps.split(model, row, swept), horizon, budget)
        return (Problem.of(mixture, tol, tidy, policy), fate), None

    return batching.run_on(one, states, wanted, spread, common=(model,))


_STATIC = "horizon", "spread", "tidy", "budget", "swept"
# A step may close over a traced value, which a kernel with options of its own cannot take.
_plain_survey, _small_survey = (
    jax.jit(survey, static_argnames=_STATIC),
    batching.on_one_core(survey, *_STATIC),
)


def _by_one_plan(
    surveyed: tuple[Problem, Fate], tol: Array, plan: Plan, kept: int, spread: batching.Spread
) -> dict[str, Array]:
    """A batch of one, solved and concluded in one call."""
    problem, fate = jax.tree.map(lambda x: x[0], surveyed)
    result = conclude(problem, attempt(problem, None, tol=tol, plan=plan, thorough=False)[0], tol)
    return vars(
        with_fate(dataclasses.replace(result, distribution=result.distribution[:kept]), fate)
    )


class ContinuousLookahead:
    """A simulator, a horizon and a tolerance, checked and ready for states."""

    grain = batching.BLOCK  # Chunks are cut between so many states.
    ceiling_advice = (
        "ln(number of distinct outcomes), where the map only counts outcomes: raise sensor_std, "
        "or add actions"
    )

    def __init__(
        self, model: Simulator, dims: int, horizon: int, tol: Any, plan: Plan | None, budget: Any
    ) -> None:
        self.budget = pruning.checked_budget(budget, model.num_actions, horizon)
        self.model = model.for_kernels(dims, "tree", horizon, self.budget)
        self.horizon, self.plan = horizon, plan
        numbers = dims * (dims + 2) if model.noisy else dims  # in a node
        if self.budget is None:
            self.count = tree.count_sequences(model.num_actions, horizon, numbers)
        else:
            self.count = self.budget * model.num_actions
        self.tol = checks.tolerance(tol, plans.default_tol(self.model.observed_dims(dims)))
        # States in a chunk: enough to hide the cost of a call. Their rollouts go in groups that
        # stay in a CPU's cache.
        self._size = max(self.count, 128) * max(numbers // 4, 1)
        self._size *= 1 if self.budget is None else -(-horizon // 16)

    @functools.cached_property
    def chunk(self) -> int:
        return batching.batch_size((batching.accelerator_room() // 64 or 2**17) // self._size)

    @property
    def code(self) -> str:
        return self.model.code

    @property
    def sequences(self) -> AnyArray:
        """Those that all states share. None if they are pruned, since each then has its own."""
        return None if self.budget else tree.sequences(self.model.num_actions, self.horizon)

    def one(self, state: AnyArray) -> Result:
        """One state, traced or not. A concrete one gets a weight for each distinct outcome."""
        state = state.astype(checks.working_dtype())
        if not checks.is_traced(self.model, state, self.tol):
            options = {"horizon": self.horizon, "budget": self.budget, "spread": batching.Spread()}
            surveyed = _plain_survey(
                self.model, state[None], np.ones(1, bool), self.tol, tidy=True, **options
            )
            # Under jit, or if the step function closes over a traced value, this is traced too.
            if not checks.is_traced(surveyed):
                return self._concrete(surveyed)
        mixture, fate = outcomes(self.model, state, self.horizon, self.budget)
        result = with_fate(traced.solve(mixture, self.tol, self.plan), fate)
        result = solver.invalidate(result, ~(self.tol > 0), Status.INVALID_INPUT)
        if self.budget:
            return result
        return dataclasses.replace(result, sequences=jnp.asarray(self.sequences))

    def _concrete(self, surveyed: tuple[Problem, Fate]) -> Result:
        """One state. If its sequences are few, the plan that suits most such is tried first."""
        mixture = surveyed[0].mixture
        found: dict[str, AnyArray] = {}
        if self.count <= FEW_SEQUENCES and self.plan is None and self.budget is None:
            plan = plans.usual(mixture.dims, mixture.shared, float(self.tol))
            if plan is not None:
                options = {"plan": plan, "kept": self.count}
                found = batching.call(_by_one_plan, 1, 1, surveyed, self.tol, **options)
        if not found or found["status"] != Status.CONVERGED:
            solved = self._solve(surveyed, np.arange(1), True)
            found = jax.tree.map(lambda x: np.asarray(x)[0], vars(solved))
        kept = found["distribution"] != 0
        sequences: AnyArray = found["sequences"] if self.budget else self.sequences
        arrays: dict[str, AnyArray] = {
            key: None if x is None else x[()] for key, x in found.items()
        }
        return Result(
            **arrays | {"distribution": arrays["distribution"][kept], "sequences": sequences[kept]}
        )

    def _survey(
        self, states: np.ndarray, policy: np.ndarray | None = None, swept: tuple[str, ...] = ()
    ) -> tuple[tuple[Problem, Fate], np.ndarray]:
        """A whole batch, and the places of these states in it."""
        dealt, wanted, places = batching.deal(states.astype(checks.working_dtype()), self.chunk)
        spread = batching.Spread.of(self.chunk, self._size, 2**12)
        model = spread.replicated(self.model)
        options = {"horizon": self.horizon, "budget": self.budget, "policy": policy, "swept": swept}
        # A learned model's large products are faster in libraries than inline.
        kernel = _plain_survey if model.learned else _small_survey
        return kernel(model, dealt, wanted, self.tol, spread=spread, **options), places

    def many(
        self, states: np.ndarray, weights: bool, swept: tuple[str, ...] = ()
    ) -> tuple[Result, np.ndarray]:
        """Up to `chunk` concrete states, and the greatest value that each could have had.

        Each state is followed by its values of the parameters that are `swept`.
        """
        surveyed, places = self._survey(states, swept=swept)
        solved = self._solve(surveyed, places, weights), surveyed[0].distinct, surveyed[1].failure
        result, distinct, failure = jax.tree.map(lambda x: np.asarray(x)[places], solved)
        if not weights:
            result = dataclasses.replace(result, distribution=None, sequences=None)
        return result, np.log(np.maximum(distinct + (failure >= 0), 1))

    def information(self, states: np.ndarray, policy: np.ndarray) -> Result:
        """Mutual information under chances for each action at every step, or for each sequence."""
        if len(policy) < self.count:
            policy = policy[self.sequences].prod(1)
        (problems, fates), places = self._survey(states, policy)
        found = jax.device_get(planned.solve(problems, places, self.tol, self.plan, 0))
        # Whether a sequence fails is seen for certain, and the survivors' channel tells the rest.
        alive = np.clip(np.asarray(problems.policy).sum(1), 0, 1) if self.model.terminal else 1.0
        chances = np.maximum(np.array([alive, 1 - alive], float), 1e-300)
        value = alive * found.value - (chances * np.log(chances)).sum(0)
        sound = np.asarray(fates.status) == Status.CONVERGED
        status = np.where(sound, found.status, fates.status)
        value, error = np.where(sound, [value, found.error], np.nan)
        result = Result(value, error, status, uncertainty=fates.uncertainty)
        return jax.tree.map(lambda x: np.asarray(x)[places], result)

    def first_action_classes(self, state: np.ndarray, within: float) -> np.ndarray:
        """Equal labels for first actions whose outcomes are `within` so many deviations."""
        mixture, fate = jax.device_get(outcomes(self.model, state.astype(float), self.horizon))
        if fate.status != Status.CONVERGED:
            raise ValueError(Status(int(fate.status)).message)
        labels = np.full(self.model.num_actions, -1)
        means = mixture.means.reshape(mixture.dims, len(labels), -1)
        alive = mixture.active.reshape(len(labels), -1)
        if not mixture.shared:  # Noise that differs tells outcomes apart too.
            factors = np.moveaxis(mixture.factors.reshape(*alive.shape, -1), -1, 0)
        while (labels < 0).any():
            leader = np.argmax(labels < 0)
            offsets = np.array([mixture.along(k, x - x[leader]) for k, x in enumerate(means)])
            if not mixture.shared:
                offsets = np.concatenate([offsets, factors - factors[:, leader, None]])
            alike = (np.linalg.norm(offsets, axis=0) <= within) & (alive == alive[leader])
            labels[(labels < 0) & alike.all(1)] = leader
        return labels

    def _solve(self, surveyed: tuple[Problem, Fate], places: np.ndarray, weights: bool) -> Result:
        problems, fates = surveyed
        results = planned.solve(problems, places, self.tol, self.plan, self.count * weights)
        return _with_fates(results, fates)
